"""Models for timing only: random blocks, written directly because quantising takes minutes."""

import math
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray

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
    "q4_k_m": (GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q6_K),
    "q4_0": (GGMLQuantizationType.Q4_0, GGMLQuantizationType.Q6_K),
    "q8_0": (GGMLQuantizationType.Q8_0, GGMLQuantizationType.Q8_0),
    "f16": (GGMLQuantizationType.F16, GGMLQuantizationType.F16),
}

# As in a trained model, so that activations neither overflow nor become denormal.
WEIGHT_RMS = 0.02


def matrix_type(name: str, shape: Shape, file_type: str) -> GGMLQuantizationType:
    """The type that llama-quantize gives this matrix."""
    body, head = FILE_TYPES[file_type]
    if name == ("token_embd.weight" if shape.tied_output else "output.weight"):
        return head
    if file_type == "q4_k_m" and name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer, eighth = int(name.split(".")[1]), shape.layers // 8
        if not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2:
            return GGMLQuantizationType.Q6_K
    return body


def _half(value: float) -> NDArray[np.uint8]:
    return np.array([value], np.float16).view(np.uint8)


def _uniform_rms(levels: int) -> float:
    """Root mean square of a uniform choice among consecutive integers centred on zero."""
    return levels / math.sqrt(12)


def random_blocks(rng: np.random.Generator, kind: GGMLQuantizationType, weights: int) -> NDArray[np.uint8]:
    """Valid blocks, one a row, of weights with a mean near zero and an RMS near WEIGHT_RMS."""
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    if kind == GGMLQuantizationType.F16:
        values = rng.standard_normal((weights, 1), np.float32) * WEIGHT_RMS
        return values.astype(np.float16).view(np.uint8)
    blocks = rng.integers(0, 256, (weights // block_weights, block_bytes), np.uint8)
    match kind:
        case GGMLQuantizationType.Q4_0:
            # Levels run from -8 to 7; scales of either sign cancel that bias.
            signs = blocks[:, 1] & 0x80
            blocks[:, :2] = _half(WEIGHT_RMS / _uniform_rms(16))
            blocks[:, 1] |= signs
        case GGMLQuantizationType.Q8_0:
            # Kernels may negate a level, so quantisers never write -128.
            levels = blocks.view(np.int8)
            np.maximum(levels, -127, out=levels)
            blocks[:, :2] = _half(WEIGHT_RMS / _uniform_rms(255))
        case GGMLQuantizationType.Q4_K:
            # Each 6-bit minimum repeats its scale, which centres levels 0 to 15 on 7.5.
            scale = WEIGHT_RMS / (_uniform_rms(16) * _uniform_rms(127))
            blocks[:, 0:2] = _half(scale)
            blocks[:, 2:4] = _half(7.5 * scale)
            blocks[:, 8:12] = blocks[:, 4:8]
            blocks[:, 12:16] = (blocks[:, 12:16] & 0x0F) * 0x11
        case GGMLQuantizationType.Q6_K:
            # Five-bit group scales keep the block's own scale a normal half.
            blocks.view(np.int8)[:, 192:208] >>= 3
            blocks[:, 208:] = _half(WEIGHT_RMS / (_uniform_rms(64) * _uniform_rms(32)))
        case _:
            raise ValueError(f"no random blocks of type {kind.name}")
    return blocks


def write_timing_model(path: Path, shape: Shape, file_type: str) -> None:
    """Writes a dense model without a tokenizer, which llama-bench does not need."""
    rng = np.random.default_rng(0)
    with llama_writer(path, path.stem, shape) as writer:
        writer.add_file_type(LlamaFileType[f"MOSTLY_{file_type.upper()}"])
        writer.add_tokenizer_model("no_vocab")
        for name, dimensions in shape.tensors():
            if len(dimensions) == 1:
                writer.add_tensor(name, np.ones(dimensions, np.float32))
            else:
                kind = matrix_type(name, shape, file_type)
                blocks = random_blocks(rng, kind, math.prod(dimensions))
                writer.add_tensor(name, blocks.reshape(dimensions[0], -1), raw_dtype=kind)
