"""Draws a plan: each stage's actions over time, with its memory under them."""

from typing import TYPE_CHECKING

import numpy as np

from paxlite.planner import tables
from paxlite.planner.plan import Plan
from paxlite.stages.actions import Kind
from paxlite.stages.copies import Direction
from paxlite.storage import pictures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For a stage's even chunks, and for its odd ones.
_COLOURS = {
    Kind.FORWARD: ("#3b78c2", "#9cc1ea"),
    Kind.BACKWARD: ("#e0782f", "#f5bd90"),
    Kind.WEIGHTS: ("#3f9b57", "#a3d6af"),
}
_PARTS = {"state": "#c9c9c9", "activations": "#7a5fb5", "for W": "#3f9b57", "scratch": "#e8cf6a"}
_COPIES = {Direction.OUT: ("to the host", "#00a0a8"), Direction.IN: ("back", "#b0357f")}
_LEGEND = (
    *(kind.name.lower() for kind in Kind),
    *(label for label, _ in _COPIES.values()),
    *(*_PARTS, "on the host", "limit"),
)
_MOST_STAGES = 32


def draw(plan: Plan, path: str) -> None:
    stages = np.unique(np.linspace(0, plan.stages[-1], _MOST_STAGES).round().astype(int))
    with pictures.figure(path, 11, 1 + 1.25 * len(stages)) as figure:
        rows = figure.subplots(2 * len(stages), sharex=True, height_ratios=[2, 3] * len(stages))
        for stage, actions, memory in zip(stages, rows[::2], rows[1::2], strict=True):
            _draw_actions(actions, plan, stage)
            _draw_copies(actions, plan, stage)
            _draw_memory(memory, plan, stage)
        rows[-1].set(xlabel="seconds (an estimate)", xlim=(0, plan.timeline.duration))
        legends = (zip(*row.get_legend_handles_labels(), strict=True) for row in rows[::-1])
        found = {label: handle for legend in legends for handle, label in legend}
        handles = {label: found[label] for label in _LEGEND if label in found}
        figure.legend(
            handles.values(),
            handles,
            loc="outside upper center",
            ncols=11,
            frameon=False,
            fontsize=8,
        )


def _draw_actions(axes: "Axes", plan: Plan, stage: int) -> None:
    slots = [slot for slot in plan.timeline.slots if slot.stage == stage]
    chunks = plan.layout.chunks_on(stage)
    for kind, shades in _COLOURS.items():
        if own := [slot for slot in slots if slot.action.kind is kind]:
            spans = [(slot.start, slot.end - slot.start) for slot in own]
            colours = [shades[chunks.index(slot.action.chunk) % 2] for slot in own]
            edge = 0.5 if len(slots) < 300 else 0
            axes.broken_barh(
                spans, (0, 1), color=colours, ec="white", lw=edge, label=kind.name.lower()
            )
    for start, end, _, action in slots:
        if end - start > plan.timeline.duration * 0.007 * len(str(action.microbatch)):
            middle = (start + end) / 2
            axes.text(middle, 0.5, str(action.microbatch), ha="center", va="center", size=6)
    layers, memory = len(plan.layout.layers_on(stage)), plan.memory[stage]
    title = f"stage {stage}: {layers} layers, {plan.layout.policy_on(stage)}"
    title += f", {tables.size(memory.host)} on the host" if memory.host else ""
    axes.set_title(title, loc="left", size=9, pad=2)
    axes.set_axis_off()


def _draw_copies(axes: "Axes", plan: Plan, stage: int) -> None:
    """Each direction is a thin bar under the actions."""
    for row, (direction, (label, colour)) in enumerate(_COPIES.items(), start=1):
        copies = plan.timeline.copies[stage]
        if spans := [(start, end - start) for start, end, copy in copies if copy.kind is direction]:
            axes.broken_barh(spans, (-0.3 * row, 0.22), color=colour, lw=0, label=label)


def _draw_memory(axes: "Axes", plan: Plan, stage: int) -> None:
    memory, (starts, held) = plan.memory[stage], plan.bytes_over_time(stage)
    *parts, on_host = held
    state = np.full(len(starts), memory.weights + memory.gradients + memory.optimizer)
    highest = max(each.peak for each in plan.memory)
    unit, name = (2**30, "GiB") if highest > 2**30 else (2**20, "MiB")
    heights = np.pad([state, *parts], [(0, 0), (0, 1)], mode="edge") / unit
    times = [*starts, plan.timeline.duration]
    axes.stackplot(times, heights, step="post", labels=list(_PARTS), colors=_PARTS.values(), lw=0)
    if memory.host:
        on_host = np.pad(on_host + plan.total_on(stage).host_optimizer, (0, 1), mode="edge")
        axes.step(times, on_host / unit, where="post", color="black", lw=0.8, label="on the host")
        highest = max(highest, memory.host)
    if (limit := plan.machine.device_memory) < 2 * highest:
        axes.axhline(limit / unit, color="#c0392b", lw=1, ls="--", label="limit")
        highest = max(highest, limit)
    axes.set(ylabel=name, ylim=(0, 1.08 * highest / unit))
    axes.spines[["top", "right"]].set_visible(False)
