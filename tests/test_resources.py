"""What a worker holds, what it refuses to hold, and what it gives back."""

import os
import re
import time
from pathlib import Path

import pytest

from bench.memory import peak_pss_mib, requested_mib
from tests.support.lab import TCP
from tests.support.length import IDLE_SECONDS
from tests.support.privileged import memory_limit
from tests.support.sanitizer import SANITIZED
from tests.support.stepper import Stepper
from tools.models import model as named_model
from tools.process import poll
from tools.programs import llvmpipe_environment

LIMIT_MIB = 512


@pytest.fixture(params=["CPU", "Vulkan0"])
def worker(request, lab):
    return lab.worker("-m", LIMIT_MIB, device=request.param, env=llvmpipe_environment())


def has_gpu_open(pid):
    return "libvulkan_lvp" in Path(f"/proc/{pid}/maps").read_text()


def assert_holds_a_model(worker, client):
    assert client.free_mib() < LIMIT_MIB
    assert [has_gpu_open(pid) for pid in worker.sessions()] == ["Vulkan0" in worker.log()]


def assert_holds_nothing(lab, worker):
    worker.await_no_sessions()
    assert not has_gpu_open(worker.process.pid)
    assert Stepper(lab, [worker]).free_mib() == LIMIT_MIB


def test_a_killed_client_leaves_nothing_behind(lab, transport, worker, small):
    draft = small("draft")
    client = Stepper(lab, [worker]).begin(draft)
    assert_holds_a_model(worker, client)
    client.send("generate", 0, 200)
    client.process.popen.kill()
    client.process.popen.wait()
    Stepper(lab, [worker]).free_mib()  # over TCP the session waits for its client, until the next one comes
    assert_holds_nothing(lab, worker)
    draft.recite(lab, [worker], "-fit", "off")


def test_a_client_that_frees_its_model_leaves_nothing_behind_and_can_load_again(lab, worker, small):
    draft = small("draft")
    client = Stepper(lab, [worker]).begin(draft)
    assert_holds_a_model(worker, client)
    client.end()
    assert_holds_nothing(lab, worker)
    client.begin(draft).recite(draft)


@pytest.mark.parametrize("split", ["layer", "tensor"])
def test_workers_link_up_again_for_a_later_load(lab, dense, split):
    workers = lab.workers(3)
    client = Stepper(lab, workers).begin(dense, split=split)
    client.end()
    for worker in workers:
        worker.await_no_sessions()
    client.begin(dense, split=split).recite(dense)


def test_listing_devices_leaves_nothing_behind(lab, worker):
    listing = lab.attempt([worker], "llama-completion", "--list-devices").output
    assert re.search(rf"RPC0: {worker.address} .*\({LIMIT_MIB} MiB, {LIMIT_MIB} MiB free\)", listing)
    assert_holds_nothing(lab, worker)


def test_a_client_that_only_asked_about_a_device_holds_no_session(lab, worker):
    client = Stepper(lab, [worker])
    assert client.free_mib() == LIMIT_MIB
    assert_holds_nothing(lab, worker)
    assert client.leave() == (0, "")


def test_the_port_is_free_at_once_after_a_restart(lab, dense):
    worker = lab.worker()
    Stepper(lab, [worker], env=TCP).begin(dense)
    worker.process.popen.kill()
    worker.process.popen.wait()
    dense.recite(lab, [lab.worker("-p", worker.port)], env=TCP)


@pytest.mark.parametrize("clients", [1, 2])
@pytest.mark.parametrize("limit", ["flag", "cgroup"])
def test_a_memory_limit_grants_400_mib_and_then_refuses_200(lab, limit, clients):
    # A control group also counts the worker's own memory, and what it keeps in reserve.
    worker = lab.worker("-m", LIMIT_MIB) if limit == "flag" else lab.worker(prefix=memory_limit(lab, 600))
    first = Stepper(lab, [worker])
    second = Stepper(lab, [worker]) if clients == 2 else first
    for client in (first, second):
        client.free_mib()
    before = second.free_mib()
    assert before == LIMIT_MIB if limit == "flag" else 400 < before < 600
    left = pytest.approx(before - 400, abs=0 if limit == "flag" else 16)

    assert first.ask("allocate", 0, "RPC0", 400) == "granted"
    assert second.free_mib() == left
    assert first.ask("echo", 0, "touched", 1) == "1"
    assert second.free_mib() == left
    assert second.ask("allocate", 1, "RPC0", 200) == "refused"
    second.process.await_log(
        rf"worker {worker.address}: cannot allocate 200 MiB on RPC0, which has \d+ MiB free"
    )

    first.ask("release", 0)
    assert poll(lambda: second.free_mib() > 200)
    assert second.ask("allocate", 1, "RPC0", 200) == "granted"
    assert second.ask("echo", 1, "touched", 1) == "1"


@pytest.mark.undisturbed
def test_free_memory_is_what_the_machine_has_available(lab):
    free_mib = Stepper(lab, [lab.worker()]).free_mib()
    memory = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    assert 0 < free_mib < int(memory["MemTotal"]) / 1024
    # Other programs come and go between the two readings.
    assert free_mib < int(memory["MemAvailable"]) / 1024 + 512


@pytest.mark.skipif(SANITIZED, reason="the sanitizer's own memory would count against the bound")
def test_a_worker_holds_at_most_64_mib_more_than_the_buffers_of_the_1b_model(lab):
    worker = lab.worker("-t", 2)
    workload = [
        "-m",
        named_model("1b-q4_k_m"),
        "-p",
        512,
        "-n",
        4,
        "-fa",
        1,
        "-r",
        1,
        "-t",
        1,
        "--no-warmup",
        "-v",
    ]
    with peak_pss_mib([worker.process.pid]) as peak:
        asked = requested_mib(lab.run([worker], "llama-bench", *workload, env=TCP).log)
    assert 750 < peak.result() <= asked + 64


def busy_seconds(pids):
    ticks = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in pids)
    return sum(int(user) + int(system) for user, system in ticks) / os.sysconf("SC_CLK_TCK")


@pytest.mark.undisturbed
def test_a_loaded_model_idles_on_under_one_percent_of_a_core(lab, dense, transport):
    workers = lab.workers(2, "-t", 2)
    client = Stepper(lab, workers).begin(dense, split="tensor")
    said = client.generate(8)
    machines = [[client.process.pid], *([worker.process.pid, *worker.sessions()] for worker in workers)]
    before = list(map(busy_seconds, machines))
    time.sleep(IDLE_SECONDS)
    for pids, earlier in zip(machines, before, strict=True):
        assert busy_seconds(pids) - earlier < 0.01 * IDLE_SECONDS
    assert said + client.generate(8) == dense.recital[:16]
