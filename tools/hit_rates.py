"""Reads what a worker under --vram-budget logs about its experts."""

import re
from dataclasses import dataclass

_LINE = re.compile(
    r"computed ([\d.]+)% of the (\d+) expert choices .*; (\d+) experts .* for ([\d.]+)% of them"
)


@dataclass(frozen=True)
class HitRate:
    hits: float  # the fraction of the choices that the GPU computed
    choices: int
    loads: int
    room: float  # the fraction of the experts that have a slot


def hit_rates(log: str) -> list[HitRate]:
    """One for each context that was freed, in order; under GGML_RPC_DEBUG, ten a second."""
    return [
        HitRate(float(hits) / 100, int(choices), int(loads), float(room) / 100)
        for hits, choices, loads, room in _LINE.findall(log)
    ]
