"""Models for timing only. Their matrices are drawn from a few random blocks, as quantising takes minutes."""

import math
from functools import cache
from pathlib import Path
from statistics import NormalDist

import numpy as np
from gguf import LlamaFileType
from numpy.typing import NDArray

from tools.architectures import Arcee
from tools.blocks import add_blocks, block_weights, to_blocks
from tools.llama_file import Shape, llama_writer

LLAMA_1B = Shape(
    layers=16,
    width=2048,
    ffn_width=8192,
    heads=32,
    kv_heads=8,
    head_width=64,
    vocabulary=128_256,
    context=131_072,
    tied_output=True,
    rope_base=500_000.0,
)

# File type: the type of most matrices, and the type of the output head.
FILE_TYPES = {
    "q4_k_m": ("q4_k", "q6_k"),
    "q4_0": ("q4_0", "q6_k"),
    "q8_0": ("q8_0", "q8_0"),
    "f16": ("f16", "f16"),
}

# As in a trained model, so that activations neither overflow nor become denormal.
WEIGHT_RMS = 0.02

# The share of a ReLU model's neurons that a token leaves silent.
RELU_SPARSITY = 0.9

_POOL_WEIGHTS = 1 << 17


def matrix_type(name: str, shape: Shape, file_type: str) -> str:
    """The type that llama-quantize gives a Llama's matrix. A weight type's name means that type alone."""
    if name.endswith((".bias", "ffn_gate_inp.weight", "ssm_conv1d.weight")):
        return "f32"
    if file_type == "mxfp4_moe":
        return "mxfp4" if "_exps" in name else "q8_0"
    body, head = FILE_TYPES.get(file_type, (file_type, file_type))
    if name == ("token_embd.weight" if shape.tied_output else "output.weight"):
        return head
    if file_type == "q4_k_m" and ("attn_v." in name or "ffn_down" in name):
        layer, eighth = int(name.split(".")[1]), shape.layers // 8
        if not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2:
            return "q6_k"
    return body


@cache
def _block_pool(kind: str, mean: float, deviation: float) -> NDArray[np.uint8]:
    half = np.random.default_rng(0).standard_normal((_POOL_WEIGHTS // 512, 256), np.float32)
    values = np.concatenate([half, -half]) * np.float32(deviation) + np.float32(mean)
    return to_blocks(values, kind)


def random_blocks(
    rng: np.random.Generator, kind: str, weights: int, mean: float = 0.0, deviation: float = WEIGHT_RMS
) -> NDArray[np.uint8]:
    """Valid blocks, one a row, of normally distributed weights."""
    pool = _block_pool(kind, mean, deviation)
    return pool.take(rng.integers(len(pool), size=weights // block_weights(kind), dtype=np.int32), 0)


def _distribution(name: str, shape: Shape) -> tuple[float, float]:
    """A matrix's mean and standard deviation."""
    if isinstance(shape, Arcee):
        # The embedding outweighs what the layers add, so each FFN's input has a mean of 1 / sqrt(2), which
        # the up matrix turns into a negative bias.
        if name == "token_embd.weight":
            return 100.0, 100.0
        if "ffn_up" in name:
            return -NormalDist().inv_cdf(RELU_SPARSITY) * WEIGHT_RMS * math.sqrt(2 / shape.width), WEIGHT_RMS
    # Unless its own embedding stands out, each token chooses the experts that the one before did.
    return 0.0, 4.0 if shape.experts and name == "token_embd.weight" else WEIGHT_RMS


def _vector(name: str, dimensions: tuple[int, ...]) -> NDArray[np.float32]:
    value = 0.0 if name.endswith(".bias") else -0.1 if name.endswith("ssm_a") else 1.0
    return np.full(dimensions, value, np.float32)


def write_timing_model(path: Path, shape: Shape, file_type: str) -> None:
    """Writes a model without a tokenizer, which llama-bench does not need."""
    rng = np.random.default_rng(0)
    with llama_writer(path, path.stem, shape) as writer:
        if file_type in FILE_TYPES:
            writer.add_file_type(LlamaFileType[f"MOSTLY_{file_type.upper()}"])
        writer.add_tokenizer_model("no_vocab")
        for name, dimensions in shape.tensors():
            if len(dimensions) == 1 or dimensions[-1] == 1:
                writer.add_tensor(name, _vector(name, dimensions))
            else:
                kind = matrix_type(name, shape, file_type)
                blocks = random_blocks(rng, kind, math.prod(dimensions), *_distribution(name, shape))
                add_blocks(writer, name, dimensions, blocks, kind)
