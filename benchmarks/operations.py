"""Where a step of gin/bench.gin goes, for paxlite and for PyTorch. Linux only.

    python benchmarks/operations.py [--rounds=3] [ENTRY ...] [-- PAXLITE_FLAG ...]

The entries and the processes are those of `speed.py`. Each profiles its last step. The figures are
milliseconds on a core, as the mean of the two.
"""

import argparse
import collections
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import speed
import turns

PRODUCTS, ATTENTION = "products with weights", "attention"
COPIES, ARITHMETIC = "copies, slices and fills", "other arithmetic"
KINDS = PRODUCTS, ATTENTION, COPIES, ARITHMETIC

_TORCH_KINDS = {
    PRODUCTS: r"aten::(add)?mm$",
    ATTENTION: r"aten::_scaled_dot_product",
    COPIES: r"aten::(copy_|cat|fill_|zero_|index_select|index_add_|index)$",
    ARITHMETIC: r"aten::",
}
_XLA_ARITHMETIC = re.compile(r" (add|multiply|subtract|divide|reduce|exponential|tanh)\(")


def measure(entry: str, steps: int, given: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        if entry.startswith("torch"):
            commands = speed.commands(entry, folder, steps, given, profiles=True)
        else:
            profiled = [*given, f"--gin.PROFILE_STEPS=[{steps},{steps}]"]
            commands = speed.commands(entry, folder, steps, profiled)
        processes = [
            subprocess.Popen(
                ["taskset", "-c", str(core), sys.executable, *command],
                env=os.environ | {"XLA_FLAGS": f"--xla_dump_to={folder}/programs"},
                stderr=subprocess.DEVNULL,
            )
            for core, command in zip(sorted(os.sched_getaffinity(0)), commands, strict=False)
        ]
        if any([process.wait() for process in processes]):  # noqa: C419  (It waits for all.)
            sys.exit(f"{entry} failed. `speed.py {entry}` shows why.")
        totals = collections.defaultdict[str, float](float)
        read = torch_operations if entry.startswith("torch") else xla_operations
        for kind, milliseconds in read(Path(folder)):
            totals[kind] += milliseconds / len(processes)
        return dict(totals)


def torch_operations(folder: Path) -> Iterator[tuple[str, float]]:
    for file in folder.glob("profile_*.json"):
        for name, microseconds in json.loads(file.read_text()).items():
            if kinds := [kind for kind, names in _TORCH_KINDS.items() if re.match(names, name)]:
                yield kinds[0], microseconds / 1e3


def xla_operations(folder: Path) -> Iterator[tuple[str, float]]:
    texts = [file.read_text() for file in folder.glob("programs/*after_optimizations.txt")]
    kinds = {text.split()[1].rstrip(","): kinds_in(text) for text in texts}
    for file in folder.rglob("*.xplane.pb"):
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        for event in (event for plane in planes for line in plane.lines for event in line.events):
            about = dict(event.stats)
            if kind := kinds.get(about.get("hlo_module"), {}).get(about.get("hlo_op")):
                yield kind, event.duration_ns / 1e6


def kinds_in(program: str) -> dict[str, str]:
    """By the names of its operations. A loop or a call has none, since its parts have."""
    bodies = dict(re.findall(r"^(%\S+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    kinds = {}
    for name, line in re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", program, re.MULTILINE):
        called = re.search(r"calls=(%[\w.-]+)", line)
        whole = line + (bodies[called[1]] if called else "")
        if re.search(r" (while|call|conditional)\(", line):
            continue
        if re.match(r"f32\[(\d+,){3,}\d+\]", line) and " dot(" in whole:
            kinds[name] = ATTENTION
        elif " dot(" in whole:
            kinds[name] = PRODUCTS
        else:
            is_on_floats = line.startswith("f32") and _XLA_ARITHMETIC.search(whole)
            kinds[name] = ARITHMETIC if is_on_floats else COPIES
    return kinds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options, given = turns.parse(parser, ["zbv", "torch:3,2,3,0"], steps=5)
    results = turns.take(options, lambda entry: measure(entry, options.steps, given))
    print(f"| entry | {' | '.join(KINDS)} |")
    print("|---" * (1 + len(KINDS)) + "|")
    for entry, rounds in results.items():
        medians = (statistics.median(each.get(kind, 0) for each in rounds) for kind in KINDS)
        print(f"| `{entry}` | {' | '.join(f'{median:.0f}' for median in medians)} |")


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    main()
