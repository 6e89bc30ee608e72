"""The plan for a pipeline that is one program, as under 'spmd'."""

from collections.abc import Sequence

import jax
import numpy as np

from paxlite.planner.plan import Plan, Units
from paxlite.stages import schedules
from paxlite.stages.actions import Schedule, Work


class OneProgramPlan(Plan):
    """Its one chunk is the whole pipeline, whose stages move in step and share the ends' work."""

    def _timed_actions(self) -> tuple[Schedule, Sequence[Work]]:
        settings, layout = self.experiment.pipelining, self.layout
        chunk, (_, whole, _) = layout.chunks[-1], self.chunks[0]
        ticks = settings.num_microbatches + settings.num_stages - 1
        each = jax.tree.map(lambda size: size / ticks / len(layout.chunks_on(0)), whole)
        layers = self.timing.layers(self.experiment.trainee.contents(chunk.layers), chunk.policy)
        work = [self.work(layers, [each])] * len(layout.chunks)
        return schedules.gpipe(layout, settings.num_microbatches), work

    def _action_seconds(self) -> float:
        """Its idle stages compute too."""
        ends = self.timing.head * self.tokens + self.timing.embedding(self.tokens)
        seconds = self.timeline.duration + ends / self.machine.mesh.total.size
        return seconds * self.machine.slowdown(len(self.stages))

    def held(self, stage: int) -> np.ndarray:
        return np.array([[[1], [0], [kind]] for kind in (0, 1)])

    def bytes_over_time(self, stage: int) -> tuple[list[float], np.ndarray]:
        """It holds its peak from first to last."""
        return [0], self._by_action(self.chunks, self.held(stage)).max(axis=1, keepdims=True)

    @property
    def _calls(self) -> int:
        return 1

    def _chunks_on(self, stage: int) -> list[Units]:
        return list(self.chunks)
