"""An array in a file, read a part at a time.

It is not mapped into memory: a map of a file that someone cuts short ends the process with a bus
error, and its pages count against the process's memory.
"""

import bisect
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from paxlite.errors import StorageError, gist

_BLOCK = 4096  # A search reads this many values at once, rather than halving them further.
_ADVICE = "See that it is whole, and that nothing is writing it. Then run the same command again."


@dataclasses.dataclass(frozen=True, slots=True)
class StoredArray:
    path: str
    dtype: np.dtype
    offset: int
    size: int
    stamp: tuple[int, int]  # The file's size and time, when it was found.

    @classmethod
    def find(cls, path: Path, dtype: str, size: int, offset: int = 0) -> "StoredArray":
        """Raises `OSError` if the file is gone, and `ValueError` if it has another size."""
        status = path.stat()
        if status.st_size != offset + size * np.dtype(dtype).itemsize:
            raise ValueError(f"{path} does not hold {size} values")
        return cls(str(path), np.dtype(dtype), offset, size, _stamp(status))

    def read(self, start: int, stop: int) -> np.ndarray:
        """As a slice does, it ends at the array's end."""
        with self._opened() as read:
            return read(start, min(stop, self.size))

    def count_up_to(self, value: int) -> int:
        """How many values are at most `value`, in an array that is sorted."""
        with self._opened() as read:
            later = range(_BLOCK, self.size, _BLOCK)
            start = _BLOCK * bisect.bisect_right(later, value, key=lambda i: read(i, i + 1)[0])
            block = read(start, min(start + _BLOCK, self.size))
        return start + int(np.searchsorted(block, value, side="right"))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Callable[[int, int], np.ndarray]]:
        def read(start: int, stop: int) -> np.ndarray:
            width = self.dtype.itemsize
            data = os.pread(file.fileno(), (stop - start) * width, self.offset + start * width)
            if _stamp(os.fstat(file.fileno())) != self.stamp:
                raise StorageError(f"{self.path} has changed since the run started. {_ADVICE}")
            return np.frombuffer(data, self.dtype)

        try:
            with open(self.path, "rb", buffering=0) as file:
                yield read
        except OSError as error:
            raise StorageError(f"cannot read {self.path}: {gist(error)}. {_ADVICE}") from error


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
