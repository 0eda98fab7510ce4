"""Downloads SmolLM2-135M-Instruct (Apache-2.0, by Hugging Face) and converts it to a GGUF file."""

import json
from pathlib import Path

import numpy as np
import safetensors
from gguf import MODEL_ARCH, GGUFWriter, LlamaFileType, SpecialVocab, TokenType, get_tensor_name_map
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

from tools.blocks import add_blocks, block_weights, to_blocks
from tools.llama_file import Shape, llama_writer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def _read_shape(folder: Path) -> Shape:
    config = json.loads((folder / "config.json").read_bytes())
    return Shape(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        ffn_width=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_width=config["hidden_size"] // config["num_attention_heads"],
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
        tied_output=config["tie_word_embeddings"],
        rope_base=config["rope_theta"],
        norm_epsilon=config["rms_norm_eps"],
    )


def _add_tokenizer(writer: GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens])
    writer.add_add_bos_token(False)
    SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _read_tensors(folder: Path) -> dict[str, NDArray[np.float32]]:
    tensors = {}
    contents = (folder / "model.safetensors").read_bytes()
    for name, tensor in safetensors.deserialize(contents):  # type: ignore[no-untyped-call]
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{REPOSITORY}: {name} is {tensor['dtype']}, not BF16")
        # NumPy has no bfloat16, which is the upper half of a float32.
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        tensors[name] = bits.view(np.float32).reshape(tensor["shape"])
    return tensors


def _interleave_rotary_pairs(matrix: NDArray[np.float32], head_width: int) -> NDArray[np.float32]:
    """The checkpoint rotates row i of a head with row i + head_width / 2; ggml rotates neighbours."""
    return matrix.reshape(-1, 2, head_width // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def write_smollm(path: Path, kind: str = "f16") -> None:
    """The layers' matrices have the given type where their rows are whole blocks of it. The rest are F16."""
    folder = Path(snapshot_download(REPOSITORY, allow_patterns=FILES))
    shape = _read_shape(folder)
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, shape.layers)
    tensors = {names.get_name(name, [".weight"]): values for name, values in _read_tensors(folder).items()}
    with llama_writer(path, REPOSITORY.split("/")[1], shape) as writer:
        writer.add_file_type(LlamaFileType.MOSTLY_F16)
        _add_tokenizer(writer, folder)
        for name, dimensions in shape.tensors():
            values = tensors[name].reshape(dimensions)
            if name.endswith(("attn_q.weight", "attn_k.weight")):
                values = _interleave_rotary_pairs(values, shape.head_width)
            if values.ndim == 1:
                writer.add_tensor(name, values)
            elif name.startswith("blk.") and dimensions[-1] % block_weights(kind) == 0:
                add_blocks(writer, name, dimensions, to_blocks(values, kind), kind)
            else:
                writer.add_tensor(name, values.astype(np.float16))
