"""A plan: the footprints played through the schedule, for each stage's memory and a step's time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paxlite.experiment import Experiment
from paxlite.hardware import sharding
from paxlite.planner.footprints import Footprint, Rehearsed
from paxlite.planner.holdings import HOST, SCRATCH, Holdings, Pieces, Usage
from paxlite.planner.machine import Machine
from paxlite.planner.timing import Losses, Timing
from paxlite.policy import CheckpointPolicy, offloads
from paxlite.stages import simulator
from paxlite.stages.actions import Schedule, Work
from paxlite.stages.host_link import Cargo
from paxlite.stages.layout import Layout
from paxlite.stages.pipelining import work_of


class Memory(NamedTuple):
    """One device's bytes. Each part is at its own peak, so they may add up to more than `peak`."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    waiting: float
    scratch: float
    peak: float
    host: float


@dataclasses.dataclass(frozen=True)
class Plan:
    """For stages with programs of their own."""

    experiment: Experiment
    machine: Machine
    chunks: Sequence[Pieces]

    @classmethod
    def of(cls, experiment: Experiment, machine: Machine, step: Rehearsed) -> "Plan":
        pieces = map(Footprint.total, step.pieces)
        chunks = [[next(pieces) for _ in chunk.pieces] for chunk in experiment.layout.chunks]
        return cls(experiment, machine, chunks)

    @property
    def layout(self) -> Layout:
        return self.experiment.layout

    @functools.cached_property
    def tokens(self) -> int:
        rows = self.experiment.data.rows_per_step(self.machine.mesh.total.size)
        return rows * self.experiment.model.max_seq_len

    @functools.cached_property
    def x_bytes(self) -> float:
        """Of what one device sends to the next stage for a microbatch."""
        model, mesh = self.experiment.model, self.machine.mesh.total
        parts = self.experiment.pipelining.num_microbatches * mesh.replica * mesh.batch_ways
        along = sharding.partition_spec([model.max_seq_len], ["stream_positions"], mesh._asdict())
        parts *= math.prod(getattr(mesh, axis) for axis in sharding.axes_of(along))
        return self.tokens / parts * model.model_dims * model.dtype.itemsize

    @functools.cached_property
    def timing(self) -> Timing:
        return Timing(self.experiment.trainee, self.machine)

    @functools.cached_property
    def schedule(self) -> Schedule:
        """The order that the trainer will run."""
        flops = work_of(self.layout, self.experiment.trainee)
        return self.experiment.pipelining.actions(self.layout, flops)

    @functools.cached_property
    def timeline(self) -> simulator.Timeline:
        """In seconds."""
        hop = self.machine.hop_seconds(self.x_bytes)
        return simulator.simulate(self.schedule, self._work(), hop, self._cargo())

    def _work(self) -> Sequence[Work]:
        work = list(map(self.work, self.timing.chunks(self.layout), self.chunks))
        embedding = self.timing.embedding(self._microbatch_tokens) / self._stage_devices
        work[0] = work[0]._replace(backward=work[0].backward + embedding)
        return work

    def _cargo(self) -> dict[int, Cargo]:
        speed = self.machine.host_speed
        return {
            index: Cargo(
                [piece.host_activations / speed for piece in pieces],
                [piece.host_waiting / speed for piece in pieces],
            )
            for index, pieces in enumerate(self.chunks)
            if offloads(self.layout.chunks[index].policy) and self.layout.chunks[index].layers
        }

    def work(self, for_a_token: Work, pieces: Pieces) -> Work:
        """A chunk's seconds."""
        tokens = self._microbatch_tokens / self._stage_devices
        return self.timing.actions(for_a_token, tokens, Footprint.total(pieces), len(pieces))

    @functools.cached_property
    def seconds(self) -> float:
        """The actions, and then the slowest stage's update."""
        return self._action_seconds() + self._update_seconds()

    @property
    def losses(self) -> Losses:
        timing, trainee, stages = self.timing, self.experiment.trainee, len(self.stages)
        every = trainee.contents(range(trainee.num_layers))
        needed = timing.with_head(timing.layers(every, CheckpointPolicy.SAVE_EVERYTHING))
        tokens = self.tokens / self.machine.mesh.total.size
        traffic = (each for stage in self.stages for each in self.total_on(stage).traffic)
        microbatches = self.experiment.pipelining.num_microbatches
        return Losses.of(
            needed=sum(needed) * tokens,
            arithmetic=sum(map(sum, timing.chunks(self.layout))) * tokens,
            exchanges=sum(map(self.machine.waiting_seconds, traffic)) * microbatches / stages,
            busy=self.timeline.duration / (1 + self.timeline.bubble),
            actions=self._action_seconds(),
            update=self._update_seconds(),
        )

    def _action_seconds(self) -> float:
        spans = self.timeline.time_by_busy_stages().items()
        return sum(span * self.machine.slowdown(busy) for busy, span in spans)

    @property
    def _microbatch_tokens(self) -> float:
        return self.tokens / self.experiment.pipelining.num_microbatches

    @property
    def _stage_devices(self) -> int:
        return self.machine.mesh.total.size // self.machine.mesh.total.stage

    @property
    def stages(self) -> range:
        return range(self.layout.num_stages)

    @functools.cached_property
    def memory(self) -> list[Memory]:
        return [self.memory_of(stage, self.chunks_on(stage)) for stage in self.stages]

    @property
    def excess(self) -> float:
        return sum(self.machine.excess(memory.peak, memory.host) for memory in self.memory)

    @functools.cached_property
    def holdings(self) -> list[Holdings]:
        return [Holdings(self.schedule, s, self.layout.chunks_on(s)) for s in self.stages]

    def memory_of(self, stage: int, chunks: Sequence[Pieces]) -> Memory:
        """If the stage had these chunks, under the same schedule."""
        total = Footprint.total([piece for pieces in chunks for piece in pieces])
        highest, at_peak = self._usage(stage, chunks)
        activations, waiting, scratch, on_host = highest.max(axis=0)
        # At the end, each unit's gradients are copied in turn; then offloaded state comes back.
        update = max(total.host_optimizer, total.reduced)
        during = total.working_weights + at_peak[:, :HOST].sum(axis=1).max()
        return Memory(
            total.weights + total.working_weights,
            total.gradients,
            total.optimizer,
            activations,
            waiting,
            scratch,
            peak=total.weights + total.gradients + total.optimizer + max(during, update),
            host=total.host_optimizer + on_host,
        )

    def bytes_over_time(self, stage: int) -> tuple[list[float], np.ndarray]:
        """Some times, and from each on: activations, waiting, scratch, and what is on the host."""
        slots = [slot for slot in self.timeline.slots if slot.stage == stage]
        highest, at_peak = self._usage(stage, self.chunks_on(stage))
        parts = np.column_stack([at_peak[:, :HOST], highest[:, HOST]]).T
        return [*(slot.start for slot in slots), slots[-1].end], np.pad(parts, [(0, 0), (0, 1)])

    def _usage(self, stage: int, chunks: Sequence[Pieces]) -> Usage:
        """Scratch has the x that comes in and the one that goes out."""
        in_transit = 2 * self.x_bytes * (np.arange(HOST + 1) == SCRATCH)
        return Usage(*(parts + in_transit for parts in self._held(stage, chunks)))

    def _held(self, stage: int, chunks: Sequence[Pieces]) -> Usage:
        return self.holdings[stage].usage(chunks)

    @property
    def recomputed(self) -> float:
        """The share of the step's FLOPs that SAVE_EVERYTHING would spare."""
        trainee = self.experiment.trainee
        total = sum(map(sum, work_of(self.layout, trainee)))
        needed = sum(map(sum, trainee.layer_flops(CheckpointPolicy.SAVE_EVERYTHING)))
        return max(0, 1 - (needed + trainee.head_flops) / total)

    @property
    def mfu(self) -> float:
        peak = self.machine.accelerator.peak_flops * self.machine.mesh.total.size
        return self.experiment.trainee.flops_per_token * self.tokens / self.seconds / peak

    @property
    def bytes_between_stages(self) -> float:
        """In a step, there and back, along one device of each stage."""
        trainee, hops = self.experiment.trainee, 0
        for here, there in itertools.pairwise(self.layout.chunks):
            if here.stage != there.stage:
                hops += 1 + trainee.trains_before(there.layers.start)
        return hops * self.x_bytes * self.experiment.pipelining.num_microbatches

    @property
    def bytes_to_host(self) -> float:
        """In a step, there and back, from the device that offloads most."""
        return 2 * max(self._bytes_out(s) + self.total_on(s).host_optimizer for s in self.stages)

    def _bytes_out(self, stage: int) -> float:
        return self.holdings[stage].bytes_out(self.chunks_on(stage))

    def _update_seconds(self) -> float:
        slowest = max(self.timing.update(self.total_on(stage)) for stage in self.stages)
        return slowest * self.machine.slowdown(len(self.stages))

    def chunks_on(self, stage: int) -> list[Pieces]:
        return [self.chunks[index] for index in self.layout.chunks_on(stage)]

    def total_on(self, stage: int) -> Footprint:
        return Footprint.total([piece for pieces in self.chunks_on(stage) for piece in pieces])
