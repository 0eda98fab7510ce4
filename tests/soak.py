"""Random faults while a model loads and generates, on three workers in network namespaces. Needs root.

A brief fault must change nothing: neither a token nor a bit of the last logits. A lasting one must end the
client in time, with a status and a worker's name. Afterwards the workers must hold what they held before. The
seed fixes the faults, their victims and their timing; the scheduler decides the rest.
"""

import argparse
import os
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.faults import (
    DEADLINE,
    frozen,
    holdings,
    holds_at_most,
    naming,
    partitioned,
    reset,
    signal_all,
)
from tests.support.lab import Lab
from tests.support.models import Model
from tests.support.privileged import make_network, private_mount, worker_on
from tests.support.sanitizer import SANITIZED
from tests.support.stepper import Stepper
from tools.process import poll
from tools.programs import ProgramError
from tools.small_model import DENSE, small_model

DEADLINE_SECONDS = 5
BRIEF_SECONDS = 1.2
HANG_SECONDS = 40
LIMIT_MIB = 512
TOKENS = 32
# Weights then take long enough to cross for a fault to meet them.
MEGABITS = 100
GROWTH_KIB = 4096
ARENA_KIB = 1 << 20

BRIEF = ("freeze", "reset", "partition", "partition and reset", "full disk")
LASTING = ("kill", "long freeze", "long partition")
KINDS = (*BRIEF, *BRIEF, "kill", *LASTING)


def anonymous_kib(pid):
    """Outside the arenas of ggml's tensor split, which grow with every graph that llama.cpp builds."""
    mappings = re.findall(r"(?ms)^Size: +(\d+).*?^Anonymous: +(\d+)", Path(f"/proc/{pid}/smaps").read_text())
    return sum(int(anonymous) for size, anonymous in mappings if int(size) < ARENA_KIB)


def usage(pids):
    return [(holdings(pid), anonymous_kib(pid)) for pid in pids]


def assert_no_growth(pids, before):
    def is_level():
        return all(
            holds_at_most(pid, held) and (SANITIZED or anonymous_kib(pid) < kib + GROWTH_KIB)
            for pid, (held, kib) in zip(pids, before, strict=True)
        )

    assert poll(is_level), f"descriptors, threads and KiB went from {before} to {usage(pids)}"


class Machine:
    """A host, and the worker on it, which has a small disk of its own."""

    def __init__(self, lab, host):
        self.lab, self.host = lab, host
        self.start()

    def start(self):
        folder = Path(tempfile.mkdtemp(dir=self.lab.folder)) / "disk"
        options = ["-m", LIMIT_MIB, "--cache-dir", folder / "store"]
        self.worker = worker_on(self.lab, self.host, *options, prefix=private_mount(folder, "size=16m"))
        self.disk = Path(f"/proc/{self.worker.process.pid}/root{folder}")
        self.idle_usage = usage([self.worker.process.pid])

    def processes(self, part):
        supervisor, sessions = [self.worker.process.pid], self.worker.sessions()
        return {"supervisor": supervisor, "session": sessions, "worker": supervisor + sessions}[part]

    def forget_weights(self):
        for entry in self.disk.glob("store/*/??/*"):
            entry.unlink(missing_ok=True)

    @contextmanager
    def disk_full(self):
        with suppress(OSError), (self.disk / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(1 << 20)):
                pass
        yield
        (self.disk / "filler").unlink()


