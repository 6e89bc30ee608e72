"""The entry point. JAX is imported only once a command needs it, so that `--help` is quick."""

import contextlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import paxlite
from paxlite.cli import flags, log
from paxlite.errors import InputError, RunError, StuckError
from paxlite.run import signals

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Log(io.FileIO):
    """Drops what it cannot write, so that a closed terminal or pipe does not end a run."""

    def write(self, data: "ReadableBuffer") -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or memoryview(data).nbytes
        return memoryview(data).nbytes


def main(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    if {"--help", "-h", "--helpfull"} & set(arguments) or arguments[:1] == ["help"]:
        print(flags.USAGE, end="")
        return 0
    if "--version" in arguments:
        print(f"paxlite {paxlite.__version__}")
        return 0
    log.to_standard_error()
    try:
        command, given, words = flags.parse(arguments)
        from paxlite.cli import commands

        return commands.BY_NAME[command](given, *words)
    except (InputError, RunError) as error:
        print(f"paxlite: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def run() -> None:
    """`main` as a process."""
    # Until training starts there is nothing to save. The trainer then takes these signals over.
    for number in signals.polite():
        signal.signal(number, lambda number, frame: _exit_now(128 + number))
    # Standard output is for results, but native libraries such as Gloo log there.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    stream = io.BufferedWriter(_Log(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(stream, "utf-8", "backslashreplace", line_buffering=True)
    try:
        status = main(sys.argv[1:])
    except Exception as error:
        is_stuck = isinstance(error, StuckError)
        print(f"paxlite: {error}" if is_stuck else traceback.format_exc(), file=sys.stderr)
        _exit_now(1)  # Python's own exit would wait for the other processes, which may be dead.
    if cluster := sys.modules.get("paxlite.hardware.cluster"):
        cluster.leave()
    if loggers := sys.modules.get("paxlite.run.loggers"):
        loggers.limit_exit(lambda: _exit_now(status))
    _close_results()
    sys.exit(status)


def _exit_now(status: int) -> NoReturn:
    _close_results()
    os._exit(status)


def _close_results() -> None:
    with contextlib.suppress(OSError):  # A result that could not be written has been reported.
        sys.stdout.close()
