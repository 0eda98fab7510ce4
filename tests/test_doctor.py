"""`caravan doctor` gives each failure's cause and fix."""

import re

import pytest

from tests.support.faults import frozen
from tests.support.lab import address_list
from tests.support.lan import DISCOVERY, announced_worker, caravan_on, make_lan
from tests.support.privileged import make_network, private_mount, worker_on
from tests.support.sockets import Listener, closed_address
from tests.test_ggml_versions import other_ggml


def findings(result, kind):
    """Each line of that kind, joined with its fix."""
    lines = re.findall(rf"^{kind} +(.*)(?:\n +fix +(.*))?", result.output, re.MULTILINE)
    return [f"{finding} | {fix}" for finding, fix in lines]


def assert_problems(result, *patterns):
    problems = findings(result, "PROBLEM")
    assert (result.status, len(problems)) == (1 if patterns else 0, len(patterns)), result.output
    for problem, pattern in zip(problems, patterns, strict=True):
        assert re.search(pattern, problem), problem


def answering(lab, answer):
    return Listener(lab, lambda connection: connection.sendall(answer(connection.recv(4096)))).address


def stock_server(lab, hello_bytes, reply):
    """Hangs up on anything but its own version's hello, as llama.cpp's rpc-server does."""
    hello = b"\x0e" + hello_bytes.to_bytes(8, "little") + bytes(hello_bytes)
    return answering(
        lab, lambda request: len(reply).to_bytes(8, "little") + reply if request == hello else b""
    )


def test_a_healthy_cluster(lab):
    workers = lab.workers(2)
    result = lab.caravan("doctor", "--rpc", address_list(workers))
    assert_problems(result)
    assert f"{workers[0].address} holds our key, and offers CPU" in result.output
    assert f"{workers[0].address} to {workers[1].address}: shared memory" in result.output
    assert "listens on loopback only" in findings(result, "note")[0]


def test_what_is_at_each_address_is_named(lab):
    good, silent = lab.workers(2)
    lab.cleanup.enter_context(frozen(silent.process.pid))
    stranger = lab.worker(env={"CARAVAN_HOME": lab.folder / "elsewhere"})
    expected = {
        f"localhost:{good.port}": f"is the same worker as {good.address} . list it once",
        stranger.address: "it holds another key . .*caravan key set",
        closed_address(lab): "refuses connections.*no worker runs there.* . start `caravan worker -H 0.0.0.0",
        silent.address: "does not answer: a frozen.* . see what holds the port",
        answering(lab, lambda _: b"CRVN\xff\x00\x01"): "protocol 255.*update Caravan here . install the same",
        answering(lab, lambda _: b"CRVN\x00\x00\x01"): "protocol 0.*update Caravan on that machine",
        answering(lab, lambda _: b"HTTP/1.1 400 Bad Request\r\n"): "another program has the port.* . check",
        answering(lab, lambda _: b""): "it hangs up",
        stock_server(lab, 24, bytes([4, 0, 1]) + bytes(25)): r"rpc-server \(its protocol 4.0.1\).* . stop it",
        stock_server(lab, 0, bytes([3, 6, 0])): r"rpc-server \(its protocol 3.6.0\)",
    }
    result = lab.caravan("doctor", "--rpc", ",".join([good.address, *expected]))
    assert_problems(result, *(f"^{address}.*{pattern}" for address, pattern in expected.items()))


@pytest.mark.parametrize(
    ("name", "content", "mode", "pattern"),
    [
        ("key", None, 0o644, "chmod 600"),
        ("hosts", "box 1", 0o600, "hosts, line 1: 'box 1' is not an address"),
    ],
)
def test_this_machine_s_files_are_checked(lab, name, content, mode, pattern):
    key = lab.caravan("key", "show").output
    (lab.home / name).write_text(content or key)
    (lab.home / name).chmod(mode)
    assert_problems(lab.caravan("doctor"), pattern)


