"""Peak resident memory against the count of short documents, in rows that are not packed.

python benchmarks/documents.py [--files=1] [--suffix=.jsonl] [DOCUMENTS ...]

`paxlite tokenize` builds the cache, and then tiny.gin trains from it for 20 steps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYOUTS = {  # What comes first, each row, and what comes last.
    ".jsonl": ("", '{{"text": "document {}"}}\n', ""),
    ".csv": ("text\n", "document {}\n", ""),
    ".json": ("[", '{{"text": "document {}"}},', '{"text": ""}]'),
}


def measured(*arguments: str) -> str:
    """The command's seconds and peak MiB, as two cells."""
    command, quiet = [sys.executable, "-m", "paxlite", *arguments], subprocess.DEVNULL
    started = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=quiet, stderr=quiet).pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return f"{time.monotonic() - started:.0f} | {usage.ru_maxrss / 1024:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("documents", nargs="*", type=int, default=[10**6, 10**7])
    parser.add_argument("--files", type=int, default=1)
    parser.add_argument("--suffix", default=".jsonl", choices=LAYOUTS)
    options = parser.parse_args()
    first, row, last = LAYOUTS[options.suffix]

    print("| documents | tokenize, s | peak MiB | train, s | peak MiB |\n" + "|---" * 5 + "|")
    for documents in options.documents:
        with tempfile.TemporaryDirectory() as folder:
            (corpus := Path(folder, "corpus")).mkdir()
            for number in range(options.files):
                with (corpus / f"{number}{options.suffix}").open("w") as file:
                    file.write(first)
                    file.writelines(map(row.format, range(number, documents, options.files)))
                    file.write(last)
            given = ["--gin_file=tiny.gin", f"--gin.TRAIN_FILES={corpus}", "--gin.EVAL_FILES=None"]
            given += ["--gin.PACKED_INPUT=False", f"--gin.CACHE_DIR={folder}/cache"]
            tokenising = measured("tokenize", *given)
            training = measured(*given, "--gin.MAX_STEPS=20", f"--job_log_dir={folder}/run")
        print(f"| {documents:,} | {tokenising} | {training} |", flush=True)


if __name__ == "__main__":
    main()
