"""The devices that a worker offers: CPUs under either engine, llvmpipe, and a mock of a fussy GPU."""

import re

import pytest

from tests.support.models import layer_devices
from tests.support.stepper import Stepper
from tools.programs import BUILD_DIR, llvmpipe_environment
from tools.traffic import DEBUG, Traffic

MOCK_GPU = {"GGML_BACKEND_PATH": BUILD_DIR / "tests" / "libmock-gpu.so"}
MOCK_WIDTH = 512


def offered(worker):
    return re.findall(r"^  (?!store:)(\w+): .* MiB", worker.log(), re.MULTILINE)


def test_without_a_gpu_the_cpu_is_chosen_rather_than_blas(lab, dense):
    assert "BLAS:" in lab.run_locally("llama-completion", "--list-devices").output
    worker = lab.worker(device=None)
    assert offered(worker) == ["CPU"]
    dense.recite(lab, [worker])


def test_a_gpu_is_chosen_where_there_is_one(lab):
    assert offered(lab.worker(device=None, env=llvmpipe_environment())) == ["Vulkan0"]


@pytest.mark.parametrize(
    ("device", "problem"),
    [("CUDA7", "there is no device 'CUDA7'"), ("CPU,BLAS", "device 'BLAS' cannot run a model")],
)
def test_a_wrong_device_is_refused_with_the_choices(lab, device, problem):
    result = lab.caravan("worker", "-p", 0, "-d", device, env=llvmpipe_environment())
    assert result.refusal() == f"{problem}; the choices are Vulkan0, CPU"


@pytest.mark.parametrize("engine", ["caravan", "ggml"])
@pytest.mark.parametrize("file_type", ["f16", "q4_0", "q5_0", "q4_k_m", "q5_k_m"])
def test_either_cpu_engine_runs_each_type_of_weights(lab, small, engine, file_type):
    worker = lab.worker("--cpu-engine", engine, "-t", 2)
    assert ("ggml's kernels" in worker.log()) == (engine == "ggml")
    small("dense", file_type).recite(lab, [worker])


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_a_model_runs_on_llvmpipe(lab, small, name):
    small(name).recite(lab, [lab.worker(device="Vulkan0", env=llvmpipe_environment())])


@pytest.mark.parametrize("split", ["layer", "tensor"])
@pytest.mark.parametrize("devices", ["CPU,CPU", "Vulkan0,CPU", "CPU,Mock0"])
def test_two_devices_of_one_worker_share_a_model_without_the_network(lab, dense, devices, split):
    worker = lab.worker(device=devices, env=llvmpipe_environment() | MOCK_GPU | DEBUG)
    assert offered(worker) == devices.split(",")
    result = dense.recite(lab, [worker], "-sm", split, "-ts", "1,1")
    assert result.traffic.messages("SUM" if split == "tensor" else "SEND")
    assert Traffic(worker.log()).messages("REPLY")
    assert not Traffic(worker.log()).messages("PEER_DATA")


def test_devices_are_numbered_across_workers_and_buffer_types_within_each(lab, dense):
    first, second = lab.workers(2, device="CPU,CPU")
    result = dense.recite(lab, [first, second], "-ts", "1,1,1,2", "-v")
    assert layer_devices(result.log) == ["RPC0", "RPC1", "RPC2", "RPC3", "RPC3"]
    names = set(re.findall(r"(RPC\S+) model buffer", result.log))
    assert names == {f"RPC{index}[{worker.address}]" for worker in (first, second) for index in (0, 1)}


@pytest.mark.parametrize("name", ["dense", "moe", "odd"])
def test_a_gpu_that_pads_quantised_tensors_is_given_the_room(lab, small, name):
    small(name).recite(lab, [lab.worker(device="Mock0", env=MOCK_GPU)])


@pytest.mark.parametrize("flash_attention", [True, False])
def test_a_tokens_indices_are_checked_without_reading_the_gpu(lab, small, flash_attention):
    draft, worker = small("draft"), lab.worker(device="Mock0", env=MOCK_GPU | {"MOCK_GPU_TRACE": 1})
    client = Stepper(lab, [worker]).begin(draft, flash_attention=flash_attention)
    start = len(worker.log())
    client.recite(draft)
    logits_bytes = str(4 * draft.shape.vocabulary)
    assert set(re.findall(r": read (\d+)", worker.log()[start:])) == {logits_bytes}


def test_an_op_refused_above_a_width_reached_mid_run_falls_back_without_a_wait(lab, dense):
    worker = lab.worker(device="Mock0", env=MOCK_GPU | DEBUG)
    # Without flash attention, one product is as wide as the part of the cache in use.
    client = Stepper(lab, [worker]).begin(dense, cells=1024, filled=MOCK_WIDTH - 40, flash_attention=False)
    assert "refuses" not in worker.log()
    steps = client.recite_in_steps(dense)
    assert "Mock0 refuses a MUL_MAT node; it runs on the CPU" in worker.log()
    assert max(step.waits for step in steps[1:]) == 1
