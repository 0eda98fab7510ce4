"""The weight store stays under its cap, and survives damage, full disks and killed workers."""

from dataclasses import replace

import pytest

from tests.support.privileged import private_mount
from tests.support.stepper import Stepper
from tests.support.store import Store, faulty_disk, load, warnings, weight_bytes
from tools.process import poll
from tools.small_model import small_model

MIB = 1 << 20


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_damaged_entries_are_fetched_again_with_one_warning(lab, dense):
    store = Store(lab)
    worker = store.worker()
    load(lab, [worker], dense)
    entries = sorted(store.entries(), key=lambda entry: -entry.stat().st_size)[:3]
    size = sum(entry.stat().st_size for entry in entries)
    entries[2].write_bytes(entries[1].read_bytes())  # sound, but not what its name says
    truncate(entries[0])
    flip_a_bit(entries[1])
    assert weight_bytes(load(lab, [worker], dense)) == pytest.approx(size, rel=0.05)
    assert weight_bytes(load(lab, [worker], dense)) < 0.01 * dense.path.stat().st_size
    (warning,) = warnings(worker)
    assert "damaged" in warning


@pytest.mark.parametrize(("mount", "cause"), [("size=1m", "No space left"), ("ro", "Read-only")])
def test_a_store_that_cannot_be_written_gives_one_warning(lab, dense, mount, cause):
    store = Store(lab)
    worker = store.worker("--cache-size", 100, prefix=private_mount(store.folder, mount))
    load(lab, [worker], dense)
    (warning,) = warnings(worker)
    assert cause in warning
    load(lab, [worker], dense)


def test_by_default_half_of_the_disk_stays_free(lab, dense):
    store = Store(lab)
    worker = store.worker(prefix=private_mount(store.folder, "size=4m"))
    load(lab, [worker], dense)
    sent = weight_bytes(load(lab, [worker], dense))
    assert 1.7 * MIB < dense.path.stat().st_size - sent < 2.2 * MIB


@pytest.mark.heavy
def test_the_cap_holds_and_the_least_recently_used_goes_first(lab, dense):
    models = {
        name: replace(dense, path=small_model(lab.folder / name, seed=seed))
        for seed, name in enumerate("abcde")
    }
    store = Store(lab)
    worker = store.worker("--cache-size", 7)
    size = dense.path.stat().st_size
    assert 2 * size < 7 * MIB < 3 * size
    for name, found in zip("abacdeda", [0, 0, 1, 0, 0, 0, 1, 0], strict=True):
        assert (weight_bytes(load(lab, [worker], models[name])) < 0.01 * size) == found, name
        assert store.size() <= 7 * MIB
    assert store.models()[:2] == ["a", "d"]
    worker.process.stop()
    store.worker("--cache-size", 1)
    assert store.models() == ["a"]
    assert store.size() <= MIB


def test_a_model_larger_than_the_cap_keeps_the_same_part(lab, dense):
    store = Store(lab)
    worker = store.worker("--cache-size", 2)
    load(lab, [worker], dense)
    kept = store.entries()
    assert 1.5 * MIB < store.size() <= 2 * MIB
    for _ in range(2):
        assert weight_bytes(load(lab, [worker], dense)) < dense.path.stat().st_size - 1.5 * MIB
        assert set(kept) <= set(store.entries())


@pytest.mark.parametrize("split", ["layer", "tensor"])
@pytest.mark.heavy
def test_prompts_and_activations_are_never_stored(lab, dense, split):
    store = Store(lab)
    workers = [store.worker(), store.worker()]
    client = Stepper(lab, workers).begin(dense, split=split, cells=2048, filled=1800)
    client.recite(dense)
    assert client.leave()[0] == 0
    for worker in workers:
        worker.await_no_sessions()
    content = dense.path.read_bytes()
    assert store.entries()
    # A slice of columns is whole only within one row.
    assert all(entry.read_bytes()[128:][:34] in content for entry in store.entries())
    assert store.size() < 1.05 * len(content)


def test_sessions_share_a_store(lab, small):
    store, model = Store(lab), small("deep")
    workers = [store.worker(), store.worker()]
    clients = [Stepper(lab, [worker]) for worker in workers * 2]
    for client in clients:
        client.send("load", 0, model.path, "layer")
    for client in clients:
        client.answer()
        client.begin(model, slot=1).recite(model, slot=1)
        client.leave()
    assert weight_bytes(load(lab, workers[:1], model)) < 0.01 * model.path.stat().st_size
    assert store.command("verify").status == 0


@pytest.mark.heavy
def test_a_worker_killed_in_a_store_write_100_times_serves_nothing_wrong(lab, small):
    store, model = Store(lab), small("deep")
    # Each session stores one more piece, and dies halfway through the next.
    doomed = store.worker(env=faulty_disk(fatal_write=2))
    for deaths in range(1, 101):
        client = Stepper(lab, [doomed])
        client.send("load", 0, model.path, "layer")
        assert poll(lambda count=deaths: doomed.log().count("signal 9") == count)
        client.process.stop()
        assert len(store.entries()) == deaths
    assert store.command("verify").output == "100 pieces are sound, 0 damaged\n"
    assert weight_bytes(load(lab, [store.worker()], model)) < 0.2 * model.path.stat().st_size


def test_the_cache_command_lists_verifies_and_clears(lab, dense):
    store = Store(lab)
    worker = store.worker()
    name = 'a "model"\x1b[2J.gguf'
    (lab.folder / name).hardlink_to(dense.path)
    load(lab, [worker], replace(dense, path=lab.folder / name))
    assert store.models() == [name.replace("\x1b", "?")]
    count = len(store.entries())
    flip_a_bit(store.entries()[0])
    assert (store.command("verify").status, store.command("verify").status) == (1, 0)
    assert len(store.entries()) == count - 1
    bystander = store.entries()[0].with_name("notes.txt")
    bystander.write_text("mine")
    assert store.command("clear").status == 0
    assert not store.entries()
    assert bystander.read_text() == "mine"
    assert "hashing" in load(lab, [worker], dense).log


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cache"], "list, verify or clear"),
        (["cache", "list", "--cache-dir", "absent"], "No such file"),
        (["worker", "--models", "absent"], "No such file"),
        (["worker", "--cache-size", "10G"], "in MiB"),
    ],
)
def test_a_bad_command_line_is_refused(lab, arguments, cause):
    assert cause in lab.caravan(*arguments).refusal()
