"""Fallbacks, losses, deaths and restarts, with a client on A and a worker on B."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.softroce import fabric
from tests.softroce.fabric import A, B
from tests.support.faults import DEADLINE
from tests.support.length import IDLE_SECONDS, RESTARTS
from tests.support.stepper import Stepper
from tools.process import poll
from tools.traffic import DEBUG, Traffic

QUIET = {"GGML_RPC_DEBUG": None}
SHORT = {DEADLINE: 4}
UP = r"caravan: RDMA to \S+: .*\n"


def connect(lab, worker, env=None, **options):
    client = Stepper(lab, [worker], **A.options(QUIET | (env or {}), **options))
    assert client.ask("allocate", 0, "RPC0", 1) == "granted"
    return client


def assert_echoes(client):
    assert client.ask("echo", 0, "caravan", 10_000) == "10000"


def last_words(client, *command):
    """What a client logs as a command ends it."""
    client.send(*command)
    assert client.leave() == (1, "")
    return client.process.log()


def locked_memory_limit(kib):
    return ["setpriv", "--bounding-set=-ipc_lock", "prlimit", f"--memlock={kib << 10}"]


def anonymous_kib(pid):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def cpu_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def keep_ledger(lab):
    """A confined session could not write in it."""
    lab.env |= {"APPLE_RULES_LEDGER": lab.folder / "ledger", "CARAVAN_SANDBOX": "off"}
    return lab.env["APPLE_RULES_LEDGER"]


def test_restarts_leave_nothing_behind(lab, unused_fabric):
    """Under Apple's rules, since there it is the program that must release everything."""
    ledger = keep_ledger(lab)
    lab.env["CARAVAN_TRANSPORT"] = "rdma"

    def visit(worker):
        client = connect(lab, worker, apple=True)
        assert_echoes(client)
        sizes = [anonymous_kib(pid) for pid in (worker.process.pid, *worker.sessions())]
        assert client.leave() == (0, "")
        assert re.fullmatch(f"load_backend: .*\n{UP}", client.process.log())
        worker.await_no_sessions()
        return sizes

    def assert_silent(worker, visits):
        assert re.fullmatch(rf"({UP}){{{visits}}}", worker.log().split("`caravan key set` here.\n")[1])

    for _ in range(RESTARTS):
        worker = B.worker(lab, apple=True)
        visit(worker)
        worker.process.stop()
        assert_silent(worker, 1)
    worker = B.worker(lab, apple=True)
    sizes = [visit(worker) for _ in range(max(RESTARTS, 7))]
    assert_silent(worker, len(sizes))
    print("anonymous KiB of the supervisor and the session:", sizes)
    # A session's size flips by 256 KiB from one visit to the next. A leak would raise every later one.
    for samples in zip(*sizes[1:], strict=True):
        assert min(samples[-3:]) < max(samples[:3]) + 128
    marks = ledger.read_text()
    assert marks.count("+") == marks.count("-") >= 2 * (RESTARTS + len(sizes))
    assert fabric.resources() == unused_fabric


def test_an_idle_session_sleeps_and_a_death_ends_it(lab, unused_fabric, dense):
    worker = B.worker(lab)
    client = connect(lab, worker)
    client.ask("load", 0, dense.path, "layer")
    client.ask("open_context", 0, 256, 1)
    client.restart()
    assert_echoes(client)
    assert fabric.resources() != unused_fabric
    pids = [client.process.pid, *worker.sessions()]
    seconds = max(IDLE_SECONDS, 4)  # from one heartbeat to the next

    def idle_share():
        before = list(map(cpu_seconds, pids))
        assert min(before) > 0
        time.sleep(seconds)
        share = max(cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)) / seconds
        print(f"the busier end, idle: {share:.3%} of a core")
        return share

    time.sleep(1)
    # The guest charges a process for any time that the host takes from it.
    assert any(idle_share() < 0.01 for _ in range(3))
    assert_echoes(client)
    worker.kill()
    assert re.search(rf"worker {worker.address}: .* it stopped", last_words(client, "echo", 0, "caravan", 10))


def test_a_session_ends_with_its_killed_client(lab):
    worker = B.worker(lab, env=SHORT)
    connect(lab, worker).process.popen.kill()
    worker.await_no_sessions()


@pytest.mark.parametrize("victim", ["client", "session"])
def test_a_signal_tears_down_in_order(lab, victim):
    ledger = keep_ledger(lab)
    worker = B.worker(lab, apple=True, env=SHORT if victim == "client" else None)
    client = connect(lab, worker, apple=True)
    assert ledger.read_text().count("+") == ledger.read_text().count("-") + 2
    os.kill(client.process.pid if victim == "client" else worker.sessions()[0], signal.SIGTERM)
    worker.await_no_sessions()
    if victim == "client":
        assert client.process.popen.wait(10) == -signal.SIGTERM
    assert poll(lambda: ledger.read_text().count("+") == ledger.read_text().count("-"), 10)


