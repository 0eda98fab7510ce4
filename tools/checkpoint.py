"""Reads a Hugging Face checkpoint of a model that is built like Llama."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors
from gguf import GGUFWriter, SpecialVocab, TokenType
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

from tools.llama_file import Shape

_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def download(repository: str) -> Path:
    return Path(snapshot_download(repository, allow_patterns=_FILES))


def read_shape(folder: Path) -> Shape:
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


def add_tokenizer(writer: GGUFWriter, folder: Path, splitter: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens])
    writer.add_add_bos_token(False)
    SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def read_tensors(folder: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    contents = (folder / "model.safetensors").read_bytes()
    for name, tensor in safetensors.deserialize(contents):  # type: ignore[no-untyped-call]
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{folder}: {name} is {tensor['dtype']}, not BF16")
        # NumPy has no bfloat16, which is the upper half of a float32.
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(tensor["shape"])


def interleave_rotary_pairs(matrix: NDArray[np.float32], head_width: int) -> NDArray[np.float32]:
    """The checkpoint rotates row i of a head with row i + head_width / 2; ggml rotates neighbours."""
    return matrix.reshape(-1, 2, head_width // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)
