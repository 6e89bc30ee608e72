"""The run folder. Every process has one of these; only process 0's writes to it."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

from etils import epath

from paxlite.errors import InputError
from paxlite.hardware import cluster
from paxlite.run.lock import Lock
from paxlite.storage import paths


class RunFolder:
    def __init__(self, given: str | None) -> None:
        """The folder `given`, or a new one under `runs/`."""
        if given is None and cluster.size() > 1:
            raise InputError("several processes need one run folder. Give all a --job_log_dir.")
        self.path = paths.resolve(given) if given else _new_folder()
        self.checkpoints = self.path / "checkpoints"
        self._lock: Lock | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other training runs out. A run that is refused leaves no empty folder behind."""
        try:
            name = cluster.on_leader(self._take_lock)
            cluster.together(lambda: self._check_is_shared(self.path / name))
            yield
        finally:
            if self._lock:
                self._lock.release()
                with contextlib.suppress(OSError):
                    os.rmdir(self.path)

    def check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def set_aside(self, name: str) -> epath.Path:
        """A new path for something that the run has left behind, but must not delete."""
        folder = self.path / "set_aside"
        folder.mkdir(exist_ok=True)
        # In a bucket, this file is also what makes the folder exist.
        (folder / "README").write_text("paxlite never reads or deletes what is here.\n")
        return folder / f"{time.time_ns()}-{name}"

    def write_config(self, text: str) -> None:
        with paths.storage_errors(f"write to {self.path}", "Make room, and try again."):
            paths.write_atomically(self.path / "config.gin", text.encode())

    def _take_lock(self) -> str:
        with _starting_in(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = Lock(self.path)
        return self._lock.path.name

    @staticmethod
    def _check_is_shared(lock: epath.Path) -> None:
        for _ in range(20):  # A network file system can take a moment to show a new file.
            if lock.exists():
                return
            time.sleep(0.5)
        raise InputError(
            f"{lock.parent} is not the folder that process 0 has. Give every process the same "
            "--job_log_dir, on a shared file system or in a bucket."
        )


def _new_folder() -> epath.Path:
    stem = time.strftime("runs/%Y%m%d-%H%M%S")
    with _starting_in(paths.resolve("runs")):
        for name in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                (path := paths.resolve(name)).mkdir(parents=True)
                break
    return path


def _starting_in(path: epath.Path) -> contextlib.AbstractContextManager[None]:
    advice = "If it is full, make room. Give another --job_log_dir if it cannot be written."
    return paths.storage_errors(f"start a run in {path}", advice, InputError)
