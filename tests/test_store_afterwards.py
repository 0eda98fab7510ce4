"""The store takes all of a model: also when the client leaves first, and when nothing marks it as weights."""

import re
from pathlib import Path

import pytest

from tests.support.stepper import Stepper
from tests.support.store import Store, faulty_disk, load, weight_bytes
from tests.test_devices import MOCK_GPU
from tools.process import poll

LIMIT_MIB = 64
DEVICES = {"cpu": ("CPU", []), "gpu": ("Mock0", []), "budget": ("Mock0", ["--vram-budget", "6M"])}


def lazily_freed_kib(pid):
    return int(re.search(r"LazyFree: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])


@pytest.mark.parametrize("ending", ["unloads", "leaves"])
@pytest.mark.parametrize("kind", DEVICES)
def test_storing_goes_on_after_the_client_and_holds_no_memory(lab, small, kind, ending):
    moe, store, (device, options) = small("moe"), Store(lab), DEVICES[kind]
    gate = lab.folder / "gate"
    gate.touch()
    env = faulty_disk(gate=gate) | MOCK_GPU | {"MOCK_GPU_TRACE": 1}
    worker = store.worker("-m", LIMIT_MIB, *options, device=device, env=env)
    client = Stepper(lab, [worker]).begin(moe)
    client.recite(moe)
    (session,) = worker.sessions()
    if ending == "unloads":
        client.end()
    else:
        assert client.leave() == (0, "")

    newcomer = Stepper(lab, [worker])
    assert poll(lambda: newcomer.free_mib() == LIMIT_MIB, 5)
    assert newcomer.ask("allocate", 0, "RPC0", LIMIT_MIB) == "granted"
    newcomer.leave()
    assert lazily_freed_kib(session) > 0.5 * moe.path.stat().st_size / 1024
    assert kind == "cpu" or poll(lambda: f"Mock0 {session}: holds 0\n" in worker.log())
    assert not store.entries()

    gate.unlink()
    worker.await_no_sessions()
    assert weight_bytes(load(lab, [worker], moe, "-fit", "off")) < 0.01 * moe.path.stat().st_size


def test_a_tensor_split_without_mmap_is_stored_and_shares_pieces_with_a_mapped_one(lab, small):
    moe, store = small("moe"), Store(lab)
    workers, size = [store.worker(), store.worker()], moe.path.stat().st_size
    assert weight_bytes(load(lab, workers, moe, "-sm", "tensor", "--no-mmap")) > 0.9 * size
    content = moe.path.read_bytes()
    assert all(entry.read_bytes()[128:][:34] in content for entry in store.entries())
    for options in ["--no-mmap"], []:
        assert weight_bytes(load(lab, workers, moe, "-sm", "tensor", *options)) < 0.01 * size
