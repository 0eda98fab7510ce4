"""Things that go wrong: frozen processes, and resets and partitions among hosts in network namespaces."""

import os
import re
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from tools.process import poll

DEADLINE = "CARAVAN_DEADLINE"


def naming(worker):
    """The pattern of a failure that names the worker. A peer of its may be the first to report it."""
    return rf"caravan: .*worker {re.escape(worker.address)}\b"


def signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def freeze(*pids):
    def runs(pid):
        with suppress(FileNotFoundError, ProcessLookupError):
            return not re.search(r"State:\t[TZ]", Path(f"/proc/{pid}/status").read_text())

    signal_all(pids, signal.SIGSTOP)
    assert poll(lambda: not any(map(runs, pids)))


@contextmanager
def frozen(*pids):
    try:
        freeze(*pids)
        yield
    finally:
        signal_all(pids, signal.SIGCONT)


def reset(*hosts):
    """Breaks every connection of these hosts. The other end is sent a reset, which a partition swallows."""
    for host in hosts:
        host.configure("ss --kill --tcp state established")


@contextmanager
def dropping(network, *matches):
    """The router drops the packets that fit any of these nftables matches."""
    rules = "".join(f"{match} drop; " for match in matches)
    chain = f"chain packets {{ type filter hook forward priority 0; {rules}}}"
    network.router.configure(f"echo 'table ip cut {{ {chain}; }}' | nft -f -")
    try:
        yield
    finally:
        network.router.configure("nft delete table ip cut")


def partitioned(network, side, other_side):
    """Packets between a host of one group and a host of the other vanish."""
    here, there = (f"{{ {', '.join(host.address for host in hosts)} }}" for hosts in (side, other_side))
    return dropping(network, f"ip saddr {here} ip daddr {there}", f"ip saddr {there} ip daddr {here}")


def holdings(pid):
    """How many descriptors and threads a process has."""
    return [len(list(Path(f"/proc/{pid}/{kind}").iterdir())) for kind in ("fd", "task")]


def holds_at_most(pid, earlier):
    """The earlier holdings may include a thread that has since finished, such as one that stored weights."""
    return all(map(int.__le__, holdings(pid), earlier))
