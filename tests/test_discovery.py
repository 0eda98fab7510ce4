"""Finding workers with no address typed: mDNS, the hosts file, and what a worker says at its start."""

import json
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.faults import frozen
from tests.support.lab import address_list, assert_computed_on
from tests.support.lan import (
    DISCOVERY,
    add_segment,
    announced_worker,
    caravan_on,
    make_lan,
    workers_seen_from,
)
from tests.support.privileged import make_network
from tests.support.sockets import closed_address
from tools.process import child_pids, poll
from tools.traffic import DEBUG

# Prints what another implementation of mDNS learns of the first worker, and then whether it says goodbye.
OBSERVER = """
import json, queue, zeroconf
events, mdns, kind = queue.Queue(), zeroconf.Zeroconf(), "_caravan._tcp.local."
zeroconf.ServiceBrowser(mdns, kind, [lambda name, **_: events.put(name)])
info = mdns.get_service_info(kind, events.get(), 20000)
print(json.dumps([info.name, info.server, info.parsed_addresses(), info.port, info.text.hex()]), flush=True)
while mdns.cache.get_by_details(kind, 12, 1):
    events.get()
print("goodbye", flush=True)
"""


def named(name):
    """The prefix that gives a command a host name of its own."""
    return ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name]


def addresses_seen_from(lab, host):
    return [worker["address"] for worker in workers_seen_from(lab, host) if "error" not in worker]


def save_hosts(lab, content):
    lab.home.mkdir(exist_ok=True)
    (lab.home / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())


def workers_of_a_run(lab):
    result = lab.caravan("run", "--", "sh", "-c", 'printf %s "$CARAVAN_RPC"')
    assert result.status == 0, result.log
    return result


def confined_browser(process):
    """The child that reads answers, if one is running under seccomp."""
    for child in child_pids(process.pid):
        with suppress(FileNotFoundError, ProcessLookupError):
            facts = Path(f"/proc/{child}/status").read_text()
            if re.search(r"(?s)caravan-mdns.*NoNewPrivs:\s*1\nSeccomp:\s*2", facts):
                return child
    return None


def test_the_process_that_reads_answers_is_confined_and_misses_none_for_being_held_up(lab):
    here, there = make_lan(lab, 2)
    worker = announced_worker(lab, there)
    status = lab.start([lab.caravan_path, "status", "--watch", "--json"], prefix=here.enter, env=DISCOVERY)
    browser = poll(lambda: confined_browser(status))
    assert browser
    with frozen(browser):
        time.sleep(1)
    assert worker.address in status.await_log(r".*\n")[0]


def test_three_workers_are_found_and_a_stranger_is_named_until_it_gets_the_key(lab, dense):
    here, *others, next_door = make_lan(lab, 5)
    workers = [announced_worker(lab, host, "-p", 50052) for host in others]
    elsewhere = {"CARAVAN_HOME": lab.folder / "it's else where"}
    stranger = announced_worker(lab, next_door, env=elsewhere, prefix=named("zoo"))
    result = caravan_on(lab, here, "run", "--", *dense.completion(), env=DEBUG)
    dense.assert_recited(result)
    assert_computed_on(workers, result.log)
    assert f"using {address_list(workers)}" in result.complaints
    assert re.search(rf"not using {stranger.address} \(zoo-\w+\): refused our key", result.log)

    # The line that the stranger printed, with an ssh that stays on this machine.
    line = re.search(r"caravan key show \| ssh .*", stranger.log())[0]
    stand_ins = f'caravan() {{ "{lab.caravan_path}" "$@"; }}; ssh() {{ shift; env -i sh -c "$*"; }}'
    assert lab.execute(["sh", "-c", f"{stand_ins}; {line}"]).status == 0
    assert stranger.address in addresses_seen_from(lab, here)


def test_each_worker_counts_once_and_keeps_its_place(lab):
    network = make_network(lab, 4)
    here, *others = add_segment(network)
    add_segment(network, 1)
    names = ["cat", "ant", "bee"]
    cat, ant, bee = (
        announced_worker(lab, host, "-p", 50052, prefix=named(name))
        for host, name in zip(others, names, strict=True)
    )

    def hosts_seen():
        return [(worker["host"], worker["found_by"]) for worker in workers_seen_from(lab, here)]

    by_name = [(name, "mDNS") for name in sorted(names)]
    assert hosts_seen() == by_name
    ant.process.stop()
    announced_worker(lab, others[1], "-p", 50053, prefix=named("ant"))
    assert hosts_seen() == by_name
    save_hosts(lab, f"{network.hosts[1].address}\n{cat.address}\n{bee.address}\n{bee.address}\n")
    assert hosts_seen() == [("cat", "hosts file"), ("bee", "hosts file"), ("ant", "mDNS")]


def test_workers_on_this_machine_are_found_announced_or_not(lab):
    (here,) = make_lan(lab, 1)
    plain = lab.worker("-p", 50052, prefix=here.enter, env=DISCOVERY)
    assert "Only this machine can use it" in plain.log()
    assert plain.sessions() == [], "nothing should be announcing it"
    beyond = announced_worker(lab, here, "-p", 50053)
    first, second = addresses_seen_from(lab, here)
    assert (first, second.endswith(f":{beyond.port}")) == (plain.address, True)


