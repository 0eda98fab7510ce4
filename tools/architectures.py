"""Architectures beside Llama's, and the shapes of published models, for making models to time."""

from dataclasses import dataclass, replace
from typing import TypeVar

from gguf import GGUFWriter

from tools.llama_file import Shape, Tensors


@dataclass(frozen=True)
class Qwen3(Shape):
    architecture = "qwen3"

    def attention_tensors(self) -> Tensors:
        yield from super().attention_tensors()
        yield "attn_q_norm.weight", (self.head_width,)
        yield "attn_k_norm.weight", (self.head_width,)


@dataclass(frozen=True)
class Qwen3Moe(Qwen3):
    architecture = "qwen3moe"

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_expert_feed_forward_length(self.ffn_width)


@dataclass(frozen=True)
class Gemma3(Qwen3):
    """Five layers in six see only a window."""

    architecture = "gemma3"

    def layer_tensors(self, layer: int) -> Tensors:
        yield from super().layer_tensors(layer)
        yield "post_attention_norm.weight", (self.width,)
        yield "post_ffw_norm.weight", (self.width,)

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_sliding_window(1024)


@dataclass(frozen=True)
class GptOss(Shape):
    """Every matrix has a bias, attention has sinks, and every other layer sees only a window."""

    architecture = "gpt-oss"

    def layer_tensors(self, layer: int) -> Tensors:
        yield "attn_norm.weight", (self.width,)
        yield "post_attention_norm.weight", (self.width,)
        yield "attn_sinks.weight", (self.heads,)
        for name, dimensions in (*self.attention_tensors(), *self.ffn_tensors()):
            yield name, dimensions
            yield name.replace(".weight", ".bias"), dimensions[:-1]

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_expert_feed_forward_length(self.ffn_width)
        writer.add_sliding_window(128)


@dataclass(frozen=True)
class Qwen35(Qwen3):
    """Three layers in four are gated delta nets. The fourth has gated attention, with multi-section RoPE."""

    architecture = "qwen35"

    key_heads: int = 16
    value_heads: int = 16
    state_width: int = 128
    convolution_taps: int = 4

    def layer_tensors(self, layer: int) -> Tensors:
        yield "attn_norm.weight", (self.width,)
        yield "post_attention_norm.weight", (self.width,)
        if layer % 4 == 3:
            gated_query = {"attn_q.weight": (2 * self.heads * self.head_width, self.width)}
            yield from (dict(self.attention_tensors()) | gated_query).items()
        else:
            yield from self._delta_net_tensors()
        yield from self.ffn_tensors()

    def _delta_net_tensors(self) -> Tensors:
        values = self.value_heads * self.state_width
        channels = 2 * self.key_heads * self.state_width + values
        yield "attn_qkv.weight", (channels, self.width)
        yield "attn_gate.weight", (values, self.width)
        yield "ssm_conv1d.weight", (channels, self.convolution_taps)
        yield "ssm_dt.bias", (self.value_heads,)
        yield "ssm_a", (self.value_heads,)
        yield "ssm_beta.weight", (self.value_heads, self.width)
        yield "ssm_alpha.weight", (self.value_heads, self.width)
        yield "ssm_norm.weight", (self.state_width,)
        yield "ssm_out.weight", (self.width, values)

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(self.convolution_taps)
        writer.add_ssm_inner_size(self.value_heads * self.state_width)
        writer.add_ssm_state_size(self.state_width)
        writer.add_ssm_time_step_rank(self.value_heads)
        writer.add_uint32(f"{self.architecture}.ssm.group_count", self.key_heads)


@dataclass(frozen=True)
class GraniteHybrid(Shape):
    """Nine layers in ten are Mamba 2."""

    architecture = "granitehybrid"

    state_width: int = 128
    state_rows: int = 64
    convolution_taps: int = 4

    @property
    def inner_width(self) -> int:
        return 2 * self.width

    def kv_heads_by_layer(self) -> int | list[int]:
        return [self.kv_heads if layer % 10 == 5 else 0 for layer in range(self.layers)]

    def layer_tensors(self, layer: int) -> Tensors:
        yield "attn_norm.weight", (self.width,)
        yield from self.attention_tensors() if layer % 10 == 5 else self._mamba_tensors()
        yield "ffn_norm.weight", (self.width,)
        yield from self.ffn_tensors()

    def _mamba_tensors(self) -> Tensors:
        heads, channels = self.inner_width // self.state_rows, self.inner_width + 2 * self.state_width
        yield "ssm_in.weight", (self.inner_width + channels + heads, self.width)
        yield "ssm_conv1d.weight", (channels, self.convolution_taps)
        yield "ssm_conv1d.bias", (channels,)
        yield "ssm_dt.bias", (heads,)
        yield "ssm_a", (heads, 1)
        yield "ssm_d", (heads, 1)
        yield "ssm_norm.weight", (self.inner_width,)
        yield "ssm_out.weight", (self.width, self.inner_width)

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_rope_scaling_finetuned(False)
        writer.add_logit_scale(8)
        writer.add_ssm_conv_kernel(self.convolution_taps)
        writer.add_ssm_inner_size(self.inner_width)
        writer.add_ssm_state_size(self.state_width)
        writer.add_ssm_time_step_rank(self.inner_width // self.state_rows)
        writer.add_uint32(f"{self.architecture}.ssm.group_count", 1)


@dataclass(frozen=True)
class Arcee(Shape):
    """The FFN has no gate, and squares a ReLU."""

    architecture = "arcee"

    def ffn_tensors(self) -> Tensors:
        return (tensor for tensor in super().ffn_tensors() if "gate" not in tensor[0])


# Layers, width, FFN width, heads, KV heads, head width, vocabulary, context.
PUBLISHED: dict[str, Shape] = {
    "qwen3-0.6b": Qwen3(28, 1024, 3072, 16, 8, 128, 151_936, 40_960, tied_output=True),
    "qwen3.5-2b": Qwen35(24, 2048, 6144, 8, 2, 256, 248_320, 262_144, tied_output=True),
    "llama-3b": Shape(28, 3072, 8192, 24, 8, 128, 128_256, 131_072, tied_output=True),
    "granite4-h-3b": GraniteHybrid(40, 2048, 8192, 32, 8, 64, 100_352, 131_072, tied_output=True),
    "gemma3-4b": Gemma3(34, 2560, 10_240, 8, 4, 256, 262_144, 131_072, tied_output=True),
    "afm-4.5b": Arcee(36, 2560, 18_432, 20, 4, 128, 128_004, 65_536),
    "llama-8b": Shape(32, 4096, 14_336, 32, 8, 128, 128_256, 131_072),
    "gpt-oss-20b": GptOss(24, 2880, 2880, 64, 8, 64, 201_088, 131_072, experts=32, experts_used=4),
    "qwen3-30b-a3b": Qwen3Moe(48, 2048, 768, 32, 4, 128, 151_936, 40_960, experts=128, experts_used=8),
}

S = TypeVar("S", bound=Shape)


def cut(shape: S, layers: int) -> S:
    """With fewer layers, and a vocabulary smaller in proportion, so that the output head keeps its share."""
    return replace(shape, layers=layers, vocabulary=shape.vocabulary * layers // shape.layers // 64 * 64)
