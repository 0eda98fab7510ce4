"""`caravan plan`. bench/plans.py times its choices, and unit/test_placement.c checks its search."""

import re
import shlex
import shutil
from dataclasses import asdict, dataclass

import pytest

from tests.support.lab import Worker
from tests.support.models import buffers_mib
from tests.support.privileged import make_network, worker_on
from tests.support.serving import LARGE_CACHE, Endpoint, attempt_plan, placed_workers, plan
from tools.architectures import Qwen35
from tools.llama_file import Shape
from tools.programs import BIN_DIR, run
from tools.small_model import DENSE
from tools.timing_model import write_timing_model
from tools.traffic import DEBUG


def test_the_printed_command_runs_within_the_printed_sizes(lab, dense):
    model = shutil.copy(dense.path, lab.folder / "it's $(a) model.gguf")
    workers = [lab.worker("-m", 60), lab.worker("-m", 120), lab.worker("-m", 2)]
    options = [*LARGE_CACHE, "-sm", "layer", "--api-key", "none", "-lv", 4]
    result = attempt_plan(lab, model, workers, "--no-local", "--", *options)
    assert result.status == 0, result.log
    assert re.search(rf"{workers[2].address} CPU +left out: it has no room", result.output)
    assert re.search(r"Predicted, split by layer: [\d.]+ tokens/s", result.output)
    stages = re.findall(r"^(\S+) CPU +\[[#.]+\].* (\d+) \+ (\d+) \+ (\d+)$", result.output, re.M)
    assert sorted(stage[0] for stage in stages) == sorted(worker.address for worker in workers[:2])

    command = shlex.split(result.output.splitlines()[-1])
    command[command.index("SECRET")] = "none"
    server = Endpoint(lab, [lab.caravan_path, *command[1:]])
    server.assert_recites(dense)
    for address, *sizes in stages:
        for kind, planned in zip(("model", "KV", "compute"), sizes, strict=True):
            actual = buffers_mib(server.process.log(), kind)[f"RPC0[{address}]"]
            assert actual <= int(planned) <= actual + 1


def test_a_model_that_cannot_fit_is_refused_before_any_upload(lab, dense):
    workers = lab.workers(2, "-m", 50)
    result = attempt_plan(lab, dense.path, workers, "--no-local", "--", *LARGE_CACHE, env=DEBUG)
    assert (result.status, result.output) == (1, "")
    pattern = (
        r"does not fit: it needs (\d+) MiB .* (\d+) of KV cache for 32768 tokens.* and (\d+) MiB are avail"
    )
    needed, cache, available = map(int, re.search(pattern, result.log).groups())
    assert (128 <= cache <= 130, needed > cache, available) == (True, True, 98)
    assert result.traffic.messages("RUN")
    assert not result.traffic.messages("OFFER", "PULL", "WRITE")


def test_the_context_is_as_long_as_there_is_room_for(lab):
    path = lab.folder / "long.gguf"
    write_timing_model(path, Shape(**asdict(DENSE) | {"context": 1 << 20}), "q8_0")
    made = plan(lab, path, [lab.worker("-m", 200)], "--no-local", "--", "-ub", 16)
    (stage,) = made["placement"]["stages"]
    assert made["context"] > 16384
    assert made["context"] * 4096 <= stage["cache_bytes"] < 130 << 20


def test_uneven_caches_are_learnt_from_llama_cpp(lab):
    """Only the last of four layers has a cache, of 64 MiB, so two workers cannot share it."""
    path = lab.folder / "hybrid.gguf"
    write_timing_model(path, Qwen35(4, 256, 512, 4, 1, 256, 512, 1 << 16), "q8_0")
    workers = [lab.worker("-m", 62), lab.worker("-m", 62)]
    options = ["--no-local", "--", "-c", 1 << 16, "-np", 1, "-ub", 4, "-sm", "layer"]
    assert "and 122 MiB are available, but" in attempt_plan(lab, path, workers, *options).refusal()


@dataclass(frozen=True)
class Mpt(Shape):
    architecture = "mpt"

    def attention_tensors(self):
        yield "attn_qkv.weight", (3 * self.width, self.width)
        yield "attn_output.weight", (self.width, self.width)

    def ffn_tensors(self):
        yield "ffn_up.weight", (self.ffn_width, self.width)
        yield "ffn_down.weight", (self.width, self.ffn_width)

    def describe(self, writer):
        writer.add_layer_norm_eps(self.norm_epsilon)


