"""How a worker greets stock llama.cpp clients, and what it lets them hold. fuzz/test_stock.c runs graphs."""

import re
import struct
from contextlib import closing

import pytest

from tests.support.sockets import exchange
from tests.support.stock import (
    ALLOCATE,
    COMPUTE,
    DEVICE_COUNT,
    HELLO,
    MEMORY,
    MIB,
    RELEASE,
    StockClient,
    request,
)
from tools.process import poll

MOST_SESSIONS = 16


@pytest.fixture
def connect(lab):
    return lambda worker: lab.cleanup.enter_context(closing(StockClient(worker)))


def version_of(worker):
    return re.search(r"stock clients: ggml-rpc ([\d.]+)", worker.log())[1]


def test_a_knock_is_refused_and_told_about(lab):
    worker = lab.worker()
    assert exchange(worker, request(HELLO, bytes(24)) + request(ALLOCATE, bytes(12))) == b""
    worker.process.await_log(r"refused 127.0.0.1:\d+: it is a stock llama.cpp client;.* --stock-clients")
    assert not worker.sessions()


@pytest.mark.parametrize(
    ("opening", "name"),
    [
        (request(HELLO), "ggml-rpc 3 or older"),
        (request(MEMORY), "the ggml-rpc that had no version"),
        (request(HELLO, bytes(32)), "a ggml-rpc later than 5"),
    ],
    ids=["old", "oldest", "later"],
)
def test_other_versions_are_refused_by_name(lab, opening, name):
    worker = lab.worker("--stock-clients")
    answer = exchange(worker, opening)
    if opening == request(HELLO):
        assert answer == struct.pack("<QBBB", 3, *map(int, version_of(worker).split(".")))
    worker.process.await_log(f"speaks {name}, and this worker speaks ggml-rpc {version_of(worker)}")
    assert not worker.sessions()


def test_a_client_that_dislikes_our_version(lab, connect):
    worker = lab.worker("--stock-clients")
    client = connect(worker)
    assert client.version == version_of(worker)
    client.close()
    worker.process.await_log(f"another version.* this worker speaks ggml-rpc {client.version}")
    assert not worker.sessions()


def test_the_memory_limit_covers_concurrent_clients(lab, connect):
    worker = lab.worker("--stock-clients", "-m", 512)
    first, second = connect(worker), connect(worker)
    buffer = first.allocate(400 * MIB)
    assert buffer and second.free_mib() == 112
    assert second.allocate(200 * MIB) == second.allocate(1 << 62) == 0
    first.ask(RELEASE, struct.pack("<Q", buffer))
    assert second.allocate(200 * MIB)
    second.close()
    assert poll(lambda: first.free_mib() == 512)
    first.close()
    worker.await_no_sessions()


def test_questions_on_new_connections_share_sessions(lab):
    worker = lab.worker("--stock-clients")
    sessions = set()
    for _ in range(20):
        with closing(StockClient(worker)) as client:
            assert client.ask(DEVICE_COUNT) == struct.pack("<I", 1)
            sessions.update(worker.sessions())
    assert len(sessions) < 10  # one, unless the machine is busy
    worker.await_no_sessions()


def test_an_oversized_request_is_refused_before_its_body(lab, connect):
    worker = lab.worker("--stock-clients")
    client = connect(worker)
    client.socket.sendall(struct.pack("<BQ", COMPUTE, 64 * MIB + 1))
    worker.process.await_log(
        f"failed: request {COMPUTE} has {64 * MIB + 1} bytes; it takes at most {64 * MIB}"
    )
    worker.await_no_sessions()


def test_stock_clients_leave_room_for_key_holders(lab, connect, dense):
    worker = lab.worker("--stock-clients")
    assert all(connect(worker).allocate(MIB) for _ in range(MOST_SESSIONS))
    with pytest.raises(ConnectionError):
        connect(worker).allocate(MIB)
    worker.process.await_log(f"already serves {MOST_SESSIONS} stock clients")
    dense.recite(lab, [worker])


def test_sessions_end_with_the_worker(lab, connect):
    worker = lab.worker("--stock-clients")
    client = connect(worker)
    assert client.allocate(MIB)
    worker.process.stop()
    assert client.socket.recv(1) == b""