class Soak:
    def __init__(self, lab, model, seed):
        self.lab, self.model, self.random = lab, model, random.Random(seed)
        lab.env[DEADLINE] = DEADLINE_SECONDS
        self.network = make_network(lab, 4)
        self.network.limit_rate(MEGABITS, only=self.network.hosts[:1])
        self.home, *hosts = self.network.hosts
        self.machines = [Machine(lab, host) for host in hosts]
        self.client, self.split, self.is_loaded = None, None, False
        self.undisturbed_logits, self.busy_usage = {}, None
        self.tally = Counter()

    @property
    def workers(self):
        return [machine.worker for machine in self.machines]

    def start_client(self):
        self.client = Stepper(self.lab, self.workers, prefix=self.home.enter, env={"GGML_RPC_DEBUG": None})
        self.client.answer_seconds = HANG_SECONDS
        self.is_loaded, self.busy_usage, self.expected = False, None, None

    def load(self):
        if self.is_loaded:
            self.client.end()
        for machine in self.machines:
            machine.forget_weights()
        self.client.ask("load", 0, self.model.path, self.split)
        self.client.ask("open_context", 0, 256, 1)
        self.is_loaded = True

    def generate(self):
        self.client.restart()
        for start in range(0, TOKENS, 4):
            self.expected = self.model.recital[start : start + 4]
            assert self.client.generate(4) == self.expected, "a wrong token"
        self.expected = None
        logits = self.client.logits()
        assert logits == self.undisturbed_logits.setdefault(self.split, logits), "the logits changed"

    def busy_processes(self):
        return [self.client.process.pid, *(pid for worker in self.workers for pid in worker.sessions())]

    def assert_nothing_is_held(self):
        for machine in self.machines:
            assert poll(lambda worker=machine.worker: not worker.sessions()), "a session was left behind"
            assert_no_growth([machine.worker.process.pid], machine.idle_usage)

    def assert_budget_is_whole(self):
        assert [self.client.free_mib(f"RPC{index}") for index in range(3)] == [LIMIT_MIB] * 3

    def dismiss_client(self):
        if self.client:
            assert self.client.leave() == (0, ""), self.client.process.log()
            self.client = None
            self.assert_nothing_is_held()

    def prepare(self, phase, split):
        """A client is kept from one generation to the next, so that what it leaks adds up."""
        if phase == "load" or split != self.split or not self.client:
            self.dismiss_client()
            self.split = split
            self.start_client()
        if phase == "generation" and not self.busy_usage:
            if not self.is_loaded:
                self.assert_budget_is_whole()
                self.load()
            self.generate()
            self.busy_usage = self.settled_usage()

    def settled_usage(self):
        """Threads that load and keep weights end by themselves, as does a session that never started."""
        assert poll(lambda: all(len(worker.sessions()) == 1 for worker in self.workers)), (
            "a session was left behind"
        )
        readings = [None]

        def is_steady():
            time.sleep(0.4)
            readings.append([held for held, _ in usage(self.busy_processes())])
            return readings[-1] == readings[-2]

        assert poll(is_steady)
        return usage(self.busy_processes())

    def choose(self, kind):
        """The machine, and who or what suffers."""
        parts = {
            "kill": ["worker", "supervisor", "session", "client"],
            "freeze": ["worker", "supervisor", "session", "client"],
            "long freeze": ["worker", "session", "client"],
            "full disk": ["worker"],
            "reset": ["worker", "client", "everyone"],
        }
        return self.random.choice(self.machines), self.random.choice(
            parts.get(kind, ["worker", "client", "peers", "everyone"])
        )

    def inflict(self, kind, machine, part, seconds):
        """Returns when the fault is over."""
        hosts, client = self.network.hosts, self.client.process
        side, other_side = {
            "client": ([self.home], hosts),
            "peers": ([machine.host], hosts[1:]),
            "everyone": (hosts, hosts),
        }.get(part, ([machine.host], hosts))

        def victims():
            return [client.pid] if part == "client" else poll(lambda: machine.processes(part))

        with ExitStack() as fault:
            if kind == "kill":
                signal_all(victims(), signal.SIGKILL)
                return
            if "freeze" in kind:
                fault.enter_context(frozen(*victims()))
            if "partition" in kind:
                fault.enter_context(partitioned(self.network, side, other_side))
            if "reset" in kind:
                reset(*side)
            if kind == "full disk":
                fault.enter_context(machine.disk_full())
            if kind in BRIEF:
                time.sleep(seconds)
            elif kind == "long freeze" and part == "client":
                self.assert_nothing_is_held()
            else:
                poll(lambda: client.popen.poll() is not None, 3 * DEADLINE_SECONDS)

    def work_until(self, fault, phase):
        """Returns whether the client lived, through one whole round after the fault."""
        try:
            while not (fault.done() and self.is_loaded):
                if phase == "load":
                    self.load()
                self.generate()
            self.generate()
        except (ProgramError, BrokenPipeError):
            assert poll(lambda: self.client.process.popen.poll() is not None, 5), "the client hangs"
            return False
        return True

    def assert_ended_well(self, kind, machine, part):
        process = self.client.process
        assert self.expected is None or self.expected.startswith(self.client.unfinished_answer), (
            "a wrong token"
        )
        if (kind, part) == ("kill", "client"):
            return
        assert kind in LASTING, f"the client did not survive:\n{process.log()[-2000:]}"
        assert 0 < process.popen.returncode < 128, f"status {process.popen.returncode}"
        suspects = self.workers if part in ("client", "everyone") else [machine.worker]
        assert any(re.search(naming(worker), process.log()) for worker in suspects), process.log()[-2000:]

    def suffer(self, kind, phase, split):
        machine, part = self.choose(kind)
        delay, seconds = self.random.uniform(0, 0.6), self.random.uniform(0, BRIEF_SECONDS)
        print(f"{kind} of {part} at {delay:.2f} s into {phase} by {split}", end=": ", flush=True)
        self.prepare(phase, split)
        with ThreadPoolExecutor(1) as pool:
            fault = pool.submit(lambda: time.sleep(delay) or self.inflict(kind, machine, part, seconds))
            lived = self.work_until(fault, phase)
            fault.result()
        if lived:
            # Early in a load a session can be started again, and peers can go through the client.
            assert kind in BRIEF or phase == "load", "a lasting fault went unnoticed"
            if phase == "generation":
                assert_no_growth(self.busy_processes(), self.busy_usage)
        else:
            self.assert_ended_well(kind, machine, part)
            self.client.process.stop()
            self.client = None
        if kind == "kill" and part in ("worker", "supervisor"):
            machine.worker.process.stop()
            machine.start()
        if not lived:
            self.assert_nothing_is_held()
        outcome = "survived" if lived else "ended"
        print(outcome)
        self.tally[kind, outcome] += 1

    def run(self, kinds):
        for split in ("layer", "tensor"):
            self.prepare("generation", split)
        split = self.split
        for kind in kinds:
            phase = (
                "load" if kind == "full disk" else self.random.choice(["load", "generation", "generation"])
            )
            if phase == "load" or not self.client:
                split = self.random.choice(["layer", "tensor"])
            self.suffer(kind, phase, split)
        self.dismiss_client()
        self.start_client()
        self.assert_budget_is_whole()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(3)))
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    lab = Lab(Path(tempfile.mkdtemp(prefix="caravan-soak-")))
    print(f"seed {options.seed}; the logs stay in {lab.folder} if it fails")
    try:
        soak = Soak(lab, Model(small_model(lab.folder / "model.gguf", DENSE, "q8_0"), DENSE), options.seed)
        soak.run(soak.random.choices(KINDS, k=options.faults))
    finally:
        lab.close()
    shutil.rmtree(lab.folder)
    for (kind, outcome), count in sorted(soak.tally.items()):
        print(f"{count:4} {kind}: {outcome}")


if __name__ == "__main__":
    main()
