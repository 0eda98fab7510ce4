"""Weights of any type, by ggml's own quantisers. A type goes by ggml's name for it, in lower case."""

import ctypes
from functools import cache
from typing import cast

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray

from tools.programs import BIN_DIR

# ggml's numbers for the types that the gguf package does not know.
_NEWER_TYPES = {"mxfp4": 39, "nvfp4": 40, "q1_0": 41}


@cache
def _ggml() -> ctypes.CDLL:
    library = ctypes.CDLL(str(min((BIN_DIR.parent / "lib").glob("libggml-base.*"))))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    return library


def _number(kind: str) -> int:
    return _NEWER_TYPES.get(kind) or GGMLQuantizationType[kind.upper()]


def block_weights(kind: str) -> int:
    return int(_ggml().ggml_blck_size(_number(kind)))


def to_blocks(matrix: NDArray[np.float32], kind: str) -> NDArray[np.uint8]:
    """One block a row. A type that needs an importance matrix takes all columns as equal."""
    rows, width = matrix.shape
    values, importance = np.ascontiguousarray(matrix, np.float32), np.ones(width, np.float32)
    blocks = np.empty((matrix.size // block_weights(kind), _ggml().ggml_type_size(_number(kind))), np.uint8)
    wanted = importance.ctypes.data if _ggml().ggml_quantize_requires_imatrix(_number(kind)) else None
    _ggml().ggml_quantize_chunk(_number(kind), values.ctypes.data, blocks.ctypes.data, 0, rows, width, wanted)
    return blocks


def add_blocks(
    writer: GGUFWriter, name: str, dimensions: tuple[int, ...], blocks: NDArray[np.uint8], kind: str
) -> None:
    # Given unsigned bytes, the writer would look the type up to work out the dimensions.
    writer.add_tensor(name, blocks.view(np.int8), dimensions, cast("GGMLQuantizationType", _number(kind)))