def test_announcing_and_looking_can_be_turned_off(lab):
    here, there = make_lan(lab, 2)
    off = {"CARAVAN_DISCOVERY": "off"}
    for quiet in (announced_worker(lab, there, "--no-announce"), announced_worker(lab, there, env=off)):
        assert re.search(rf"caravan serve MODEL.gguf --rpc [\d.]+:{quiet.port}\n", quiet.log())
    loud = announced_worker(lab, there)
    assert addresses_seen_from(lab, here) == [loud.address]
    assert "CARAVAN_DISCOVERY is off" in caravan_on(lab, here, "run", "--", "true", env=off).refusal()
    mistyped = caravan_on(lab, here, "run", "--", "true", env={"CARAVAN_DISCOVERY": "no"})
    assert "it must be one of: on, off" in mistyped.refusal()


def test_an_announcement_is_standard_and_holds_only_a_name_and_the_address_listened_on(lab):
    here, there = make_lan(lab, 2)
    there.configure("ip address add 198.51.100.200/24 dev lan0")
    worker = announced_worker(lab, there, "-H", there.address, prefix=named("box1.example"))
    observer = lab.start([sys.executable, "-c", OBSERVER], prefix=here.enter)
    name, server, *rest = json.loads(observer.await_log(r"\[.*\]")[0])
    assert re.fullmatch(r"box1-[0-9a-f]{8}\.local\.", server)
    assert name == server.replace(".local.", "._caravan._tcp.local.")
    assert rest == [[there.address], worker.port, "00"]
    worker.process.stop()
    observer.await_log("goodbye")


def test_the_announcement_follows_a_late_interface_and_outlives_its_process(lab):
    network = make_network(lab, 2)
    network.hosts[1].configure("ip link set eth0 down")
    worker = announced_worker(lab, network.hosts[1])
    assert "not announced by mDNS: none of its interfaces carries multicast" in worker.log()
    here, there = add_segment(network)
    worker.process.await_log("now announced")
    (announcer,) = worker.sessions()
    os.kill(announcer, signal.SIGKILL)
    assert poll(lambda: addresses_seen_from(lab, here)) == [f"{there.address}:{worker.port}"]


def test_discovery_over_ipv6(lab):
    hosts = make_lan(lab, 2)
    for number, host in enumerate(hosts, 1):
        host.configure("ip -4 address flush dev lan0", f"ip address add 2001:db8::{number}/64 dev lan0 nodad")
    worker = announced_worker(lab, hosts[1], "-H", "::")
    assert poll(lambda: addresses_seen_from(lab, hosts[0])) == [f"[2001:db8::2]:{worker.port}"]


def test_the_hosts_file_serves_a_model_and_its_dead_workers_are_named(lab, dense):
    workers, dead = lab.workers(2), closed_address(lab)
    save_hosts(lab, f"{workers[0].address}\n{dead}\n{workers[1].address}\nlocalhost:{workers[0].port}\n")
    result = lab.caravan("run", "--", *dense.completion(), env=DEBUG)
    dense.assert_recited(result)
    assert_computed_on(workers, result.log)
    assert f"not using {dead}: cannot connect (Connection refused)" in result.complaints
    save_hosts(lab, dead)
    result = lab.caravan("run", "--", *dense.completion())
    assert (result.status, result.output) == (2, "")
    assert result.complaints[-1] == "none of the workers can be used; `caravan doctor` says why"


def test_the_hosts_file_is_read_as_people_save_it(lab):
    workers = lab.workers(2)
    forms = [
        "{}\n{}",
        "{}\r\n{}\r\n",
        "{}\r{}\r",
        "\ufeff{}\r\n{}\r\n",
        "\n\n  {}\t\n \n\t{}  \n\n",
        "\ufeff# the büro\r\n{}  # box1:1\r\n#127.0.0.1:1\r\n{}#box2",
        "{}\u00a0\n\u200b{}\n",
        "{}, {},\n",
    ]
    for form in forms:
        save_hosts(lab, form.format(*(worker.address for worker in workers)))
        result = workers_of_a_run(lab)
        assert (result.output, len(result.complaints)) == (address_list(workers), 1), form


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# two\r\n\r\n127.0.0.1 box1\r\n", "hosts, line 3: '127.0.0.1 box1' is not an address"),
        ("127.0.0.1:70000", "hosts, line 1: 127.0.0.1:70000: the port must be"),
        ("127.0.0.1:1".encode("utf-16"), "hosts is not UTF-8 text; save it as UTF-8"),
        ("127.0.0.1:1\n" * 65, "hosts, line 65: at most 64 addresses fit"),
        ("#" * 20_000, "hosts is longer than 16384 bytes"),
    ],
    ids=["two-words", "port", "utf-16", "too-many", "too-long"],
)
def test_a_bad_hosts_file_gets_one_line_unless_workers_are_named(lab, content, message):
    save_hosts(lab, content)
    assert message in lab.caravan("run", "--", "true").refusal()
    assert lab.caravan("run", "--rpc", "", "--", "true").status == 0


def test_a_full_hosts_file_is_called_whole(lab):
    worker = lab.worker()
    save_hosts(lab, "\n".join([*(closed_address(lab) for _ in range(63)), worker.address]))
    result = workers_of_a_run(lab)
    assert (result.output, len(result.complaints)) == (worker.address, 64)
