"""Streams an answer from a model split over two workers on this machine, through unmodified llama.cpp."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.models import model
from tools.programs import CARAVAN, ROOT, ProgramError

QUESTION = "Explain in one paragraph why the sky is blue."
OPTIONS = "--single-turn --jinja --no-display-prompt --temp 0 -n 256 -c 2048 -t 1 -dev RPC0,RPC1 -lv 4"


def summary(log: str) -> str:
    """Where the model was and how fast it ran, from llama.cpp's log."""
    # A trial load that allocates nothing is logged first; the real sizes replace its zeros.
    buffers = dict(re.findall(r"RPC\d+\[(\S+)\] model buffer size = +([\d.]+) MiB", log))
    lines = [
        f"{device} at {address} held {float(buffers.get(address, 0)):.0f} MiB of the model"
        for device, address in dict(re.findall(r"using device (RPC\d+) \((\S+)", log)).items()
    ]
    for prompt, tokens, rate in re.findall(
        r"(prompt)? eval time = .*/ +(\d+) .* ([\d.]+) tokens per second", log
    ):
        lines.append(f"{'Prompt' if prompt else 'Answer'}: {tokens} tokens at {float(rate):.0f} tokens/s")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.demo", description=__doc__)
    parser.add_argument("model", nargs="?", help="a GGUF file (default: SmolLM2-135M-Instruct)")
    path = parser.parse_args().model or str(model().relative_to(ROOT))
    if not Path(path).is_file():
        sys.exit(f"demo: no model at {path}")

    command = [os.path.relpath(CARAVAN), "run", "--local", "2", "--", "llama-completion", "-m", path]
    command += ["-p", QUESTION, *OPTIONS.split()]
    print(f"\n$ {shlex.join(command)}\n", flush=True)
    with tempfile.TemporaryDirectory() as home:
        result = subprocess.run(
            command,
            env={"CARAVAN_HOME": home, **os.environ, "CARAVAN_DISCOVERY": "off"},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    if result.returncode != 0:
        sys.exit(f"demo: {ProgramError(command, f'ended with {result.returncode}', result.stderr)}")
    print(summary(result.stderr))


if __name__ == "__main__":
    main()
