"""The cluster key, and what it protects."""

import re
import stat
import struct

import pytest

from tests.support.lab import TCP
from tests.support.sockets import Relay, exchange
from tests.support.stepper import Stepper
from tools.traffic import DEBUG


def show(lab, **options):
    result = lab.caravan("key", "show", **options)
    assert result.status == 0, result.log
    return result.output


def elsewhere(lab):
    """The environment of another machine, which has no key yet."""
    return {"CARAVAN_HOME": lab.folder / "elsewhere"}


def test_a_key_is_made_on_first_use_and_kept_private(lab):
    key = show(lab)
    assert re.fullmatch(r"\S{44}\n", key)
    assert show(lab) == key == (lab.home / "key").read_text()
    assert show(lab, env=elsewhere(lab)) != key
    assert stat.S_IMODE((lab.home / "key").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("variable", "path"), [("XDG_CONFIG_HOME", "caravan/key"), ("HOME", ".config/caravan/key")]
)
def test_the_key_lives_in_the_xdg_folder_by_default(lab, variable, path):
    env = {"CARAVAN_HOME": None, "XDG_CONFIG_HOME": None, variable: lab.folder / "user"}
    assert show(lab, env=env) == (lab.folder / "user" / path).read_text()


def test_a_new_key_keeps_the_previous_one(lab):
    previous, new = show(lab), lab.caravan("key", "new").output
    assert previous != new == show(lab)
    assert (lab.home / "key.previous").read_text() == previous


@pytest.mark.parametrize(
    "form",
    ["{}", "{}\r\n", "\ufeff{}\r\n", "\n  {}\t\n\n", "# the lab's key\n{}  # since March\n"],
    ids=["no-newline", "crlf", "byte-order-mark", "blank-space", "comments"],
)
def test_a_key_is_read_as_people_save_it(lab, form):
    key = show(lab)
    saved = form.format(key.strip()).encode()
    (lab.home / "key").write_bytes(saved)
    assert show(lab) == key
    assert lab.caravan("key", "set", input=saved, env=elsewhere(lab)).status == 0
    assert show(lab, env=elsewhere(lab)) == key


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda key: b"", "does not hold a key"),
        (lambda key: key[:30].encode(), "does not hold a key"),
        (lambda key: 2 * key.encode(), "does not hold a key"),
        (lambda key: key.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["empty", "cut-short", "two-keys", "utf-16"],
)
def test_a_spoilt_key_is_refused_and_replaces_nothing(lab, spoil, message):
    key = show(lab)
    assert message in lab.caravan("key", "set", input=spoil(key)).refusal()
    assert show(lab) == key
    (lab.home / "key").write_bytes(spoil(key))
    refusal = lab.caravan("worker", "-p", 0).refusal()
    assert message in refusal
    assert str(lab.home / "key") in refusal
    assert (lab.home / "key").read_bytes() == spoil(key)


def test_a_key_that_others_can_read_is_refused(lab, dense):
    worker = lab.worker()
    (lab.home / "key").chmod(0o644)
    assert "chmod 600" in lab.caravan("worker", "-p", 0).refusal()
    assert "chmod 600" in lab.attempt([worker], *dense.completion()).refusal()


def test_a_wrong_key_gets_nothing_and_the_right_one_needs_no_restart(lab, dense, transport):
    worker = lab.worker(env=elsewhere(lab) | DEBUG)
    assert not lab.home.exists()
    for _ in ("no key", "the key that was made instead"):
        assert lab.attempt([worker], *dense.completion()).refusal() == (
            f"worker {worker.address}: refused our key; "
            "run `caravan key show` here, and `caravan key set` on that machine"
        )
    worker.process.await_log("it does not hold this worker's key")
    assert worker.sessions() == []
    assert "linked to" not in worker.log()
    lab.caravan("key", "set", input=show(lab).encode(), env=elsewhere(lab))
    dense.recite(lab, [worker])
    assert "linked to" in worker.log()


def test_a_recording_hides_tensors_and_cannot_be_replayed(lab):
    worker = lab.worker(env=DEBUG)
    relay = Relay(lab, worker)
    client = Stepper(lab, [relay], env=TCP)
    marker, count = "a marker in a tensor", 10_000
    assert client.ask("allocate", 0, "RPC0", 1) == "granted"
    assert client.ask("echo", 0, marker, count) == str(count)
    assert len([part for part in relay.recordings if len(part) > len(marker) * count]) == 2
    for secret in (marker[:8], show(lab).strip()):
        assert not any(secret.encode() in recording for recording in relay.recordings)
    assert client.leave() == (0, "")
    worker.await_no_sessions()
    for recording in relay.recordings:
        exchange(worker, recording)
    assert worker.sessions() == []
    assert worker.log().count("linked to") == 1


def test_commands_without_tls_start_no_session(lab):
    worker = lab.worker()
    opening = b"CRVN" + struct.pack("<HB", 1, 0)
    open_message = struct.pack("<IBB", 2, 2, 0)
    answer = exchange(worker, opening + bytes(21) + 100 * open_message)
    assert answer.startswith(opening), "the worker should have invited a handshake"
    assert b"CPU" not in answer
    assert worker.sessions() == []
