"""The small models, and how to have llama.cpp's programs use them."""

import re
from dataclasses import dataclass
from pathlib import Path

from tools.llama_file import Shape
from tools.small_model import PROMPT, recital


@dataclass(frozen=True)
class Model:
    path: Path
    shape: Shape

    @property
    def recital(self):
        return recital(self.shape)

    @property
    def options(self):
        """What every program takes."""
        return ["-m", self.path, "-t", 1, "-c", 256]

    def command(self, program, *options):
        """A program that continues the prompt greedily."""
        return [program, *self.options, "-p", PROMPT, "-n", len(self.recital), "--temp", 0, *options]

    def completion(self, *options):
        return self.command("llama-completion", "-no-cnv", "--no-display-prompt", *options)

    def assert_recited(self, result):
        assert (result.status, result.output.rstrip("\n")) == (0, self.recital), result.log[-2000:]

    def recite(self, lab, workers, *options, **run_options):
        """Has llama-completion say the recital on the workers."""
        result = lab.run(workers, *self.completion(*options), **run_options)
        self.assert_recited(result)
        return result


def buffers_mib(log, kind):
    """From a verbose log, the last size of the model, KV or compute buffer of each buffer type."""
    return {
        name: float(size) for name, size in re.findall(rf"(\S+) +{kind} buffer size = +([\d.]+) MiB", log)
    }


def layer_devices(log):
    """From a verbose log, the device of each layer and last of the output head."""
    return list(dict(re.findall(r"layer +(\d+) assigned to device ([^,]+)", log)).values())