@pytest.mark.heavy
def test_llama_cpp_says_when_it_refuses_a_tensor_split(lab, dense):
    workers = lab.workers(2)
    path = lab.folder / "mpt.gguf"
    write_timing_model(path, Mpt(**asdict(DENSE) | {"heads": 8}), "q8_0")
    made = plan(lab, path, workers, "--no-local")
    assert "architecture 'mpt'" in made["tensor_split_refusal"]
    assert "tensor" not in [option["split"] for option in (made["placement"], *made["alternatives"])]
    forced = attempt_plan(lab, dense.path, workers, "--no-local", "--", "-sm", "tensor", "-ctk", "q8_0")
    assert re.search("refuses -sm tensor.*KV cache quantization", forced.refusal())


@pytest.mark.heavy
def test_a_distant_worker_is_left_out_for_this_machine(lab, dense):
    network = make_network(lab, 2, delay_ms=20)
    far, here = network.hosts
    network.limit_rate(50)
    made = plan(lab, dense.path, [worker_on(lab, far)], prefix=here.enter)
    assert placed_workers(made) == ["this machine"]
    assert made["devices"][1]["left_out"] == "it would add no speed"
    links = {(link["from"], link["to"]): link for link in made["links"]}
    assert [link["transport"] for link in links.values()] == ["shared memory", "tcp", "tcp"]
    assert 0.02 <= links[None, 1]["seconds"] < 0.1
    assert 0.01 <= links[0, 1]["seconds"] < 0.1
    assert all(8 * links[ends]["bytes_per_second"] < 150e6 for ends in [(None, 1), (0, 1)])
    assert made["command"][:7] == ["caravan", "run", "--rpc", "", "--local", "1", "--"]


def test_any_part_of_a_split_model_stands_for_the_whole(lab, dense):
    run([BIN_DIR / "llama-gguf-split", "--split-max-tensors", "15", dense.path, lab.folder / "part"])
    first, second, third = sorted(lab.folder.glob("part-*.gguf"))
    made = plan(lab, second, [lab.worker()])
    assert [device["name"] for device in made["devices"]] == ["CPU"], "this machine was counted twice"
    assert made["model"]["path"] == str(first)
    assert made["model"]["weight_bytes"] == pytest.approx(dense.path.stat().st_size, 0.05)
    third.write_bytes(third.read_bytes()[:-1000])
    assert f"{third} is cut short" in attempt_plan(lab, first, []).refusal()
    third.unlink()
    assert f"cannot read {third}" in attempt_plan(lab, first, []).refusal()


def test_mistakes_are_named(lab, dense):
    (lab.folder / "page.gguf").write_text("<html>" * 100)
    gone = [Worker(None, lab.worker().address)]
    lab.cleanup.close()
    for model, workers, options, complaint in [
        ("models/none.gguf", [], [], "cannot read models/none.gguf: No such file"),
        ("page.gguf", [], [], "page.gguf is not a GGUF file"),
        (".", [], [], ". is not a GGUF file"),
        (dense.path, [], ["other.gguf"], "name only one"),
        (dense.path, [], ["-c", 512], "llama-server's options go after `--`"),
        (dense.path, [], ["--", "-c"], "-c needs a value"),
        (dense.path, [], ["--", "-c", "4k"], "-c must be a whole number"),
        (dense.path, [], ["--", "--tensor_split", "1,1"], "--tensor_split places the model"),
        (dense.path, [], ["--", "-ngl", 2], "a plan places all 5"),
        (dense.path, [], ["--", "-sm", "row"], "must be none, layer or tensor"),
        (dense.path, [], ["--", "-m", "other.gguf"], "names a second model"),
        (dense.path, [], ["--no-local"], "the list of workers is empty"),
        (dense.path, gone, [], f"worker {gone[0].address}"),
    ]:
        assert complaint in attempt_plan(lab, model, workers, *options).refusal()
    inherited = attempt_plan(lab, dense.path, [], env={"LLAMA_ARG_DEVICE": "none"})
    assert "LLAMA_ARG_DEVICE places the model" in inherited.refusal()
