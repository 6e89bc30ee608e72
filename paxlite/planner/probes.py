"""The footprints that a search scales to chunks and microbatches of any size."""

import dataclasses
import functools

from paxlite.experiment import Experiment
from paxlite.planner.footprints import Footprint, Rehearsed
from paxlite.planner.machine import Machine
from paxlite.policy import CheckpointPolicy, Policy
from paxlite.stages.pipelining import Pipelining, ScheduleName
from paxlite.stages.trainee import LayerKind


class Probes:
    """For one mesh, and a batch of `rows`. Each is traced when it is first asked for."""

    def __init__(self, experiment: Experiment, machine: Machine, rows: int) -> None:
        self._experiment, self._machine, self._rows = experiment, machine, rows
        self.layer, self.ends = functools.cache(self._layer), functools.cache(self._ends)

    def _layer(
        self, kind: LayerKind, has_w: bool, policies: tuple[Policy, ...]
    ) -> dict[Policy, Footprint]:
        """In `sizes.Bytes`, with the batch as one microbatch, and a stage for each policy."""
        step = self._rehearsed(kind, "zero_bubble" if has_w else "1f1b", 1, policies)
        layers = (unit for unit in step.executor.units if unit.layers)
        return dict(zip(policies, map(step.footprint, layers), strict=True))

    def _ends(self, microbatches: int) -> tuple[Footprint, Footprint]:
        """The embedding's and the head's, in numbers. The head's slices do not scale."""
        kind, policies = self._experiment.trainee.layers[-1], (CheckpointPolicy.SAVE_EVERYTHING,)
        ((embedding, _, head),) = self._rehearsed(kind, "1f1b", microbatches, policies).pieces
        return embedding, head

    def _rehearsed(
        self,
        kind: LayerKind,
        schedule: ScheduleName,
        microbatches: int,
        policies: tuple[Policy, ...],
    ) -> Rehearsed:
        experiment, stages = self._experiment, len(policies)
        settings = Pipelining(
            stages,
            microbatches,
            schedule,
            policies,
            layer_split=(1,) * stages,
            gather_weights_once=experiment.pipelining.gather_weights_once,
        )
        optimizer = dataclasses.replace(experiment.optimizer, offload=False)
        trainee = experiment.trainee.with_layers([kind] * stages)
        return Rehearsed(trainee, settings, optimizer, self._machine, self._rows)
