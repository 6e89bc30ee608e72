"""Where the package's log goes."""

import contextlib
import logging
import sys
from collections.abc import Iterator

_logger = logging.getLogger("paxlite")


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each line, since the progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def to_standard_error() -> None:
    _logger.handlers, _logger.propagate = [_StandardError()], False
    _logger.setLevel(logging.INFO)


@contextlib.contextmanager
def within_a_program() -> Iterator[None]:
    """As the command's, for a while. A level or handlers that the program has set for it hold."""
    handlers, propagate, level = _logger.handlers, _logger.propagate, _logger.level
    if not handlers:
        to_standard_error()
    _logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        _logger.handlers, _logger.propagate = handlers, propagate
        _logger.setLevel(level)
