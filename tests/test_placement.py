"""llama.cpp's options put a model on workers as they would on local devices."""

import re

import pytest

from tests.support.lab import address_list
from tests.support.models import buffers_mib, layer_devices
from tests.support.stepper import Stepper
from tools.programs import llvmpipe_environment
from tools.small_model import PROMPT
from tools.traffic import DEBUG


def remote_buffers(result, kind="model"):
    return {name: mib for name, mib in buffers_mib(result.log, kind).items() if name.startswith("RPC")}


def test_a_plain_run_holds_the_model_on_the_workers_and_caravan_says_nothing(lab, dense):
    workers = lab.workers(2)
    result = lab.attempt(workers, *dense.completion("-v"))
    dense.assert_recited(result)
    assert layer_devices(result.log) == ["RPC0"] * 3 + ["RPC1"] * 2
    assert set(remote_buffers(result)) == {f"RPC0[{worker.address}]" for worker in workers}
    assert result.complaints == []
    assert not any("caravan:" in worker.log() for worker in workers)


def test_everything_is_offloaded_beside_a_local_device_that_computes_nothing(lab, dense):
    worker = lab.worker()
    options = ["-dev", "RPC0,Vulkan0", "-ts", "1,0", "-ot", f"token_embd=RPC0[{worker.address}]", "-v"]
    result = dense.recite(lab, [worker], *options, env=llvmpipe_environment())
    assert list(buffers_mib(result.log, "model")) == [f"RPC0[{worker.address}]"]
    assert re.search(r"Vulkan0 compute buffer size is +0\.0000 MiB", result.log)


def test_a_worker_with_no_share_of_the_layers_runs_nothing(lab, dense):
    workers = lab.workers(3)
    result = dense.recite(lab, workers, "-ts", "1,0,1", used=workers[::2])
    assert not result.traffic.messages("RUN", to=workers[1].address)


def test_an_empty_buffer_and_an_empty_tensor(lab):
    client = Stepper(lab, [lab.worker()])
    assert client.ask("allocate", 0, "RPC0", 0) == "granted"
    client.ask("release", 0)
    assert client.ask("sum_ones", "RPC0", 0) == "10"
    assert client.ask("sum_ones", "RPC0", 3) == "16"


def test_offloading_no_layers_allocates_nothing_remotely(lab, dense):
    result = dense.recite(lab, [lab.worker()], "-ngl", 0, used=[])
    assert result.traffic.messages("MEMORY")
    assert not result.traffic.messages("ALLOCATE", "WRITE", "RUN")


def test_an_empty_list_of_workers_runs_locally(lab, dense):
    result = lab.caravan("run", "--rpc", "", "--", *dense.completion(), env=DEBUG)
    dense.assert_recited(result)
    assert result.complaints == []


@pytest.mark.parametrize(
    ("options", "devices"),
    [
        (["-ngl", 3], ["CPU", "CPU", "RPC0", "RPC0", "RPC1"]),
        (["-dev", "RPC0,Vulkan0,RPC1", "-ts", "1,2,2"], ["RPC0", "Vulkan0", "Vulkan0", "RPC1", "RPC1"]),
    ],
    ids=["cpu", "gpu"],
)
def test_a_split_over_a_local_device_and_two_workers(lab, dense, options, devices):
    env = llvmpipe_environment() if "Vulkan0" in devices else {}
    result = dense.recite(lab, lab.workers(2), *options, "-v", env=env)
    assert layer_devices(result.log) == devices


@pytest.mark.parametrize("local", ["CPU", "Vulkan0"])
def test_views_are_copied_among_a_local_device_and_two_workers(lab, transport, local):
    client = Stepper(lab, lab.workers(2), env=llvmpipe_environment())
    expected = client.ask("trade_rows", "CPU", "CPU", "CPU")
    assert client.ask("trade_rows", local, "RPC0", "RPC1") == expected
    assert client.ask("trade_rows", "RPC1", "RPC0", local) == expected


