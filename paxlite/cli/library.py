"""`paxlite.train`: the train command, inside a program that goes on afterwards."""

import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paxlite.errors import InputError

if TYPE_CHECKING:
    from etils import epath

    from paxlite.run.metrics import Row

File = str | os.PathLike[str]

_one_at_a_time = threading.Lock()  # The devices, gin and JAX's settings are the whole process's.


class Result(NamedTuple):
    """A run's folder, and the fields of `metrics.jsonl` for the last step that it has."""

    folder: "Path | epath.Path"  # The second in a bucket.
    metrics: "Row"


def train(
    gin_files: File | Sequence[File],
    bindings: str | Sequence[str] = (),
    job_log_dir: File | None = None,
    imports: File | Sequence[File] = (),
) -> Result:
    """Trains, or resumes if `job_log_dir` has a checkpoint, as `paxlite train` does.

    Args:
        gin_files: as `--gin_file`. With none, the run folder's `config.gin` is read.
        bindings: as `--gin_bindings`, such as `"MAX_STEPS = 10"`.
        job_log_dir: the run folder. By default a new one, under `runs/`.
        imports: as `--gin_import`. `"__main__"` gives the script's or the notebook's own classes.

    Raises:
        InputError: for a bad config or bad data.
        RunError: for a run that cannot go on.
        KeyboardInterrupt: after saving, on Ctrl-C.
        SystemExit: after saving, on another signal, with the command's exit status.
    """
    # Only now, so that `import paxlite` does not wait for JAX.
    from paxlite.cli import commands, flags
    from paxlite.storage import paths

    _, given, _ = flags.parse(
        [
            *_as_flags("gin_file", "gin_files", gin_files),
            *_as_flags("gin_bindings", "bindings", bindings),
            *_as_flags("job_log_dir", "job_log_dir", () if job_log_dir is None else [job_log_dir]),
            *_as_flags("gin_import", "imports", imports),
        ]
    )
    with _one_at_a_time, _process_on_loan(given.gin_import):
        status, folder, metrics = commands.trained(given, called_at=time.time())
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status:
        raise SystemExit(status)
    return Result(folder if paths.is_remote(folder) else Path(folder), metrics)


def _as_flags(flag: str, parameter: str, given: object) -> list[str]:
    values = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        values = list(given)
    flags = []
    for value in values:
        if not isinstance(value, str | os.PathLike):
            raise InputError(f"{parameter} has {value!r}. Give a string, as for --{flag}.")
        flags.append(f"--{flag}={os.fspath(value)}")
    return flags


@contextlib.contextmanager
def _process_on_loan(imports: Sequence[str]) -> Iterator[None]:
    """Puts back what a command sets for its whole process."""
    from paxlite.cli import log
    from paxlite.config.isolation import isolated
    from paxlite.hardware import cluster, host
    from paxlite.jobs import program_cache

    if cluster.size() > 1:
        raise InputError(
            f"paxlite.train runs in one process, but JAX has joined {cluster.size()}. For "
            "several, use the command with --distributed."
        )
    with log.within_a_program(), isolated(imports), program_cache.restored():
        try:
            yield
        finally:
            gc.collect()  # The trainer's threads and compiled programs end with it.
            host.return_freed_memory()
