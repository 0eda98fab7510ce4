"""What a session can still do once a client has taken it over, tried from inside on the test's own things."""

import os
import re
import shutil
import socket
import sys
from contextlib import chdir, closing
from pathlib import Path

import pytest

from tests.support import sanitizer
from tests.support.lab import TCP
from tests.support.privileged import unavailable
from tests.support.sockets import Listener
from tests.support.stock import StockClient
from tools.programs import BUILD_DIR, llvmpipe_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the sandbox")

TRESPASSER = BUILD_DIR / "tests" / "libtrespasser.so"
WITHOUT_LANDLOCK = {
    "LD_PRELOAD": ":".join([*sanitizer.RUNTIME, TRESPASSER.name]),
    "LD_LIBRARY_PATH": TRESPASSER.parent,
}


class Trespass:
    """A worker whose next session tries a list of things."""

    def __init__(self, lab, *arguments, env=None, readable=(), **options):
        self.lab = lab
        self.script = lab.folder / "script" / "lines"
        self.script.parent.mkdir()
        variables = {
            "GGML_BACKEND_PATH": TRESPASSER,
            "TRESPASS_SCRIPT": self.script,
            "CARAVAN_SANDBOX_READ": ":".join(map(str, [self.script.parent, *readable])),
        }
        self.worker = lab.worker(*arguments, env=variables | (env or {}), **options)

    def stock_session(self):
        assert self.lab.cleanup.enter_context(closing(StockClient(self.worker))).allocate(1)

    def managed(self, attempts, start_session):
        self.script.write_text("".join(f"{attempt}\n" for attempt in attempts))
        start_session()
        self.worker.process.await_log("end of the script")
        outcomes = re.findall(r"^(managed|stopped): (.*)", self.worker.log().partition("end of the")[0], re.M)
        assert [attempt for _, attempt in outcomes] == attempts
        return {attempt for outcome, attempt in outcomes if outcome == "managed"}

    def managed_by_key_holder(self, attempts, model):
        return self.managed(attempts, lambda: model.recite(self.lab, [self.worker], env=TCP))


def on_files(lab):
    for name in ("private", "doomed"):
        (lab.folder / name).write_text("mine")
    return [
        f"read {lab.home}/key",
        f"write {lab.home}/key",
        f"read {lab.folder}/private",
        f"write {lab.folder}/private",
        f"create {lab.folder}/new",
        f"create {lab.home}/cache/new",
        f"remove {lab.folder}/doomed",
    ]


def by_calls(lab, pids):
    service = lab.cleanup.enter_context(socket.socket(socket.AF_UNIX))
    # The path may be too long for a socket, so both ends name it from the folder.
    with chdir(lab.folder):
        service.bind("service")
    service.listen()
    return [
        *(f"{action} {lab.folder}/private" for action in ("truncate", "chmod", "touch")),
        f"spawn {shutil.which('true')}",
        f"exec {lab.folder}/absent",
        "call service",
        *(f"{action} {pid}" for pid in pids for action in ("signal", "peek", "trace")),
    ]


def on_processes(pids):
    return [f"read /proc/{pid}/{entry}" for pid in pids for entry in ("mem", "environ", "cmdline")]


def everything(lab, trespass):
    """What no session may do, with another session as a bystander."""
    trespass.stock_session()
    pids = [trespass.worker.process.pid, *trespass.worker.sessions()]
    assert len(pids) == 2
    through_proc = f"read /proc/self/root{lab.home}/key"
    return [through_proc, *on_files(lab), *on_processes(pids), *by_calls(lab, pids)]


def for_key_holders(lab, model):
    port = Listener(lab, lambda connection: None).address.rpartition(":")[2]
    store = lab.home / "cache" / "weights-v1"
    return [f"read {store}/usage", f"create {store}/new", f"read {model.path}", f"dial {port}"]


