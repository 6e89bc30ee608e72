"""Hands the rows of metrics to `LOGGERS`.

A logger is code that we do not know, which often talks to a server. So each is made and called in
a thread of its own, and training only ever adds to a queue.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from etils import epath

from paxlite.errors import gist
from paxlite.experiment import LoggerSpec, Training
from paxlite.hardware import cluster
from paxlite.run.metrics import Row

logger = logging.getLogger(__name__)

CLOSING_SECONDS = 15.0  # For all the loggers together.
_STALLED_SECONDS = 120.0  # In one call.
_MOST_WAITING = 10_000  # Rows, for each logger.

_any_started = threading.Event()


class Logger(Protocol):
    """It may also have `begin_run(folder, config)`, which is then called first."""

    def log(self, step: int, values: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class Loggers:
    """Only process 0 has any."""

    def __init__(self, training: Training, folder: epath.Path, config: str) -> None:
        specs: Sequence[LoggerSpec] = training.loggers if cluster.is_leader() else ()
        self._couriers = [_Courier(spec, folder, config) for spec in specs]
        self._is_started = False
        self._patience = CLOSING_SECONDS
        if cluster.size() > 1:  # The others wait only so long for this one to leave.
            self._patience = min(self._patience, training.peer_timeout_seconds / 2)

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            for courier in self._couriers:
                _any_started.set()
                courier.start()

    def log(self, row: Row) -> None:
        self.start()
        for courier in self._couriers:
            courier.post(row)

    def close(self) -> None:
        """Waits a while for the rows to be delivered, and leaves behind a logger that is late."""
        if not self._is_started:
            return
        deadline = time.monotonic() + self._patience
        for courier in self._couriers:
            courier.post_last()
        for courier in self._couriers:
            courier.join(max(0, deadline - time.monotonic()))
            if courier.is_alive():
                courier.abandon(self._patience)


def any_left_behind() -> bool:
    """Whether a logger is stuck. Its library's own threads and exit handlers may be too."""
    return any(isinstance(thread, _Courier) for thread in threading.enumerate())


def limit_exit(exit_now: Callable[[], None]) -> None:
    """Python waits at its exit for every thread and handler, and a logger may have left any."""

    def give_up() -> None:
        logger.warning("What a logger has left running is ended after %g s.", CLOSING_SECONDS)
        exit_now()

    if any_left_behind():
        exit_now()
    elif _any_started.is_set():
        timer = threading.Timer(CLOSING_SECONDS, give_up)
        timer.daemon = True
        timer.start()


class _Courier(threading.Thread):
    def __init__(self, spec: LoggerSpec, folder: epath.Path, config: str) -> None:
        super().__init__(name=spec.name, daemon=True)
        self._spec, self._folder, self._config = spec, folder, config
        self._rows = queue.SimpleQueue[Row | None]()
        self._call: tuple[str, float] | None = None  # The one under way, and since when.
        self._is_abandoned = False
        self._warning = threading.Lock()  # Taken by the first, and never given back.

    def post(self, row: Row) -> None:
        call = self._call
        if call and time.monotonic() - call[1] > _STALLED_SECONDS:
            self._warn(f"has been stuck in {call[0]} for over {_STALLED_SECONDS:g} seconds")
        if self._rows.qsize() < _MOST_WAITING:
            self._rows.put(row)
        else:
            self._warn(f"is {_MOST_WAITING:,} rows behind, and misses rows until it catches up")

    def post_last(self) -> None:
        self._rows.put(None)

    def abandon(self, waited: float) -> None:
        """If it comes back, it is only closed: a later run may be logging to the same place."""
        self._is_abandoned = True
        self._warn(f"has not finished {waited:g} seconds after the run, and is left behind")

    def run(self) -> None:
        with self._calling("its start"):
            made: Logger = self._spec.make()
            if begin_run := getattr(made, "begin_run", None):
                begin_run(self._folder, self._config)
            self._deliver_to(made)

    def _deliver_to(self, made: Logger) -> None:
        self._call = None
        while not self._is_abandoned and (row := self._rows.get()):
            values = {name: v for name, v in row.items() if name != "step" and v is not None}
            with self._calling(f"log() at step {row['step']}"):  # The next row may get through.
                made.log(row["step"], values)
        with self._calling("close()"):
            made.close()

    @contextlib.contextmanager
    def _calling(self, what: str) -> Iterator[None]:
        self._call = what, time.monotonic()
        try:
            yield
        except BaseException as error:  # A library may call `sys.exit`.
            self._warn(f"failed in {what} ({type(error).__name__}: {gist(error)})")
        self._call = None

    def _warn(self, trouble: str) -> None:
        if self._warning.acquire(blocking=False):
            logger.warning(
                "The logger %s %s. Training is not affected, and metrics.jsonl has every row.",
                self.name,
                trouble,
            )
