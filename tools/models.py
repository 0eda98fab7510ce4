"""Makes named models in .models/, each only when it is missing, and prints their paths.

Beside the listed names, MODEL-xLAYERS-TYPE is a published model's shape, cut to that many layers, with random
weights (qwen3-0.6b-x7-q8_0), and smollm2-only-TYPE is the real model with one weight type beside F16.
"""

import argparse
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tools import granite
from tools.architectures import PUBLISHED, cut
from tools.cache import MODELS_DIR, REAL_MODEL, cached, model_path
from tools.programs import quantize
from tools.smollm import write_smollm
from tools.timing_model import FILE_TYPES, LLAMA_1B, write_timing_model

REAL_MODEL_F16 = "smollm2-135m-instruct-f16"

TIMING_SHAPES = {
    "1b": LLAMA_1B,
    "1b-untied": replace(LLAMA_1B, tied_output=False),
    "13b": replace(LLAMA_1B, layers=212),  # ten times the bytes
}


def _write_quantized_smollm(path: Path, file_type: str) -> None:
    quantize(model(REAL_MODEL_F16), path, file_type)


def _writers() -> dict[str, Callable[[Path], None]]:
    writers: dict[str, Callable[[Path], None]] = {}
    for file_type in FILE_TYPES:
        for family, shape in TIMING_SHAPES.items():
            writers[f"{family}-{file_type}"] = partial(write_timing_model, shape=shape, file_type=file_type)
        writers[f"smollm2-135m-instruct-{file_type}"] = partial(_write_quantized_smollm, file_type=file_type)
    return writers | {REAL_MODEL_F16: write_smollm, granite.NAME: granite.write_granite}


WRITERS = _writers()


def _writer(name: str) -> Callable[[Path], None]:
    if match := re.fullmatch(r"(.+)-x(\d+)-(\w+)", name):
        return partial(write_timing_model, shape=cut(PUBLISHED[match[1]], int(match[2])), file_type=match[3])
    if match := re.fullmatch(r"smollm2-only-(\w+)", name):
        return partial(write_smollm, kind=match[1])
    return WRITERS[name]


def model(name: str = REAL_MODEL) -> Path:
    write = _writer(name)

    def announce_and_write(path: Path) -> None:
        print(f"making {MODELS_DIR.name}/{path.name}", file=sys.stderr)
        write(path)

    return cached(model_path(name), announce_and_write)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"{', '.join(sorted(WRITERS))} (default: {REAL_MODEL})")
    for name in parser.parse_args().names or [REAL_MODEL]:
        try:
            print(model(name))
        except KeyError as unknown:
            parser.error(f"{unknown} is not a known model or type; MODEL is one of {', '.join(PUBLISHED)}")


if __name__ == "__main__":
    main()
