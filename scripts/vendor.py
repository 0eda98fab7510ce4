"""Copies what Caravan needs at run time out of .deps/, into a folder that mirrors it."""

import json
import mmap
import os
import re
import shutil
import sys
from contextlib import suppress
from functools import reduce
from pathlib import Path

from scripts.conda_packages import Package, installed
from tools.programs import BUILD_DIR, CARAVAN, ROOT, run

DEPS = (ROOT / ".deps").resolve()

_RUN_TIME_FILE = r"^bin/llama-|\.so(\.\d+)*$|\.dylib$"
# MKL's parts for clusters, Fortran, 64-bit indices and TBB.
_UNUSED = re.compile(r"libmkl_(blacs|cdft|scalapack|gf_|intel_ilp64|tbb_thread)")
# Libraries are told at installation where their settings and plugins are. A copy must not look where the
# checkout was, which anyone might fill, so it is sent to the system's certificates or else to nowhere.
_NEW_PLACES = {"/ssl/certs": "/etc", "/ssl/cert.pem": "/etc", "": "/none"}


def _in_place(path: Path) -> Path:
    """The path without links above its last part."""
    return path.parent.resolve() / path.name


def _needed_libraries(programs: list[Path]) -> list[Path]:
    settings = [f"-DPROGRAMS={';'.join(map(str, programs))}", f"-DMODULES={BUILD_DIR}/lib/libggml-caravan.so"]
    lines = run(
        [DEPS / "bin/cmake", "-Wno-dev", *settings, "-P", ROOT / "cmake/needed_libraries.cmake"]
    ).stderr
    return [_in_place(Path(line)) for line in lines.splitlines() if line.startswith("/")]


def choose(with_llama_cpp: bool) -> dict[Package, list[Path]]:
    """The files to carry. A package that is needed brings all its libraries, as it may load them late."""
    packages = [package for prefix in [DEPS, *DEPS.glob("envs/*")] for package in installed(prefix)]
    programs = list(DEPS.glob("bin/llama-*")) if with_llama_cpp else []
    owners = {file: package for package in packages for file in package.find(_RUN_TIME_FILE)}
    wanted = [*programs, *_needed_libraries([CARAVAN, *programs])]
    for file in wanted:
        if file.is_symlink():
            wanted.append(_in_place(file.parent / file.readlink()))
    return {
        package: [file for file in package.find(_RUN_TIME_FILE) if not _UNUSED.match(file.name)]
        for package in {owners[file] for file in wanted if file in owners}
    }


def _without_prefix(content: bytes, prefix: Path) -> bytes:
    """Rewrites each C string that holds the prefix, and keeps its length by adding zeros."""

    def rewrite(match: re.Match[bytes]) -> bytes:
        text = match[0]
        for ending, place in _NEW_PLACES.items():
            text = text.replace(os.fsencode(f"{prefix}{ending}"), f"{place}{ending}".encode())
        return text.ljust(len(match[0]), b"\0")

    return re.sub(re.escape(os.fsencode(prefix)) + b"[^\0]*", rewrite, content)


def _carry(file: Path, prefix: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():
        target.symlink_to(file.readlink())
        return
    # The installer was given the prefix by either name.
    names = {prefix, ROOT / ".deps" / prefix.relative_to(DEPS)}
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        held = [name for name in names if mapped.find(os.fsencode(name)) >= 0]
    if not held:
        with suppress(OSError):
            target.hardlink_to(file)
            return
    target.write_bytes(reduce(_without_prefix, held, file.read_bytes()))
    shutil.copymode(file, target)
    if held and sys.platform == "darwin":
        run(["codesign", "--force", "--sign", "-", target])


def _credit(package: Package, licences: Path) -> str:
    """Copies the package's licence texts, and returns its row for the list of them."""
    terms = package.saved_terms()
    if not (terms / "about.json").exists():
        sys.exit(f"caravan: the licence of {package.name} is not at hand; remove .deps and run `make` again")
    folder = licences / package.name
    if (terms / "licenses").exists():
        shutil.copytree(terms / "licenses", folder, dirs_exist_ok=True)
    for file in package.find("^share/licenses/"):
        folder.mkdir(exist_ok=True)
        shutil.copy(file, folder)
    about = json.loads((terms / "about.json").read_text())
    source = about.get("dev_url") or about.get("home", "")
    return f"| {package.name} | {package.version} {package.build} | {package.licence} | {source} |\n"


def fill(vendor: Path, licences: Path, with_llama_cpp: bool) -> None:
    chosen = choose(with_llama_cpp)
    for package, files in chosen.items():
        for file in files:
            _carry(file, package.prefix, vendor / file.relative_to(DEPS))
    licences.mkdir(parents=True)
    rows = sorted({_credit(package, licences) for package in chosen})
    (licences / "README.md").write_text(
        "# What Caravan carries\n\n"
        "`lib/caravan/vendor` holds files from these conda-forge packages, changed only in the folders\n"
        "that they search. The libraries are linked dynamically and may be replaced. The licence texts\n"
        "that the packages came with are in the folders here.\n\n"
        "| Package | Version and build | Licence | Source |\n|---|---|---|---|\n" + "".join(rows)
    )
