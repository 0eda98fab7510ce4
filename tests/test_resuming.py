"""Telling slow from dead, and going on after a cut. They mostly wait, so each test covers several cases."""

import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.faults import (
    DEADLINE,
    dropping,
    frozen,
    holdings,
    holds_at_most,
    naming,
    partitioned,
    reset,
)
from tests.support.lab import TCP
from tests.support.privileged import make_network, worker_on
from tests.support.sockets import HOST, Relay
from tests.support.stepper import Stepper
from tools.process import poll
from tools.programs import BUILD_DIR, run

SHM = {"CARAVAN_TRANSPORT": "shm"}
SHORT = {DEADLINE: 2}
PREAMBLE_BYTES = 28
BACK = r"caravan: the link to (.*) is back"


def for_each(function, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(lambda case: function(*case), cases))


def processes_of(worker):
    return [worker.process.pid, *worker.sessions()]


def connections(host):
    """A line for each: bytes unread, bytes unacknowledged, and the two addresses."""
    return run([*host.enter, "ss", "-Htn", "state", "established"]).stdout


def ask_for_the_recital(client, model):
    client.send("generate", 0, len(model.recital))


def test_a_freeze_of_three_seconds_is_survived(lab, dense):
    def check(env):
        workers = lab.workers(2, env=env)
        stalled, asleep = (Stepper(lab, workers, env=env) for _ in range(2))
        stalled.begin(dense, split="tensor")
        (session,) = workers[0].sessions()
        asleep.begin(dense)
        with frozen(workers[0].process.pid, session, asleep.process.pid):
            ask_for_the_recital(stalled, dense)
            ask_for_the_recital(asleep, dense)
            time.sleep(3)
            assert stalled.unread_count() <= 1
        assert stalled.answer() == asleep.answer() == dense.recital

    for_each(check, [[SHM], [TCP]])


def test_a_freeze_past_the_deadline_is_named_on_both_ends(lab, dense):
    def worker_freezes(env):
        workers = lab.workers(2, env=env)
        client = Stepper(lab, workers, env=env | SHORT).begin(dense, split="tensor")
        with frozen(*processes_of(workers[1])):
            start = time.monotonic()
            ask_for_the_recital(client, dense)
            assert client.leave() == (1, dense.recital[0])
            assert time.monotonic() - start > 1.5
            assert re.search(rf"{naming(workers[1])}: no contact for 2 s .*{DEADLINE}", client.process.log())
            workers[0].await_no_sessions()
        workers[1].await_no_sessions()

    def client_freezes(env):
        worker = lab.worker(env=env | SHORT)
        client = Stepper(lab, [worker], env=env).begin(dense)
        with frozen(client.process.pid):
            worker.await_no_sessions()
            assert re.search(r"the session of \S+ failed: no contact for 2 s", worker.log())
        client.process.await_log(rf"{naming(worker)}: it heard nothing from here for 2 s")
        ask_for_the_recital(client, dense)
        status, output = client.leave()
        assert (status > 0, output) == (True, dense.recital[0])

    checks = (worker_freezes, client_freezes)
    for_each(lambda check, env: check(env), [(check, env) for check in checks for env in (SHM, TCP)])


def test_a_graph_that_runs_past_the_deadline_is_not_a_death(lab):
    def check(env):
        mock = {"GGML_BACKEND_PATH": BUILD_DIR / "tests" / "libmock-gpu.so", "MOCK_GPU_GRAPH_MS": 4000}
        worker = lab.worker(device="Mock0", env=env | SHORT | mock)
        client = Stepper(lab, [worker], env=env | SHORT)
        start = time.monotonic()
        assert client.ask("sum_ones", "RPC0", 3) == "16"
        assert time.monotonic() - start > 4

    for_each(check, [[SHM], [TCP]])


@pytest.mark.parametrize("trouble", ["frozen", "cut"])
def test_an_interrupt_works_while_a_worker_is_waited_for(lab, dense, trouble):
    worker = lab.worker()
    relay = Relay(lab, worker)
    client = Stepper(lab, [relay], env=TCP | {DEADLINE: 5}).begin(dense)
    with frozen(*processes_of(worker)) if trouble == "frozen" else relay.cut(by_reset=True):
        ask_for_the_recital(client, dense)
        client.process.await_log(f"no contact with {relay.address} .*; waiting up to 5 s")
        client.process.popen.send_signal(signal.SIGINT)
        assert client.process.popen.wait(10) == -signal.SIGINT


def test_a_cut_of_five_seconds_with_resets_changes_no_token(lab, dense):
    def check(split):
        network = make_network(lab, 4)
        home, *hosts = network.hosts
        workers = [worker_on(lab, host, "--no-cache") for host in hosts]
        client = Stepper(lab, workers, prefix=home.enter).begin(dense, split=split)
        client.recite(dense)
        undisturbed = client.logits()
        pids = [client.process.pid, *(pid for worker in workers for pid in worker.sessions())]
        held = list(map(holdings, pids))

        client.restart()
        said = client.generate(20)
        # The cut must find a token under way.
        with frozen(*workers[1].sessions()):
            client.send("generate", 0, len(dense.recital) - 20)
            cut = lab.cleanup.enter_context(ExitStack())
            cut.enter_context(partitioned(network, network.hosts, network.hosts))
        reset(*network.hosts)
        time.sleep(5)
        assert client.unread_count() <= 1
        cut.close()
        assert said + client.answer() == dense.recital
        assert client.logits() == undisturbed
        assert set(re.findall(BACK, client.process.log())) == {worker.address for worker in workers}
        assert f"a peer on {hosts[1].address}" in re.findall(BACK, workers[0].log())
        assert poll(lambda: all(map(holds_at_most, pids, held))), (list(map(holdings, pids)), held)

    for_each(check, [["layer"], ["tensor"]])


