"""Workers and clients that die, freeze or talk nonsense."""

import os
import re
import signal
import socket
import time

import pytest

from tests.support.faults import freeze, frozen, holdings, naming
from tests.support.lab import RUN_SECONDS, TCP, assert_computed_on
from tests.support.sockets import HOST, Relay, exchange
from tests.support.stepper import Stepper
from tools.process import poll
from tools.traffic import DEBUG, Traffic

# Letters without end, each of them one token.
ENDLESS = ["-n", -1, "--context-shift", "--ignore-eos", "--grammar", "root ::= [a-z ,]+"]


def start_generating(lab, workers, model, *options):
    """Returns the client, once it is past the recital, and the file that its text goes to."""
    path = lab.folder / "text"
    with path.open("wb") as text:
        client = lab.start_client(workers, *model.completion(*ENDLESS, *options), stdout=text)
    client.await_value(lambda _: path.stat().st_size > len(model.recital), "did not generate")
    assert_computed_on(workers, client.log())
    return client, path


def assert_as_if_undisturbed(lab, workers, model, path, *options):
    text = path.read_text().rstrip("\n")
    assert text.startswith(model.recital)
    assert text == lab.run(workers, *model.completion(*ENDLESS, *options, "-n", len(text))).output.rstrip(
        "\n"
    )


@pytest.mark.undisturbed
@pytest.mark.parametrize("split", ["layer", "tensor"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_killed_mid_generation_is_named_and_no_token_is_wrong(lab, dense, transport, split, victim):
    workers = lab.workers(2)
    client, path = start_generating(lab, workers, dense, "-sm", split)
    workers[victim].kill()
    killed = time.monotonic()
    client.await_log(naming(workers[victim]))
    assert time.monotonic() - killed < 1
    assert client.popen.wait(RUN_SECONDS) == 1
    workers[1 - victim].await_no_sessions()

    workers[victim] = lab.worker()
    assert_as_if_undisturbed(lab, workers, dense, path, "-sm", split)


@pytest.mark.parametrize("part", ["supervisor", "session"])
def test_a_worker_that_dies_between_tokens_yields_no_further_logits(lab, dense, part):
    workers = lab.workers(2)
    client = Stepper(lab, workers).begin(dense)
    os.kill(workers[0].process.pid if part == "supervisor" else workers[0].sessions()[0], signal.SIGKILL)
    client.process.await_log(naming(workers[0]))
    client.send("generate", 0, 10)
    status, output = client.leave()
    assert status > 0
    # That token's logits had arrived before.
    assert output == dense.recital[0]


def test_a_worker_outlives_its_session(lab, dense):
    worker = lab.worker()
    Stepper(lab, [worker]).begin(dense)
    os.kill(*worker.sessions(), signal.SIGKILL)
    worker.process.await_log("ended on signal 9")
    dense.recite(lab, [worker])


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_worker_killed_during_a_sum_is_named_on_every_side(lab, dense, transport, count):
    workers = lab.workers(count, env=DEBUG)
    *survivors, victim = workers
    client = Stepper(lab, workers).begin(dense, split="tensor")

    def parts_sent():
        return sum(len(Traffic(worker.log()).messages("PEER_DATA")) for worker in survivors)

    before = parts_sent()
    try:
        freeze(*victim.sessions())
        client.send("generate", 0, 10)
        assert poll(lambda: parts_sent() > before)
    finally:
        victim.kill()
    assert client.leave() == (1, dense.recital[0])
    assert re.search(naming(victim), client.process.log())
    for worker in survivors:
        worker.process.await_log(naming(victim))
        worker.await_no_sessions()


@pytest.mark.parametrize("split", ["layer", "tensor"])
@pytest.mark.parametrize(
    ("limit_mib", "options"),
    [(1, []), (4, ["-c", 16384]), (6, ["-c", 1024, "-ub", 1024])],
    ids=["weights", "cache", "compute"],
)
def test_a_refused_allocation_is_named_on_both_sides(lab, dense, split, limit_mib, options):
    roomy, cramped = lab.worker(), lab.worker("-m", limit_mib)
    command = dense.completion("-sm", split, "-ts", "1,1", "-fit", "off", *options)
    result = lab.attempt([roomy, cramped], *command)
    assert re.search(rf"{naming(cramped)}: cannot allocate \d+ MiB on RPC1", result.log)
    assert (result.status, result.output) == (1, ""), result.log[-1000:]
    cramped.process.await_log(r"refused \S+ \d+ MiB on CPU")
    dense.recite(lab, [roomy])


@pytest.mark.undisturbed
@pytest.mark.parametrize("first_is", ["generating", "frozen"])
def test_a_second_client_is_answered_while_the_first_is_busy(lab, dense, transport, first_is):
    workers = lab.workers(2)
    first, path = start_generating(lab, workers, dense)
    if first_is == "frozen":
        freeze(first.pid)
    second = Stepper(lab, workers)
    asked = time.monotonic()
    assert second.free_mib() > 0
    assert time.monotonic() - asked < 1
    assert len(workers[0].sessions()) == 2
    second.begin(dense).recite(dense)
    length = path.stat().st_size
    first.popen.send_signal(signal.SIGCONT)
    assert poll(lambda: path.stat().st_size > length + 16)
    first.stop()
    assert_as_if_undisturbed(lab, workers, dense, path)


def test_an_interrupt_ends_a_generation_and_its_sessions(lab, dense):
    workers = lab.workers(2)
    client, _ = start_generating(lab, workers, dense)
    # The interrupt must land in our wait: in llama.cpp's logger, its own handler would deadlock.
    (session,) = workers[1].sessions()
    with frozen(session):

        def is_stuck():
            before = client.log()
            time.sleep(0.3)
            return client.log() == before and "caravan: waiting for" in before.rpartition(": READ, ")[2]

        assert poll(is_stuck)
        client.popen.send_signal(signal.SIGINT)
        assert client.popen.wait(10) in (130, -signal.SIGINT)
    for worker in workers:
        worker.await_no_sessions()


def test_probes_and_an_http_request_leave_no_descriptors_or_threads_behind(lab, dense):
    worker = lab.worker()
    before = holdings(worker.process.pid)
    for _ in range(1000):
        socket.create_connection((HOST, worker.port), timeout=30).close()
    assert exchange(worker, f"GET /health HTTP/1.1\r\nHost: {worker.address}\r\n\r\n".encode()) == b""
    dense.recite(lab, [worker])
    assert poll(lambda: holdings(worker.process.pid) == before), (holdings(worker.process.pid), before)
    assert len(worker.log().splitlines()) < 20


def test_connections_that_stay_silent_do_not_keep_a_client_out(lab, dense):
    worker = lab.worker()
    for _ in range(300):
        lab.cleanup.enter_context(socket.create_connection((HOST, worker.port), timeout=30))
    dense.recite(lab, [worker])


def test_a_relay_that_passes_one_byte_at_a_time(lab, small):
    draft = small("draft", "q4_0")
    relay = Relay(lab, lab.worker(), piece_bytes=1)
    draft.recite(lab, [relay], env=TCP)
    assert sum(map(len, relay.recordings)) > draft.path.stat().st_size / 2
