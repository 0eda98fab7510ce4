"""Which llama.cpp `make` builds against: the package for the machine's GPU, or the user's own."""

import os
import shutil
import subprocess

import pytest

from tools.programs import ROOT

DEPS = ROOT / ".deps"


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class Checkout:
    """The Makefile and its scripts, with programs that only note what they are asked to do."""

    def __init__(self, folder):
        self.folder = folder
        for name in "scripts", "environments":
            shutil.copytree(ROOT / name, folder / name)
        shutil.copy(ROOT / "Makefile", folder)
        script(folder / ".deps/bin/python", "")
        script(folder / ".deps/bin/cmake", 'printf "%s\\n" "$@" >>asked')
        self.machine("Linux", "x86_64", nvidia=False)
        self.installer()

    def machine(self, system, processor, nvidia):
        script(self.folder / "bin/uname", f'[ "$1" = -m ] && echo {processor} || echo {system}')
        script(self.folder / "bin/nvidia-smi", "echo 'GPU 0: a GPU'" if nvidia else "exit 9")

    def installer(self, refused="nothing"):
        """Its last argument is the list, and its fifth the prefix."""
        asked = 'mkdir -p "$5"; eval "list=\\${$#}"; grep "^llama" "$list" >>asked'
        script(self.folder / "bin/micromamba", f'{asked}; ! grep -q "={refused}" "$list"')

    def make(self, *settings):
        """Returns the result, and the lines that the installer and CMake were given."""
        asked = self.folder / "asked"
        asked.write_text("")
        env = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "HOME": "/home/a user"}
        result = subprocess.run(["make", *settings], cwd=self.folder, env=env, capture_output=True, text=True)
        return result, asked.read_text().splitlines()

    def packages(self, *settings):
        result, asked = self.make(*settings)
        assert result.returncode == 0, result.stderr
        return [line.rpartition("=")[2] for line in asked if line.startswith("llama.cpp=")]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(
    ("machine", "build"),
    [
        (("Linux", "x86_64", True), "cuda*"),
        (("Linux", "aarch64", False), "cpu*"),
        (("Darwin", "arm64", False), "*"),
    ],
)
def test_the_package_fits_the_machine(checkout, machine, build):
    checkout.machine(*machine)
    assert checkout.packages() == [build]
    assert checkout.packages() == []


def test_the_choice_of_gpu_stays_until_it_is_changed(checkout):
    checkout.machine("Linux", "x86_64", nvidia=True)
    assert checkout.packages("GPU=none") == ["cpu*"]
    assert checkout.packages() == []
    assert checkout.packages("GPU=auto") == ["cuda*"]
    assert checkout.packages("GPU=cuda") == []
    assert checkout.packages("GPU=none") == ["cpu*"]


def test_without_a_cuda_build_vulkan_is_taken_unless_cuda_was_asked_for(checkout):
    checkout.machine("Linux", "x86_64", nvidia=True)
    checkout.installer(refused="cuda")
    result, _ = checkout.make("GPU=cuda")
    assert result.returncode
    assert "`make GPU=vulkan`" in result.stderr
    assert checkout.packages() == ["cuda*", "cpu*"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["GPU=rocm"], "GPU must be cuda, metal, vulkan, none or auto, not 'rocm'"),
        (["GPU=metal"], "there is no package for GPU=metal on Linux x86_64"),
        (["GPU=cuda", "LLAMA_CPP=/opt"], "give only one"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(checkout, settings, message):
    result, _ = checkout.make(*settings)
    assert result.returncode
    assert message in result.stderr


def test_the_users_llama_cpp_needs_no_package_and_stays_chosen(checkout):
    _, asked = checkout.make("LLAMA_CPP=~/my llama")
    assert "-DLLAMA_CPP=/home/a user/my llama" in asked
    assert not [line for line in asked if line.startswith("llama.cpp=")]
    (checkout.folder / "build").mkdir()
    (checkout.folder / "build/llama-cpp.txt").write_text("/my llama")
    assert "-DLLAMA_CPP=/my llama" in checkout.make()[1]
    for setting in "LLAMA_CPP=", "GPU=none":
        assert "-DLLAMA_CPP=" in checkout.make(setting)[1]


def source_tree(folder, shared="ON", version=None):
    """Laid out as llama.cpp is once it is built, around the package's headers and libraries."""
    shutil.copytree(
        DEPS / "include",
        folder / "ggml/include",
        ignore=lambda _, names: [name for name in names if not name.startswith(("ggml", "gguf"))],
    )
    os.utime(folder / "ggml/include/ggml.h", (0, 0))
    (folder / "CMakeLists.txt").touch()
    (folder / "build/bin").mkdir(parents=True)
    (folder / "build/CMakeCache.txt").write_text(
        f"BUILD_SHARED_LIBS:BOOL={shared}\nCMAKE_HOME_DIRECTORY:INTERNAL={folder}\n"
    )
    for library in [*DEPS.glob("lib/lib*.so.*"), DEPS / "lib/libggml-base.so"]:
        (folder / "build/bin" / library.name).symlink_to(library)
    library = DEPS / "lib/libggml.so"
    if version:
        library = shutil.copy(library, folder / f"build/bin/libggml.so.{version}")
    (folder / "build/bin/libggml.so").symlink_to(library)
    return folder


@pytest.mark.heavy
def test_the_users_llama_cpp_is_taken_or_refused_with_the_fix(tmp_path):
    def configure(llama_cpp):
        settings = [f"-DLLAMA_CPP={llama_cpp}", f"-DCMAKE_PREFIX_PATH={DEPS}"]
        settings += ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={DEPS}/bin/ninja"]
        command = [DEPS / "bin/cmake", "-S", ROOT, "-B", tmp_path / "build", *settings]
        return subprocess.run(command, capture_output=True, text=True)

    def refusal(llama_cpp):
        result = configure(llama_cpp)
        assert result.returncode
        return result.stderr

    tree = source_tree(tmp_path / "my llama")
    for llama_cpp in tree, DEPS:
        result = configure(llama_cpp)
        assert result.returncode == 0, result.stderr
        assert f'OWN_LLAMA_CPP "{llama_cpp}"' in (tmp_path / "build/include/llama_cpp_facts.h").read_text()

    assert "is not a folder" in refusal(tmp_path / "nowhere")
    assert "cmake -DBUILD_SHARED_LIBS=ON" in refusal(source_tree(tmp_path / "static", shared="OFF"))
    assert f"git -C '{tmp_path}/old' pull" in refusal(source_tree(tmp_path / "old", version="0.9.11"))

    # Headers of the next backend API, with a library that is not.
    with (tree / "ggml/include/ggml-backend.h").open("a") as header:
        header.write("// ggml_backend_buft_get_alloc_size_n\n")
    assert "its backend API is version 2, not 3" in refusal(tree)
    (tree / "ggml/include/ggml.h").touch()
    assert f"cmake --build '{tree}/build'" in refusal(tree)
    shutil.rmtree(tree / "build")
    assert "has not been built" in refusal(tree)
