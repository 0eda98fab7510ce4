"""One model on many workers, by layer and by tensor, and the routes between them."""

import re

import pytest

from tests.support.privileged import make_network, worker_on
from tests.support.stepper import Stepper
from tools.models import model as real_model
from tools.traffic import DEBUG, Traffic

SPLITS = ["layer", "tensor"]
RELAYED = "cannot reach each other"


def sent_to(worker, target):
    return Traffic(worker.log()).size("PEER_DATA", to=target)


def assert_direct(result, workers):
    assert RELAYED not in result.log
    assert not result.traffic.messages("PEER_DATA")
    assert sent_to(workers[0], "a peer") > 0


def recite_split(lab, model, workers, split, *arguments, **options):
    # With more workers than layers, some have none.
    used = workers if split == "tensor" or len(workers) <= model.shape.layers else workers[:1]
    return model.recite(lab, workers, "-sm", split, *arguments, used=used, **options)


@pytest.mark.parametrize("count", [2, 3, 4, 8])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", ["dense", "moe", "odd"])
def test_workers_pass_data_to_each_other(lab, small, transport, name, split, count):
    workers = lab.workers(count, env=DEBUG)
    result = recite_split(lab, small(name), workers, split)
    assert_direct(result, workers)
    assert bool(result.traffic.messages("SUM")) == (split == "tensor")


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.heavy
def test_large_sums_give_the_same_bits_on_either_link(lab, dense, count):
    workers, logits = lab.workers(count), []
    for link in ("shm", "tcp"):
        client = Stepper(lab, workers, env={"CARAVAN_TRANSPORT": link})
        client.begin(dense, split="tensor", cells=1024)
        client.ask("prompt", 0, "far " * 150)
        logits.append(client.logits())
    assert logits[0] == logits[1]
    whole = Stepper(lab, workers[:1]).begin(dense, cells=1024)
    whole.ask("prompt", 0, "far " * 150)
    assert logits[0] == pytest.approx(whole.logits(), abs=0.1 * max(map(abs, logits[0])))


def test_uneven_shares_of_each_tensor(lab, dense):
    dense.recite(lab, lab.workers(3), "-sm", "tensor", "-ts", "5,1,2")


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.heavy
def test_as_many_devices_as_the_scheduler_takes(lab, dense, split):
    # The client's CPU and BLAS are the other two.
    recite_split(lab, dense, lab.workers(2, device=",".join(["CPU"] * 7)), split)


@pytest.mark.parametrize(("workers", "devices"), [(3, 5), (2, 16)])
def test_more_devices_than_the_scheduler_takes_get_a_message(lab, dense, workers, devices):
    result = lab.attempt(lab.workers(workers, device=",".join(["CPU"] * devices)), *dense.completion())
    assert re.match(r"too many devices .* at most 16", result.refusal())


def test_more_workers_than_the_scheduler_takes_get_a_message(lab, dense):
    result = lab.caravan("run", "--rpc", lab.worker().address, "--local", 16, "--", *dense.completion())
    assert re.match(r"too many workers.* at most 16", result.refusal())


@pytest.mark.parametrize("count", [3, 4, 8])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.heavy
def test_jitter_on_every_link_causes_no_deadlock(lab, small, split, count):
    here, *hosts = make_network(lab, 1 + count, jitter_ms=2).hosts
    workers = [worker_on(lab, host, env=DEBUG) for host in hosts]
    assert_direct(recite_split(lab, small("odd"), workers, split, "-ub", 2, prefix=here.enter), workers)


def walled_workers(lab, count, blocked):
    """The client's host, and workers of which the (caller, callee) pairs cannot connect."""
    network = make_network(lab, 1 + count)
    here, *hosts = network.hosts
    for caller, callee in blocked:
        network.block_calls(hosts[caller], hosts[callee])
    return here, [worker_on(lab, host, env=DEBUG) for host in hosts]


@pytest.mark.parametrize("split", SPLITS)
def test_workers_that_cannot_reach_each_other_go_through_the_client(lab, dense, split):
    here, workers = walled_workers(lab, 3, [(0, 1), (1, 0)])
    result = recite_split(lab, dense, workers, split, prefix=here.enter)
    (pair,) = re.findall(rf"workers (\S+) and (\S+) {RELAYED} .* goes through this machine", result.log)
    assert set(pair) == {workers[0].address, workers[1].address}
    assert sent_to(workers[0], "the client") + sent_to(workers[1], "the client") > 0
    assert sent_to(workers[1], "a peer") + sent_to(workers[2], "a peer") > 0
    assert sent_to(workers[2], "the client") == 0


@pytest.mark.parametrize("blocked", [(0, 1), (1, 0)], ids=str)
def test_workers_link_directly_when_only_one_can_call(lab, dense, blocked):
    here, workers = walled_workers(lab, 2, [blocked])
    result = recite_split(lab, dense, workers, "tensor", prefix=here.enter)
    assert_direct(result, workers)
    assert f"{workers[blocked[1]].address} reaches {workers[blocked[0]].address}" in result.log


@pytest.mark.heavy
def test_a_tied_head_is_shared_out_as_the_model_is(lab):
    workers = lab.workers(2, env=DEBUG)
    command = ["llama-completion", "-m", real_model(), "-t", 1, "-c", 256, "-no-cnv", "--temp", 0, "-n", 8]
    result = lab.run(workers, *command, "-p", "one, two, three, four,", "-sm", "tensor", "-ts", "2,1")
    assert "four, five, six, seven" in result.output
    first, second = (Traffic(worker.log()).size("REPLY") for worker in workers)
    assert first / second == pytest.approx(2, rel=0.25)
