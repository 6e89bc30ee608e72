"""What ends a run early: a signal, its time limit, storage that fails, or a hang."""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

import psutil

from paxlite.errors import StorageError
from paxlite.hardware import cluster
from paxlite.run import signals

TIME_LIMIT = "MAX_RUN_SECONDS"


class StopRequests:
    """Turns signals, the time limit and failures into a request that every process sees at once."""

    def __init__(self, max_run_seconds: float | None, called_at: float | None = None) -> None:
        """`called_at` is the start of a run that is only a part of its process."""
        age = time.time() - (called_at or psutil.Process().create_time())
        self._owns_process = called_at is None
        self._deadline = max_run_seconds and time.monotonic() - age + max_run_seconds
        self._signal: signal.Signals | None = None
        self._own_failure: str | None = None
        # What the processes have agreed on.
        self.reason: str | None = None
        self.failure: StorageError | None = None

    def __enter__(self) -> "StopRequests":
        self._before = {number: signal.signal(number, self._note) for number in signals.takeable()}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def on_failure(self) -> Iterator[None]:
        """Makes a failure of storage a request to stop.

        Raised at once, it would lose the steps since the last checkpoint, and leave the other
        processes waiting for this one.
        """
        try:
            yield
        except StorageError as error:
            self._own_failure = self._own_failure or str(error)

    def poll(self) -> bool:
        """Whether to stop now. Every process must ask at the same point."""
        reason = None
        if self._signal:
            reason = self._signal.name
        elif self._deadline and time.monotonic() > self._deadline:
            reason = TIME_LIMIT
        own = (reason, self._own_failure) if reason or self._own_failure else None
        requests = cluster.gather(own)
        reasons = [reason for reason, _ in requests.values() if reason]
        self.reason = max(reasons, default=None)  # A signal sorts last.
        for process, (_, message) in requests.items():
            if message and not self.failure:
                self.failure = StorageError(self._own_failure or f"on process {process}: {message}")
        return bool(requests)

    def exit_status(self) -> int:
        """Or the failure, which comes before any other reason."""
        if self.failure:
            raise self.failure
        return 0 if self.reason in (None, TIME_LIMIT) else 128 + signal.Signals[str(self.reason)]

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._signal == signal.SIGINT:
            if self._owns_process:
                os._exit(128 + number)
            raise KeyboardInterrupt
        self._signal = signal.Signals(number)
        if number == signal.SIGINT:
            with contextlib.suppress(OSError):  # The same Ctrl-C has ended `tee`.
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to quit unsaved.\n")


class Watchdog:
    """Ends the process when one piece of work takes too long, so that it can be started again."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self._timeout = timeout_seconds
        self._work, self._seconds = "starting", 0.0
        self._done = threading.Event()

    def __enter__(self) -> "Watchdog":
        if self._timeout:
            threading.Thread(target=self._watch, args=[self._timeout], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()

    def begin(self, work: str) -> None:
        self._work, self._seconds = work, 0.0

    def _watch(self, timeout: float) -> None:
        # It counts its own naps, not the clock, so a process that was suspended has not hung.
        nap = min(1, timeout / 10)
        while not self._done.wait(nap):
            self._seconds += nap
            if self._seconds > timeout:
                faulthandler.dump_traceback(2)
                message = (
                    f"paxlite: {self._work} has taken over {timeout:g} seconds "
                    "(STEP_TIMEOUT_SECONDS), so it is taken to have hung, at the place above. "
                    "The same command resumes from the last checkpoint.\n"
                )
                with contextlib.suppress(OSError):  # The log may be closed.
                    os.write(2, message.encode())
                os._exit(1)  # A thread that is stuck on a device cannot be unwound.
