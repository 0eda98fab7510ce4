"""What workers hold in memory, and what llama.cpp asked them to hold."""

import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tools.process import child_pids

SAMPLE_SECONDS = 0.05


def tree_pss_mib(pid: int) -> float:
    """The proportional set size of a process and its descendants; zero once it has ended."""
    total = 0.0
    with suppress(FileNotFoundError, ProcessLookupError):
        if match := re.search(
            r"^Pss: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE
        ):
            total += int(match[1]) / 1024
        total += sum(map(tree_pss_mib, child_pids(pid)))
    return total


@contextmanager
def peak_pss_mib(pids: Sequence[int]) -> Iterator[Future[float]]:
    """Samples the process trees until the block ends. Sampling slows them, so do not time the block."""
    ended = threading.Event()

    def sample() -> float:
        peak = 0.0
        while not ended.wait(SAMPLE_SECONDS):
            peak = max(peak, sum(map(tree_pss_mib, pids)))
        return peak

    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(sample)
        finally:
            ended.set()


def requested_mib(log: str) -> float:
    """From a verbose log: the workers' model buffers, plus the buffers of the largest context."""

    def remote_buffers_mib(text: str) -> float:
        # A buffer that is reserved again is listed again, and replaces the earlier one.
        sizes = dict(re.findall(r"(RPC\d+\[\S+\] +\w+) buffer size = +([\d.]+) MiB", text))
        return sum(map(float, sizes.values()))

    model, *contexts = log.split("constructing llama_context")
    return remote_buffers_mib(model) + max(map(remote_buffers_mib, contexts))
