"""A client on A with workers on A and B, which one cable joins."""

import re
from contextlib import closing

import pytest

from tests.softroce.fabric import A, B
from tests.support.lab import TCP, Lab
from tests.support.stepper import Stepper
from tools.traffic import DEBUG, Traffic


def logits_by_split(lab, model, workers, **options):
    client, logits = Stepper(lab, workers, **A.options(**options)), {}
    for split in ("layer", "tensor"):
        client.begin(model, split=split)
        assert client.generate(2) == model.recital[:2]
        logits[split] = client.logits()
        client.end()
    assert client.leave() == (0, "")
    return logits, client.process.log()


def assert_links(log, near, far):
    assert set(re.findall(r"linked to (\S+) by (.*)", log)) == {
        (near.address, "shared memory"),
        (far.address, "rdma"),
    }
    assert set(re.findall(r" reaches \S+: (\w+)", log)) == {"rdma"}


@pytest.fixture(scope="module")
def over_tcp(tmp_path_factory, unused_fabric, dense):
    with closing(Lab(tmp_path_factory.mktemp("tcp"))) as lab:
        logits, log = logits_by_split(lab, dense, [A.worker(lab), B.worker(lab)], env=TCP)
    assert set(re.findall(r"(?:linked to \S+ by|reaches \S+:) (\w+)", log)) == {"tcp"}
    return logits


@pytest.mark.parametrize(
    ("apple", "near_address", "far_address"),
    [(False, A.office, B.cable), (True, "127.0.0.1", B.office)],
    ids=["rc", "uc"],
)
def test_same_logits_as_over_tcp(lab, dense, over_tcp, apple, near_address, far_address):
    near, far = A.worker(lab, at=near_address, apple=apple), B.worker(lab, at=far_address, apple=apple)
    logits, log = logits_by_split(lab, dense, [near, far], apple=apple)
    assert logits == over_tcp
    assert_links(log, near, far)
    kind = "Thunderbolt" if apple else "RoCE v2"
    for text in (log, near.log(), far.log()):
        assert re.search(rf"RDMA to \S+: {kind} on .*, encrypted\n", text)
    assert not Traffic(log).messages("PULL")


def test_same_logits_with_one_sided_loading(lab, dense, over_tcp):
    near, far = A.worker(lab, at=A.cable), B.worker(lab, "--trusted-fabric", env=DEBUG)
    logits, log = logits_by_split(lab, dense, [near, far], env={"CARAVAN_TRUSTED_FABRIC": 1})
    assert logits == over_tcp
    assert_links(log, near, far)
    assert "not encrypted, with one-sided READs" in log
    assert "encrypted: only one end has --trusted-fabric" in near.log()
    pulled = sum(map(int, re.findall(r"pulling (\d+) bytes", far.log())))
    assert pulled > 0.7 * dense.path.stat().st_size  # about half of it, twice
    assert Traffic(log).size("WRITE", to=far.address) < pulled / 20


def test_pulled_weights_of_no_mapped_file_are_stored(lab, dense):
    lab.env["CARAVAN_TRUSTED_FABRIC"] = 1
    worker = lab.worker("-H", B.office, **B.options())
    for pulls in (True, False):
        result = lab.run([worker], *dense.completion("--no-mmap", "--no-warmup", "-n", 4), **A.options())
        assert result.output.rstrip("\n") == dense.recital[:4]
        assert bool(result.traffic.messages("PULL")) == pulls
        worker.await_no_sessions()
