"""A run's metrics, as `metrics.jsonl` and as TensorBoard's event files."""

import contextlib
import json
import logging
import math
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from paxlite.errors import StorageError
from paxlite.run.clock import Clock
from paxlite.run.events import Events
from paxlite.run.run_folder import RunFolder
from paxlite.storage import paths
from paxlite.storage.json_values import JsonObject

logger = logging.getLogger(__name__)

Row = JsonObject

FILE_NAME = "metrics.jsonl"
_SECONDS_BETWEEN_READINGS = 2
_SECONDS_BETWEEN_UPLOADS = 60


def as_json(row: Row) -> Row:
    """JSON has no NaN, so a value that is not finite is null."""
    return {name: v if v is None or math.isfinite(v) else None for name, v in row.items()}


class Metrics:
    """A bucket's files cannot be appended to, so they are written on the disk and uploaded."""

    def __init__(self, folder: RunFolder, steps_taken: int, clock: Clock) -> None:
        """Goes on from `steps_taken`. Rows from later steps, which run again, are set aside."""
        self._folder, self._is_remote = folder, paths.is_remote(folder.path)
        self._local = paths.resolve(tempfile.mkdtemp()) if self._is_remote else folder.path
        self._clock, self._clocked_at, self._uploaded_at = clock, -math.inf, time.monotonic()
        self._events = Events(Path(self._local, "tensorboard"), steps_taken)
        self.last_evaluated = 0
        self.latest: Row = {}  # The rows of the last step that has any, as one.
        with self._writing():
            kept = self._rewind(steps_taken)
            paths.write_atomically(self._local / FILE_NAME, kept)
            self._file = Path(self._local, FILE_NAME).open("ab")  # noqa: SIM115

    def write(self, row: Row) -> None:
        row = as_json(row)
        self._note(row)
        with self._writing():
            self._file.write(json.dumps(row).encode() + b"\n")
            self._file.flush()
            with self._clock.spent_on("starting"):
                self._events.open()  # Only now, so that a finished run adds no file.
            self._events.write(row)
            if time.monotonic() - self._clocked_at > _SECONDS_BETWEEN_READINGS:
                self._events.flush()
                self._write_clock()
        if self._is_remote and time.monotonic() - self._uploaded_at > _SECONDS_BETWEEN_UPLOADS:
            self.flush()

    def flush(self) -> None:
        """Makes every row so far safe, as it must be before a checkpoint says that they exist."""
        with self._writing():
            self._file.flush()
            self._events.flush()
            paths.flush(self._local / FILE_NAME)
            self._write_clock()
            for file in Path(self._local).rglob("*") if self._is_remote else ():
                if file.is_file():
                    target = self._folder.path / file.relative_to(self._local)
                    target.write_bytes(file.read_bytes())
        self._uploaded_at = time.monotonic()

    def close(self) -> None:
        """A run that ends well has flushed. Any other has an error of its own to report."""
        with contextlib.suppress(StorageError):
            self.flush()
        for file in (self._events, self._file):
            with contextlib.suppress(OSError):
                file.close()
        if self._is_remote:
            shutil.rmtree(self._local)

    def mean_step_tokens(self) -> float | None:
        """Over the steps that have a row, with their prompts. None if there are none."""
        with self._writing():
            rows = map(json.loads, (self._local / FILE_NAME).read_bytes().splitlines())
        timed = (row for row in rows if row.get("tokens_per_second") and row.get("step_seconds"))
        counts = [round(row["tokens_per_second"] * row["step_seconds"]) for row in timed]
        return statistics.fmean(counts) if counts else None

    def _note(self, row: Row) -> None:
        self.latest = self.latest | row if row["step"] == self.latest.get("step") else row
        if "eval_loss" in row:
            self.last_evaluated = row["step"]

    def _write_clock(self) -> None:
        self._clock.write(self._local)
        self._clocked_at = time.monotonic()

    def _rewind(self, steps_taken: int) -> bytes:
        try:
            lines = (self._folder.path / FILE_NAME).read_bytes().splitlines()
        except FileNotFoundError:
            lines = []
        kept: list[bytes] = []
        dropped: list[bytes] = []
        for line in lines:
            try:
                row = json.loads(line)
                is_kept = row["step"] <= steps_taken
            except (ValueError, TypeError, KeyError):  # A crash cut the line short.
                is_kept = False
            (kept if is_kept else dropped).append(line + b"\n")
            if is_kept:
                self._note(row)
        if dropped:
            copy = self._folder.set_aside(FILE_NAME)
            copy.write_bytes(b"".join(dropped))
            logger.info("Steps after %d run again. Their old metrics are in %s.", steps_taken, copy)
        return b"".join(kept)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        advice = "Checkpoints are whole. Make room, then run the same command again."
        return paths.storage_errors(f"write metrics to {self._folder.path}", advice)


class NoMetrics:
    """What the processes other than process 0 write to."""

    def __init__(self) -> None:
        self.last_evaluated = 0
        self.latest: Row = {}

    def mean_step_tokens(self) -> None: ...
    def write(self, row: Row) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...