def test_firewalls_routes_and_a_worker_on_loopback(lab):
    network = make_network(lab, 4)
    here, shy, walled, rejecting = network.hosts
    lab.worker("-p", 50052, prefix=shy.enter)
    network.block_calls(here, walled)
    network.router.configure(f"ip route add prohibit {rejecting.address}/32")
    here.configure("ip route add throw 203.0.113.1/32")
    listed = f"{shy.address},{worker_on(lab, walled).address},{rejecting.address},203.0.113.1"
    assert_problems(
        caravan_on(lab, here, "doctor", "--rpc", listed),
        "listens on 127.0.0.1 only.* . start `caravan worker -H 0.0.0.0 -p 50052` there",
        r"a firewall drops TCP port (\d+).* . .*ufw allow \1/tcp",
        "a firewall rejects TCP port 50052, or no machine has that address",
        "this machine has no route",
    )
    notes = findings(caravan_on(lab, shy, "doctor"), "note")
    assert any(re.search("127.0.0.1:50052 listens on loopback only.*-H 0.0.0.0", note) for note in notes)


def test_blocked_multicast_a_blocked_port_and_a_neighbour(lab):
    here, there, next_door = make_lan(lab, 3)
    worker = announced_worker(lab, there)
    announced_worker(lab, next_door, env={"CARAVAN_HOME": lab.folder / "elsewhere"})
    result = caravan_on(lab, here, "doctor")
    assert_problems(result)
    assert f"if it is yours, `caravan key show | ssh {next_door.address} " in findings(result, "note")[0]

    def drop(host, traffic):
        chain = "chain in { type filter hook input priority 0; " + traffic + " drop; }"
        host.configure(f"nft 'table inet wall {{ {chain}; }}'")

    drop(there, f"tcp dport {worker.port}")
    assert_problems(caravan_on(lab, here, "doctor"), "it announces itself.*a firewall drops", "another key")
    drop(here, "udp dport 5353")
    result = lab.caravan("doctor", prefix=here.enter, env=DISCOVERY)
    assert_problems(result, r"no workers were found \(none announced itself\)")
    assert "allow UDP port 5353" in findings(result, "note")[0]


def test_links_between_workers_and_why_they_are_not_rdma(lab):
    network = make_network(lab, 4)
    here, *hosts = network.hosts
    a, b, c = (worker_on(lab, host) for host in hosts)
    for caller, callee in [(0, 1), (1, 0), (0, 2)]:
        network.block_calls(hosts[caller], hosts[callee])
    no_verbs = {"CARAVAN_VERBS_LIBRARY": "libnone.so"}
    result = lab.caravan("doctor", "--rpc", address_list([a, b, c]), prefix=here.enter, env=no_verbs)
    assert_problems(result, f"^{a.address} to {b.address}: .*nor the other way.* . let one of them connect")
    assert re.search(f"^{a.address} to {c.address}: .*serves both ways", findings(result, "note")[-1])
    assert re.search(f"{c.address} to {a.address}: tcp", result.output)
    assert "not RDMA: here, libnone.so cannot be loaded; install rdma-core" in result.output


def test_another_ggml_and_a_store_that_cannot_be_written_are_noted(lab):
    read_only = private_mount(lab.folder / "disk", "ro")
    env = other_ggml(lacks="q8_0")
    worker = lab.worker("--cache-dir", lab.folder / "disk", env=env, prefix=read_only)
    result = lab.caravan("doctor", "--rpc", worker.address)
    assert_problems(result)
    versions, _, store = findings(result, "note")
    assert re.search(r"another ggml .*it lacks: q8_0 . .*build Caravan there", versions)
    assert re.search("cannot write in .*disk.* . .*--cache-dir", store)


def test_a_transport_that_cannot_be_had(lab):
    worker = lab.worker(env={"CARAVAN_TRANSPORT": "tcp"})
    result = lab.caravan("doctor", "--rpc", worker.address, env={"CARAVAN_TRANSPORT": "rdma"})
    assert_problems(result, "CARAVAN_TRANSPORT asks for RDMA, but .* . unset CARAVAN_TRANSPORT")
