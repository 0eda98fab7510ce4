"""The ways to run a llama.cpp program that get compared: on Caravan, on upstream RPC, and locally."""

import argparse
import os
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
from tools.network import Host, Network, network
from tools.process import Process, listening_address, running
from tools.programs import BIN_DIR, CARAVAN, Command, run


@dataclass(frozen=True)
class Client:
    """Runs programs on a set-up that has been started."""

    launcher: Command
    options: Command
    env: Mapping[str, str]
    workers: Sequence[Server] = ()
    network: Network | None = None
    is_packaged: bool = True  # if not, the launcher is the program

    def _command(self, program: str, arguments: Command) -> Command:
        if not self.is_packaged:
            return [*self.launcher, *self.options, *arguments]
        # Naming the devices keeps this machine's GPUs out.
        separator = "/" if program == "llama-bench" else ","
        devices = separator.join(f"RPC{index}" for index in range(len(self.workers))) or "none"
        host = self.network.hosts[-1].enter if self.network else []
        return [*host, *self.launcher, BIN_DIR / program, *self.options, "-dev", devices, *arguments]

    def run(self, program: str, arguments: Command) -> subprocess.CompletedProcess[str]:
        return run(self._command(program, arguments), self.env)

    def running(self, program: str, arguments: Command) -> AbstractContextManager[Process]:
        return running(self._command(program, arguments), self.env, stdout=subprocess.PIPE)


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
class OtherBench(Setup):
    """Another project's llama-bench, such as ik_llama.cpp's, which runs locally."""

    command: str

    @property
    def name(self) -> str:
        return "PEER_BENCH"

    def start(self) -> AbstractContextManager[Client]:
        launcher = [*pinned_to(self.cores), *shlex.split(self.command)]
        return nullcontext(Client(launcher, ["-t", str(self.threads)], os.environ, is_packaged=False))


@dataclass(frozen=True, kw_only=True)
class Cluster(Setup):
    """Workers on this machine, each pinned to its own `threads` cores.

    With a `delay_ms`, even of zero, each worker and the client is a host of its own in a network.
    """

    workers: int = 1
    split: Sequence[str] = ()
    delay_ms: float | None = None
    caches: bool = False  # each worker keeps weights, in a folder that starts empty

    @property
    def cores(self) -> Cores:
        return take_cores(self.workers * self.threads)

    @contextmanager
    def _started_workers(self, env: Mapping[str, str]) -> Iterator[tuple[list[Server], Network | None]]:
        with ExitStack() as stack:
            hosts = (
                None
                if self.delay_ms is None
                else stack.enter_context(network(self.workers + 1, self.delay_ms))
            )
            workers = []
            for index in range(self.workers):
                host = hosts.hosts[index] if hosts else None
                pinning = pinned_to(self.cores[index * self.threads :][: self.threads])
                prefix = [*host.enter, *pinning] if host else pinning
                cache = stack.enter_context(tempfile.TemporaryDirectory()) if self.caches else ""
                workers.append(stack.enter_context(self._worker(prefix, host, cache, env)))
            yield workers, hosts

    @abstractmethod
    def _worker(
        self, prefix: Command, host: Host | None, cache: str, env: Mapping[str, str]
    ) -> AbstractContextManager[Server]: ...


def _rpc_option(workers: Sequence[Server]) -> list[str]:
    return ["--rpc", ",".join(worker.address for worker in workers)]


@dataclass(frozen=True, kw_only=True)
class Caravan(Cluster):
    cpu_engine: str = "caravan"
    variables: Sequence[tuple[str, str]] = ()
    label: str = ""

    @property
    def name(self) -> str:
        return self.label or f"Caravan x{self.workers}"

    @contextmanager
    def start(self) -> Iterator[Client]:
        with tempfile.TemporaryDirectory() as home:
            env = {"CARAVAN_TRANSPORT": "tcp", **os.environ, **dict(self.variables), "CARAVAN_HOME": home}
            env["CARAVAN_DISCOVERY"] = "off"
            with self._started_workers(env) as (workers, hosts):
                launcher: Command = [CARAVAN, "run", *_rpc_option(workers), "--"]
                yield Client(launcher, ["-t", "1", *self.split], env, workers, hosts)

    def _worker(
        self, prefix: Command, host: Host | None, cache: str, env: Mapping[str, str]
    ) -> AbstractContextManager[Server]:
        address = host.address if host else HOST
        options = f"-H {address} -p 0 -d CPU -t {self.threads} --cpu-engine {self.cpu_engine}"
        store = ["--cache-dir", cache] if cache else ["--no-cache"]
        return serving([*prefix, CARAVAN, "worker", *options.split(), *store], env, listening_address)


@dataclass(frozen=True, kw_only=True)
class UpstreamRpc(Cluster):
    libraries: Path
    server: str

    @property
    def name(self) -> str:
        return f"Upstream RPC x{self.workers}"

    @contextmanager
    def start(self) -> Iterator[Client]:
        with self._started_workers(os.environ) as (workers, hosts):
            options = [*_rpc_option(workers), "-t", "1", *self.split]
            yield Client([], options, _preloading(self.libraries), workers, hosts)

    def _worker(
        self, prefix: Command, host: Host | None, cache: str, env: Mapping[str, str]
    ) -> AbstractContextManager[Server]:
        address, listens_on = (host.address, host.listens_on) if host else (HOST, accepts_connections)
        port = free_port()
        command = shlex.split(self.server.format(host=address, port=port, threads=self.threads, cache=cache))
        return serving([*prefix, *command], env, lambda _: f"{address}:{port}" if listens_on(port) else None)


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
