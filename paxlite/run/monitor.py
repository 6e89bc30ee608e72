"""Reads each step's summary a step late, so that the devices never wait for the host."""

import collections
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from paxlite.errors import RunError
from paxlite.experiment import Training
from paxlite.layers.contract import is_loss
from paxlite.run.metrics import Row
from paxlite.stages.summary import COLLAPSE, MAX_LOAD, Summary

logger = logging.getLogger(__name__)

# A router has collapsed if its `Fullest.collapse` is this high for this many steps in a row.
_COLLAPSED, _COLLAPSED_STEPS = 0.9, 10

_Reading = tuple[dict[str, float], float]  # A step's summary on the host, and when it was there.


class Monitor:
    def __init__(
        self, training: Training, ideal_seconds: float | None, report: Callable[[Row], None]
    ) -> None:
        """`ideal_seconds` is a step's time at the devices' peak. `report` gets each step's row."""
        self.training, self.ideal_seconds, self.report = training, ideal_seconds, report
        self._reader = ThreadPoolExecutor(1)  # It notes when a step ends, while the next is sent.
        self._pending: collections.deque[tuple[int, float, Future[_Reading]]] = collections.deque()
        self.total_tokens = 0  # Of the steps reported so far. A resumed run sets it.
        self._last_end = 0.0
        self._skipped_in_a_row = self._collapsed_in_a_row = 0

    def add(self, step: int, started: float, summary: Summary) -> None:
        """Takes a step that has just been dispatched, and reports the one before it."""
        self._pending.append((step, started, self._reader.submit(_read, summary)))
        while len(self._pending) > 1:
            self._report_oldest()

    def catch_up(self) -> None:
        while self._pending:
            self._report_oldest()

    def _report_oldest(self) -> None:
        step, started, future = self._pending.popleft()
        summary, ended = future.result()
        seconds, self._last_end = ended - max(started, self._last_end), ended
        tokens, is_skipped = summary["tokens"] + summary["prompt_tokens"], summary["skipped"]
        self.total_tokens += int(tokens)
        added = {name: value for name, value in summary.items() if "/" in name}
        row = {
            "step": step,
            "loss": summary["loss"],
            "grad_norm": summary["grad_norm"],
            "learning_rate": summary["learning_rate"],
            "tokens": int(summary["tokens"]),
            "total_tokens": self.total_tokens,
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": self.ideal_seconds and self.ideal_seconds / seconds,
            **added,
        }
        self.report(row | {"skipped": True} if is_skipped else row)
        self._watch_routers(step, summary)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if is_skipped else 0
        if is_skipped:
            losses = "".join(f", {name} is {added[name]:g}" for name in filter(is_loss, added))
            logger.warning(
                "Step %d is skipped: its loss is %g%s and its gradient norm is %g.",
                step,
                summary["loss"],
                losses,
                summary["grad_norm"],
            )
        if self._skipped_in_a_row >= self.training.max_skipped_steps:
            raise RunError(
                f"stopped at step {step}: the loss or its gradient was not finite for "
                f"{self._skipped_in_a_row} steps in a row (MAX_SKIPPED_STEPS). None of them "
                "changed the weights. Try a lower LEARNING_RATE, or more WARMUP_STEPS."
            )

    def _watch_routers(self, step: int, summary: dict[str, float]) -> None:
        is_collapsed = summary.get(COLLAPSE, 0) >= _COLLAPSED
        self._collapsed_in_a_row = self._collapsed_in_a_row + 1 if is_collapsed else 0
        if self._collapsed_in_a_row == _COLLAPSED_STEPS:
            logger.warning(
                "A router has collapsed: in steps %d to %d, nearly every token chose one expert, "
                "and %s is %.3g. Early in a run that can pass by itself. If it stays so, raise "
                "BALANCE_LOSS or ROUTER_BIAS_RATE, or lower LEARNING_RATE.",
                step - _COLLAPSED_STEPS + 1,
                step,
                MAX_LOAD,
                summary[MAX_LOAD],
            )


def _read(summary: Summary) -> _Reading:
    values = jax.device_get({name: value.addressable_data(0) for name, value in summary.items()})
    return {name: value.item() for name, value in values.items()}, time.monotonic()
