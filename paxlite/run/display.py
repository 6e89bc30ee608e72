"""What a run says about itself: the table of stages, and a line for each step."""

import collections
import datetime
import statistics

import numpy as np

from paxlite import terminal
from paxlite.layers.traced import size_of
from paxlite.run.metrics import Row
from paxlite.stages.executor import Executor
from paxlite.stages.layout import Layout
from paxlite.stages.trainee import EMBEDDING, HEAD


def stages(executor: Executor, grid: np.ndarray) -> str:
    layout, model = executor.layout, executor.model
    ends = {EMBEDDING: model.embedding_shapes, HEAD: model.head_shapes}
    # JAX's own numbers leap from one process to the next.
    numbers = {d: n for n, d in enumerate(sorted(set(grid.flat), key=lambda device: device.id))}
    rows = []
    for stage, devices in enumerate(grid):
        where = f"{devices.flat[0].platform} {_ranges(sorted(numbers[d] for d in devices.flat))}"
        layers = [model.traced_at(layer).shapes for layer in layout.layers_on(stage)]
        count = size_of([layers, [ends[name] for name in _ends(layout, stage)]])
        policy = str(layout.policy_on(stage))
        rows.append([str(stage), where, contents(layout, stage), policy, f"{count:,}"])
    table = terminal.table(["stage", "devices", "layers", "policy"], ["parameters"], rows)
    trained, every = executor.trainee.trained_parameters, model.num_parameters
    if model.lora:
        return f"{table}\n{trained:,} are trained, in adapters of rank {model.lora.rank}."
    return table if trained == every else f"{table}\n{trained:,} are trained; the rest are FROZEN."


def contents(layout: Layout, stage: int) -> str:
    return ", ".join([_ranges(layout.layers_on(stage)) or "none", *_ends(layout, stage)])


def _ends(layout: Layout, stage: int) -> list[str]:
    ends = {EMBEDDING: layout.chunks[0], HEAD: layout.chunks[-1]}
    return [name for name, chunk in ends.items() if chunk.stage == stage]


def _ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


class Steps(terminal.Progress):
    def __init__(self, max_steps: int, steps_taken: int) -> None:
        super().__init__(max_steps, steps_taken, "compiling", stays=True)
        self._first = steps_taken + 1
        self._recent_seconds = collections.deque[float](maxlen=50)

    def add(self, row: Row) -> None:
        step = row["step"]
        line = f"step {step}/{self.total}  loss {row['loss']:.3f}"
        if step == self._first:  # It warms things up, so it says little about the rest.
            line += f"  {row['step_seconds']:.1f} s"
        else:
            self._recent_seconds.append(row["step_seconds"])
            seconds = statistics.fmean(self._recent_seconds)
            left = datetime.timedelta(seconds=round(min(seconds * (self.total - step), 1e12)))
            tokens = row["tokens_per_second"] * row["step_seconds"]  # With the prompts.
            line += f"  {tokens / seconds:,.0f} tokens/s  {seconds:.3g} s/step"
            line += f"  MFU {row['mfu']:.1%}" if row["mfu"] else ""
            line += f"  {left} left"
        self.show(step, line, always=step in (self._first, self.total))
