"""Downloads Granite 3.1 1B-A400M Instruct (Apache-2.0, by IBM), a mixture of experts, as a Q8_0 GGUF file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, LlamaFileType, get_tensor_name_map

from tools.blocks import add_blocks, to_blocks
from tools.checkpoint import add_tokenizer, download, interleave_rotary_pairs, read_shape, read_tensors
from tools.llama_file import Shape, llama_writer

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
NAME = "granite-3.1-1b-a400m-instruct-q8_0"


@dataclass(frozen=True)
class _GraniteMoe(Shape):
    architecture = "granitemoe"


def write_granite(path: Path) -> None:
    folder = download(REPOSITORY)
    config = json.loads((folder / "config.json").read_bytes())
    experts = {"experts": config["num_local_experts"], "experts_used": config["num_experts_per_tok"]}
    shape = _GraniteMoe(**asdict(read_shape(folder)) | experts)
    names = get_tensor_name_map(MODEL_ARCH.GRANITE_MOE, shape.layers)
    with llama_writer(path, REPOSITORY.split("/")[1], shape) as writer:
        writer.add_file_type(LlamaFileType.MOSTLY_Q8_0)
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
        add_tokenizer(writer, folder, "refact")
        for source, tensor in read_tensors(folder):
            if source.endswith("input_linear.weight"):
                layer = source.split(".")[2]
                gate, up = np.split(tensor, 2, axis=1)
                parts = {f"blk.{layer}.ffn_gate_exps.weight": gate, f"blk.{layer}.ffn_up_exps.weight": up}
            else:
                parts = {str(names.get_name(source, [".weight"])): tensor}
            for name, values in parts.items():
                if name.endswith(("attn_q.weight", "attn_k.weight")):
                    values = interleave_rotary_pairs(values, shape.head_width)
                if values.ndim == 1 or "gate_inp" in name:
                    writer.add_tensor(name, values)
                else:
                    blocks = to_blocks(values.reshape(-1, values.shape[-1]), "q8_0")
                    add_blocks(writer, name, values.shape, blocks, "q8_0")
