"""A time limit on work that can hang in native code, where nothing can interrupt it."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from paxlite.errors import StuckError

T = TypeVar("T")


def within(seconds: float, function: Callable[[], T], if_late: str) -> T:
    """What `function` gives or raises. If it takes longer, it is left running in its thread."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not futures.wait([outcome], seconds).done:
        raise StuckError(if_late)
    return outcome.result()