def test_a_model_and_its_draft_alternate_on_one_device_and_one_is_freed_midway(lab, dense, small):
    draft = small("draft")
    client = Stepper(lab, [lab.worker()]).begin(dense, slot=0).begin(draft, slot=1)
    for letter in draft.recital[:16]:
        assert (client.generate(1, slot=0), client.generate(1, slot=1)) == (letter, letter)
    client.end(slot=1)
    assert client.generate(16) == dense.recital[16:32]
    # Its buffers take the freed handles, and its graph has the freed one's shapes but other weights.
    other = small("draft", "q4_0")
    client.begin(other, slot=1).recite(other, slot=1)
    assert client.generate(32) == dense.recital[32:]


def test_a_new_context_of_the_same_shape_starts_afresh(lab, dense):
    client = Stepper(lab, lab.workers(2)).begin(dense)
    for _ in range(3):
        client.recite(dense)
        client.ask("close_context", 0)
        client.ask("open_context", 0, 256, 1)
        client.restart()


@pytest.mark.parametrize("split", ["layer", "tensor"])
def test_a_context_is_freed_while_its_logits_are_on_their_way(lab, dense, split):
    client = Stepper(lab, lab.workers(2)).begin(dense, split=split)
    for _ in range(5):
        client.ask("prompt", 0, PROMPT * 30)
        client.ask("close_context", 0)
        client.ask("open_context", 0, 256, 1)
    client.restart()
    client.recite(dense)
    assert client.leave() == (0, "")


def test_experts_go_to_the_worker_that_an_override_names(lab, small):
    first, second = lab.workers(2)
    target = f"RPC0[{second.address}]"
    result = small("moe").recite(lab, [first, second], "-ts", "1,0", "-ot", f"exps={target}", "-v")
    overridden = re.findall(r"tensor (\S+) .* buffer type overridden to (\S+)", result.log)
    assert len(set(overridden)) == 3 * small("moe").shape.layers
    assert {where for _, where in overridden} == {target}
    assert remote_buffers(result)[target] > remote_buffers(result)[f"RPC0[{first.address}]"]


def test_some_experts_stay_on_the_local_cpu(lab, small):
    moe, workers = small("moe"), [lab.worker()]
    held = [sum(remote_buffers(moe.recite(lab, workers, "--n-cpu-moe", n, "-v")).values()) for n in (0, 2)]
    weights = 2 * 3 * moe.shape.experts * moe.shape.width * moe.shape.ffn_width
    assert held[0] - held[1] == pytest.approx(weights * 34 / 32 / 2**20, abs=0.02)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        (["-ts", "1,4"], [0, 1, 1, 1, 1]),
        (["-ts", "4,1"], [0, 0, 0, 0, 1]),
        (["-dev", "RPC0,RPC1"], [0, 0, 0, 1, 1]),
        (["-dev", "RPC1,RPC0"], [1, 1, 1, 0, 0]),
        (["-dev", "RPC1"], [1] * 5),
        (["-sm", "none", "-mg", 1], [1] * 5),
    ],
    ids=str,
)
def test_layers_follow_the_shares_and_the_order_of_devices(lab, dense, options, ranks):
    workers = lab.workers(2)
    result = dense.recite(lab, workers, *options, "-v", used=[workers[rank] for rank in set(ranks)])
    assert layer_devices(result.log) == [f"RPC{rank}" for rank in ranks]


def test_workers_are_split_in_the_order_listed(lab, dense):
    workers = lab.workers(2)
    for listed in (workers, workers[::-1]):
        held = remote_buffers(dense.recite(lab, listed, "-ts", "4,1", "-v"))
        assert max(held, key=held.get) == f"RPC0[{listed[0].address}]", address_list(listed)


def test_fitting_keeps_within_the_workers_memory(lab, dense):
    workers = lab.workers(2, "-m", 24)
    # Each layer's cache takes 16 MiB, so neither worker has room for two.
    too_large = ["-c", 16384, "-ub", 16, "-fa", "on", "-v"]
    assert lab.attempt(workers, *dense.completion(*too_large, "-fit", "off")).status == 1
    result = dense.recite(lab, workers, *too_large, "-fit", "on", "-fitt", 1)
    assert set(layer_devices(result.log)) == {"CPU", "RPC0", "RPC1"}
