"""How workers are named, what happens when none answers there, and which link is chosen."""

import re
import time

import pytest

from tests.support.lab import TCP, assert_computed_on
from tests.support.privileged import make_network, worker_on
from tests.support.sockets import Listener, closed_address
from tools.traffic import DEBUG

# Well under any of the client's timeouts.
AT_ONCE_SECONDS = 4


def recite_on(lab, model, listed, **options):
    result = lab.caravan("run", "--rpc", listed, "--", *model.completion(), env=DEBUG | TCP, **options)
    model.assert_recited(result)
    return result


def refusal_of(lab, model, listed, **options):
    started = time.monotonic()
    refusal = lab.caravan("run", "--rpc", listed, "--", *model.completion(), **options).refusal()
    assert time.monotonic() - started < AT_ONCE_SECONDS
    return refusal


def test_ipv6(lab, dense):
    workers = [lab.worker("-H", "::1"), lab.worker("-H", "[::1]")]
    assert all(worker.address.startswith("[::1]:") for worker in workers)
    assert "tcp to ::1" in dense.recite(lab, workers, env=TCP).log


def test_a_host_name(lab, dense):
    name = f"localhost:{lab.worker().port}"
    assert recite_on(lab, dense, name).traffic.messages("RUN", to=name)


def test_the_default_port(lab, dense):
    # A host of its own, where that port is certain to be free.
    (host,) = make_network(lab, 1).hosts
    lab.start([lab.caravan_path, "worker", "-t", 1], prefix=host.enter).await_log(
        "listening on 127.0.0.1:50052"
    )
    assert recite_on(lab, dense, "127.0.0.1", prefix=host.enter).traffic.messages("RUN", to="127.0.0.1:50052")


@pytest.mark.parametrize("form", ["{}, {}", "{},{},", " {} ,  {} , "])
def test_spaces_and_a_trailing_comma(lab, dense, form):
    workers = lab.workers(2)
    assert_computed_on(workers, recite_on(lab, dense, form.format(*(w.address for w in workers))).log)


@pytest.mark.parametrize("second_name", ["127.0.0.1", "localhost"])
def test_a_worker_listed_twice(lab, dense, second_name):
    worker = lab.worker()
    refusal = refusal_of(lab, dense, f"{worker.address},{second_name}:{worker.port}")
    assert "listed twice" in refusal
    assert worker.address in refusal


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("127.0.0.1:70000", "127.0.0.1:70000: the port must be a whole number from 1 to 65535"),
        ("127.0.0.1:", "the port must be"),
        ("[::1:50052", "is not an address"),
        ("http://127.0.0.1:50052", "is not an address"),
    ],
)
def test_a_malformed_address(lab, dense, listed, message):
    assert message in refusal_of(lab, dense, listed)


def test_a_closed_port_stops_the_run_even_beside_a_live_worker(lab, dense):
    dead = closed_address(lab)
    refusal = refusal_of(lab, dense, f"{lab.worker().address},{dead}")
    assert refusal == f"worker {dead}: cannot connect (Connection refused)"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "it does not speak Caravan"),
        (b"", "is it a Caravan worker?"),
        (b"CRVN\xff\x00\x01", "it speaks Caravan protocol 255"),
    ],
    ids=["http", "hangs-up", "newer"],
)
def test_a_server_that_is_not_a_worker(lab, dense, answer, message):
    def serve(connection):
        connection.recv(4096)
        connection.sendall(answer)

    address = Listener(lab, serve).address
    refusal = refusal_of(lab, dense, address)
    assert refusal.startswith(f"worker {address}: ")
    assert message in refusal


def links_of(result):
    """How the client reaches each worker, and how they reach each other."""
    return re.findall(r"caravan: (?:linked to \S+ by|\S+ reaches \S+:) (shared memory|tcp)", result.log)


@pytest.mark.parametrize(
    ("setting", "link"), [("auto", "shared memory"), ("shm", "shared memory"), ("tcp", "tcp")]
)
def test_links_on_one_machine(lab, dense, setting, link):
    assert links_of(dense.recite(lab, lab.workers(2), env={"CARAVAN_TRANSPORT": setting})) == [link] * 3


def test_each_link_is_chosen_by_itself(lab, dense):
    links = links_of(dense.recite(lab, [lab.worker(), lab.worker(env=TCP)]))
    assert links == ["shared memory", "tcp", "tcp"]


def assert_shared_memory_is_refused(lab, model, worker, cause, **options):
    result = lab.attempt([worker], *model.completion(), env={"CARAVAN_TRANSPORT": "shm"}, **options)
    assert (result.status, result.output) == (1, "")
    assert result.complaints == [
        f"worker {worker.address}: CARAVAN_TRANSPORT asks for shared memory, but {cause}"
    ]


def test_insisting_on_shared_memory_fails_with_a_worker_that_insists_on_tcp(lab, dense):
    assert_shared_memory_is_refused(lab, dense, lab.worker(env=TCP), "it is set to use TCP only")


def test_insisting_on_shared_memory_fails_across_machines(lab, dense):
    here, there = make_network(lab, 2).hosts
    worker = worker_on(lab, there)
    assert_shared_memory_is_refused(lab, dense, worker, "it is not on this machine", prefix=here.enter)
    assert links_of(dense.recite(lab, [worker], prefix=here.enter)) == ["tcp"]
