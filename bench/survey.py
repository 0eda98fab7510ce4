"""One worker against its peers over many shapes, weight types, depths and batch sizes.

To keep a round to minutes, the published shapes are cut to a few layers (see `tools.models`).
"""

import json
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

from bench.comparison import rates_of
from bench.model import named_model
from bench.server import HOST, free_port
from bench.setups import Client, Setup
from bench.table import print_table
from tools.cache import REAL_MODEL

SERVER_REQUESTS = 4
SERVER_TOKENS = 64


def _alone(client: Client, model: Path, options: list[str]) -> dict[str, float]:
    flash_attention = [] if "-fa" in options else ["-fa", "1"]
    arguments = ["-m", str(model), *flash_attention, "-r", "1", "-o", "json", *options]
    return rates_of(json.loads(client.run("llama-bench", arguments).stdout))


def _batched(client: Client, model: Path, options: list[str]) -> dict[str, float]:
    """The program may exit without printing its last line, which is therefore a spare, of one sequence."""
    arguments = [
        "-m",
        str(model),
        "-fa",
        "on",
        "-c",
        "8192",
        "-fit",
        "off",
        "--output-format",
        "jsonl",
        *options,
    ]
    lines = client.run("llama-batched-bench", arguments).stdout.splitlines()
    tests = [json.loads(line) for line in lines if line.startswith("{")]
    return {f"{test['pl']} x tg{test['tg']}": test["speed_tg"] for test in tests if test["pl"] > 1}


def _served(client: Client, model: Path, options: list[str]) -> dict[str, float]:
    port = free_port()

    def complete(number: int) -> int:
        body = {"prompt": f"Chapter {number}.", "n_predict": SERVER_TOKENS, "ignore_eos": True, "top_k": 1}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{HOST}:{port}/completion", json.dumps(body).encode()) as reply:
            return int(json.load(reply)["tokens_predicted"])

    arguments = f"-fa on -c 2048 -fit off -np {SERVER_REQUESTS} --host {HOST} --port {port}".split()
    with client.running("llama-server", ["-m", model, *arguments, *options]) as server:
        server.await_log("server is listening")
        with ThreadPoolExecutor(SERVER_REQUESTS) as requests:
            start = time.monotonic()
            tokens = sum(requests.map(complete, range(SERVER_REQUESTS)))
            return {f"server, {SERVER_REQUESTS} x tg{SERVER_TOKENS}": tokens / (time.monotonic() - start)}


@dataclass(frozen=True)
class Trial:
    group: str
    model: str
    options: str = "-p 128 -n 32"
    time: Callable[[Client, Path, list[str]], dict[str, float]] = _alone
    note: str = ""


TRIALS = [
    Trial("shapes", REAL_MODEL, "-p 256 -n 64"),
    Trial("shapes", "qwen3-0.6b-x7-q8_0", "-p 256 -n 64"),
    Trial("shapes", "qwen3.5-2b-x4-q4_k_m"),
    Trial("shapes", "granite4-h-3b-x6-q4_k_m"),
    Trial("shapes", "gemma3-4b-x6-q4_0"),
    Trial("shapes", "llama-8b-x3-q4_k_m"),
    Trial("shapes", "gpt-oss-20b-x3-mxfp4_moe"),
    Trial("shapes", "qwen3-30b-a3b-x3-q4_k_m"),
    *(
        Trial("types", f"llama-3b-x3-{kind}", "-p 64 -n 24")
        for kind in ("iq2_xs", "iq3_s", "q2_k", "q3_k", "iq4_xs", "q5_k", "q6_k", "bf16", "f16")
    ),
    Trial("depths", "qwen3-0.6b-x2-q8_0", "-p 128 -n 64 -d 4096", note=" at 4k"),
    Trial(
        "depths", "qwen3-0.6b-x2-q8_0", "-p 128 -n 64 -d 4096 -ctk q8_0 -ctv q8_0", note=" at 4k, Q8_0 cache"
    ),
    Trial("depths", "qwen3-0.6b-x2-q8_0", "-p 128 -n 64 -d 4096 -fa 0", note=" at 4k, no flash attention"),
    Trial("depths", "qwen3-0.6b-x1-q8_0", "-p 64 -n 32 -d 16384", note=" at 16k"),
    Trial("batches", "llama-8b-x3-q4_k_m", "-npp 2 -ntg 8 -npl 2,4,8,32,1", _batched),
    Trial("batches", "qwen3-30b-a3b-x3-q4_k_m", "-npp 2 -ntg 12 -npl 4,16,1", _batched),
    Trial("batches", "qwen3.5-2b-x4-q4_k_m", "-npp 2 -ntg 24 -npl 8,1", _batched),
    Trial("batches", REAL_MODEL, "", _served),
]
GROUPS = list(dict.fromkeys(trial.group for trial in TRIALS))

_Rates = dict[tuple[str, str], dict[Setup, list[float]]]


def _report(rates: _Rates, setups: Sequence[Setup]) -> None:
    subject, *peers = setups
    ratios: dict[Setup, list[float]] = {peer: [] for peer in peers}
    rows = []
    for cell, samples in rates.items():
        for peer in peers:
            ratios[peer].append(median(samples[subject]) / median(samples[peer]))
        speeds = [f"{median(samples[setup]):.1f}" for setup in setups]
        rows.append([*cell, *speeds, *(f"{ratios[peer][-1]:.2f}x" for peer in peers)])
    for label, summary in (("geometric mean", geometric_mean), ("least", min)) if peers else ():
        rows.append([label, "", *[""] * len(setups), *(f"{summary(ratios[peer]):.2f}x" for peer in peers)])
    names = [setup.name for setup in setups]
    print_table(["model", "test", *names, *(f"against {name}" for name in names[1:])], rows)


def survey(setups: Sequence[Setup], groups: Sequence[str], rounds: int) -> None:
    """Prints tokens a second, and the first set-up's against each other's. They take turns at each trial."""
    trials = [(trial, named_model(trial.model)) for trial in TRIALS if trial.group in groups]
    rates: _Rates = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        clients = {setup: stack.enter_context(setup.start()) for setup in setups}
        for trial, model in trials * rounds:
            for setup, client in clients.items():
                timed = trial.time(client, model, trial.options.split())
                for test, rate in timed.items():
                    rates[trial.model, test + trial.note][setup].append(rate)
                summary = ", ".join(f"{test}{trial.note} {rate:.1f}" for test, rate in timed.items())
                print(f"  {trial.model}, {setup.name}: {summary}", file=sys.stderr)
    _report(rates, setups)
