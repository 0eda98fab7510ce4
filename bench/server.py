"""Runs a server for the length of a block."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools.programs import Command, ProgramError

HOST = "127.0.0.1"
START_SECONDS = 30
STOP_SECONDS = 10


@dataclass(frozen=True)
class Server:
    pid: int
    address: str


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def accepts_connections(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def serving(
    command: Command, env: Mapping[str, str], find_address: Callable[[str], str | None]
) -> Iterator[Server]:
    """`find_address` is given the server's output so far, and returns None until it is listening."""
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (address := find_address(output := Path(log.name).read_text(errors="replace"))):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ProgramError(command, "did not start listening", output)
                time.sleep(0.02)
            yield Server(process.pid, address)
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