def test_a_tunnel_that_closes_and_comes_back_during_a_load(lab, dense):
    relay = Relay(lab, lab.worker(), stall_bytes=100_000)
    client = Stepper(lab, [relay], env=TCP)
    client.send("load", 0, dense.path, "layer")
    assert poll(lambda: any(len(recording) > 100_000 for recording in relay.recordings))
    with relay.cut(by_reset=False):
        assert sum(map(len, relay.recordings)) < dense.path.stat().st_size / 2
        client.process.await_log("no contact with")
    client.answer()
    client.ask("open_context", 0, 256, 1)
    client.restart()
    client.recite(dense)
    assert re.search(BACK, client.process.log())


def test_a_connection_that_falls_silent_for_good_is_replaced(lab, dense):
    """As when a router forgets it."""
    network = make_network(lab, 2)
    home, host = network.hosts
    worker = worker_on(lab, host)
    client = Stepper(lab, [worker], prefix=home.enter, env={DEADLINE: 6}).begin(dense)
    port = re.search(rf"{home.address}:(\d+)", connections(home))[1]
    with dropping(network, f"tcp sport {port}", f"tcp dport {port}"):
        client.recite(dense)
    assert re.search(BACK, client.process.log())


def test_a_reset_that_goes_unheard_while_a_session_opens(lab):
    network = make_network(lab, 2)
    home, host = network.hosts
    worker = worker_on(lab, host)
    client = Stepper(lab, [worker], prefix=home.enter, env={DEADLINE: 9})
    with frozen(worker.process.pid):
        client.send("allocate", 0, "RPC0", 1)
        assert poll(lambda: re.search(r"^[1-9]\d* +0 ", connections(host), re.MULTILINE))
        assert poll(lambda: re.search(r"^0 +0 ", connections(home), re.MULTILINE))
        with partitioned(network, [home], [host]):
            reset(host)
    assert client.answer() == "granted"


def test_a_stranger_who_names_a_session_cannot_disturb_it(lab, dense):
    worker = lab.worker()
    relay = Relay(lab, worker)
    client = Stepper(lab, [relay], env=TCP).begin(dense)
    overheard = bytes(max(relay.recordings, key=len)[:4096])  # with the client's side of the handshake
    preamble = overheard[:PREAMBLE_BYTES]

    def intrude():
        for request in (overheard, preamble + b"nonsense", *[preamble] * 40):
            connection = lab.cleanup.enter_context(socket.create_connection((HOST, worker.port), timeout=30))
            connection.sendall(request)
            assert connection.recv(7) == preamble[:6] + b"\0", "it was not passed on to the session"

    intrude()
    said = client.generate(20)
    assert not re.search(BACK, client.process.log())
    with relay.cut(by_reset=True):
        intrude()
    assert said + client.generate(20) == dense.recital[:40]
    assert len(re.findall(BACK, worker.log())) == 1


def test_a_client_that_exits_is_not_waited_for(lab, dense):
    workers = lab.workers(2)
    assert Stepper(lab, workers, env=TCP).begin(dense).leave() == (0, "")
    for worker in workers:
        worker.await_no_sessions()
        assert "no contact" not in worker.log()


def test_a_killed_client_is_waited_for_until_the_deadline_or_the_next_run(lab):
    def check(worker, next_run):
        client = Stepper(lab, [worker], env=TCP)
        assert client.ask("allocate", 0, "RPC0", 400) == "granted"
        client.process.popen.kill()
        worker.process.await_log("no contact with")
        if next_run:
            assert Stepper(lab, [worker], env=TCP).ask("allocate", 0, "RPC0", 400) == "granted"
        else:
            worker.await_no_sessions()

    for_each(check, [(lab.worker("-m", 512, env=SHORT), False), (lab.worker("-m", 512), True)])


def test_a_worker_restarted_during_a_cut_is_named(lab, dense):
    worker = lab.worker()
    relay = Relay(lab, worker)
    client = Stepper(lab, [relay], env=TCP).begin(dense)
    with relay.cut(by_reset=True):
        worker.kill()
        worker.process.popen.wait()
        lab.worker("-p", worker.port)
    client.process.await_log(rf"{naming(relay)}: .* it has no such session; it stopped or crashed")


@pytest.mark.parametrize("value", ["0", "1.5", "soon"])
def test_a_bad_deadline_is_refused(lab, value):
    assert f"{DEADLINE} must be a whole number" in lab.caravan("worker", env={DEADLINE: value}).refusal()
    result = lab.attempt([lab.worker(env={DEADLINE: " 5\r"})], "llama-bench", env={DEADLINE: value})
    assert f"{DEADLINE} must be a whole number" in result.complaints[0]
