"""Programs that run in the background."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tools.programs import Command, ProgramError

START_SECONDS = 30
STOP_SECONDS = 10
POLL_SECONDS = 0.01

T = TypeVar("T")


def poll(find: Callable[[], T | None], seconds: float = START_SECONDS) -> T | None:
    """The first true value that `find` returns in time."""
    deadline = time.monotonic() + seconds
    while not (found := find()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return found or None


class Process:
    """Its output goes to a log file, unless `options`, which are Popen's, send it elsewhere."""

    def __init__(self, command: Command, env: Mapping[str, str], log_path: Path, **options: Any) -> None:
        self.command, self.log_path = command, log_path
        with log_path.open("wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.popen = subprocess.Popen(command, env=env, **(streams | options))

    @property
    def pid(self) -> int:
        return self.popen.pid

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def await_value(self, find: Callable[[str], T | None], problem: str) -> T:
        """Gives `find` the log so far until it returns something, for as long as the program runs."""
        poll(lambda: find(self.log()) or self.popen.poll() is not None)
        if found := find(self.log()):
            return found
        raise ProgramError(self.command, problem, self.log())

    def await_log(self, pattern: str) -> re.Match[str]:
        return self.await_value(re.compile(pattern).search, f"did not log `{pattern}`")

    def output(self) -> bytes:
        """Waits for it to succeed, and returns its standard output, which must be a pipe."""
        output: bytes = self.popen.communicate()[0]
        if self.popen.returncode != 0:
            raise ProgramError(self.command, f"ended with {self.popen.returncode}", self.log())
        return output

    def stop(self) -> None:
        with self.popen:
            self.popen.terminate()
            try:
                self.popen.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.popen.kill()


@contextmanager
def running(command: Command, env: Mapping[str, str], **options: Any) -> Iterator[Process]:
    """Runs a program, with a temporary log, for no longer than the block."""
    with tempfile.NamedTemporaryFile() as log:
        process = Process(command, env, Path(log.name), **options)
        try:
            yield process
        finally:
            process.stop()


def child_pids(pid: int) -> list[int]:
    def is_child(status: Path) -> bool:
        try:
            return f"\nPPid:\t{pid}\n" in status.read_text(errors="replace")
        except (FileNotFoundError, ProcessLookupError):
            return False

    return [int(status.parent.name) for status in Path("/proc").glob("[0-9]*/status") if is_child(status)]


def listening_address(worker_log: str) -> str | None:
    """The address that `caravan worker` has printed, once it has."""
    match = re.search(r"listening on (\S+)\s", worker_log)
    return match[1] if match else None
