"""Runs a server for the length of a block."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tools.process import Process, running
from tools.programs import Command

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Server:
    process: Process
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
    with running(command, env) as process:
        yield Server(process, process.await_value(find_address, "did not start listening"))