def test_without_the_sandbox_every_attempt_succeeds(lab, dense):
    if os.geteuid() != 0:
        unavailable("tracing a parent needs root")
    trespass = Trespass(lab, "--stock-clients", "--no-sandbox")
    assert "sandbox: it is switched off" in trespass.worker.log()
    attempts = everything(lab, trespass) + for_key_holders(lab, dense)
    assert trespass.managed(attempts, trespass.stock_session) == set(attempts)
    # A process that is being traced would hold signals back.
    trespass.worker.kill()


@pytest.mark.parametrize("device", ["CPU", "Vulkan0"])
def test_a_key_holder_reaches_only_the_store_the_models_and_the_network(lab, dense, device):
    env = llvmpipe_environment()
    trespass = Trespass(lab, "--stock-clients", "--models", dense.path.parent, device=device, env=env)
    assert "sandbox:" not in trespass.worker.log()
    allowed = for_key_holders(lab, dense)
    attempts = [*everything(lab, trespass), f"write {dense.path}", *allowed]
    assert trespass.managed_by_key_holder(attempts, dense) == set(allowed)
    assert (lab.folder / "private").read_text() == "mine"


def test_a_stock_client_reaches_not_even_those(lab, dense):
    trespass = Trespass(lab, "--stock-clients", "--models", dense.path.parent)
    attempts = [*everything(lab, trespass), *for_key_holders(lab, dense), "read /proc/self/maps"]
    assert trespass.managed(attempts, trespass.stock_session) == {"read /proc/self/maps"}


def test_root_keeps_only_two_capabilities(lab):
    trespass = Trespass(lab, "--stock-clients")
    trespass.stock_session()
    (session,) = trespass.worker.sessions()
    for thread in Path(f"/proc/{session}/task").iterdir():
        status = (thread / "status").read_text()
        dac_override, ipc_lock = 1 << 1, 1 << 14
        assert int(re.search(r"CapPrm:\s*(\w+)", status)[1], 16) & ~(dac_override | ipc_lock) == 0
        assert re.search(r"NoNewPrivs:\s*1\nSeccomp:\s*2", status)


@pytest.mark.parametrize("linked", [False, True])
def test_no_folder_that_a_session_may_read_gives_the_key_away(lab, dense, linked):
    for _ in range(2):
        assert lab.caravan("key", "new").status == 0
    vault = lab.folder / "vault"
    vault.mkdir()
    if linked:
        (lab.home / "key").symlink_to((lab.home / "key").rename(vault / "secret"))
    (vault / "model.gguf").symlink_to(lab.home / "key")
    (vault / "notes").write_text("for sessions")
    (lab.home / "hosts").write_text("")
    trespass = Trespass(lab, "--models", lab.folder, readable=[lab.folder, lab.home / "key"])
    secrets = [lab.home / "key", lab.home / "key.previous", vault / "model.gguf"]
    assert all(path.is_file() for path in secrets)
    neighbours = [f"read {vault}/notes", f"read {lab.home}/hosts"]
    attempts = [f"read {path}" for path in secrets] + neighbours
    assert trespass.managed_by_key_holder(attempts, dense) == set(neighbours)


def test_of_the_models_folder_only_models_can_be_read(lab, dense):
    (lab.folder / "notes.gguf").write_text("not a model")
    (lab.folder / "linked").symlink_to(dense.path.parent)
    trespass = Trespass(lab, "--models", lab.folder)
    model = f"read {lab.folder}/linked/{dense.path.name}"
    attempts = [f"read {lab.folder}/notes.gguf", f"read {lab.home}/key", model]
    assert trespass.managed_by_key_holder(attempts, dense) == {model}


def test_a_kernel_without_landlock_serves_only_key_holders_and_says_what_is_open(lab, dense):
    refusal = lab.caravan("worker", "-p", 0, "--stock-clients", env=WITHOUT_LANDLOCK).refusal()
    assert "has no Landlock" in refusal and "--no-sandbox" in refusal
    trespass = Trespass(lab, env=WITHOUT_LANDLOCK)
    assert "sandbox: this kernel has no Landlock" in trespass.worker.log()
    files = on_files(lab)
    attempts = files + by_calls(lab, [trespass.worker.process.pid])
    assert trespass.managed_by_key_holder(attempts, dense) == set(files)
