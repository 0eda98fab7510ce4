"""Lays out a Caravan that needs no checkout, for `make install` and `make package`."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from scripts import command_help, completions, man_page, vendor
from tools.programs import BUILD_DIR, CARAVAN, ROOT, run


def _own_llama_cpp() -> str:
    return (BUILD_DIR / "llama-cpp.txt").read_text()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lay_out(top: Path) -> None:
    """Makes `top`, which is laid out as a prefix is. All that is not Caravan's is below lib/caravan/."""
    home, share, documents = top / "lib/caravan", top / "share", top / "share/doc/caravan"
    shutil.copytree(BUILD_DIR / "relocatable", home)
    shutil.copy(BUILD_DIR / "lib/libcaravan-preload.so", home / "lib")
    shutil.copytree(ROOT / "packaging/services", home / "services")
    for folder in top, home:
        shutil.copy(ROOT / "packaging/install.sh", folder)
    (top / "bin").mkdir()
    (top / "bin/caravan").symlink_to("../lib/caravan/bin/caravan")
    vendor.fill(home / "vendor", documents / "licenses", with_llama_cpp=not _own_llama_cpp())

    shutil.copytree(ROOT / "docs", documents / "docs")
    for name in "README.md", "CHANGELOG.md", "LICENSE":
        shutil.copy(ROOT / name, documents)
    # Asking the copy also shows that it finds its libraries.
    manual = command_help.read(top / "bin/caravan")
    _write(share / "man/man1/caravan.1", man_page.render(manual, (ROOT / "docs/usage.md").read_text()))
    _write(share / "bash-completion/completions/caravan", completions.bash(manual))
    _write(share / "zsh/site-functions/_caravan", completions.zsh(manual))
    _write(share / "fish/vendor_completions.d/caravan.fish", completions.fish(manual))


def _name() -> str:
    """Such as caravan-0.1.0-linux-x86_64-cuda129."""
    version = run([CARAVAN, "--version"]).stdout
    build = re.search(r"conda-forge's ([a-z0-9]+)", version)
    kind = "own" if _own_llama_cpp() or not build else build[1]
    return f"caravan-{version.split()[1]}-{platform.system().lower()}-{platform.machine()}-{kind}"


def _for_anyone(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def archive(top: Path, folder: Path) -> None:
    path = folder / f"{top.name}.tar.gz"
    draft = top.with_name(path.name)
    with tarfile.open(draft, "w:gz", compresslevel=4) as tar:
        tar.add(top, top.name, filter=_for_anyone)
    shutil.move(draft, path)
    print(f"made {path} ({path.stat().st_size >> 20} MiB)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["install", "archive"])
    parser.add_argument("place", help="the prefix, or the folder for the archive")
    arguments = parser.parse_args()
    if own := _own_llama_cpp():
        if Path(own).resolve().is_relative_to(ROOT):
            sys.exit(f"caravan: {own} would go with this checkout; move it out, and run `make LLAMA_CPP=DIR`")
        print(f"llama.cpp is not copied: it must stay in {own}", flush=True)
    os.umask(0o022)
    with tempfile.TemporaryDirectory(dir=BUILD_DIR) as scratch:
        top = Path(scratch) / _name()
        lay_out(top)
        if arguments.action == "archive":
            archive(top, Path(arguments.place))
        else:
            sys.exit(subprocess.run([top / "install.sh", arguments.place]).returncode)


if __name__ == "__main__":
    main()
