"""Times one llama-bench workload on several set-ups and reports the ratios."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.machine import Limits, best_limits, measure_limits
from bench.memory import peak_pss_mib, requested_mib
from bench.model import TokenCost, token_cost
from bench.setups import Client, Setup
from bench.table import print_table, spread
from tools.programs import Command

_Rates = dict[str, dict[Setup, list[float]]]


@dataclass(frozen=True)
class Workload:
    model: Path
    prompt_tokens: int
    generated_tokens: int
    micro_batch: int = 512

    def arguments(self) -> Command:
        sizes = f"-p {self.prompt_tokens} -n {self.generated_tokens} -ub {self.micro_batch}"
        return ["-m", self.model, *f"{sizes} -fa 1 -r 1 -o json".split()]


def rates_of(tests: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Tokens a second in each of llama-bench's results, under its names for them."""
    return {f"pp{t['n_prompt']}" if t["n_prompt"] else f"tg{t['n_gen']}": t["avg_ts"] for t in tests}


def time_once(setup: Setup, workload: Workload) -> dict[str, float]:
    with setup.start() as client:
        return rates_of(json.loads(client.run("llama-bench", workload.arguments()).stdout))


def _ceiling(test: str, cost: TokenCost, limits: Limits) -> float:
    """The tokens a second that the machine allows; zero if that is unknown."""
    if test.startswith("pp"):
        return limits.multiply_adds_per_second / cost.prefill_multiply_adds
    return limits.bytes_per_second / cost.decode_bytes


def _share_of_limit(
    test: str, samples: Sequence[float], cost: TokenCost, limits: Sequence[Limits]
) -> list[str]:
    """Against the best limit seen, and round by round, since a shared host's bandwidth drifts."""
    ceiling = _ceiling(test, cost, best_limits(limits))
    if not ceiling:
        return ["", ""]
    shares = [100 * rate / _ceiling(test, cost, limit) for rate, limit in zip(samples, limits, strict=True)]
    return [f"{median(samples) / ceiling:.0%} of {ceiling:.1f}", spread(shares)]


def _report(rates: _Rates, subject: Setup, cost: TokenCost, limits: Mapping[int, Sequence[Limits]]) -> None:
    rows = []
    for test, by_setup in rates.items():
        for setup, samples in by_setup.items():
            rate = median(samples)
            rows.append(
                [
                    test,
                    setup.name,
                    f"{rate:.1f}",
                    f"{min(samples):.1f} to {max(samples):.1f}",
                    "" if setup is subject else f"{median(by_setup[subject]) / rate:.2f}x",
                    *_share_of_limit(test, samples, cost, limits[setup.distinct_cores]),
                ]
            )
    print_table(
        [
            "test",
            "set-up",
            "tokens/s",
            "range",
            f"{subject.name} is",
            "of its cores' limit",
            "% of its round's",
        ],
        rows,
    )
    for cores, measured in limits.items():
        print(f"Limits of {cores} core{'s' * (cores > 1)}: {best_limits(measured)}")


def compare_speed(setups: Sequence[Setup], workload: Workload, rounds: int) -> None:
    """Prints the first set-up's speed against each other's. They take turns, so drift affects all alike."""
    rates: _Rates = defaultdict(lambda: defaultdict(list))
    limits: dict[int, list[Limits]] = {setup.distinct_cores: [] for setup in setups}
    for round_number in range(1, rounds + 1):
        for cores, samples in limits.items():
            samples.append(measure_limits(cores))
            print(f"  round {round_number} of {rounds}, limits of {cores}: {samples[-1]}", file=sys.stderr)
        for setup in setups:
            timed = time_once(setup, workload)
            for test, rate in timed.items():
                rates[test][setup].append(rate)
            summary = ", ".join(f"{test} {rate:.1f}" for test, rate in timed.items())
            print(f"  round {round_number} of {rounds}, {setup.name}: {summary}", file=sys.stderr)
    _report(rates, setups[0], token_cost(workload.model), limits)


def _rates_together(client: Client, workload: Workload, count: int) -> list[dict[str, float]]:
    with ThreadPoolExecutor(count) as threads:
        runs = [threads.submit(client.run, "llama-bench", workload.arguments()) for _ in range(count)]
        return [rates_of(json.loads(run.result().stdout)) for run in runs]


def compare_sharing(setups: Sequence[Setup], workload: Workload, rounds: int) -> None:
    """Prints what two programs at once get out of the same cores, against one. The workload is one test."""
    samples: dict[Setup, list[tuple[float, float, float]]] = defaultdict(list)
    for setup in list(setups) * rounds:
        with setup.start() as client:
            ((test, alone),) = _rates_together(client, workload, 1)[0].items()
            pair = [rates[test] for rates in _rates_together(client, workload, 2)]
        samples[setup].append((alone, min(pair), 200 * min(pair) / alone))
    rows = [
        [test, setup.name, *(spread(column) for column in zip(*figures, strict=True))]
        for setup, figures in samples.items()
    ]
    print_table(["test", "set-up", "alone", "the slower of two", "twice that, % of alone"], rows)


def report_memory(setup: Setup, workload: Workload) -> None:
    with setup.start() as client, peak_pss_mib([worker.process.pid for worker in client.workers]) as peak:
        asked = requested_mib(client.run("llama-bench", [*workload.arguments(), "-v"]).stderr)
    held = peak.result()
    print(f"Workers' peak PSS: {held:.0f} MiB, for {asked:.0f} MiB of buffers ({held - asked:+.0f} MiB)")
