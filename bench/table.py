"""Prints tables as aligned Markdown."""

from collections.abc import Sequence
from statistics import median


def spread(samples: Sequence[float], decimals: int = 1) -> str:
    """The median, and the range of several samples."""
    low, middle, high = (f"{figure(samples):.{decimals}f}" for figure in (min, median, max))
    return f"{middle} ({low} to {high})" if samples[1:] else middle


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for row in (header, ["-" * width for width in widths], *rows):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
    print(flush=True)
