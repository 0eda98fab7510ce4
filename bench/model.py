"""The models that are measured, and the work that one token of each takes."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from tools.cache import model_path
from tools.programs import BIN_DIR, run


def named_model(name: str) -> Path:
    """One of the models of `tools.models`, whose packages are needed only if it has yet to be made."""
    if not model_path(name).exists():
        from tools.models import model

        model(name)
    return model_path(name)


def _tensor_listing(model: Path) -> str:
    return run([BIN_DIR / "llama-gguf", model, "r", "n"]).stdout


def layer_count(model: Path) -> int:
    return len(set(re.findall(r"name = blk\.(\d+)\.", _tensor_listing(model))))


def even_layer_split(layers: int, workers: int) -> str:
    """llama-bench's -ts for equal shares of the layers. The output head counts as one more, on the last."""
    shares = [layers // workers + (worker < layers % workers) for worker in range(workers)]
    shares[-1] += 1
    return "/".join(map(str, shares))


@dataclass(frozen=True)
class TokenCost:
    """Of a dense model, attention aside."""

    decode_bytes: int
    prefill_multiply_adds: int


def token_cost(model: Path) -> TokenCost:
    listing = _tensor_listing(model)
    sizes = {name: int(size) for name, size in re.findall(r"name = (\S+), size = (\d+)", listing)}
    # A token reads one row of the embedding, unless the embedding is also the output head.
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    # Prefill applies the output head to its last token only.
    layer_shapes = re.findall(r"ne = \(([\d, ]+)\), name = blk\.", listing)
    return TokenCost(
        sum(sizes.values()), sum(math.prod(map(int, shape.split(","))) for shape in layer_shapes)
    )
