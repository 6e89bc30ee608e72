"""`paxlite report`: draws runs side by side, and says where their wall time went."""

import collections
import dataclasses
import io
import json
import logging
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from paxlite.errors import InputError
from paxlite.run import clock, metrics
from paxlite.storage import paths, pictures, text_files

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

logger = logging.getLogger(__name__)

_PANELS = {
    "loss": "loss (dots: held-out)",
    "grad_norm": "gradient norm",
    "learning_rate": "learning rate",
    "tokens_per_second": "tokens a second",
}
_NAMED = ("eval_loss/", "losses/", "metrics/")  # Each name under one of these gets a panel.
_REDONE = "redone after a restart"
_POINTS = 300  # A longer curve is drawn faintly, under its means over this many stretches.


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    curves: dict[str, dict[int, float]]  # By metric and step.
    attempts: list[clock.Attempt]

    @classmethod
    def read(cls, given: str) -> "Run":
        folder = paths.resolve(given)
        with paths.storage_errors(f"read the run {given}", "Give a run folder.", InputError):
            file = folder / metrics.FILE_NAME
            stream = io.BufferedReader(io.BytesIO(file.read_bytes()))
            lines, attempts = list(text_files.lines(stream, str(file))), clock.attempts(folder)
        curves: dict[str, dict[int, float]] = collections.defaultdict(dict)
        for number, line in (entry for entry in lines if entry[1].strip()):
            try:
                row = json.loads(line)
                for name in filter(_is_drawn, row.keys()):
                    curves[name][int(row["step"])] = (
                        math.nan if row[name] is None else float(row[name])
                    )
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                logger.warning("%s:%d is no row of metrics, and is left out.", file, number)
        if not curves["loss"]:
            raise InputError(f"{given} has no steps yet. Try again once it has trained.")
        return cls(given, curves, attempts)

    def seconds(self) -> dict[str, float]:
        """By activity. Steps that a later attempt took again count at their attempt's mean time."""
        totals = dict.fromkeys([*clock.ACTIVITIES, _REDONE], 0.0)
        kept_up_to = math.inf
        for _, first, last, seconds in reversed(self.attempts):
            for activity in seconds:
                totals[activity] += seconds[activity]
            lost = seconds["steps"] * min(1, max(0, last - kept_up_to) / (last - first))
            totals["steps"] -= lost
            totals[_REDONE] += lost
            kept_up_to = min(kept_up_to, first)
        return totals

    def summary(self) -> str:
        names = ["loss", *(name for name in self.curves if name.startswith("eval_loss"))]
        lasts = {name: max(self.curves[name].items()) for name in names if self.curves[name]}
        losses = (f"{name} {value:.4f} at step {step}" for name, (step, value) in lasts.items())
        lines = [f"{self.name}: {', '.join(losses)}"]
        if not self.attempts:
            return f"{lines[0]}\n  It has no record of its wall time."
        seconds = self.seconds()
        total, last = sum(seconds.values()), self.attempts[-1]
        lines += [f"  {name:24}{s:10,.1f} s {s / total:7.1%}" for name, s in seconds.items()]
        lines.append(f"  goodput {seconds['steps'] / total:.1%} of {total:,.1f} s")
        if len(self.attempts) > 1:
            span = last.started + sum(last.seconds.values()) - self.attempts[0].started
            lines[-1] += (
                f", in {len(self.attempts)} attempts with {max(0, span - total):,.1f} s between"
            )
        return "\n".join(lines)


def draw(runs: Sequence[Run], path: str) -> None:
    names = [os.path.abspath(run.name) for run in runs]
    shared = os.path.commonpath([os.path.dirname(name) for name in names])
    named = sorted({name for run in runs for name in run.curves if name.startswith(_NAMED)})
    titles = _PANELS | {name: name for name in named}
    columns = max(2, math.isqrt(len(titles)))
    rows = math.ceil(len(titles) / columns)
    with pictures.figure(path, 5 * columns, 3 * rows) as figure:
        panels: dict[str, Axes] = {}
        for place, name in enumerate(titles, start=1):
            panels[name] = figure.add_subplot(rows, columns, place, sharex=panels.get("loss"))
        lines = []
        for index, run in enumerate(runs):
            colour = f"C{index}"
            drawn = [_curve(axes, run.curves[name], colour) for name, axes in panels.items()]
            lines.append(drawn[0])
            held_out = run.curves["eval_loss"]
            panels["loss"].plot(
                list(held_out), list(held_out.values()), "o", c=colour, ms=5, mec="k"
            )
        for name, axes in panels.items():
            axes.set_title(titles[name], loc="left")
            axes.grid(alpha=0.25)
            axes.locator_params("x", integer=True)
            if name in _PANELS and name != "loss":
                axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
            axes.spines[["top", "right"]].set_visible(False)
        for axes in list(panels.values())[-columns:]:
            axes.set(xlabel="step")
        labels = [os.path.relpath(name, shared) for name in names]
        figure.legend(lines, labels, loc="outside upper center", ncols=4, frameon=False)


def _is_drawn(name: str) -> bool:
    return name in (*_PANELS, "eval_loss") or name.startswith(_NAMED)


def _curve(axes: "Axes", curve: dict[int, float], colour: str) -> "Line2D":
    points = np.array(sorted(curve.items())).reshape(-1, 2)
    if len(points) > _POINTS:
        axes.plot(*points.T, c=colour, lw=0.5, alpha=0.25)
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _POINTS)])
    return axes.plot(*points.T, c=colour, lw=1.2, marker="." if len(points) < 20 else None)[0]
