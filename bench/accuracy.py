"""Measures how far a real model's predictions on Caravan diverge from the packaged llama.cpp's local run.

The bound, checked when PEER_LIBS is given: Caravan's mean KL divergence is at most twice Local's, both with
the prefill kernels (-ub 512) and with the decode kernels (-ub 1).
"""

import argparse
import hashlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.model import named_model
from bench.setups import Caravan, Local, Setup, add_setup_options, positive
from bench.stock import StockClient
from bench.table import print_table
from bench.text import english_text
from tools.cache import MODELS_DIR, REAL_MODEL, cached
from tools.programs import BIN_DIR, Command, ProgramError, run

MICRO_BATCHES = (512, 1)
BOUND = 2.0
WEIGHT_TYPES = [
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"),
    *("mxfp4", "nvfp4", "f16", "bf16", "f32", "q1_0", "tq1_0", "tq2_0"),
    *("iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"),
]


@dataclass(frozen=True)
class Sample:
    """How much of the text is read. The second half of each chunk is scored."""

    chunks: int
    chunk_tokens: int


@dataclass(frozen=True)
class Divergence:
    mean_kl: float
    same_top_percent: float
    perplexity: float


def _common_arguments(model: Path, logits: Path, sample: Sample) -> Command:
    return [
        "-m",
        model,
        "--kl-divergence-base",
        logits,
        *f"-c {sample.chunk_tokens} -b {sample.chunk_tokens} -fa on".split(),
    ]


def base_logits(model: Path, sample: Sample) -> Path:
    """The packaged build's predictions, kept for as long as model, text and program stay the same."""
    program, text = BIN_DIR / "llama-perplexity", english_text()
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(text.encode() + program.read_bytes())

    def write(path: Path) -> None:
        print(f"running {model.name} locally, once", file=sys.stderr)
        run(
            [
                program,
                *_common_arguments(model, path, sample),
                "-p",
                text,
                "--no-escape",
                "--chunks",
                str(sample.chunks),
                "-dev",
                "none",
            ]
        )

    name = f"{model.stem}-{sample.chunks}x{sample.chunk_tokens}-{digest.hexdigest()[:16]}.kld"
    return cached(MODELS_DIR / "logits" / name, write)


def measure(setup: Setup, model: Path, base: Path, sample: Sample, micro_batch: int) -> Divergence:
    arguments = [*_common_arguments(model, base, sample), "--kl-divergence", "-ub", str(micro_batch)]
    with setup.start() as client:
        result = client.run("llama-perplexity", arguments)

    def figure(label: str) -> float:
        if match := re.search(rf"^{label} *: +(\S+) ", result.stdout, re.MULTILINE):
            return float(match[1])
        raise ProgramError(result.args, "printed no statistics", result.stderr)

    return Divergence(figure("Mean +KLD"), figure("Same top p"), figure(r"Mean PPL\(Q\)"))


def _compare(setups: list[Setup], model: Path, sample: Sample) -> bool:
    """Prints the table, and returns whether the first set-up is within the bound of each other."""
    base = base_logits(model, sample)
    rows, within_bound = [], True
    for micro_batch in MICRO_BATCHES:
        results = [measure(setup, model, base, sample, micro_batch) for setup in setups]
        subject = results[0]
        within_bound &= all(subject.mean_kl <= BOUND * result.mean_kl for result in results[1:])
        for setup, result in zip(setups, results, strict=True):
            ratio = (
                "" if result is subject or result.mean_kl <= 0 else f"{subject.mean_kl / result.mean_kl:.2f}x"
            )
            figures = [f"{result.perplexity:.3f}", f"{result.same_top_percent:.1f}%", f"{result.mean_kl:.6f}"]
            rows.append([str(micro_batch), setup.name, *figures, ratio])
    print_table(["-ub", "set-up", "perplexity", "same top token", "mean KL", f"{setups[0].name}'s is"], rows)
    return within_bound


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("--model", type=Path, help=f"a GGUF file (default: {REAL_MODEL})")
    parser.add_argument(
        "--types",
        nargs="+",
        choices=["all", *WEIGHT_TYPES],
        metavar="TYPE",
        help="instead, the real model with each of these weight types beside F16, or with `all` in turn",
    )
    parser.add_argument("--workers", type=positive, default=1, help="default: 1")
    parser.add_argument("--threads", type=positive, help="of each worker (default: 2 for one worker, else 1)")
    parser.add_argument("--split-mode", default="layer", choices=["layer", "tensor"], help="default: layer")
    parser.add_argument("--chunks", type=positive, default=8, help="of the text (default: 8)")
    parser.add_argument("--chunk-tokens", type=positive, default=512, choices=[256, 512], help="default: 512")
    parser.add_argument(
        "--stock", action="store_true", help="use upstream's client, from PEER_LIBS, on the workers"
    )
    add_setup_options(parser)
    options = parser.parse_args()
    if options.model and not options.model.is_file():
        parser.error(f"no model at {options.model}")
    if options.stock and not options.peer_libs:
        parser.error("--stock needs PEER_LIBS, whose libraries have the RPC client")
    return options


def _models(options: argparse.Namespace) -> Iterator[Path]:
    if not options.types:
        yield options.model or named_model(REAL_MODEL)
        return
    for weight_type in WEIGHT_TYPES if "all" in options.types else options.types:
        yield named_model(f"smollm2-only-{weight_type}")


def main() -> None:
    options = _parse_options()
    caravan = Caravan(
        workers=options.workers,
        threads=options.threads or (2 if options.workers == 1 else 1),
        split=("-sm", options.split_mode),
        cpu_engine=options.cpu_engine,
    )
    setups: list[Setup] = [caravan]
    if options.stock:
        setups = [
            StockClient(
                workers=caravan.workers,
                threads=caravan.threads,
                split=caravan.split,
                libraries=options.peer_libs,
            )
        ]
    if options.peer_libs:
        setups.append(Local(threads=caravan.distinct_cores, libraries=options.peer_libs))
    sample = Sample(options.chunks, options.chunk_tokens)
    outside = []
    try:
        for model in _models(options):
            print(
                f"{model.stem}, {sample.chunks * sample.chunk_tokens} tokens, -sm {options.split_mode}",
                flush=True,
            )
            if not _compare(setups, model, sample):
                outside.append(model.stem)
    except ProgramError as error:
        sys.exit(f"accuracy: {error}")
    if outside:
        sys.exit(f"accuracy: the mean KL divergence is over {BOUND:g} times Local's on {', '.join(outside)}")
    print("Within the bound." if options.peer_libs else "Give PEER_LIBS to check the bound against Local.")


if __name__ == "__main__":
    main()
