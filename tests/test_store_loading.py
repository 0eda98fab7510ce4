"""A worker is not sent weights that it can find itself, and never takes other bytes for them."""

import os
import pty
import re
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
from gguf import GGUFReader

from tests.support.lab import TCP, assert_computed_on
from tests.support.privileged import make_network, worker_on
from tests.support.stepper import Stepper
from tests.support.store import Store, faulty_disk, load, weight_bytes
from tools.cache import REAL_MODEL
from tools.models import model as named_model
from tools.process import poll


def copy_of(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return replace(model, path=shutil.copyfile(model.path, path))


def tensors(model):
    return {tensor.name: tensor for tensor in GGUFReader(model.path).tensors}


def flip_a_byte(model, name):
    """In place, and with the modification time put back."""
    offset, before = tensors(model)[name].data_offset + 3, model.path.stat()
    with model.path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 0x10]), offset)
    os.utime(model.path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("count", "options"),
    [(1, []), (1, ["--no-mmap"]), (1, ["--direct-io"]), (3, ["-sm", "tensor", "-fa", "on"])],
)
@pytest.mark.heavy
def test_a_second_load_sends_under_1_percent(lab, small, count, options):
    model = small("deep")
    size = model.path.stat().st_size
    workers = [Store(lab, f"store{index}").worker() for index in range(count)]
    assert weight_bytes(load(lab, workers, model, *options)) > 0.9 * size
    assert weight_bytes(load(lab, workers, model, *options)) < 0.01 * size


def test_a_second_load_hashes_nothing_and_outlives_the_worker(lab, small):
    model, store = small("deep"), Store(lab)
    first = store.worker()
    assert "hashing" in load(lab, [first], model).log
    first.process.stop()
    result = load(lab, [store.worker()], model)
    assert "hashing" not in result.log
    assert len(result.traffic.messages("OFFER")) < len(tensors(model)) / 5


def test_a_split_file_is_found_again(lab, dense):
    lab.run_locally("llama-gguf-split", "--split-max-tensors", 15, dense.path, "part")
    model, worker = replace(dense, path=lab.folder / "part-00001-of-00003.gguf"), Store(lab).worker()
    load(lab, [worker], model)
    assert weight_bytes(load(lab, [worker], model)) < 0.01 * dense.path.stat().st_size


def test_moving_the_split_by_a_layer_sends_that_layer(lab, dense):
    workers = [Store(lab, name).worker() for name in "ab"]
    load(lab, workers, dense, "-ts", "2,3")
    moved = load(lab, workers, dense, "-ts", "3,2")
    layer = sum(tensor.n_bytes for name, tensor in tensors(dense).items() if name.startswith("blk.2."))
    assert weight_bytes(moved, workers[0]) == pytest.approx(layer, rel=0.02)
    assert weight_bytes(moved, workers[1]) < 0.01 * layer


@pytest.mark.parametrize("options", [[], ["--no-mmap"]])
def test_a_worker_reads_a_model_that_it_has_and_is_sent_what_differs(lab, dense, options):
    theirs = copy_of(dense, lab.folder / "our models" / "nested" / dense.path.name)
    (theirs.path.parent / "notes.gguf").write_bytes(b"x" * dense.path.stat().st_size)
    store = Store(lab)
    worker = store.worker("--models", lab.folder / "our models")
    assert weight_bytes(load(lab, [worker], dense, *options)) < 0.01 * dense.path.stat().st_size
    assert not store.entries()
    flip_a_byte(theirs, "blk.1.ffn_up.weight")
    changed = tensors(dense)["blk.1.ffn_up.weight"].n_bytes
    assert weight_bytes(load(lab, [worker], dense, *options)) == pytest.approx(changed, rel=0.1)


@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_a_changed_file_is_never_taken_for_the_old_one(lab, dense, how):
    model, worker = copy_of(dense, lab.folder / "model.gguf"), Store(lab).worker()

    def logits(on):
        return Stepper(lab, [on]).begin(model).logits()

    load(lab, [worker], model)
    before = logits(worker)
    edited = model if how == "in place" else copy_of(model, lab.folder / "new.gguf")
    flip_a_byte(edited, "output_norm.weight")
    edited.path.rename(model.path)
    assert before != logits(worker) == logits(lab.worker("--no-cache", env=TCP))


@pytest.mark.parametrize(("options", "share_sent"), [([], 0), (["--no-mmap"], 1)])
def test_a_client_on_this_machine_leaves_no_copy(lab, dense, options, share_sent):
    store = Store(lab)
    result = load(lab, [lab.worker("--cache-dir", store.folder)], dense, *options)
    assert weight_bytes(result) / dense.path.stat().st_size == pytest.approx(share_sent, abs=0.05)
    assert "hashing" not in result.log
    assert not store.entries()


def test_without_a_store_nothing_is_hashed_or_kept(lab, dense):
    store = Store(lab)
    result = dense.recite(lab, [store.worker("--no-cache")])
    assert "hashing" not in result.log
    assert not store.folder.exists()


@pytest.mark.undisturbed
def test_a_slow_disk_is_written_after_the_load_and_read_only_in_part(lab, dense):
    store = Store(lab)
    worker = store.worker(env=faulty_disk(write_ms=150, read_ms=100))
    client = Stepper(lab, [worker]).begin(dense)
    client.recite(dense)
    on_workers = len(tensors(dense)) - 1  # the embedding stays with the client
    assert len(store.entries()) < on_workers
    assert poll(lambda: len(store.entries()) == on_workers)
    client.leave()
    assert 0.5 < weight_bytes(load(lab, [worker], dense)) / dense.path.stat().st_size < 0.99


@pytest.fixture
def slow_link(lab):
    """A worker behind 10 Mbit/s, and the prefix for its client."""
    network = make_network(lab, 2)
    network.limit_rate(10)
    return worker_on(lab, network.hosts[0]), network.hosts[1].enter


@pytest.mark.undisturbed
def test_a_slow_disk_still_beats_a_slower_link(lab):
    network, store = make_network(lab, 2), Store(lab)
    host, client = network.hosts
    worker = worker_on(lab, host, "--cache-dir", store.folder, env=faulty_disk(read_ms=4))
    model = named_model(REAL_MODEL)
    size = model.stat().st_size
    Stepper(lab, [worker], prefix=client.enter).ask("load", 0, model, "layer")
    assert poll(lambda: store.size() > 0.97 * size)
    network.limit_rate(80)
    command = ["llama-bench", "-m", model, "-p", 0, "-n", 1, "-r", 1]
    assert 0 < weight_bytes(lab.run([worker], *command, prefix=client.enter)) < 0.2 * size


def test_a_slow_link_shows_bytes_rate_and_time_left(lab, small, slow_link):
    worker, client = slow_link
    log = small("dense", "f16").recite(lab, [worker], prefix=client).log
    assert re.search(r"caravan: loading: \d+ of \d+ MiB, [\d.]+ MiB/s, \d+:\d\d left\n", log)
    assert "\r" not in log


def test_a_terminal_gets_a_bar(lab, dense, slow_link):
    worker, client = slow_link
    screen, terminal = pty.openpty()
    lab.cleanup.callback(os.close, screen)
    shown = b""
    process = lab.start_client([worker], *dense.completion(), prefix=client, stderr=terminal)
    os.close(terminal)
    with suppress(OSError):
        while piece := os.read(screen, 65536):
            shown += piece
    assert process.popen.wait() == 0
    assert_computed_on([worker], shown.decode())
    assert re.search(rb"\rcaravan: \[#+ +\] \d+ of \d+ MiB", shown)
