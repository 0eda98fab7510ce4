"""What the network costs a split: speed on slow links, and trips, messages and bytes for each token."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from bench.comparison import Workload, rates_of, time_once
from bench.model import even_layer_split, layer_count
from bench.setups import Caravan, Cluster, UpstreamRpc
from bench.table import print_table, spread
from tools.traffic import DEBUG, Traffic

MODES = ("layer", "tensor")
TRIP_MS = 5

# A reply of this size answers an allocation or a question about memory.
NUMBERS_REPLY_BYTES = 22


@dataclass(frozen=True)
class Link:
    megabits: int
    delay_ms: float  # each way

    def __str__(self) -> str:
        return f"{self.megabits} Mbit/s" + (f", {self.delay_ms:g} ms each way" if self.delay_ms else "")


ETHERNET = Link(1000, 0)
WIFI = Link(200, 2)


def _split(mode: str, model: Path, workers: int) -> tuple[str, ...]:
    shares = ("-ts", even_layer_split(layer_count(model), workers)) if mode == "layer" else ()
    return ("-sm", mode, *shares)


def _time_on(link: Link, setup: Cluster, workload: Workload) -> dict[str, float]:
    """The rate is limited once the model has loaded: after a first test of one token, in a pause."""
    with replace(setup, delay_ms=link.delay_ms).start() as client:
        assert client.network
        arguments = ["-p", "1", *workload.arguments(), "--progress", "--delay", "1"]
        with client.running("llama-bench", arguments) as process:
            process.await_log(r"benchmark 2/\d+: starting")
            client.network.limit_rate(link.megabits)
            return rates_of(json.loads(process.output())[1:])


def _report_rates(rates: Mapping[str, Mapping[str, list[float]]]) -> None:
    (base_name, base), *_ = rates.items()
    header = ["set-up", *(column for test in base for column in (f"{test} tokens/s", f"of {base_name}"))]
    rows = [[name] for name in rates]
    for row, tests in zip(rows, rates.values(), strict=True):
        for test, samples in tests.items():
            row += [spread(samples), f"{median(samples) / median(base[test]):.2f}x"]
    print_table(header, rows)


def compare_on_link(
    link: Link, caravan: Caravan, upstream: UpstreamRpc | None, workload: Workload, rounds: int
) -> None:
    """Prints the speed of each way to split, against that of one worker behind the same link."""
    setups: dict[str, Cluster] = {"one worker": replace(caravan, workers=1)}
    for mode in MODES:
        split = _split(mode, workload.model, caravan.workers)
        setups[f"-sm {mode}"] = replace(caravan, split=split)
        for wire_type in ("f16", "q8"):
            variables = (("CARAVAN_WIRE_TYPE", wire_type),)
            setups[f"-sm {mode}, {wire_type}"] = replace(caravan, split=split, variables=variables)
        if upstream:
            setups[f"-sm {mode}, upstream RPC"] = replace(upstream, split=split)
    rates: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in setups}
    for round_number in range(1, rounds + 1):
        for name, setup in setups.items():
            for test, rate in _time_on(link, setup, workload).items():
                rates[name][test].append(rate)
                print(f"  round {round_number} of {rounds}, {name}: {test} {rate:.1f}", file=sys.stderr)
    _report_rates(rates)


def _token_ms(setup: Cluster, workload: Workload) -> float:
    (rate,) = time_once(setup, workload).values()
    return 1000 / rate


def count_trips(setups: list[Cluster], workload: Workload, rounds: int) -> None:
    """Prints how many one-way trips a token waits for, from the time that a delay on every link adds."""
    rows = []
    for workers in (2, 4):
        for setup in setups:
            split = replace(setup, workers=workers, split=_split("layer", workload.model, workers))
            pairs = [
                [_token_ms(replace(split, delay_ms=delay), workload) for delay in (0, TRIP_MS)]
                for _ in range(rounds)
            ]
            near, far = (list(times) for times in zip(*pairs, strict=True))
            rows.append(
                [split.name, spread(near), spread(far), f"{(median(far) - median(near)) / TRIP_MS:.1f}"]
            )
    print_table(["set-up", "ms a token", f"with {TRIP_MS} ms each way", "one-way trips"], rows)


def _counts(setup: Caravan, workload: Workload) -> list[float]:
    """For each token, in the order of the columns of `count_traffic`."""
    with replace(setup, variables=tuple(DEBUG.items())).start() as client:
        log = client.run("llama-bench", [*workload.arguments(), "--no-warmup"]).stderr
        workers = Traffic("".join(worker.process.log() for worker in client.workers))
    # Every token ends in a read from the same worker. The first token also carries the graphs.
    last = re.escape(Traffic(log).messages("READ")[-1].to)
    reads = [read.start() for read in re.finditer(rf"caravan: to {last}: READ, \d+ bytes", log)]
    sent, steps = Traffic(log[reads[0] : reads[-1]]), len(reads) - 1
    from_client = [len(sent.messages()), sent.size(), sent.flushes.total(), sent.round_trips]
    among = workers.messages("PEER_DATA", "PEER_CREDIT")
    outputs = [reply.size for reply in workers.messages("REPLY") if reply.size > NUMBERS_REPLY_BYTES]
    from_workers = [len(among), sum(message.size for message in among), sum(outputs)]
    return [count / steps for count in from_client] + [count / len(reads) for count in from_workers]


def count_traffic(caravan: Caravan, workload: Workload) -> None:
    """Prints what a decoded token sends, before TLS and TCP add their headers."""
    rows = []
    for mode, sizes in (("layer", (1, 2, 4, 8)), ("tensor", (2, 4, 8))):
        for workers in sizes:
            setup = replace(caravan, workers=workers, split=_split(mode, workload.model, workers))
            counts = (f"{count:,.1f}".removesuffix(".0") for count in _counts(setup, workload))
            rows.append([mode, str(workers), *counts])
    client = ["client's messages", "bytes", "flushes", "waits"]
    print_table(["-sm", "workers", *client, "messages among workers", "bytes", "bytes to the client"], rows)
    print("Replies in flight together count as one wait. Logging slows the client, which adds flushes.")
