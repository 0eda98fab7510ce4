"""Times the 1B model on Caravan and on any peers given, over TCP with TLS unless CARAVAN_TRANSPORT is set.

Suites:
  single    one worker: prefill, decode and the worker's memory (the default)
  survey    one worker on other shapes, weight types, depths and batch sizes
  sparse    a ReLU-squared model with 90% of its neurons silent, with and without skipping them
  sharing   two programs at once on one worker's cores
  layer     workers of one core each, split by layer, against one such worker
  tensor    the same split by tensor: decode, with a tied and an untied output head
  counts    messages, bytes and waits for each token, on 1 to 8 workers
  stock     the same worker serving upstream's own client, against upstream's server
  load      start to first token, cold and warm

With each worker and the client in a network namespace of its own, which needs root:
  ethernet  both splits and each CARAVAN_WIRE_TYPE at 1 Gbit/s
  wifi      the same at 200 Mbit/s with 2 ms each way
  trips     one-way trips for each token on 2 and 4 workers split by layer, on the real model
  load-ethernet, load-two-links
            start to first token with one worker at 1 Gbit/s, and with two on a link each
"""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.comparison import Workload, compare_sharing, compare_speed, report_memory
from bench.links import ETHERNET, WIFI, Link, compare_on_link, count_traffic, count_trips
from bench.loading import compare_starts
from bench.machine import processor_name
from bench.model import even_layer_split, layer_count, named_model
from bench.setups import Caravan, Cluster, Local, OtherBench, Setup, UpstreamRpc, add_setup_options, positive
from bench.stock import StockClient
from bench.survey import GROUPS, survey
from tools.network import obstacle
from tools.programs import ProgramError


def _upstream(
    options: argparse.Namespace, workers: int, threads: int, split: tuple[str, ...] = ()
) -> UpstreamRpc | None:
    if not options.peer_server:
        return None
    return UpstreamRpc(
        workers=workers, threads=threads, split=split, libraries=options.peer_libs, server=options.peer_server
    )


def _model(options: argparse.Namespace, family: str = "1b") -> Path:
    return Path(options.model or named_model(f"{family}-{options.type}"))


def _setups(
    options: argparse.Namespace, workers: int, threads: int, split: tuple[str, ...] = ()
) -> list[Setup]:
    setups: list[Setup] = [
        Caravan(workers=workers, threads=threads, split=split, cpu_engine=options.cpu_engine)
    ]
    if workers > 1:
        setups.append(Caravan(threads=threads, cpu_engine=options.cpu_engine))
    if upstream := _upstream(options, workers, threads, split):
        setups.append(upstream)
    cores = setups[0].distinct_cores
    if options.peer_libs:
        setups.append(Local(threads=cores, libraries=options.peer_libs))
    if cores < workers * threads:
        print(f"{workers * threads} threads share {cores} cores here, so these figures do not show scaling.")
    return setups


def _single(options: argparse.Namespace) -> None:
    workload = Workload(_model(options), options.prompt or 512, options.generate)
    print(f"\n{workload.model.stem}, one worker with {options.threads} threads")
    setups = _setups(options, 1, options.threads)
    if options.peer_bench:
        setups.append(OtherBench(threads=options.threads, command=options.peer_bench))
    compare_speed(setups, workload, options.rounds)
    report_memory(setups[0], workload)


def _survey(options: argparse.Namespace) -> None:
    print(f"\nOne worker with {options.threads} threads, in tokens/s")
    survey(_setups(options, 1, options.threads), options.groups, options.rounds)


def _sparse(options: argparse.Namespace) -> None:
    model = options.model or named_model("afm-4.5b-x8-q4_k_m")
    print(f"\n{model.stem}, one worker with {options.threads} threads")
    skipping = Caravan(threads=options.threads, label="Skipping")
    dense = replace(skipping, variables=(("CARAVAN_CPU_SPARSITY", "off"),), label="Not skipping")
    compare_speed([skipping, dense], Workload(model, options.prompt or 512, options.generate), options.rounds)


def _sharing(options: argparse.Namespace) -> None:
    # An upstream server takes one client at a time, and two Local runs take minutes, so there are no peers.
    setups = [Caravan(threads=options.threads, cpu_engine=options.cpu_engine)]
    workload = Workload(_model(options), options.prompt or 0, 0 if options.prompt else options.generate)
    print(
        f"\n{workload.model.stem}, {options.threads} threads for each program, on the same cores, in tokens/s"
    )
    compare_sharing(setups, workload, options.rounds)


def _stock(options: argparse.Namespace) -> None:
    upstream = _upstream(options, 1, options.threads)
    if not upstream:
        sys.exit("bench: the stock suite needs PEER_LIBS and PEER_SERVER")
    workload = Workload(_model(options), options.prompt or 512, options.generate)
    print(f"\n{workload.model.stem}, upstream's client on one worker with {options.threads} threads")
    ours = StockClient(threads=options.threads, libraries=options.peer_libs)
    compare_speed([ours, upstream], workload, options.rounds)


def _compare_split(options: argparse.Namespace, workload: Workload, *split: str) -> None:
    print(f"\n{workload.model.stem}, workers of one core each, -ub {workload.micro_batch} {' '.join(split)}")
    compare_speed(_setups(options, options.workers, 1, split), workload, options.rounds)


