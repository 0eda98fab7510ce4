"""What `make install` and `make package` lay out."""

import plistlib
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from scripts import command_help, completions, man_page, package
from tests.support import sanitizer
from tests.support.privileged import unavailable
from tests.support.serving import serve
from tools.programs import BUILD_DIR, CARAVAN, ROOT, run


def without_the_checkout(lab):
    """The prefix that runs a command where the checkout, its dependencies and the build are empty folders."""
    folders = sorted({ROOT, (ROOT / ".deps").resolve(), BUILD_DIR.resolve()}, reverse=True)
    hide = 'while [ "$1" != -- ]; do mount -t tmpfs tmpfs "$1" || exit; shift; done; shift; exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", hide, "sh", *folders, "--"]
    if lab.execute(["test", "!", "-e", CARAVAN], prefix=prefix).status:
        unavailable("hiding the checkout needs root")
    return prefix


def files_below(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.mark.heavy
def test_an_installation_that_was_moved_serves_a_model_without_the_checkout(lab, dense):
    lab.cleanup.callback(shutil.rmtree, lab.folder / "moved here", ignore_errors=True)
    staged = lab.execute(
        [sys.executable, "-m", "scripts.package", "install", "/opt/caravan"],
        env={"DESTDIR": lab.folder / "staged", "PYTHONPATH": ROOT, "CARAVAN_BUILD": BUILD_DIR},
    )
    assert staged.status == 0, staged.log
    prefix = (lab.folder / "staged/opt/caravan").rename(lab.folder / "moved here")
    assert [path.name for path in (prefix / "bin").iterdir()] == ["caravan"]
    assert {path.name for path in (prefix / "lib").iterdir()} == {"caravan", "systemd"}
    for name in "llama.cpp", "openssl", "libstdcxx", "avahi":
        assert files_below(prefix / "share/doc/caravan/licenses" / name)
    crypto = (prefix / "lib/caravan/vendor/lib/libcrypto.so.3").read_bytes()
    assert b"\0/etc/ssl/certs\0" in crypto
    assert b"/.deps" not in crypto

    lab.caravan_path = prefix / "bin/caravan"
    hidden = {"prefix": without_the_checkout(lab), "env": {"LD_PRELOAD": ":".join(sanitizer.RUNTIME)}}
    serve(lab, dense.path, **hidden).assert_recites(dense)
    # A long prompt on this machine alone goes through BLAS, which loads its kernels only then.
    bench = lab.attempt([], "llama-bench", "-m", dense.path, "-p", 64, "-n", 0, "-r", 1, "-t", 1, **hidden)
    assert bench.status == 0, bench.log


@pytest.fixture
def small_package(tmp_path):
    """A package that was archived and unpacked, with an empty file for each of the real one's parts."""
    top = tmp_path / "made" / "caravan-0"
    shutil.copytree(ROOT / "packaging/services", top / "lib/caravan/services")
    script = shutil.copy(ROOT / "packaging/install.sh", top)
    shared = re.findall(r"share/[^\s\"]+", re.search(r'files="[^"]*', (top / "install.sh").read_text())[0])
    for name in ["lib/caravan/bin/caravan", "share/doc/caravan/LICENSE", *shared]:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch(0o700)
    (top / "bin").mkdir()
    (top / "bin/caravan").symlink_to("../lib/caravan/bin/caravan")
    package.archive(top, tmp_path)
    with tarfile.open(tmp_path / "caravan-0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return script.replace("/made/", "/")


def test_installing_again_replaces_and_uninstalling_leaves_the_rest(small_package, tmp_path):
    prefix = tmp_path / "prefix"
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin/other").touch()
    run([small_package, prefix])
    first = files_below(prefix)
    (prefix / "lib/caravan/from-an-older-version").touch()
    run([small_package, f"{prefix}/"])
    assert files_below(prefix) == first
    assert (prefix / "bin/caravan").stat().st_mode & 0o777 == 0o755
    run(["make", "-C", ROOT, "uninstall", "PREFIX=/prefix", f"DESTDIR={tmp_path}"])
    assert files_below(prefix) == {"bin/other"}


def test_the_services_name_the_prefix_as_text(small_package, tmp_path):
    prefix = "/opt/R&D <100%|>"
    run([small_package, prefix], env={"DESTDIR": f"{tmp_path}/staged", "PATH": "/usr/bin:/bin"})
    root = tmp_path / f"staged{prefix}"
    system = (root / "lib/systemd/system/caravan-worker@.service").read_text()
    user = (root / "share/systemd/user/caravan-worker.service").read_text()
    for unit in system, user:
        assert '\nExecStart="/opt/R&D <100%%|>/bin/caravan" worker ' in unit
    assert "\nUser=%i\n" in system
    assert "User=" not in user
    assert "\nWantedBy=default.target\n" in user
    job = plistlib.loads((root / "lib/caravan/caravan.worker.plist").read_bytes())
    assert job["ProgramArguments"][3:5] == [f"{prefix}/bin/caravan", "worker"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a:b"], "the prefix cannot hold"),
        (["caravan-0"], "the package itself"),
        (["--uninstall", "x"], "not installed"),
    ],
)
def test_a_prefix_that_cannot_work_is_refused(small_package, tmp_path, arguments, message):
    before = files_below(tmp_path)
    result = subprocess.run([small_package, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert files_below(tmp_path) == before


@pytest.fixture(scope="module")
def manual():
    return command_help.read(CARAVAN)


def test_every_option_is_in_the_help_the_man_page_and_the_completions(manual):
    sources = "".join(path.read_text() for path in ROOT.glob("src/cli/*.[ch]"))
    names = set(re.findall(r'\{"(?!internal-)([\w-]+)", (?:no|required|optional)_argument', sources))
    assert {option.long[2:] for command in manual.commands for option in command.options} == names
    page = man_page.render(manual, (ROOT / "docs/usage.md").read_text()).replace("\\-", "-")
    assert "CARAVAN_HOME" in page.partition(".SH ENVIRONMENT")[2]
    for name in names:
        assert all(f"--{name}" in text for text in (page, completions.bash(manual), completions.zsh(manual)))
        assert f" -l {name} " in completions.fish(manual)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("wo", "worker"),
        ("worker --cache-", "--cache-dir --cache-size"),
        ("worker --port ''", ""),
        ("key s", "show set"),
        ("run --local 1 -- llama-ser", "llama-server"),
    ],
)
def test_bash_completes(manual, typed, offered):
    call = f"""COMP_WORDS=(caravan {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _caravan caravan "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}" """
    result = run([shutil.which("bash"), "-c", completions.bash(manual) + call], env={"PATH": "/none"})
    assert result.stdout == f"{offered}\n"


def test_help_takes_a_command(lab):
    assert lab.caravan("help", "worker").output.startswith("usage: caravan worker")
