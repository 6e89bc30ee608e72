"""The plan for a pipeline that is one program, as under 'spmd'."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from paxlite.experiment import Experiment
from paxlite.planner.footprints import Footprint, Rehearsed
from paxlite.planner.holdings import Pieces, Usage
from paxlite.planner.machine import Machine
from paxlite.planner.plan import Plan
from paxlite.stages import schedules
from paxlite.stages.actions import Schedule, Work
from paxlite.stages.host_link import Cargo


class OneProgramPlan(Plan):
    """Its one chunk is the whole pipeline, whose stages move in step and share the ends' work."""

    @classmethod
    def of(cls, experiment: Experiment, machine: Machine, step: Rehearsed) -> Plan:
        return cls(experiment, machine, step.pieces)

    @functools.cached_property
    def schedule(self) -> Schedule:
        return schedules.gpipe(self.layout, self.experiment.pipelining.num_microbatches)

    def _work(self) -> Sequence[Work]:
        settings, layout = self.experiment.pipelining, self.layout
        chunk, (_, whole, _) = layout.chunks[-1], self.chunks[0]
        ticks = settings.num_microbatches + settings.num_stages - 1
        each = jax.tree.map(lambda size: size / ticks / len(layout.chunks_on(0)), whole)
        layers = self.timing.layers(self.experiment.trainee.contents(chunk.layers), chunk.policy)
        forward, backward, weights = self.work(layers, [each])
        offload = each.host_activations / self.machine.host_speed
        return [Work(max(forward, offload), max(backward, offload), weights)] * len(layout.chunks)

    def _cargo(self) -> dict[int, Cargo]:
        """It offloads within its program, beside the arithmetic."""
        return {}

    def _action_seconds(self) -> float:
        """Its idle stages compute too."""
        ends = self.timing.head * self.tokens + self.timing.embedding(self.tokens)
        seconds = self.timeline.duration + ends / self.machine.mesh.total.size
        return seconds * self.machine.slowdown(len(self.stages))

    def bytes_over_time(self, stage: int) -> tuple[list[float], np.ndarray]:
        return [0], self._usage(stage, self.chunks).at_peak.T

    def _held(self, stage: int, chunks: Sequence[Pieces]) -> Usage:
        """It holds its peak from first to last."""
        total = Footprint.total(chunks[0])
        parts = np.array([[total.activations, 0, max(total.scratch), total.host_activations]])
        return Usage(parts, parts)

    def _bytes_out(self, stage: int) -> float:
        return self.total_on(stage).host_activations

    def chunks_on(self, stage: int) -> list[Pieces]:
        return list(self.chunks)
