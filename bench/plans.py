"""Compares the placement that `caravan plan` chooses with the best that trying finds, on several clusters.

Each worker and the client is a host in a network namespace, which needs root. Every alternative is tried
once. Those near the best then take turns with a fresh plan, and only these later runs are reported.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import median

from bench.comparison import Workload, rates_of
from bench.machine import pinned_to, processor_name, take_cores
from bench.model import layer_count
from bench.server import serving
from bench.setups import positive
from bench.table import print_table, spread
from tools.cache import cached, model_path
from tools.network import network, obstacle
from tools.process import listening_address
from tools.programs import CARAVAN, Command, ProgramError, run
from tools.timing_model import LLAMA_1B, write_timing_model

SHAPE = replace(LLAMA_1B, layers=8, vocabulary=32_000, tied_output=False)
PROMPT_TOKENS, MICRO_BATCH = 512, 128
CONTENDER = 0.6  # of the best first run; one short run can be far off
THIS_MACHINE = "this machine"


@dataclass(frozen=True)
class Machine:
    """A worker with one core."""

    megabits: int = 0  # 0 leaves its link unshaped
    memory: float = 0  # as a part of the model's size; 0 for no limit
    kernels: str = ""  # CARAVAN_CPU_ISA


@dataclass(frozen=True)
class Scenario:
    machines: Sequence[Machine]
    delay_ms: float = 0
    uses_client: bool = False  # which has both cores


SCENARIOS = {
    "equal": Scenario([Machine(), Machine()]),
    "slow-cpu": Scenario([Machine(kernels="portable"), Machine()]),
    "slow-link": Scenario([Machine(megabits=1000), Machine(megabits=50)]),
    "tight-memory": Scenario([Machine(1000, memory=0.85), Machine(1000, memory=0.5)]),
    "tight-slow-link": Scenario([Machine(1000, memory=0.75), Machine(50, memory=0.75)]),
    "high-latency": Scenario([Machine(), Machine()], delay_ms=3),
    "one-machine": Scenario([Machine(1000)], uses_client=True),
}


@dataclass(frozen=True)
class Placement:
    workers: tuple[str, ...]
    split: str = "none"
    shares: tuple[int, ...] = ()

    def describe(self, names: Mapping[str, str]) -> str:
        workers = ",".join(names[worker] for worker in self.workers)
        return f"{workers} by {self.split} {'/'.join(map(str, self.shares))}" if self.shares else workers


@dataclass(frozen=True)
class Cluster:
    prefix: Sequence[str]
    env: Mapping[str, str]
    addresses: Sequence[str]
    uses_client: bool

    @property
    def workers(self) -> list[str]:
        """In the order of their devices under `caravan run`."""
        return [*self.addresses, *[THIS_MACHINE] * self.uses_client]

    def plan(self, model: Path) -> tuple[Placement, Mapping[str, float]]:
        """With its predictions."""
        options = ["--json", "--rpc", ",".join(self.addresses), *["--no-local"] * (not self.uses_client)]
        sizes = f"-c {PROMPT_TOKENS} -np 1 -b {PROMPT_TOKENS} -ub {MICRO_BATCH}".split()
        plan = json.loads(
            run([*self.prefix, CARAVAN, "plan", model, *options, "--", *sizes], self.env).stdout
        )
        chosen = plan["placement"]
        workers = tuple(plan["devices"][stage["device"]]["worker"] for stage in chosen["stages"])
        shares = tuple(stage["share"] for stage in chosen["stages"]) if workers[1:] else ()
        return Placement(workers, chosen["split"], shares), chosen

    def rate(self, placement: Placement, workload: Workload) -> float:
        """In tokens a second; 0 if the model does not fit."""
        launcher = ["run", "--rpc", ",".join(self.addresses), "--local", str(int(self.uses_client)), "--"]
        flags = ["-t", "1", "-dev", "/".join(f"RPC{self.workers.index(w)}" for w in placement.workers)]
        if placement.shares:
            flags += ["-sm", placement.split, "-ts", "/".join(map(str, placement.shares))]
        try:
            result = run(
                [*self.prefix, CARAVAN, *launcher, "llama-bench", *flags, *workload.arguments()], self.env
            )
        except ProgramError as error:
            if "cannot allocate" in str(error):
                return 0
            raise
        (rate,) = rates_of(json.loads(result.stdout)).values()
        return rate


@contextmanager
def _started(scenario: Scenario, model: Path) -> Iterator[Cluster]:
    """The workers have the model's file, so that slow links do not slow the loading."""
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        env = {**os.environ, "CARAVAN_HOME": home, "CARAVAN_DISCOVERY": "off"}
        hosts = stack.enter_context(network(len(scenario.machines) + 1, scenario.delay_ms))
        addresses = []
        for machine, host, core in zip(scenario.machines, hosts.hosts, take_cores(2), strict=False):
            options = f"-H {host.address} -d CPU -t 1 --no-cache".split()
            if machine.memory:
                options += ["-m", str(round(machine.memory * model.stat().st_size / 2**20))]
            if machine.megabits:
                hosts.limit_rate(machine.megabits, [host])
            command: Command = [
                *host.enter,
                *pinned_to((core,)),
                CARAVAN,
                "worker",
                *options,
                "--models",
                model.parent,
            ]
            worker = serving(command, env | {"CARAVAN_CPU_ISA": machine.kernels}, listening_address)
            addresses.append(stack.enter_context(worker).address)
        yield Cluster(
            [*hosts.hosts[-1].enter, *pinned_to(take_cores(2))], env, addresses, scenario.uses_client
        )


