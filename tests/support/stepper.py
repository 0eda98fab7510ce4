"""Steers the program in driver/, whose sources describe its commands."""

import fcntl
import os
import select
import subprocess
import sys
import termios

from tests.support.lab import RUN_SECONDS, assert_computed_on
from tools.programs import BUILD_DIR, ProgramError
from tools.small_model import PROMPT
from tools.traffic import Traffic


class Stepper:
    answer_seconds = RUN_SECONDS
    unfinished_answer = ""

    def __init__(self, lab, workers, *, build=BUILD_DIR, **options):
        self.workers = workers
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = lab.start_client(workers, build / "tests" / "driver", **pipes, **options)
        assert self.answer() == "ready"

    def send(self, *command):
        self.process.popen.stdin.write("\t".join(map(str, command)).encode() + b"\n")

    def answer(self):
        line, pipe = b"", self.process.popen.stdout
        while not line.endswith(b"\n"):
            is_ready = select.select([pipe], [], [], self.answer_seconds)[0]
            if not (is_ready and (more := os.read(pipe.fileno(), 65536))):
                self.unfinished_answer = line.decode()
                raise ProgramError(self.process.command, "did not answer", self.process.log())
            line += more
        return line[:-1].decode()

    def ask(self, *command):
        self.send(*command)
        return self.answer()

    def free_mib(self, device="RPC0"):
        return int(self.ask("free_memory", device))

    def begin(self, model, *, slot=0, split="layer", cells=256, filled=0, flash_attention=True):
        """Loads a model on all the workers, and brings it to the start of its recital."""
        self.ask("load", slot, model.path, split)
        self.ask("open_context", slot, cells, int(flash_attention))
        if filled:
            self.ask("fill", slot, filled)
        self.restart(slot)
        assert_computed_on(self.workers, self.process.log())
        return self

    def restart(self, slot=0):
        self.ask("prompt", slot, PROMPT)
        self.generate(0, slot)

    def generate(self, count, slot=0):
        return self.ask("generate", slot, count)

    def end(self, slot=0):
        self.ask("close_context", slot)
        self.ask("unload", slot)

    def recite(self, model, slot=0):
        assert self.generate(len(model.recital), slot) == model.recital

    def recite_in_steps(self, model):
        """Returns the client's traffic for each token."""
        steps = []
        with self.process.log_path.open(errors="replace") as log:
            log.read()
            for letter in model.recital:
                assert self.generate(1) == letter, f"token {len(steps)}"
                steps.append(Traffic(log.read()))
        return steps

    def unread_count(self):
        """How many bytes of an answer are waiting."""
        return int.from_bytes(
            fcntl.ioctl(self.process.popen.stdout, termios.FIONREAD, bytes(4)), sys.byteorder
        )

    def logits(self):
        return [float(value) for value in self.ask("logits", 0).split()]

    def leave(self):
        """Ends its input, and returns its status and whatever it had yet to answer."""
        output, _ = self.process.popen.communicate(timeout=RUN_SECONDS)
        return self.process.popen.returncode, output.decode()
