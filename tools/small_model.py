"""Small seeded models for tests, made in about a second.

A purely random model is a poor witness: its two best logits are often so close that rounding decides the
greedy token. Here the layers are random but the output head is fitted, so that after PROMPT the model
recites `recital(shape)` with a wide margin. A letter has different successors in different places, so the
recital survives rounding but not a wrong layer, position or cache. After any other prompt, and past the
recital's end, the tokens are arbitrary and may differ between backends.

Each character is one token, and the first token is BOS.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGUFWriter, TokenType
from numpy.typing import NDArray

from tools.cache import cached
from tools.llama_file import Shape, llama_writer
from tools.programs import BIN_DIR, quantize, run

PROMPT = "At dawn"
TEXT = (
    " the caravan left the well, and by noon it had crossed six dunes, two dry rivers and a field of salt,"
    " where the youngest camel refused to walk any further until somebody sang to it."
)

_UNKNOWN, _BOS, _EOS, _FIRST_BYTE = range(4)
_TOKENS = [
    ("<unk>", TokenType.UNKNOWN),
    ("<s>", TokenType.CONTROL),
    ("</s>", TokenType.CONTROL),
    *((f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)),
    ("\N{LOWER ONE EIGHTH BLOCK}", TokenType.NORMAL),  # SentencePiece's space
]
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
_RECITED_LOGIT = 16.0

# Eight KV heads, so that `-sm tensor` gives each of eight devices a slice.
DENSE = Shape(
    layers=4,
    width=256,
    ffn_width=512,
    heads=16,
    kv_heads=8,
    head_width=32,
    vocabulary=len(_TOKENS),
    context=4096,
)
MOE = replace(DENSE, ffn_width=256, experts=4, experts_used=2)
# No dimension is a power of two, and no row is a whole number of K-quant blocks.
ODD = replace(DENSE, layers=3, width=224, ffn_width=352, heads=6, kv_heads=3, head_width=80)
# Its recital is the start of DENSE's, so its drafts are accepted at first and rejected later.
DRAFT = replace(DENSE, layers=2, width=128, ffn_width=256, heads=4, kv_heads=2)

_Weights = dict[str, NDArray[np.float32]]


def recital(shape: Shape = DENSE) -> str:
    """What a model of this shape says after PROMPT when sampled greedily; a wider one remembers more."""
    return TEXT[: shape.width // 4]


def _token_ids(text: str) -> list[int]:
    return [len(_TOKENS) - 1 if byte == ord(" ") else _FIRST_BYTE + byte for byte in text.encode()]


def _add_tokenizer(writer: GGUFWriter) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in _TOKENS])
    writer.add_token_types([kind for _, kind in _TOKENS])
    writer.add_token_scores([0.0] * len(_TOKENS))
    writer.add_unk_token_id(_UNKNOWN)
    writer.add_bos_token_id(_BOS)
    writer.add_eos_token_id(_EOS)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(_CHAT_TEMPLATE)


def _random_weights(shape: Shape, seed: int) -> _Weights:
    rng = np.random.default_rng(seed)
    weights = {}
    for name, dimensions in shape.tensors():
        values = rng.standard_normal(dimensions, np.float32)
        if len(dimensions) == 1:
            values = 1 + 0.1 * values
        elif name != "token_embd.weight":
            values *= _gain(name) / dimensions[-1] ** 0.5
        weights[name] = values
    return weights


def _gain(name: str) -> float:
    """The RMS of a matrix's output for an input of RMS 1."""
    if name.endswith("attn_q.weight"):
        return 2.0  # Attention prefers a few positions, so that their order matters.
    if name.endswith("ffn_gate_inp.weight"):
        return 8.0  # The last expert chosen, which rounding can change, has little weight.
    return 1.0


def _write(path: Path, shape: Shape, weights: _Weights, file_type: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        exact = Path(scratch) / "f32.gguf"
        with llama_writer(exact, "small", shape) as writer:
            _add_tokenizer(writer)
            for name, values in weights.items():
                writer.add_tensor(name, values)
        quantize(exact, path, file_type)


def _final_states(path: Path, text: str) -> NDArray[np.float32]:
    """What the output head is given after each token of `text`, BOS included."""
    options = "--embedding --pooling none --embd-normalize -1 --save-logits -c 512 -t 1 -dev none --no-warmup"
    with tempfile.TemporaryDirectory() as scratch:
        run(
            [
                BIN_DIR / "llama-debug",
                "-m",
                path,
                "-p",
                text,
                "--logits-output-dir",
                scratch,
                *options.split(),
            ]
        )
        (states,) = Path(scratch).glob("*-embeddings.bin")
        return np.fromfile(states, np.float32).reshape(1 + len(text), -1)


def _write_reciting_model(path: Path, shape: Shape, file_type: str, seed: int) -> None:
    weights = _random_weights(shape, seed)
    _write(path, shape, weights, file_type)
    states = _final_states(path, PROMPT + recital(shape))[len(PROMPT) : -1]
    logits = _RECITED_LOGIT * np.eye(shape.vocabulary)[_token_ids(recital(shape))]
    weights["output.weight"] += np.linalg.lstsq(states, logits)[0].T.astype(np.float32)
    _write(path, shape, weights, file_type)


def small_model(path: Path, shape: Shape = DENSE, file_type: str = "q8_0", seed: int = 0) -> Path:
    """Makes the model at `path` unless that file exists, and returns `path`.

    Vary a shape with `dataclasses.replace`. `file_type` is any that llama-quantize takes.
    """
    if shape.tied_output or shape.vocabulary != len(_TOKENS):
        raise ValueError(f"a small model has its own output head and {len(_TOKENS)} tokens")
    return cached(path, lambda partial: _write_reciting_model(partial, shape, file_type, seed))
