"""Tables and progress, for people to read. Names come from users, so nothing is read as markup."""

import functools
import io
import logging
import time
from collections.abc import Iterable, Sequence
from typing import Self

from rich import box, progress
from rich.console import Console
from rich.table import Table

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5
_console = functools.partial(Console, markup=False, emoji=False, highlight=False)


def counted(count: int, noun: str) -> str:
    """As in "1 file" and "1,200 files"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def table(words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The columns of `words` come first, set to the left. Those of `figures` are to the right."""
    drawn = Table(*words, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for name in figures:
        drawn.add_column(name, justify="right")
    for row in rows:
        drawn.add_row(*row)
    text = io.StringIO()
    _console(file=text, width=1000, force_terminal=False).print(drawn)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class Progress:
    """A bar on a terminal; elsewhere, a line in the log every few seconds."""

    def __init__(self, total: int, done: int = 0, line: str = "", stays: bool = False) -> None:
        console = _console(stderr=True)
        self.total, self._said_at = total, time.monotonic()
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=not stays,
            disable=not (console.is_interactive and logger.isEnabledFor(logging.INFO)),
        )
        self._task = self._bar.add_task(line, total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        if not self._bar.disable:  # A signal can end the process before the bar gives it back.
            self._bar.console.show_cursor()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, done: int, line: str, always: bool = False) -> None:
        self._bar.update(self._task, completed=done, description=line)
        is_due = always or time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES
        if self._bar.disable and is_due:
            self._said_at = time.monotonic()
            logger.info("%s", line)
