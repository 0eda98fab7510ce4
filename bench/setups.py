"""The ways to run a llama.cpp program that get compared: on Caravan, on upstream RPC, and locally."""

import argparse
import os
import re
import shlex
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from bench.machine import Cores, pinned_to, take_cores
from bench.server import HOST, Server, accepts_connections, free_port, serving
from tools.programs import BIN_DIR, CARAVAN, Command, run


@dataclass(frozen=True)
class Client:
    """Runs programs on a set-up that has been started."""

    launcher: Command
    options: Command
    env: Mapping[str, str]
    workers: Sequence[Server] = ()

    def run(self, program: str, arguments: Command) -> subprocess.CompletedProcess[str]:
        # Naming the devices keeps this machine's GPUs out.
        separator = "/" if program == "llama-bench" else ","
        devices = separator.join(f"RPC{index}" for index in range(len(self.workers))) or "none"
        return run([*self.launcher, BIN_DIR / program, *self.options, "-dev", devices, *arguments], self.env)


@dataclass(frozen=True, kw_only=True)
class Setup(ABC):
    threads: int

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def cores(self) -> Cores:
        return take_cores(self.threads)

    @property
    def distinct_cores(self) -> int:
        return len(set(self.cores))

    @abstractmethod
    def start(self) -> AbstractContextManager[Client]: ...


def _preloading(libraries: Path) -> dict[str, str]:
    """The environment in which the packaged programs use the ggml libraries in a folder."""
    return {**os.environ, "LD_PRELOAD": ":".join(map(str, sorted(libraries.rglob("libggml*.so"))))}


@dataclass(frozen=True, kw_only=True)
class Local(Setup):
    libraries: Path

    @property
    def name(self) -> str:
        return "Local"

    def start(self) -> AbstractContextManager[Client]:
        options = ["-t", str(self.threads)]
        return nullcontext(Client(pinned_to(self.cores), options, _preloading(self.libraries)))


@dataclass(frozen=True, kw_only=True)
class Cluster(Setup):
    """Workers on this machine, each pinned to its own `threads` cores."""

    workers: int = 1
    split: Sequence[str] = ()

    @property
    def cores(self) -> Cores:
        return take_cores(self.workers * self.threads)

    @contextmanager
    def _started_workers(self, env: Mapping[str, str]) -> Iterator[list[Server]]:
        with ExitStack() as stack:
            yield [
                stack.enter_context(self._worker(pinned_to(self.cores[first : first + self.threads]), env))
                for first in range(0, len(self.cores), self.threads)
            ]

    @abstractmethod
    def _worker(self, pinning: Command, env: Mapping[str, str]) -> AbstractContextManager[Server]: ...


def _rpc_option(workers: Sequence[Server]) -> list[str]:
    return ["--rpc", ",".join(worker.address for worker in workers)]


@dataclass(frozen=True, kw_only=True)
class Caravan(Cluster):
    cpu_engine: str = "caravan"

    @property
    def name(self) -> str:
        return f"Caravan x{self.workers}"

    @contextmanager
    def start(self) -> Iterator[Client]:
        with tempfile.TemporaryDirectory() as home:
            env = {"CARAVAN_TRANSPORT": "tcp", **os.environ, "CARAVAN_HOME": home}
            with self._started_workers(env) as workers:
                yield Client(
                    [CARAVAN, "run", *_rpc_option(workers), "--"], ["-t", "1", *self.split], env, workers
                )

    def _worker(self, pinning: Command, env: Mapping[str, str]) -> AbstractContextManager[Server]:
        def find_address(output: str) -> str | None:
            match = re.search(r"listening on (\S+)\s", output)
            return match[1] if match else None

        options = [
            "-H",
            HOST,
            "-p",
            "0",
            "-d",
            "CPU",
            "-t",
            str(self.threads),
            "--cpu-engine",
            self.cpu_engine,
        ]
        return serving([*pinning, CARAVAN, "worker", *options], env, find_address)


@dataclass(frozen=True, kw_only=True)
class UpstreamRpc(Cluster):
    libraries: Path
    server: str

    @property
    def name(self) -> str:
        return f"Upstream RPC x{self.workers}"

    @contextmanager
    def start(self) -> Iterator[Client]:
        with self._started_workers(os.environ) as workers:
            options = [*_rpc_option(workers), "-t", "1", *self.split]
            yield Client([], options, _preloading(self.libraries), workers)

    def _worker(self, pinning: Command, env: Mapping[str, str]) -> AbstractContextManager[Server]:
        port = free_port()
        command = shlex.split(self.server.format(port=port, threads=self.threads))
        return serving(
            [*pinning, *command], env, lambda _: f"{HOST}:{port}" if accepts_connections(port) else None
        )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def _library_folder(text: str) -> Path:
    folder = Path(text).resolve()
    if not any(folder.rglob("libggml.so")):
        raise argparse.ArgumentTypeError(f"no libggml.so under {folder}")
    return folder


def add_setup_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-engine", default="caravan", choices=["caravan", "ggml"], help="of Caravan's workers"
    )
    parser.add_argument(
        "--peer-libs",
        type=_library_folder,
        default=os.environ.get("PEER_LIBS") or None,
        metavar="DIR",
        help="ggml libraries built for this CPU, to preload; adds Local (default: $PEER_LIBS)",
    )
