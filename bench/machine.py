"""The machine's cores and the two limits they put on inference."""

import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from tools.programs import BUILD_DIR, run

Cores = tuple[int, ...]


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    streams: int
    prefetch_bytes: int
    multiply_adds_per_second: float
    instruction: str

    def __str__(self) -> str:
        reading = f"{self.bytes_per_second / 1e9:.1f} GB/s ({self.streams} streams a thread, "
        reading += f"prefetch {self.prefetch_bytes} bytes)"
        if not self.instruction:
            return reading
        return f"{reading}, {self.multiply_adds_per_second / 1e9:.0f} G multiply-adds/s ({self.instruction})"


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def _rank_among_siblings(core: int) -> int:
    siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    return int(siblings.exists() and not re.match(rf"{core}\b", siblings.read_text()))


def take_cores(count: int) -> Cores:
    """Cores this process may use: whole ones first, then their hyperthreads, then the same again."""
    allowed = sorted(sorted(os.sched_getaffinity(0)), key=_rank_among_siblings)
    return tuple(islice(cycle(allowed), count))


def pinned_to(cores: Cores) -> list[str]:
    """The prefix that confines a command to these cores."""
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def measure_limits(threads: int) -> Limits:
    command = [*pinned_to(take_cores(threads)), str(BUILD_DIR / "bench" / "machine-limits"), str(threads)]
    return Limits(**json.loads(run(command).stdout))


def best_limits(samples: Sequence[Limits]) -> Limits:
    """Other load on the machine only ever lowers a measurement."""
    reading = max(samples, key=lambda sample: sample.bytes_per_second)
    return replace(
        reading, multiply_adds_per_second=max(sample.multiply_adds_per_second for sample in samples)
    )
