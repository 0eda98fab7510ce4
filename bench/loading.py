"""The time from a program's start to its first token, with the workers' caches empty and then full."""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from bench.setups import Client, Cluster
from bench.table import print_table, spread
from tools.programs import run

ETHERNET_MEGABITS = 1000
SAMPLE_SECONDS = 0.01
ONE_TOKEN = "-ngl 999 -fa 1 -p 0 -n 1 -r 1 --no-warmup"

# With less, the shaper cuts up every packet in software, and two saturated links take a whole core.
BURST_BYTES = 256 * 1024

# A worker may go on writing its cache for this long after the client has left.
SETTLE_SECONDS = 4

# One short run may not be long enough to store a large model that came over a quick link.
STATES = ("cold", "warm", "warm again")


@dataclass(frozen=True)
class Start:
    seconds: float
    sent_bytes: int
    anonymous_kib: int


def _sent_bytes(client: Client) -> int:
    """By the client's interface. On loopback, that counts both directions and every other program."""
    host, interface = (client.network.hosts[-1].enter, "eth0") if client.network else ([], "lo")
    counters = run([*host, "cat", "/proc/net/dev"]).stdout.partition(f" {interface}:")[2]
    return int(counters.split()[8])


def _start(client: Client, model: Path) -> Start:
    arguments = ["-m", str(model), *ONE_TOKEN.split()]
    sent, began, anonymous_kib = _sent_bytes(client), time.monotonic(), 0
    with client.running("llama-bench", arguments) as process:
        while process.popen.poll() is None:
            with suppress(OSError):
                sizes = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                anonymous_kib = max([anonymous_kib, *map(int, sizes)])
            time.sleep(SAMPLE_SECONDS)
        seconds = time.monotonic() - began
        process.output()
    return Start(seconds, _sent_bytes(client) - sent, anonymous_kib)


def _cold_and_warm(setup: Cluster, model: Path, on_ethernet: bool) -> dict[str, Start]:
    with replace(setup, caches=True, delay_ms=0 if on_ethernet else None).start() as client:
        if client.network:
            client.network.limit_rate(ETHERNET_MEGABITS, client.network.hosts[:-1], BURST_BYTES)
        starts = {}
        for state in STATES:
            starts[state] = _start(client, model)
            time.sleep(SETTLE_SECONDS)
            os.sync()
        return starts


def compare_starts(setups: Sequence[Cluster], model: Path, on_ethernet: bool, rounds: int) -> None:
    """On Ethernet, each worker has a link of its own to the client."""
    starts: dict[tuple[str, str], list[Start]] = defaultdict(list)
    for round_number in range(1, rounds + 1):
        for setup in setups:
            for state, start in _cold_and_warm(setup, model, on_ethernet).items():
                starts[state, setup.name].append(start)
                print(
                    f"  round {round_number}, {setup.name}, {state}: {start.seconds:.2f} s", file=sys.stderr
                )
    rows = []
    for (state, name), samples in sorted(starts.items()):
        seconds = [sample.seconds for sample in samples]
        ours = median(sample.seconds for sample in starts[state, setups[0].name])
        sent = median(sample.sent_bytes for sample in samples)
        rows.append(
            [
                f"{name}, {state}",
                spread(seconds, 2),
                f"{median(seconds) / ours:.2f}x",
                f"{sent / 1e6:.2f} ({sent / model.stat().st_size:.2%})",
                f"{8 * sent / 1e6 / median(seconds):.0f}",
                f"{max(sample.anonymous_kib for sample in samples) / 1024:.0f}",
            ]
        )
    header = ["set-up", "seconds", "of Caravan's", "MB sent", "Mbit/s over the run", "client's anonymous MiB"]
    print_table(header, rows)
