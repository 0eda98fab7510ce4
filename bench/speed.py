"""Times the 1B model on Caravan and on any peers given, over TCP with TLS unless CARAVAN_TRANSPORT is set.

Suites:
  single  one worker: prefill, decode and the worker's memory (the default)
  layer   workers of one core each, split by layer, against one such worker
  tensor  the same split by tensor: decode, with a tied and an untied output head
"""

import argparse
import os
import sys

from bench.comparison import Workload, compare_speed, report_memory
from bench.machine import processor_name
from bench.model import named_model
from bench.setups import Caravan, Local, Setup, UpstreamRpc, add_setup_options, positive
from tools.programs import ProgramError

LAYERS_OF_1B = 16


def even_layer_split(layers: int, workers: int) -> str:
    """llama-bench's -ts for equal shares of the layers. The output head counts as one more, on the last."""
    shares = [layers // workers + (worker < layers % workers) for worker in range(workers)]
    shares[-1] += 1
    return "/".join(map(str, shares))


def _setups(
    options: argparse.Namespace, workers: int, threads: int, split: tuple[str, ...] = ()
) -> list[Setup]:
    setups: list[Setup] = [
        Caravan(workers=workers, threads=threads, split=split, cpu_engine=options.cpu_engine)
    ]
    if workers > 1:
        setups.append(Caravan(threads=threads, cpu_engine=options.cpu_engine))
    if options.peer_server:
        setups.append(
            UpstreamRpc(
                workers=workers,
                threads=threads,
                split=split,
                libraries=options.peer_libs,
                server=options.peer_server,
            )
        )
    cores = setups[0].distinct_cores
    if options.peer_libs:
        setups.append(Local(threads=cores, libraries=options.peer_libs))
    if cores < workers * threads:
        print(f"{workers * threads} threads share {cores} cores here, so these figures do not show scaling.")
    return setups


def _single(options: argparse.Namespace) -> None:
    workload = Workload(named_model(f"1b-{options.type}"), options.prompt or 512, options.generate)
    print(f"\n{workload.model.stem}, one worker with {options.threads} threads")
    setups = _setups(options, 1, options.threads)
    compare_speed(setups, workload, options.rounds)
    report_memory(setups[0], workload)


def _compare_split(options: argparse.Namespace, workload: Workload, *split: str) -> None:
    print(f"\n{workload.model.stem}, workers of one core each, -ub {workload.micro_batch} {' '.join(split)}")
    compare_speed(_setups(options, options.workers, 1, split), workload, options.rounds)


def _layer(options: argparse.Namespace) -> None:
    workload = Workload(named_model(f"1b-{options.type}"), options.prompt or 2048, options.generate, 128)
    _compare_split(options, workload, "-sm", "layer", "-ts", even_layer_split(LAYERS_OF_1B, options.workers))


def _tensor(options: argparse.Namespace) -> None:
    for family in ("1b", "1b-untied"):
        workload = Workload(named_model(f"{family}-{options.type}"), options.prompt or 0, options.generate)
        _compare_split(options, workload, "-sm", "tensor")


SUITES = {"single": _single, "layer": _layer, "tensor": _tensor}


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
    parser.add_argument("--threads", type=positive, default=2, help="of the single worker (default: 2)")
    parser.add_argument("--workers", type=int, default=2, choices=range(2, 9), help="in a split (default: 2)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument(
        "--prompt", type=positive, help="tokens to prefill (default: 512, 2048 and 0 by suite)"
    )
    parser.add_argument("--generate", type=positive, default=64, help="tokens to decode (default: 64)")
    add_setup_options(parser)
    parser.add_argument(
        "--peer-server",
        default=os.environ.get("PEER_SERVER"),
        metavar="COMMAND",
        help="starts an upstream RPC server on 127.0.0.1, with {port} and {threads} filled in; "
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
