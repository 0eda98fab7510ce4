"""RDMA: what a machine without it does, and one boot of the guest in which softroce/guest_*.py run."""

import re
import sys

import pytest

from tests.softroce import machine
from tests.support.length import IS_FULL
from tests.support.privileged import unavailable
from tests.support.sanitizer import SANITIZED
from tests.support.stepper import Stepper

GUEST_SECONDS = 900
NO_LIBRARY = {"CARAVAN_VERBS_LIBRARY": "libnothing.so"}
INSIST = {"CARAVAN_TRANSPORT": "rdma"}


@pytest.mark.emulated
@pytest.mark.skipif(SANITIZED, reason="too slow under emulation; the plain build runs it")
def test_on_soft_roce(dense, tmp_path):
    if reason := machine.obstacle():
        unavailable(reason)
    tests = sorted((machine.ROOT / "tests" / "softroce").glob("guest_*.py"))
    pytest_there = [sys.executable, "-m", "pytest", "-v", "-rP", "-p", "no:cacheprovider", "--color=no"]
    console = tmp_path / "console"
    with console.open("wb") as file:
        settings = [f"DENSE_MODEL={dense.path}", f"ENDURANCE={IS_FULL:d}"]
        status = machine.execute([*settings, *pytest_there, *tests], GUEST_SECONDS, file)
    report = console.read_text(errors="replace")
    print(report)
    assert status == 0
    assert re.search(r"= \d+ passed in ", report)


def test_without_the_library_a_link_stays_on_tcp(lab):
    worker = lab.worker(env={"CARAVAN_TRANSPORT": "tcp"})
    client = Stepper(lab, [worker], env=NO_LIBRARY)
    assert client.ask("allocate", 0, "RPC0", 1) == "granted"
    assert "not RDMA: here, libnothing.so cannot be loaded; install rdma-core" in client.process.log()
    assert f"linked to {worker.address} by tcp" in client.process.log()
    assert "RDMA" not in worker.log()


@pytest.mark.parametrize(
    ("worker_env", "client_env", "cause"),
    [
        (
            {},
            INSIST | NO_LIBRARY,
            "CARAVAN_TRANSPORT asks for RDMA, but here, libnothing.so cannot be loaded",
        ),
        (
            INSIST,
            {"GGML_RPC_NO_RDMA": 1},
            "CARAVAN_TRANSPORT there asks for RDMA, but here, GGML_RPC_NO_RDMA",
        ),
        (INSIST, {"CARAVAN_TRANSPORT": "tcp"}, "there asks for RDMA, but here, CARAVAN_TRANSPORT is tcp"),
    ],
)
def test_either_end_can_insist_on_rdma(lab, dense, worker_env, client_env, cause):
    worker = lab.worker(env=worker_env)
    result = lab.attempt([worker], *dense.completion(), env=client_env)
    assert 0 < result.status < 128
    assert cause in result.complaints[0]
    worker.process.await_log("refused 127.0.0.1: CARAVAN_TRANSPORT.* asks for RDMA")


def test_trust_reaches_the_program_and_is_shown_by_the_worker(lab):
    worker = lab.worker("--trusted-fabric")
    assert "trusted fabric" in worker.log()
    command = ["printenv", "CARAVAN_TRUSTED_FABRIC"]
    assert lab.caravan("run", "--trusted-fabric", "--rpc", worker.address, "--", *command).output == "1\n"
    assert "CARAVAN_TRUSTED_FABRIC" in lab.caravan("worker", env={"CARAVAN_TRUSTED_FABRIC": "yes"}).refusal()
