"""Whatever a llama.cpp program does on a local device, it does on workers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from bench.text import english_text
from tests.support.lab import assert_computed_on
from tests.support.llama_server import LlamaServer
from tests.support.stepper import Stepper
from tools.models import model as real_model
from tools.small_model import PROMPT, TEXT
from tools.traffic import Traffic


@pytest.fixture
def workers(lab):
    return lab.workers(2)


@pytest.fixture
def serve(lab, workers, dense):
    started = []

    def start(*options):
        started.append(LlamaServer(lab, workers, dense, *options))
        return started[-1]

    yield start
    for server in started:
        assert_computed_on(workers, server.process.log())


def distance(values, expected):
    return np.linalg.norm(np.subtract(values, expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "options",
    [
        "-fa off",
        "-fa on",
        "-fa on -ctk q8_0 -ctv q8_0",
        "-fa on -ctk bf16 -ctv bf16",
        "-fa off -ctk q8_0 -ctv f32",
        "--no-mmap",
        "--direct-io",
        "--check-tensors",
        "-nkvo",
        "-nkvo -fa off",
        "--no-op-offload",
        "--no-warmup -fit off",
        "--backend-sampling",
        "--backend-sampling --temp 0.5 --top-k 5 --top-p 0.5 --min-p 0.5",
        "-ub 1",
        "-b 3 -ub 2",
        "-sm row",
        "-sm tensor --no-mmap",
    ],
)
def test_completion_with_options(lab, workers, dense, options):
    dense.recite(lab, workers, *options.split())


@pytest.mark.parametrize("split", ["layer", "tensor"])
@pytest.mark.heavy
def test_the_real_model_answers(lab, workers, split):
    question = ["-p", "What is the capital of France?", "-n", 16, "--single-turn", "--temp", 0]
    result = lab.run(workers, "llama-cli", "-m", real_model(), "-t", 1, "-c", 256, "-sm", split, *question)
    assert "Paris" in result.output


def test_a_prompt_cache_is_saved_on_workers_and_resumed_on_others(lab, workers, dense):
    dense.recite(lab, workers, "--prompt-cache", "cache.bin")
    assert "matches 7 / 8 tokens" in dense.recite(lab, [lab.worker()], "--prompt-cache", "cache.bin").log


def test_state_is_saved_and_loaded(lab, workers, dense):
    result = lab.run(workers, *dense.command("llama-save-load-state"))
    assert result.output.count(PROMPT + dense.recital) == 4


@pytest.mark.parametrize("program", ["llama-speculative", "llama-speculative-simple"])
def test_speculative_decoding_accepts_some_drafts_and_rejects_others(lab, workers, dense, small, program):
    draft = ["-md", small("draft").path, "--spec-draft-n-max", 4, "--spec-draft-p-min", 0, "-td", 1]
    if program.endswith("simple"):
        draft += ["--spec-type", "draft-simple"]
    result = lab.run(workers, *dense.command(program, *draft))
    assert dense.recital in result.output
    drafted, accepted = (int(re.search(rf"n_{n} += (\d+)", result.log)[1]) for n in ("drafted", "accept"))
    assert 0 < accepted < drafted


def test_sequences_that_share_a_prompt_are_batched(lab, workers, dense):
    length = 1 + len(PROMPT + dense.recital)
    result = lab.run(workers, *dense.command("llama-batched", "-np", 3, "-kvu", "--top-k", 1, "-n", length))
    assert result.output.count(PROMPT + dense.recital) == 3


def test_a_program_without_common_options(lab, workers, dense):
    result = lab.run(workers, "llama-simple", "-m", dense.path, "-n", len(dense.recital), PROMPT)
    assert PROMPT + dense.recital in result.output


def test_llama_bench_loads_one_configuration_after_another(lab, workers, dense):
    sizes = ["-p", 32, "-n", 8, "-r", 1, "-t", 1, "-fa", 1, "-sm", "layer,tensor", "-o", "json"]
    tests = json.loads(lab.run(workers, "llama-bench", "-m", dense.path, *sizes).output)
    assert [test["split_mode"] for test in tests] == ["layer", "layer", "tensor", "tensor"]
    assert all("RPC" in test["backends"] and test["avg_ts"] > 0 for test in tests)


def embedding_command(model, *options):
    prompts = f"{PROMPT}\n{TEXT[:50]}"
    return ["llama-embedding", *model.options, "-p", prompts, "--embd-output-format", "array", *options]


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_embeddings_match_the_local_ones(lab, workers, dense, pooling):
    command = embedding_command(dense, "--pooling", pooling)
    remote, local = (
        json.loads(lab.run(workers, *command).output),
        json.loads(lab.run_locally(*command).output),
    )
    assert np.shape(remote) == (2, dense.shape.width)
    assert distance(remote, local) < 0.1


def write_adapter(path, architecture, tensors):
    writer = GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 0)
    rng = np.random.default_rng(0)
    for name, dimensions in tensors:
        writer.add_tensor(name, rng.standard_normal(dimensions, np.float32) * 0.1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def lora_tensors(shape, rank=8):
    for name, dimensions in shape.tensors():
        if name.endswith(("attn_v.weight", "ffn_down.weight")):
            yield f"{name}.lora_a", (rank, dimensions[1])
            yield f"{name}.lora_b", (dimensions[0], rank)


def control_vector_tensors(shape):
    return [(f"direction.{layer}", (shape.width,)) for layer in range(1, shape.layers)]


@pytest.mark.parametrize(
    ("option", "architecture", "tensors"),
    [
        ("--lora=adapter.gguf", "llama", lora_tensors),
        ("--control-vector-scaled=adapter.gguf:8", "controlvector", control_vector_tensors),
    ],
    ids=["lora", "control-vector"],
)
def test_an_adapter_has_the_effect_that_it_has_locally(lab, workers, dense, option, architecture, tensors):
    write_adapter(lab.folder / "adapter.gguf", architecture, tensors(dense.shape))
    plain = embedding_command(dense, "--pooling", "last")
    adapted = [*plain, *option.split("=")]
    remote = json.loads(lab.run(workers, *adapted).output)
    assert distance(remote, json.loads(lab.run_locally(*adapted).output)) < 0.1
    assert distance(remote, json.loads(lab.run_locally(*plain).output)) > 0.3


@pytest.mark.parametrize("split", ["layer", "tensor"])
@pytest.mark.heavy
def test_perplexity_of_the_real_model_is_close_to_the_local_one(lab, workers, split):
    command = ["llama-perplexity", "-m", real_model(), "-t", 1, "--kl-divergence-base", "logits.bin"]
    sizes = ["-c", 64, "-b", 64, "-ub", 32, "--chunks", 1]
    lab.run_locally(*command, *sizes, "-p", english_text()[:2000])
    result = lab.run(workers, *command, *sizes, "--kl-divergence", "-sm", split)
    assert (
        0 <= float(re.search(r"KL Divergence.*\n.*\n? +1 +(?:\S+ ± +\S+ +){2}(\S+)", result.output)[1]) < 0.02
    )


def test_an_importance_matrix_matches_the_local_one(lab, workers, dense):
    command = ["llama-imatrix", *dense.options, "-c", 64, "-b", 64, "-p", TEXT, "-o"]
    lab.run(workers, *command, "remote.gguf")
    lab.run_locally(*command, "local.gguf")
    remote, local = (
        {tensor.name: tensor.data for tensor in GGUFReader(lab.folder / name).tensors}
        for name in ("remote.gguf", "local.gguf")
    )
    assert remote.keys() == local.keys()
    assert max(distance(remote[name], local[name]) for name in local) < 0.05


def test_an_evaluation_callback_sees_every_node_as_it_does_locally(lab, workers, dense):
    def nodes(result):
        """Each node's name, and the corners of it that are printed."""
        parts = re.split(r"common_debug_cb_eval: +(.+?) = .*", result.output)[1:]
        corners = (re.findall(r"(?<!= )(?<![\d-])-?\d+\.\d{4}\b", part) for part in parts[1::2])
        return [(name, np.array(values, float)) for name, values in zip(parts[::2], corners, strict=True)]

    command = ["llama-eval-callback", *dense.options, "-p", PROMPT, "-fa", "on"]
    remote, local = nodes(lab.run(workers, *command)), nodes(lab.run_locally(*command))
    assert len(local) > 20 * dense.shape.layers
    assert [name for name, _ in remote] == [name for name, _ in local]
    assert distance(*(np.concatenate([values for _, values in side]) for side in (remote, local))) < 0.1


