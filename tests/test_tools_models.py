"""The models that tools/ makes are what llama.cpp takes them for."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader, dequantize

from bench.text import english_text
from tests.support.lab import CLIENT_ENVIRONMENT
from tools.architectures import PUBLISHED
from tools.cache import cached
from tools.models import REAL_MODEL_F16, model
from tools.programs import BIN_DIR, llvmpipe_environment, quantize, run
from tools.small_model import DENSE, DRAFT, MOE, ODD, PROMPT, recital, small_model
from tools.timing_model import FILE_TYPES, LLAMA_1B, WEIGHT_RMS, random_blocks, write_timing_model

pytestmark = pytest.mark.heavy  # and they run none of our C

NARROW_1B = replace(LLAMA_1B, width=256, ffn_width=256, heads=4, kv_heads=1, vocabulary=512)


def run_whole(command, env=None):
    """Without the preloaded library, a program can lose the end of its output."""
    return run(command, {**os.environ, **CLIENT_ENVIRONMENT, **(env or {})})


def complete(path, prompt, tokens, *options, env=None):
    arguments = ["-m", path, "-p", prompt, "-n", str(tokens), "--temp", "0", "--no-display-prompt", "-t", "1"]
    return run_whole([BIN_DIR / "llama-completion", *arguments, "-c", "256", *options], env).stdout


def recites(path, shape, *options, env=None):
    return complete(path, PROMPT, len(recital(shape)), "-no-cnv", *options, env=env).startswith(
        recital(shape)
    )


def test_a_file_is_made_once_and_never_left_half_written(tmp_path):
    def fail_midway(path):
        path.write_text("half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        cached(tmp_path / "file", fail_midway)
    assert list(tmp_path.iterdir()) == []
    cached(tmp_path / "file", lambda path: path.write_text("whole"))
    assert cached(tmp_path / "file", fail_midway).read_text() == "whole"


@pytest.mark.parametrize("type_name", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "F16"])
def test_random_blocks_hold_weights_of_a_trained_size(type_name):
    blocks = random_blocks(np.random.default_rng(0), type_name.lower(), 1 << 18)
    weights = dequantize(blocks, GGMLQuantizationType[type_name])
    assert weights.std() == pytest.approx(WEIGHT_RMS, rel=0.05)
    assert abs(weights.mean()) < 0.01 * WEIGHT_RMS


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_timing_models_have_the_types_that_llama_quantize_gives(tmp_path, file_type, tied):
    def types(name):
        return {tensor.name: tensor.tensor_type for tensor in GGUFReader(tmp_path / name).tensors}

    shape = replace(NARROW_1B, tied_output=tied)
    write_timing_model(tmp_path / "direct.gguf", shape, file_type)
    write_timing_model(tmp_path / "f16.gguf", shape, "f16")
    quantize(tmp_path / "f16.gguf", tmp_path / "quantized.gguf", file_type)
    assert types("direct.gguf") == types("quantized.gguf")


@pytest.mark.parametrize("name", PUBLISHED)
def test_llama_cpp_runs_a_timing_model_of_each_architecture(tmp_path, name):
    shape = PUBLISHED[name]
    shape = replace(shape, layers=6, width=256, ffn_width=256, vocabulary=64, experts=min(shape.experts, 8))
    write_timing_model(tmp_path / "model.gguf", shape, "mxfp4_moe" if shape.experts else "q4_k_m")
    options = "-p 0 -n 1 -r 1 -t 1 -dev none"
    arguments = ["-m", tmp_path / "model.gguf", *options.split()]
    assert " tg1 " in run_whole([BIN_DIR / "llama-bench", *arguments]).stdout


def test_the_real_model_answers_through_its_chat_template():
    assert "Paris" in complete(model(), "What is the capital of France?", 16, "--single-turn", "--jinja")


@pytest.mark.heavy
def test_the_real_model_predicts_english():
    arguments = ["-m", model(REAL_MODEL_F16), "-p", english_text(), "-c", "256", "-b", "256", "--chunks", "1"]
    log = run_whole([BIN_DIR / "llama-perplexity", *arguments]).stderr
    assert float(re.search(r"PPL = ([\d.]+)", log)[1]) < 25


@pytest.mark.parametrize("file_type", ["f16", "q8_0", "q4_k_m"])
@pytest.mark.parametrize("shape", [DENSE, MOE, ODD, DRAFT], ids=["dense", "moe", "odd", "draft"])
def test_small_models_recite_under_either_attention(tmp_path, shape, file_type):
    path = small_model(tmp_path / "model.gguf", shape, file_type)
    assert recites(path, shape, "-fa", "on")
    assert recites(path, shape, "-fa", "off")


def test_a_recital_does_not_survive_wrong_positions(tmp_path):
    assert not recites(small_model(tmp_path / "model.gguf"), DENSE, "--rope-freq-scale", "0.5")


def test_a_recital_survives_another_backend(tmp_path):
    path = small_model(tmp_path / "model.gguf")
    assert recites(path, DENSE, "-dev", "Vulkan0", "-ngl", "99", env=llvmpipe_environment())


def test_the_seed_decides_a_small_model(tmp_path):
    first, again, other = (
        small_model(tmp_path / f"{index}.gguf", DRAFT, seed=seed).read_bytes()
        for index, seed in enumerate([1, 1, 2])
    )
    assert first == again != other
