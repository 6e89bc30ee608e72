"""Runs a benchmark's entries in turn, so that a machine that slows down slows them all."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

Figures = TypeVar("Figures")


def parse(
    parser: argparse.ArgumentParser, entries: list[str], steps: int
) -> tuple[argparse.Namespace, list[str]]:
    """The options, with these defaults, and the flags for paxlite, which follow `--`."""
    parser.add_argument("entries", nargs="*", default=entries)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=steps)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    return parser.parse_intermixed_args(sys.argv[1:split]), sys.argv[split + 1 :]


def take(
    options: argparse.Namespace, measure: Callable[[str], Figures]
) -> dict[str, list[Figures]]:
    """Each entry's figures, round by round."""
    results: dict[str, list[Figures]] = {entry: [] for entry in options.entries}
    for _ in range(options.rounds):
        for entry, runs in results.items():
            runs.append(measure(entry))
            print(f"{entry}: {runs[-1]}", file=sys.stderr)
    return results


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """Their median, and their range."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"
