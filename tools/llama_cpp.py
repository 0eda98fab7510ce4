"""Finds and runs the llama.cpp programs that `make` installs."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN_DIR = ROOT / ".deps" / "bin"

type Command = Sequence[str | Path]


class ProgramError(RuntimeError):
    """A program failed; the message ends with its last diagnostics."""


def run(command: Command, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end and returns what it printed."""
    result = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        diagnostics = "\n".join(result.stderr.splitlines()[-20:])
        raise ProgramError(f"`{' '.join(map(str, command))}` ended with {result.returncode}:\n{diagnostics}")
    return result


def quantize(source: Path, target: Path, file_type: str) -> None:
    """Rewrites a model in one of llama-quantize's file types, such as `q4_k_m` or `f16`."""
    run([BIN_DIR / "llama-quantize", source, target, file_type])
