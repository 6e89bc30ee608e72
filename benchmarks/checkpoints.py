"""Sets `paxlite checkpoint_bench` beside a plain write and a plain copy of as many bytes.

python benchmarks/checkpoints.py [--folder=DIR] [--rounds=5] [PARAMETERS ...]
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import turns


def paxlite(parameters: str, folder: Path) -> dict[str, float]:
    """One round's figures, and the process's peak resident bytes."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        command = [sys.executable, "-m", "paxlite", "checkpoint_bench", "--rounds=1"]
        command += [f"--parameters={parameters}", f"--job_log_dir={scratch}"]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            [*command, f"--metrics_path={scratch}"], stdout=quiet, stderr=quiet
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"This failed: {' '.join(command)}")
        (table,) = Path(scratch).glob("*.csv")
        *_, row = csv.DictReader(table.read_text().splitlines())
    figures = {name: float(value) for name, value in row.items() if name != "hostname"}
    return figures | {"peak": usage.ru_maxrss * 1024}


def plain(size: int, folder: Path) -> dict[str, float]:
    """The seconds to copy `size` bytes in memory, and to write them and `fsync`."""
    data = np.random.default_rng(0).random(size // 8)
    started = time.monotonic()
    copy = data.copy()
    copied = time.monotonic()
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(copy.data)
        file.flush()
        os.fsync(file.fileno())
        return {"copy": copied - started, "write": time.monotonic() - copied}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parameters", nargs="*", default=["100M", "200M", "400M"])
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    print("| state, GB | blocked | plain copy | save | plain write | restore | peak GB | ratio |")
    print("|---" * 8 + "|")
    for parameters in options.parameters:
        rounds = []
        for _ in range(options.rounds):
            figures = paxlite(parameters, options.folder)
            rounds.append(figures | plain(int(figures["bytes"]), options.folder))
        median = {name: statistics.median(r[name] for r in rounds) for name in rounds[0]}
        seconds = ("save_blocking_seconds", "copy", "save_seconds", "write", "restore_seconds")
        cells = [median["bytes"] / 1e9, *(median[name] for name in seconds), median["peak"] / 1e9]
        ratio = turns.spread(r["save_seconds"] / r["write"] for r in rounds)
        print(f"| {' | '.join(f'{cell:.2f}' for cell in cells)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
