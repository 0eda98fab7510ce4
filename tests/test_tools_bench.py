"""The benchmark's measuring instruments."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from bench.memory import SAMPLE_SECONDS, peak_pss_mib, requested_mib
from bench.model import token_cost
from bench.server import serving
from bench.speed import even_layer_split
from tools.programs import ProgramError
from tools.timing_model import LLAMA_1B, write_timing_model


@pytest.mark.parametrize(("workers", "split"), [(2, "8/9"), (3, "6/5/6"), (8, "2/2/2/2/2/2/2/3")])
def test_layers_are_shared_evenly_with_the_output_head_last(workers, split):
    assert even_layer_split(16, workers) == split


@pytest.mark.parametrize("tied", [True, False])
def test_a_token_reads_one_output_head_and_prefill_skips_it(tmp_path, tied):
    shape = replace(
        LLAMA_1B, layers=2, width=64, ffn_width=64, heads=1, kv_heads=1, vocabulary=96, tied_output=tied
    )
    write_timing_model(tmp_path / "model.gguf", shape, "f16")
    cost = token_cost(tmp_path / "model.gguf")
    matrices, norm = 2 * 7 * 64 * 64, 64
    assert cost.prefill_multiply_adds == matrices + 4 * norm
    assert cost.decode_bytes == 2 * (matrices + 96 * 64) + 4 * 5 * norm


def test_requested_memory_is_the_model_and_the_largest_context():
    log = """
        load_tensors:   CPU_Mapped model buffer size =   200.00 MiB
        load_tensors: RPC0[127.0.0.1:1] model buffer size =   300.00 MiB
        load_tensors: RPC0[127.0.0.1:2] model buffer size =   400.00 MiB
        llama_context: constructing llama_context
        llama_kv_cache: RPC0[127.0.0.1:1] KV buffer size =    16.00 MiB
        sched_reserve: RPC0[127.0.0.1:1] compute buffer size =    50.00 MiB
        sched_reserve: RPC0[127.0.0.1:1] compute buffer size =    60.50 MiB
        llama_context: constructing llama_context
        llama_kv_cache: RPC0[127.0.0.1:1] KV buffer size =     8.00 MiB
    """
    assert requested_mib(log) == 776.5


def test_peak_memory_counts_a_child_that_has_since_ended():
    child = "block = b'x' * (200 << 20); print(flush=True); input()"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with (
        subprocess.Popen(
            [sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as process,
        peak_pss_mib([process.pid]) as peak,
    ):
        process.stdout.readline()
        time.sleep(10 * SAMPLE_SECONDS)
        process.communicate(b"\n")
    assert 200 < peak.result() < 260


def test_a_server_that_fails_to_start_is_quoted():
    with (
        pytest.raises(ProgramError, match="did not start listening:\nno such device"),
        serving(["sh", "-c", "echo no such device"], os.environ, lambda _: None),
    ):
        pytest.fail("the block ran without a server")
