"""The Llama architecture as a GGUF file: its shape, its tensors and its metadata."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gguf import GGUFWriter


@dataclass(frozen=True)
class Shape:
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

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each tensor's name and dimensions, outermost first as in NumPy."""
        yield "token_embd.weight", (self.vocabulary, self.width)
        for layer in range(self.layers):
            for name, dimensions in self._layer_tensors():
                yield f"blk.{layer}.{name}.weight", dimensions
        yield "output_norm.weight", (self.width,)
        if not self.tied_output:
            yield "output.weight", (self.vocabulary, self.width)

    def _layer_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "attn_norm", (self.width,)
        yield "attn_q", (self.heads * self.head_width, self.width)
        yield "attn_k", (self.kv_heads * self.head_width, self.width)
        yield "attn_v", (self.kv_heads * self.head_width, self.width)
        yield "attn_output", (self.width, self.heads * self.head_width)
        yield "ffn_norm", (self.width,)
        if self.experts:
            yield "ffn_gate_inp", (self.experts, self.width)
        suffix, stack = ("_exps", [self.experts]) if self.experts else ("", [])
        yield f"ffn_gate{suffix}", (*stack, self.ffn_width, self.width)
        yield f"ffn_up{suffix}", (*stack, self.ffn_width, self.width)
        yield f"ffn_down{suffix}", (*stack, self.width, self.ffn_width)


@contextmanager
def llama_writer(path: Path, name: str, shape: Shape) -> Iterator[GGUFWriter]:
    """A writer that has the shape's metadata. Add a tokenizer and tensors; leaving writes the file."""
    with closing(GGUFWriter(path, "llama")) as writer:
        writer.add_name(name)
        writer.add_block_count(shape.layers)
        writer.add_embedding_length(shape.width)
        writer.add_feed_forward_length(shape.ffn_width)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_key_length(shape.head_width)
        writer.add_value_length(shape.head_width)
        writer.add_rope_dimension_count(shape.head_width)
        writer.add_rope_freq_base(shape.rope_base)
        writer.add_layer_norm_rms_eps(shape.norm_epsilon)
        writer.add_vocab_size(shape.vocabulary)
        writer.add_context_length(shape.context)
        if shape.experts:
            writer.add_expert_count(shape.experts)
            writer.add_expert_used_count(shape.experts_used)
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