def _layer(options: argparse.Namespace) -> None:
    workload = Workload(_model(options), options.prompt or 2048, options.generate, 128)
    _compare_split(
        options,
        workload,
        "-sm",
        "layer",
        "-ts",
        even_layer_split(layer_count(workload.model), options.workers),
    )


def _tensor(options: argparse.Namespace) -> None:
    for family in ("1b",) if options.model else ("1b", "1b-untied"):
        workload = Workload(_model(options, family), options.prompt or 0, options.generate)
        _compare_split(options, workload, "-sm", "tensor")


def _on_hosts(options: argparse.Namespace) -> tuple[Caravan, UpstreamRpc | None]:
    """The set-ups of a suite that needs a network."""
    if reason := obstacle():
        sys.exit(f"bench: {reason}")
    if options.peer_server and "{host}" not in options.peer_server:
        sys.exit("bench: in a network, PEER_SERVER must listen on {host}")
    caravan = Caravan(workers=options.workers, threads=1, cpu_engine=options.cpu_engine)
    return caravan, _upstream(options, options.workers, 1)


def _slow_link(link: Link, options: argparse.Namespace) -> None:
    caravan, upstream = _on_hosts(options)
    workload = Workload(_model(options), options.prompt or 512, options.generate, 128)
    print(f"\n{workload.model.stem}, {options.workers} workers of one core each, -ub 128, {link}")
    compare_on_link(link, caravan, upstream, workload, options.rounds)


def _trips(options: argparse.Namespace) -> None:
    setups: list[Cluster] = [setup for setup in _on_hosts(options) if setup]
    # The less there is to compute, the less its noise hides the trips.
    workload = Workload(_model(options, "smollm2-135m-instruct"), 0, options.generate)
    print(f"\n{workload.model.stem}, -sm layer, decode")
    count_trips(setups, workload, options.rounds)


def _counts(options: argparse.Namespace) -> None:
    workload = Workload(_model(options), 0, max(options.generate, 2))
    print(f"\n{workload.model.stem}, for each decoded token")
    count_traffic(Caravan(threads=1, cpu_engine=options.cpu_engine), workload)


def _load(workers: int, on_ethernet: bool, options: argparse.Namespace) -> None:
    if options.peer_server and "{cache}" not in options.peer_server:
        sys.exit("bench: to time loading, PEER_SERVER must keep its cache in {cache}")
    if on_ethernet:
        _on_hosts(options)
    threads = max(options.threads // workers, 1)
    setups: list[Cluster] = [Caravan(workers=workers, threads=threads, cpu_engine=options.cpu_engine)]
    if upstream := _upstream(options, workers, threads):
        setups.append(upstream)
    model = _model(options)
    print(f"\n{model.stem}, start to first token, {ETHERNET if on_ethernet else 'loopback'}")
    compare_starts(setups, model, on_ethernet, options.rounds)


SUITES: dict[str, Callable[[argparse.Namespace], None]] = {
    "single": _single,
    "survey": _survey,
    "sparse": _sparse,
    "sharing": _sharing,
    "stock": _stock,
    "layer": _layer,
    "tensor": _tensor,
    "ethernet": partial(_slow_link, ETHERNET),
    "wifi": partial(_slow_link, WIFI),
    "trips": _trips,
    "counts": _counts,
    "load": partial(_load, 1, False),
    "load-ethernet": partial(_load, 1, True),
    "load-two-links": partial(_load, 2, True),
}


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", choices=SUITES)
    parser.add_argument(
        "--type", default="q4_k_m", choices=["q4_k_m", "q4_0", "q8_0", "f16"], help="of the weights"
    )
    parser.add_argument("--model", type=Path, help="a GGUF file to use instead of each suite's own")
    parser.add_argument("--threads", type=positive, default=2, help="of the single worker (default: 2)")
    parser.add_argument("--workers", type=int, default=2, choices=range(2, 9), help="in a split (default: 2)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument(
        "--prompt", type=positive, help="tokens to prefill (default: 2048 for layer, 0 for tensor, else 512)"
    )
    parser.add_argument("--generate", type=positive, default=64, help="tokens to decode (default: 64)")
    parser.add_argument(
        "--groups", nargs="+", choices=GROUPS, default=GROUPS, help="of survey (default: all)"
    )
    add_setup_options(parser)
    parser.add_argument(
        "--peer-bench",
        default=os.environ.get("PEER_BENCH"),
        metavar="COMMAND",
        help="another project's llama-bench with its own options, for single (default: $PEER_BENCH)",
    )
    parser.add_argument(
        "--peer-server",
        default=os.environ.get("PEER_SERVER"),
        metavar="COMMAND",
        help="starts an upstream RPC server, with {host}, {port}, {threads} and {cache} (a folder, or "
        "nothing) filled in; "
        "adds Upstream RPC (default: $PEER_SERVER)",
    )
    options = parser.parse_args()
    if options.peer_server and not options.peer_libs:
        parser.error("PEER_SERVER needs PEER_LIBS, whose libraries have the RPC client")
    return options


def main() -> None:
    options = _parse_options()
    print(processor_name())
    try:
        for suite in options.suites or ["single"]:
            SUITES[suite](options)
    except ProgramError as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
