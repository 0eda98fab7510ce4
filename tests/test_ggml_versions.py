"""A ggml that is not the one Caravan was built for, and two ends whose ggml differs."""

import os
import re
from pathlib import Path

import pytest

from tests.support import sanitizer
from tests.support.stepper import Stepper
from tools.programs import BUILD_DIR
from tools.traffic import DEBUG

OTHER_BUILD = os.environ.get("OTHER_BUILD")


def other_ggml(**differences):
    return {
        "LD_PRELOAD": ":".join([*sanitizer.RUNTIME, "libother-ggml.so"]),
        "LD_LIBRARY_PATH": BUILD_DIR / "tests",
    } | {f"OTHER_GGML_{name.upper()}": value for name, value in differences.items()}


def test_a_ggml_that_was_replaced_is_refused_with_the_fix(lab, dense):
    env = other_ggml(version="0.99.0")
    for result in (
        lab.caravan("worker", "-p", 0, "-d", "CPU", env=env),
        lab.attempt([lab.worker()], *dense.completion(), env=env),
    ):
        assert "it is ggml 0.99.0, not " in result.refusal()
        assert "`make LLAMA_CPP=" in result.refusal()


def test_a_type_that_the_worker_lacks_is_refused_before_weights_move(lab, dense):
    worker = lab.worker(env=other_ggml(lacks="q8_0"))
    result = lab.attempt([worker], *dense.completion(), env=DEBUG)
    assert (result.status, result.output) == (1, "")
    assert f"worker {worker.address}: its ggml lacks the type q8_0: it has ggml " in result.log
    assert "use the same llama.cpp on both" in result.log
    assert not result.traffic.messages("OFFER", "PULL", "WRITE")


def test_an_op_that_the_worker_lacks_runs_on_the_client_and_is_named_once(lab, dense):
    worker = lab.worker(env=other_ggml(lacks="GLU"))
    result = dense.recite(lab, [worker])
    assert result.log.count(f"worker {worker.address} cannot run SWIGLU") == 1


@pytest.mark.skipif(not OTHER_BUILD, reason="OTHER_BUILD names no build of Caravan against another ggml")
@pytest.mark.parametrize("other_end", ["worker", "client"])
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_ends_built_against_two_real_versions_agree(lab, small, name, other_end):
    builds = {"worker": BUILD_DIR, "client": BUILD_DIR, other_end: Path(OTHER_BUILD).resolve()}
    versions = set()
    for build in builds.values():
        lab.caravan_path = build / "bin" / "caravan"
        versions.add(re.search(r"ggml [\d.]+", lab.caravan("--version").output)[0])
    assert len(versions) == 2
    lab.caravan_path = builds["worker"] / "bin" / "caravan"
    workers = lab.workers(2)
    lab.caravan_path = builds["client"] / "bin" / "caravan"
    client = Stepper(lab, workers, build=builds["client"])
    for split in ("layer", "tensor"):
        client.begin(small(name), split=split).recite(small(name))
        client.end()
    assert client.leave() == (0, "")