def _alternatives(workers: Sequence[str], layers: int) -> Iterator[Placement]:
    yield from (Placement((worker,)) for worker in workers)
    for quarters in (1, 2, 3):
        first = layers * quarters // 4
        yield from (Placement(order, "layer", (first, layers + 1 - first)) for order in permutations(workers))
        yield Placement(tuple(workers), "tensor", (quarters, 4 - quarters))


def _compare(name: str, model: Path, tokens: int, rounds: int) -> list[str]:
    generation = Workload(model, 0, tokens, MICRO_BATCH)
    with _started(SCENARIOS[name], model) as cluster:
        names = dict(zip(cluster.addresses, "AB", strict=False)) | {THIS_MACHINE: THIS_MACHINE}

        def timed(placement: Placement, workload: Workload, note: str = "") -> float:
            rate = cluster.rate(placement, workload)
            print(f"  {name}, {placement.describe(names)}: {rate:.1f}{note}", file=sys.stderr)
            return rate

        glance = replace(generation, generated_tokens=max(tokens // 4, 1))
        first = {
            option: timed(option, glance) for option in _alternatives(cluster.workers, layer_count(model))
        }
        contenders = [option for option, rate in first.items() if rate >= CONTENDER * max(first.values())]
        rates: dict[Placement, list[float]] = defaultdict(list)
        plans, planned, predicted = [], [], []
        for _ in range(rounds):
            placement, prediction = cluster.plan(model)
            plans.append(placement.describe(names))
            predicted.append(prediction["generated_tokens_per_second"])
            planned.append(timed(placement, generation, f", planned at {predicted[-1]:.1f}"))
            for option in contenders:
                rates[option].append(timed(option, generation))
        prompt = timed(placement, Workload(model, PROMPT_TOKENS, 0, MICRO_BATCH), ", the prompt")
    best = max(rates, key=lambda option: median(rates[option]))
    return [
        name,
        "; ".join(dict.fromkeys(plans)),
        spread(planned),
        f"{best.describe(names)}: {median(rates[best]):.1f}",
        f"{median(planned) / median(rates[best]):.0%}",
        f"{median(predicted) / median(planned) - 1:+.0%}",
        f"{prediction['prompt_tokens_per_second'] / prompt - 1:+.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.plans",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("clusters", nargs="*", choices=SCENARIOS, help="default: all")
    parser.add_argument("--model", type=Path, help="default: half of 1B's layers, with 32,000 words")
    parser.add_argument("--generate", type=positive, default=48, help="tokens to decode (default: 48)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs to take the median of (default: 3)")
    options = parser.parse_args()
    if reason := obstacle():
        sys.exit(f"bench: {reason}")
    write = partial(write_timing_model, shape=SHAPE, file_type="q4_k_m")
    model = (options.model or cached(model_path("plans-q4_k_m"), write)).resolve()
    print(f"{processor_name()}\n{model.stem}")
    try:
        rows = [
            _compare(name, model, options.generate, options.rounds) for name in options.clusters or SCENARIOS
        ]
    except ProgramError as error:
        sys.exit(f"bench: {error}")
    header = [
        "cluster",
        "plans",
        "tokens/s",
        "best tried",
        "of the best",
        "prediction",
        "prompt's prediction",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
