"""Tells a damaged checkpoint from storage that fails, which must not cost a good one."""

import contextlib
import re
from collections.abc import Iterator

from etils import epath

from paxlite.errors import InputError, StorageError, gist

TRY_AGAIN = "Nothing was changed. Try again."

# TensorStore raises `ValueError` for everything, and starts its message with the kind.
_ABSENT_OR_GARBLED = re.compile("NOT_FOUND|OUT_OF_RANGE|DATA_LOSS")
_UNFIT = re.compile("FAILED_PRECONDITION|INVALID_ARGUMENT")
_FROM_STORAGE = re.compile(r"\[(os_error_code|http_response_code)=")


class DamagedError(InputError):
    """A checkpoint that does not hold what was saved."""


@contextlib.contextmanager
def reading(folder: epath.Path, what: str) -> Iterator[None]:
    """Whatever does not prove damage is taken for a failure of the storage."""
    try:
        yield
    except Exception as error:
        if _proves_damage(error):
            raise DamagedError(f"cannot read {what}: {gist(error)}.") from error
        raise StorageError(f"cannot read {folder}: {gist(error)}. {TRY_AGAIN}") from error


def _proves_damage(error: Exception) -> bool:
    """Whether the storage has answered, and what it has is missing or wrong."""
    if isinstance(error, ValueError):
        text = str(error)
        is_unfit = _UNFIT.match(text) and not _FROM_STORAGE.search(text)
        return bool(_ABSENT_OR_GARBLED.match(text) or is_unfit)
    return isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
