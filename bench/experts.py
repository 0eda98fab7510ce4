"""Hit rates under --vram-budget, with the experts frozen and with them adapting, as a chat changes subject.

Hit rates do not depend on the kind of GPU, so the default is the tests' mock of one.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from bench.server import HOST, serving
from bench.table import print_table
from tools import granite
from tools.hit_rates import HitRate, hit_rates
from tools.models import model as named_model
from tools.process import listening_address, poll, running
from tools.programs import BUILD_DIR, CARAVAN
from tools.traffic import DEBUG

SUBJECTS = {
    "story": "Tell a long story about a lighthouse keeper and the winter that the supply boat did not come.",
    "code": "Write a Python class for a binary search tree, with insert, delete and search. Give only code.",
    "German": "Erkläre ausführlich auf Deutsch, wie die Hanse entstand und warum sie unterging.",
    "sums": "Work out 347 * 86, 9125 / 25, 58 * 913 and 7.5% of 2640, showing every step of the arithmetic.",
}
ANSWER_TOKENS = 192
LOAD_SECONDS = 600

# A worker logs its counts ten times a second.
SETTLE_SECONDS = 0.5


def _chat(port: int, question: str) -> None:
    request = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": ANSWER_TOKENS,
        "ignore_eos": True,
        "seed": 1,
    }
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        answer = connection.getresponse()
        body = answer.read().decode()
    if answer.status != 200:
        raise RuntimeError(body)
    print(f"  {json.loads(body)['choices'][0]['message']['content'][:100]!r}", file=sys.stderr)


def _total(parts: Sequence[HitRate]) -> HitRate:
    choices = sum(part.choices for part in parts)
    hits = sum(part.hits * part.choices for part in parts) / choices
    return HitRate(hits, choices, sum(part.loads for part in parts), parts[-1].room)


def _measure(model: Path, device: str, options: Sequence[str]) -> list[HitRate]:
    """One for each subject."""
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "CARAVAN_HOME": home}
        mock = {"GGML_BACKEND_PATH": str(BUILD_DIR / "tests" / "libmock-gpu.so")}
        command = [str(CARAVAN), "worker", "-p", "0", "-t", "1", "-d", device, *options]
        server = f"llama-server -dev RPC0 -c 1024 -np 1 -t 1 --host {HOST} --port 0 -m".split()
        with (
            serving(command, env | mock | DEBUG, listening_address) as worker,
            running([CARAVAN, "run", "--rpc", worker.address, "--", *server, model], env) as client,
        ):
            poll(lambda: "is listening on" in client.log() or client.popen.poll() is not None, LOAD_SECONDS)
            port = int(client.await_log(r"is listening on \S+:(\d+)\s")[1])
            time.sleep(SETTLE_SECONDS)
            rates = []
            for question in SUBJECTS.values():
                seen = len(hit_rates(worker.process.log()))
                _chat(port, question)
                time.sleep(SETTLE_SECONDS)
                rates.append(_total(hit_rates(worker.process.log())[seen:]))
            return rates


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.experts", description=__doc__)
    parser.add_argument("budgets", nargs="*", default=["600M", "950M"], help="as for --vram-budget")
    parser.add_argument("--model", type=Path, help=f"default: {granite.NAME}")
    parser.add_argument("--device", default="Mock0")
    arguments = parser.parse_args()
    model = arguments.model or named_model(granite.NAME)
    rows = []
    for budget in arguments.budgets:
        # Frozen, the experts are those that suit the first subject.
        for name, options in ("frozen", ["--freeze-experts", str(ANSWER_TOKENS)]), ("adaptive", []):
            rates = _measure(model, arguments.device, ["--vram-budget", budget, *options])
            later = _total(rates[1:])
            hits = [f"{rate.hits:.1%}" for rate in (*rates, later)]
            rows.append(
                [budget, f"{later.room:.0%}", name, *hits, f"{1000 * later.loads / later.choices:.1f}"]
            )
    header = ["budget", "experts that fit", "placement", *SUBJECTS, "last three", "copies per 1,000 choices"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
