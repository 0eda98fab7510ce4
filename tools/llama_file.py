"""The Llama architecture as a GGUF file: its shape, its tensors and its metadata."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from gguf import GGUFWriter

Tensors = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Shape:
    architecture: ClassVar[str] = "llama"

    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    context: int
    tied_output: bool = False
    experts: int = 0
    experts_used: int = 0
    rope_base: float = 10_000.0
    norm_epsilon: float = 1e-5

    def tensors(self) -> Tensors:
        """Each tensor's name and dimensions, outermost first as in NumPy."""
        yield "token_embd.weight", (self.vocabulary, self.width)
        for layer in range(self.layers):
            for name, dimensions in self.layer_tensors(layer):
                yield f"blk.{layer}.{name}", dimensions
        yield "output_norm.weight", (self.width,)
        if not self.tied_output:
            yield "output.weight", (self.vocabulary, self.width)

    def layer_tensors(self, layer: int) -> Tensors:
        yield "attn_norm.weight", (self.width,)
        yield from self.attention_tensors()
        yield "ffn_norm.weight", (self.width,)
        yield from self.ffn_tensors()

    def attention_tensors(self) -> Tensors:
        yield "attn_q.weight", (self.heads * self.head_width, self.width)
        yield "attn_k.weight", (self.kv_heads * self.head_width, self.width)
        yield "attn_v.weight", (self.kv_heads * self.head_width, self.width)
        yield "attn_output.weight", (self.width, self.heads * self.head_width)

    def ffn_tensors(self) -> Tensors:
        if self.experts:
            yield "ffn_gate_inp.weight", (self.experts, self.width)
        suffix, stack = ("_exps", [self.experts]) if self.experts else ("", [])
        yield f"ffn_gate{suffix}.weight", (*stack, self.ffn_width, self.width)
        yield f"ffn_up{suffix}.weight", (*stack, self.ffn_width, self.width)
        yield f"ffn_down{suffix}.weight", (*stack, self.width, self.ffn_width)

    def kv_heads_by_layer(self) -> int | list[int]:
        return self.kv_heads

    def describe(self, writer: GGUFWriter) -> None:
        """Adds the metadata in which an architecture differs from the others."""
        writer.add_rope_dimension_count(self.head_width)


@contextmanager
def llama_writer(path: Path, name: str, shape: Shape) -> Iterator[GGUFWriter]:
    """A writer that has the shape's metadata. Add a tokenizer and tensors; leaving writes the file."""
    with closing(GGUFWriter(path, shape.architecture)) as writer:
        writer.add_name(name)
        writer.add_block_count(shape.layers)
        writer.add_embedding_length(shape.width)
        writer.add_feed_forward_length(shape.ffn_width)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads_by_layer())
        writer.add_key_length(shape.head_width)
        writer.add_value_length(shape.head_width)
        writer.add_rope_freq_base(shape.rope_base)
        writer.add_layer_norm_rms_eps(shape.norm_epsilon)
        writer.add_vocab_size(shape.vocabulary)
        writer.add_context_length(shape.context)
        if shape.experts:
            writer.add_expert_count(shape.experts)
            writer.add_expert_used_count(shape.experts_used)
        shape.describe(writer)
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
