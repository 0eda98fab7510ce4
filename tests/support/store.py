"""Workers with a weight store, and what a load costs."""

import re
import time
from dataclasses import dataclass

from tests.support import sanitizer
from tests.support.lab import TCP
from tools.process import poll
from tools.programs import BUILD_DIR

WEIGHT_MESSAGES = ("WRITE", "FILE", "OFFER", "KEEP", "LAY_OUT")


def faulty_disk(**settings):
    """The environment of a worker under faulty_disk.c."""
    return {
        "LD_PRELOAD": ":".join([*sanitizer.RUNTIME, "libfaulty-disk.so"]),
        "LD_LIBRARY_PATH": BUILD_DIR / "tests",
        **{f"FAULTY_DISK_{name.upper()}": value for name, value in settings.items()},
    }


@dataclass(frozen=True)
class Store:
    lab: object
    name: str = "store"

    @property
    def folder(self):
        return self.lab.folder / self.name

    def worker(self, *arguments, env=None, **options):
        return self.lab.worker("--cache-dir", self.folder, *arguments, env=TCP | (env or {}), **options)

    def entries(self):
        return sorted(self.folder.glob("weights-v1/??/[0-9a-f]*"))

    def size(self):
        return sum(entry.stat().st_size for entry in self.entries())

    def command(self, verb):
        return self.lab.caravan("cache", verb, "--cache-dir", self.folder)

    def models(self):
        """Most recently used first."""
        return re.findall(r"\d\d:\d\d  (.+)", self.command("list").output)


def load(lab, workers, model, *options):
    """Recites, waits for the sessions to end, and returns the result."""
    # Digests are kept only of a file that has settled.
    poll(lambda: time.time() - model.path.stat().st_ctime > 0.1)
    result = model.recite(lab, workers, *options)
    for worker in workers:
        worker.await_no_sessions()
    return result


def weight_bytes(result, worker=None):
    """What the client sent on account of weights. The inputs of a token are packed or tiny, and left out."""
    messages = result.traffic.messages(*WEIGHT_MESSAGES, to=worker and worker.address)
    return sum(message.size for message in messages if message.type != "WRITE" or message.size > 160)


def warnings(worker):
    return re.findall(r"caravan: (.*)", worker.log())
