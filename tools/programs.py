"""Finds and runs the programs that `make` installs and builds."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN_DIR = ROOT / ".deps" / "bin"
BUILD_DIR = Path(os.environ.get("CARAVAN_BUILD", ROOT / "build"))
CARAVAN = BUILD_DIR / "bin" / "caravan"

Command = Sequence[str | Path]


class ProgramError(RuntimeError):
    """A program failed; the message ends with its last diagnostics."""

    def __init__(self, command: Command, problem: str, log: str) -> None:
        super().__init__("\n".join([f"`{' '.join(map(str, command))}` {problem}:", *log.splitlines()[-20:]]))


def run(command: Command, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end and returns what it printed."""
    result = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        raise ProgramError(command, f"ended with {result.returncode}", result.stderr)
    return result


def quantize(source: Path, target: Path, file_type: str) -> None:
    """Rewrites a model in one of llama-quantize's file types, such as `q4_k_m` or `f16`."""
    run([BIN_DIR / "llama-quantize", source, target, file_type])


def llvmpipe_environment() -> dict[str, str]:
    """Variables under which ggml lists llvmpipe, which `make test` installs, as the device Vulkan0."""
    drivers = sorted((ROOT / ".deps/envs/vulkan/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not drivers:
        raise FileNotFoundError("llvmpipe is not installed; run `make test`")
    return {
        "VK_DRIVER_FILES": str(drivers[0]),
        "GGML_VK_VISIBLE_DEVICES": "0",
        "MESA_SHADER_CACHE_DIR": str(
            ROOT / ".deps/envs/vulkan/shaders"
        ),  # or each new home compiles them again
    }
