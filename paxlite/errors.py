"""The errors that reach the user as one message, and the ranges that settings declare."""

import contextlib
import dataclasses
import difflib
import errno
import math
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated


class InputError(ValueError):
    """A fault in the config or the data. The command exits with status 2.

    `macros` names the settings at fault, so that the config can add the file and line that set
    them without the code that raises this knowing about gin. One with no macro is `Class.name`.
    """

    def __init__(self, message: str, *macros: str) -> None:
        super().__init__(message)
        self.macros = macros


class RunError(RuntimeError):
    """A run that cannot go on, for a reason that needs no traceback. The command exits with 1."""


class StorageError(RunError):
    """Storage is full or does not answer, or a file has changed. The run's state is still sound."""


class StuckError(Exception):
    """It is no `RunError`, since the processes can no longer agree on it, or leave together."""


class LostPeerError(StuckError):
    """Another process has died."""

    def __init__(self, reason: str) -> None:
        first_sentence = reason.partition(". ")[0].rstrip(".")  # The rest is XLA's own advice.
        super().__init__(
            f"another process has died, or cannot be reached ({first_sentence}). Start them all "
            "again with the same command, which resumes from the last checkpoint."
        )


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or nothing if none is near."""
    by_lowercase = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]}?" if nearest else ""


def errno_of(error: BaseException) -> int | None:
    """The system's error behind `error`. TensorStore and the Rust libraries give it in words."""
    if isinstance(error, OSError):
        return error.errno if error.errno in errno.errorcode else None
    found = re.search(r"(?:\(os error |\[os_error_code=')(\d+)", str(error))
    return int(found[1]) if found else None


def gist(error: BaseException) -> str:
    """Another library's error in one line, without TensorStore's source locations and specs."""
    if number := errno_of(error):
        return os.strerror(number)
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return re.split(r"\n| \[source locations| \[tensorstore_", text)[0]


@contextlib.contextmanager
def blamed_on_input(doing: str, *macros: str) -> Iterator[None]:
    """Reports a failure of code that the user chose or wrote as an `InputError`, with its line."""
    try:
        yield
    except InputError as error:
        error.macros = error.macros or macros
        raise
    except Exception as error:
        python = map(sysconfig.get_path, ("stdlib", "purelib"))
        libraries = (*python, str(Path(__file__).parent), "<")  # The last is generated code's.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        file = f": {error.filename}" if isinstance(error, OSError) and error.filename else ""
        message = f"{doing} failed{place}: {type(error).__name__}: {gist(error)}{file}"
        raise InputError(message, *macros) from error


@contextlib.contextmanager
def blamed_on_file(place: object) -> Iterator[None]:
    """Reports whatever a format's library raises as damage at `place`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{place}: the file is cut short or damaged, or is not what its name says "
            f"({gist(error)}). Fetch it again, rename it, or leave it out."
        ) from error


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a number may take. The config enforces it on `Annotated` parameters."""

    words: str
    low: float
    high: float = 2**63 - 1


INT32_MAX = 2**31 - 1  # On the devices, steps are counted and arrays are indexed in 32 bits.

Size = Annotated[int, Range(f"from 1 to {INT32_MAX}", 1, INT32_MAX)]
Step = Annotated[int, Range(f"from 0 to {INT32_MAX}", 0, INT32_MAX)]
Count = Annotated[int, Range("at least 1", 1)]
SmallCount = Annotated[int, Range("from 1 to 4096", 1, 4096)]
Natural = Annotated[int, Range("at least 0", 0)]
Positive = Annotated[float, Range("above 0", math.ulp(0))]
NonNegative = Annotated[float, Range("at least 0", 0)]
Fraction = Annotated[float, Range("from 0 to 1", 0, 1)]
Probability = Annotated[float, Range("at least 0 and below 1", 0, math.nextafter(1, 0))]
Seed = Annotated[int, Range(f"from 0 to {2**32 - 1}", 0, 2**32 - 1)]