@pytest.mark.parametrize("split", ["layer", "tensor"])
def test_shifted_keys_keep_the_recital(lab, workers, dense, split):
    client = Stepper(lab, workers).begin(dense, split=split)
    said = client.generate(20)
    client.ask("shift", 0, 37)
    assert said + client.generate(len(dense.recital) - 20) == dense.recital


@pytest.mark.parametrize("options", ["-kvu", "--no-kv-unified", "--backend-sampling", "-sm tensor"])
def test_the_server_completes_in_parallel_slots(serve, dense, options):
    server = serve("-np", 4, "-c", 1024, *options.split())
    starts = range(0, 32, 4)
    with ThreadPoolExecutor(4) as pool:
        answers = list(
            pool.map(
                lambda at: server.complete(PROMPT + dense.recital[:at], n_predict=32, id_slot=at // 4 % 4),
                starts,
            )
        )
    assert [answer["content"] for answer in answers] == [dense.recital[at : at + 32] for at in starts]


@pytest.mark.parametrize("options", ["-fa on", "-fa off", "-sm tensor"])
def test_the_server_saves_a_slot_and_restores_it_into_another(lab, serve, dense, options):
    server = serve("-np", 2, "-c", 512, "--cache-ram", 0, "--slot-save-path", lab.folder, *options.split())
    prompt = PROMPT + server.complete(id_slot=0, n_predict=32)["content"]
    server.post("/slots/0?action=save", filename="slot.bin")
    server.post("/slots/0?action=erase")
    server.post("/slots/1?action=restore", filename="slot.bin")
    answer = server.complete(prompt, id_slot=1, n_predict=32)
    assert answer["timings"]["prompt_n"] == 1
    assert prompt + answer["content"] == PROMPT + dense.recital


def test_the_server_shifts_a_full_context_and_goes_on(serve, dense):
    server = serve("-np", 1, "--context-shift")
    answer = server.complete(n_predict=400, ignore_eos=True, grammar="root ::= [a-z ,]+")
    assert (answer["tokens_predicted"], answer["truncated"]) == (400, True)
    assert answer["content"].startswith(dense.recital)
    assert server.complete()["content"] == dense.recital


def test_batch_sizes_that_alternate_over_four_slots_are_described_once(serve, dense):
    server = serve("-np", 4, "-c", 1024, "--no-kv-unified", "--cache-ram", 0)
    tokens = server.post("/tokenize", content=PROMPT, add_special=True)["tokens"]
    assert len(tokens) == 8

    def graph_bytes(slot, size):
        before = len(server.process.log())
        answer = server.complete(
            tokens[:size], id_slot=slot, n_predict=1, cache_prompt=False, grammar="root ::= [a-z ]+"
        )
        assert answer["timings"]["prompt_n"] == size
        assert size < len(tokens) or answer["content"] == dense.recital[0]
        return Traffic(server.process.log()[before:]).size("GRAPH", "DROP", "RUN", "QUERY")

    for size in (1, 4, 8):
        graph_bytes(0, size)
    later = [graph_bytes(step % 4, (1, 4, 8)[step % 3]) for step in range(24)]
    assert 0 < min(later) <= max(later) < 2000