def test_a_frame_lost_within_a_tensor_is_sent_again(lab):
    client = connect(lab, B.worker(lab, apple=True, env={"APPLE_RULES_LOSE": 15}), apple=True)
    assert_echoes(client)
    assert re.search(r"is back, by rdma \(RDMA frame \d+ was lost", client.process.log())


@pytest.mark.parametrize(
    ("apple", "cause"),
    [(True, r"RDMA frame \d+ was lost"), (False, "the RDMA link broke: nothing is acknowledged")],
    ids=["uc", "rc"],
)
def test_a_link_whose_cable_fails_comes_back_over_tcp(lab, apple, cause):
    worker = B.worker(lab, apple=apple)
    client = connect(lab, worker, apple=apple)
    with fabric.dropping_everything():
        assert_echoes(client)
    assert "is back, by tcp" in client.process.log()
    assert re.search(cause, client.process.log() + worker.log())  # whichever notices first


def test_weights_that_can_no_longer_be_pulled_are_sent(lab, dense):
    lab.env["CARAVAN_TRUSTED_FABRIC"] = 1
    worker = B.worker(lab, env=DEBUG)

    def cut_a_load():
        """Returns the windows that were sent: none, if the last pull was over before the cut."""
        client = Stepper(lab, [worker], **A.options())
        client.send("load", 0, dense.path, "layer")
        client.process.await_log(": PULL, ")
        with fabric.dropping_everything():
            client.answer()
            client.ask("open_context", 0, 256, 1)
            client.restart()
        assert client.generate(4) == dense.recital[:4]
        assert client.leave() == (0, "")
        return Traffic(client.process.log()).messages("WINDOW")

    assert any(cut_a_load() for _ in range(5))


def test_the_next_pair_of_ports_is_tried(lab):
    """With both devices to choose from, the worker can also be reached without crossing the cable."""
    worker = B.worker(lab, at=B.cable, env={"GGML_RDMA_DEV": None})
    assert_echoes(connect(lab, worker))
    with fabric.dropping_everything():
        assert_echoes(connect(lab, worker))
    assert re.findall(r"RDMA to .* on (\w+)", worker.log()) == ["rxe1", "rxe0"]


@pytest.mark.parametrize("apple", [False, True], ids=["rc", "uc"])
def test_a_link_that_drops_everything_falls_back(lab, apple):
    worker = B.worker(lab, apple=apple)
    client = Stepper(lab, [worker], **A.options(apple=apple))
    with fabric.dropping_everything():
        start = time.monotonic()
        assert client.ask("allocate", 0, "RPC0", 1) == "granted"
        seconds = time.monotonic() - start
        assert_echoes(client)
    print(f"a session was started, and fell back, in {seconds:.1f} s")
    assert seconds < 5
    for log in (client.process.log(), worker.log()):
        assert re.search(r"TCP to \S+, not RDMA: here, \w+: test frames did not get through; \w+", log)


def test_insisting_on_rdma_fails_rather_than_falls_back(lab):
    worker = B.worker(lab)
    client = Stepper(lab, [worker], **A.options(QUIET | {"CARAVAN_TRANSPORT": "rdma"}))
    with fabric.dropping_everything():
        assert client.ask("allocate", 0, "RPC0", 1) == "refused"
    assert "CARAVAN_TRANSPORT asks for RDMA, but here, rxe0: test frames did not" in client.process.log()
    worker.process.await_log("CARAVAN_TRANSPORT there asks for RDMA")


def test_a_fallback_names_its_cause_on_both_ends(lab):
    worker = B.worker(lab)
    for options, cause in [
        ({"prefix": locked_memory_limit(512)}, "within RLIMIT_MEMLOCK, 512 KiB; raise it with `ulimit -l`"),
        ({"env": {"GGML_RDMA_DEV": "mlx5_9"}}, "there is no RDMA device 'mlx5_9'; correct GGML_RDMA_DEV"),
        ({"env": {"GGML_RDMA_GID": 7}}, "rxe0 has no usable GID 7; correct GGML_RDMA_GID"),
    ]:
        client = connect(lab, worker, **options)
        assert_echoes(client)
        assert re.search(f"not RDMA: here, .*{cause}", client.process.log())
        assert re.search(f"not RDMA: there, .*{cause}", worker.log())


def test_weights_load_where_little_memory_can_be_locked(lab, dense):
    """The ring takes 2 MiB. The client can expose only small tensors, and the worker pulls those in parts."""
    lab.env["CARAVAN_TRUSTED_FABRIC"] = 1
    worker = B.worker(lab, prefix=locked_memory_limit(2048 + 32))
    client = Stepper(lab, [worker], **A.options(prefix=locked_memory_limit(2048 + 96)))
    assert client.begin(dense).generate(2) == dense.recital[:2]
    log = client.process.log()
    assert log.count("some weights are sent, not pulled: cannot register a window within RLIMIT_MEMLOCK") == 1
    assert Traffic(log).messages("PULL")
    assert [device["mr"] for device in fabric.resources()] == [1, 1]  # the rings': no window stays open
