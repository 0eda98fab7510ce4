"""Downloads SmolLM2-135M-Instruct (Apache-2.0, by Hugging Face) and converts it to a GGUF file."""

from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, LlamaFileType, get_tensor_name_map

from tools.blocks import add_blocks, block_weights, to_blocks
from tools.checkpoint import add_tokenizer, download, interleave_rotary_pairs, read_shape, read_tensors
from tools.llama_file import llama_writer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _takes_type(name: str, row_length: int, kind: str) -> bool:
    # ggml multiplies by NVFP4 some thirty times slower than by other types.
    if kind == "nvfp4":
        return "ffn_down" in name
    return name.startswith("blk.") and row_length % block_weights(kind) == 0


def write_smollm(path: Path, kind: str = "f16") -> None:
    """The layers' matrices have the given type where their rows are whole blocks of it. The rest are F16."""
    folder = download(REPOSITORY)
    shape = read_shape(folder)
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, shape.layers)
    tensors = {names.get_name(name, [".weight"]): values for name, values in read_tensors(folder)}
    with llama_writer(path, REPOSITORY.split("/")[1], shape) as writer:
        writer.add_file_type(LlamaFileType.MOSTLY_F16)
        add_tokenizer(writer, folder, "smollm")
        for name, dimensions in shape.tensors():
            values = tensors[name].reshape(dimensions)
            if name.endswith(("attn_q.weight", "attn_k.weight")):
                values = interleave_rotary_pairs(values, shape.head_width)
            if values.ndim == 1:
                writer.add_tensor(name, values)
            elif _takes_type(name, dimensions[-1], kind):
                add_blocks(writer, name, dimensions, to_blocks(values, kind), kind)
            else:
                writer.add_tensor(name, values.astype(np.float16))
