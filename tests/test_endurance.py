"""Many cycles, many shapes, a huge tensor and a slow link leave memory and descriptors level."""

import re
import time
from pathlib import Path

import pytest

from tests.support.faults import holdings, holds_at_most
from tests.support.lab import TCP
from tests.support.length import CYCLES, STEPS
from tests.support.privileged import make_network, worker_on
from tests.support.sanitizer import SANITIZED
from tests.support.stepper import Stepper
from tests.test_devices import MOCK_GPU
from tools.process import poll

QUIET = {"GGML_RPC_DEBUG": None}


# A sanitizer holds freed memory back, so there the point is only that the same steps are sound.
SLACK_KIB = float("inf") if SANITIZED else 1024


def memory_kib(pid, kind="RssAnon"):
    return int(re.search(rf"{kind}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def levels(pids):
    return [(pid, holdings(pid), memory_kib(pid)) for pid in pids]


def assert_level(before):
    for pid, counts, kib in before:
        assert poll(lambda pid=pid, counts=counts: holds_at_most(pid, counts), 5)
        # A client does not wait for a worker to release a buffer.
        assert poll(lambda pid=pid, kib=kib: memory_kib(pid) < kib + SLACK_KIB, 5), (memory_kib(pid), kib)


def use_a_context(client, model, batches):
    client.ask("open_context", 0, 1024, 1)
    for size in batches:
        client.ask("fill", 0, size)
    client.restart()
    assert client.generate(2) == model.recital[:2]
    client.ask("close_context", 0)


def test_cycles_of_connecting_loading_generating_and_leaving(lab, small):
    draft, limit_mib = small("draft"), 256
    worker = lab.worker("-m", limit_mib, device="Mock0", env=MOCK_GPU)
    for cycle in range(CYCLES):
        client = Stepper(lab, [worker], env=QUIET | TCP)
        client.ask("load", 0, draft.path, "layer")
        use_a_context(client, draft, [])
        assert client.free_mib() < limit_mib
        assert client.leave() == (0, "")
        assert "caravan:" not in client.process.log()
        if cycle == CYCLES // 4:
            worker.await_no_sessions()
            before = levels([worker.process.pid])
    worker.await_no_sessions()
    assert_level(before)
    assert Stepper(lab, [worker]).free_mib() == limit_mib
    assert "caravan:" not in worker.log()


@pytest.mark.heavy
def test_steps_of_changing_shapes_by_layer(lab, small):
    draft, workers, steps_a_context = small("draft"), lab.workers(2), 200
    client = Stepper(lab, workers, env=QUIET)
    client.ask("load", 0, draft.path, "layer")
    pids = [client.process.pid, *(pid for worker in workers for pid in worker.sessions())]
    assert len(pids) == 3
    rounds = STEPS // steps_a_context
    for number in range(rounds):
        use_a_context(client, draft, (1 + (number + step) % 5 for step in range(steps_a_context)))
        if number == rounds // 4:
            before = levels(pids)
    assert_level(before)
    client.ask("unload", 0)
    assert client.leave() == (0, "")
    assert not any("caravan:" in process.log() for process in (client.process, *workers))


@pytest.mark.skipif(SANITIZED, reason="the sanitizer's own memory would count against the bound")
def test_a_tensor_of_3_gib_is_never_copied_whole(lab):
    size_mib, worker = 3072, lab.worker("--no-cache")
    client = Stepper(lab, [worker], env=QUIET | TCP)
    assert client.ask("allocate", 0, "RPC0", size_mib) == "granted"
    ends = [client.process.pid, *worker.sessions()]
    before = [memory_kib(pid, "VmHWM") for pid in ends]
    assert client.ask("load_marks", 0) == str(size_mib // 64)
    grown = [(memory_kib(pid, "VmHWM") - kib) / 1024 for pid, kib in zip(ends, before, strict=True)]
    assert grown == [pytest.approx(0, abs=96), pytest.approx(size_mib, abs=96)]


def test_a_load_that_takes_longer_than_the_deadline_is_not_a_death(lab, small):
    network, model = make_network(lab, 2), small("dense", "f16")
    network.limit_rate(10)
    env = {"CARAVAN_DEADLINE": 2}
    client = Stepper(lab, [worker_on(lab, network.hosts[0], env=env)], env=env, prefix=network.hosts[1].enter)
    started = time.monotonic()
    client.begin(model)
    assert time.monotonic() - started > 4
    client.recite(model)
