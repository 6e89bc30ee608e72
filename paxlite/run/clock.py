"""Where the wall time of one attempt at a run goes. It is stored as `attempts/STARTED.json`."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil
from etils import epath

from paxlite.errors import InputError
from paxlite.storage import paths

FORMAT_VERSION = 1
_FOLDER = "attempts"
ACTIVITIES = ("starting", "compiling", "steps", "evaluation", "saving")


class Attempt(NamedTuple):
    started: float
    first_step: int  # How many steps had been taken before it.
    last_step: int
    seconds: dict[str, float]  # By activity.


class Clock:
    def __init__(self, called_at: float | None) -> None:
        self.first_step = self.last_step = 0
        self._name = f"{time.time_ns()}.json"
        self._started = self._since = called_at or psutil.Process().create_time()
        self._activity, self._seconds = ACTIVITIES[0], dict.fromkeys(ACTIVITIES, 0.0)

    def turn_to(self, activity: str) -> None:
        now = time.time()
        self._seconds[self._activity] += max(0, now - self._since)
        self._activity, self._since = activity, now

    @contextlib.contextmanager
    def spent_on(self, activity: str) -> Iterator[None]:
        before = self._activity
        self.turn_to(activity)
        yield
        self.turn_to(before)

    def write(self, run_folder: epath.Path) -> None:
        """An attempt that has taken no step leaves no file."""
        if self.last_step > self.first_step:
            self.turn_to(self._activity)
            record = Attempt(self._started, self.first_step, self.last_step, self._seconds)
            (run_folder / _FOLDER).mkdir(exist_ok=True)
            text = json.dumps({"version": FORMAT_VERSION} | record._asdict())
            paths.write_atomically(run_folder / _FOLDER / self._name, text.encode())


def attempts(run_folder: epath.Path) -> list[Attempt]:
    """The oldest first."""
    files = (file for file in paths.children(run_folder / _FOLDER) if file.suffix == ".json")
    found = (_attempt(file) for file in files)
    return [attempt for attempt in found if attempt]


def _attempt(file: epath.Path) -> Attempt | None:
    """None if the record is torn. Its time then counts as that between attempts."""
    try:
        record = json.loads(file.read_bytes())
        is_later = record["version"] > FORMAT_VERSION
        attempt = None if is_later else Attempt(*(record[field] for field in Attempt._fields))
    except (ValueError, LookupError, TypeError):
        return None
    if is_later:
        raise InputError(f"{file} is from a later paxlite. Upgrade paxlite.")
    return attempt
