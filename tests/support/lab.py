"""One test's processes, with a home folder and so a cluster key of their own."""

import itertools
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from tests.support import sanitizer
from tools.process import Process, child_pids, listening_address, poll
from tools.programs import BIN_DIR, BUILD_DIR, CARAVAN, ProgramError
from tools.traffic import DEBUG, Traffic

RUN_SECONDS = 120
TCP = {"CARAVAN_TRANSPORT": "tcp"}

# For llama.cpp's programs, whose leaks are not ours. LD_PRELOAD cannot hold a path with spaces.
CLIENT_ENVIRONMENT = {
    "LD_PRELOAD": ":".join([*sanitizer.RUNTIME, "libclient-aids.so"]),
    "LD_LIBRARY_PATH": BUILD_DIR / "tests",
    "ASAN_OPTIONS": "detect_leaks=0",
}

# A session is nobody's child here, so its log is the only place where its crash shows.
_CRASH = re.compile(rf"{sanitizer.REPORT}|ended on signal (?!9\b|14\b|15\b)")


@dataclass(frozen=True)
class Result:
    status: int
    output: str
    log: str

    @property
    def traffic(self):
        return Traffic(self.log)

    @property
    def complaints(self):
        """Caravan's own lines, of a run that is not logging its traffic."""
        return re.findall(r"caravan: (.*)", self.log)

    def refusal(self):
        """The one line of a run that failed, without a signal, before it printed anything else."""
        assert 0 < self.status < 128, self.log
        assert self.output == ""
        assert re.fullmatch(r"caravan: .*\n", self.log), self.log
        return self.complaints[0]


@dataclass(frozen=True)
class Worker:
    process: Process
    address: str

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def log(self):
        return self.process.log()

    def sessions(self):
        return child_pids(self.process.pid)

    def await_no_sessions(self):
        assert poll(lambda: not self.sessions(), 15), self.log()

    def kill(self):
        """As a machine does that loses its processes but not its network."""
        for pid in [self.process.pid, *self.sessions()]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def address_list(workers):
    return ",".join(worker.address for worker in workers)


def assert_computed_on(workers, log):
    """Each worker was given weights and ran graphs, by the log of a client under GGML_RPC_DEBUG=1."""
    traffic = Traffic(log)
    for worker in workers:
        # A worker that is offered weights can take them from its store or from the model's file.
        offered = traffic.messages("OFFER", "PULL", to=worker.address)
        assert offered or traffic.size("WRITE", to=worker.address) > 16_000, f"{worker.address} is empty"
        assert traffic.messages("RUN", to=worker.address), f"{worker.address} ran nothing"


class Lab:
    """Every method takes `env`, added to the lab's, and `prefix`, a command to run the program under."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        ours = ("CARAVAN_", "LLAMA_", "GGML_", "VK_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        # The client's own GPUs would take part in every split.
        self.env |= {
            "CARAVAN_HOME": str(self.home),
            # Only tests on a network of their own turn it on.
            "CARAVAN_DISCOVERY": "off",
            "GGML_VK_VISIBLE_DEVICES": "",
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.caravan_path = CARAVAN
        self.cleanup = ExitStack()
        self._numbers = itertools.count()

    def close(self):
        self.cleanup.close()
        shutil.rmtree(self.home / "cache", ignore_errors=True)
        for path in self.folder.glob("*.log"):
            log = path.read_text(errors="replace")
            if crash := _CRASH.search(log):
                raise AssertionError(f"{path}:\n{log[crash.start() :][:4000]}")

    def start(self, command, *, env=None, prefix=(), **options):
        """A variable set to None is removed."""
        variables = {
            name: str(value) for name, value in (self.env | (env or {})).items() if value is not None
        }
        log_path = self.folder / f"{next(self._numbers)}.log"
        process = Process([*prefix, *map(str, command)], variables, log_path, cwd=self.folder, **options)
        self.cleanup.callback(process.stop)
        return process

    def execute(self, command, *, input=b"", **options):
        process = self.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        output, _ = process.popen.communicate(input, RUN_SECONDS)
        return Result(process.popen.returncode, output.decode(errors="replace"), process.log())

    def caravan(self, *arguments, env=None, **options):
        """Runs `caravan` to its end, whatever its status."""
        client = CLIENT_ENVIRONMENT if arguments[:1] == ("run",) else {}
        return self.execute([self.caravan_path, *arguments], env=client | (env or {}), **options)

    def _start_worker(self, arguments, device="CPU", **options):
        devices = ["-d", device] if device else []
        return self.start([self.caravan_path, "worker", "-p", 0, "-t", 1, *devices, *arguments], **options)

    @staticmethod
    def _listening(process):
        return Worker(process, process.await_value(listening_address, "did not start listening"))

    def worker(self, *arguments, **options):
        return self._listening(self._start_worker(arguments, **options))

    def workers(self, count, *arguments, **options):
        return list(map(self._listening, [self._start_worker(arguments, **options) for _ in range(count)]))

    def start_client(self, workers, *command, env=None, **options):
        """Starts a program under `caravan run`, logging its traffic."""
        launcher = [self.caravan_path, "run", "--rpc", address_list(workers), "--"]
        return self.start([*launcher, *command], env=CLIENT_ENVIRONMENT | DEBUG | (env or {}), **options)

    def attempt(self, workers, *command, **options):
        """Runs a program under `caravan run` to its end, whatever its status."""
        return self.caravan("run", "--rpc", address_list(workers), "--", *command, **options)

    def run(self, workers, *command, used=None, env=None, **options):
        """Runs a program that must succeed, and must compute on the `used` workers: by default, all."""
        result = _succeeded(command, self.attempt(workers, *command, env=DEBUG | (env or {}), **options))
        assert_computed_on(workers if used is None else used, result.log)
        return result

    def run_locally(self, program, *arguments, env=None, **options):
        """Runs a llama.cpp program without Caravan."""
        command = [BIN_DIR / program, *arguments]
        return _succeeded(command, self.execute(command, env=CLIENT_ENVIRONMENT | (env or {}), **options))


def _succeeded(command, result):
    if result.status != 0:
        raise ProgramError(command, f"ended with {result.status}", result.log)
    return result
