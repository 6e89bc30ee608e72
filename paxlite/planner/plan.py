"""A plan: the footprints played through the schedule, for each stage's memory and a step's time."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from paxlite.experiment import Experiment
from paxlite.planner.footprints import Footprint
from paxlite.planner.machine import Machine
from paxlite.planner.timing import Timing
from paxlite.policy import CheckpointPolicy
from paxlite.stages import simulator
from paxlite.stages.actions import Kind, Schedule, Work
from paxlite.stages.layout import Layout
from paxlite.stages.pipelining import work_of

_DISPATCH_SECONDS = 3e-4  # No action takes less than the host does to start it.

Units = Sequence[Footprint]  # Those of one chunk.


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
    chunks: Sequence[Units]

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
        return self.tokens / parts * model.model_dims * model.dtype.itemsize

    @functools.cached_property
    def timing(self) -> Timing:
        return Timing(self.experiment.trainee, self.machine)

    @functools.cached_property
    def timeline(self) -> simulator.Timeline:
        """The order that the trainer will run, timed in seconds."""
        return simulator.simulate(*self._timed_actions(), self.machine.hop_seconds(self.x_bytes))

    def _timed_actions(self) -> tuple[Schedule, Sequence[Work]]:
        flops = work_of(self.layout, self.experiment.trainee)
        work = list(map(self.work, self.timing.chunks(self.layout), self.chunks))
        embedding = self.timing.embedding(self._microbatch_tokens) / self._stage_devices
        work[0] = work[0]._replace(backward=work[0].backward + embedding)
        return self.experiment.pipelining.actions(self.layout, flops), work

    def work(self, for_a_token: Work, units: Units) -> Work:
        """A chunk's seconds. FSDP and offload overlap with the products; other traffic cannot."""
        machine, total = self.machine, _total(units)
        offload = total.host_activations / machine.host_speed
        weights = total.working_weights or total.weights
        seconds = []
        for kind, token_seconds, traffic in zip(Kind, for_a_token, total.traffic, strict=True):
            busy = token_seconds * self._microbatch_tokens / self._stage_devices
            busy += machine.waiting_seconds(traffic)
            gathered = traffic.over_data + traffic.over_batch
            fetching = max(weights, gathered) / machine.accelerator.memory_speed
            gathering = machine.fsdp_seconds(traffic)
            seconds.append(max(busy, fetching, gathering, offload * (kind is not Kind.WEIGHTS)))
        runs = bool(units), bool(for_a_token.backward), bool(for_a_token.weights)  # Unless frozen.
        return Work(*((s + _DISPATCH_SECONDS) * r for s, r in zip(seconds, runs, strict=True)))

    @functools.cached_property
    def seconds(self) -> float:
        """The actions, and then the slowest stage's update."""
        update = max(map(self._update_seconds, self.stages))
        return self._action_seconds() + update * self.machine.slowdown(len(self.stages))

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
        return [self.memory_of(self._chunks_on(stage), self.held(stage)) for stage in self.stages]

    @property
    def excess(self) -> float:
        return sum(self.machine.excess(memory.peak, memory.host) for memory in self.memory)

    def held(self, stage: int) -> np.ndarray:
        """`[action, 3, chunk]`: microbatches held for B, for W, and the kind that is running."""
        rows, chunks = [], self.layout.chunks_on(stage)
        for slot, for_backward, for_weights in self.timeline.held(stage):
            kind, own, _ = slot.action
            # What an action uses up is there until it ends.
            for_backward[own] += kind is Kind.BACKWARD
            for_weights[own] += kind is Kind.WEIGHTS
            running = {own: list(Kind).index(kind)}
            rows.append([(for_backward[c], for_weights[c], running.get(c, -1)) for c in chunks])
        return np.array(rows).swapaxes(1, 2)

    def memory_of(self, chunks: Sequence[Units], held: np.ndarray) -> Memory:
        every = [unit for units in chunks for unit in units]
        totals, total = [_total(units) for units in chunks], _total(every)
        activations, waiting, scratch = self._by_action(chunks, held)
        lasting = total.weights + total.gradients + total.optimizer
        # At the end, each unit's gradients are copied in turn; then offloaded state comes back.
        update = max(total.host_optimizer, *(unit.gradients for unit in every), 0)
        during = total.working_weights + (activations + waiting + scratch).max()
        on_host = (held[:, 0] @ [each.host_activations for each in totals]).max()
        return Memory(
            *(total.weights + total.working_weights, total.gradients, total.optimizer),
            *(activations.max(), waiting.max(), scratch.max()),
            peak=lasting + max(during, update),
            host=total.host_optimizer + on_host,
        )

    def bytes_over_time(self, stage: int) -> tuple[list[float], np.ndarray]:
        """Some times, and what a device holds from each on: activations, waiting, scratch."""
        slots = [slot for slot in self.timeline.slots if slot.stage == stage]
        parts = self._by_action(self._chunks_on(stage), self.held(stage))
        return [*(slot.start for slot in slots), slots[-1].end], np.pad(parts, [(0, 0), (0, 1)])

    def _by_action(self, chunks: Sequence[Units], held: np.ndarray) -> np.ndarray:
        totals = [_total(units) for units in chunks]
        # By chunk and kind, with a last column for the chunks that are not running.
        most = np.array(
            [[max([0, *(u.scratch[k] for u in c)]) for k in range(3)] + [0] for c in chunks]
        )
        scratch = most[range(len(chunks)), held[:, 2]].sum(axis=1) + 2 * self.x_bytes
        activations = held[:, 0] @ [total.activations for total in totals]
        return np.array([activations, held[:, 1] @ [total.waiting for total in totals], scratch])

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
        totals, calls = (self.total_on(stage) for stage in self.stages), self._calls
        return 2 * max(calls * total.host_activations + total.host_optimizer for total in totals)

    @property
    def _calls(self) -> int:
        """Of each unit's forward, in a step."""
        return self.experiment.pipelining.num_microbatches

    def _update_seconds(self, stage: int) -> float:
        total, accelerator = self.total_on(stage), self.machine.accelerator
        state = total.weights + total.gradients + total.optimizer
        if self.machine.measured:  # Its figure covers the sum over the replicas, and any offload.
            return (state + total.host_optimizer) / self.machine.measured.update_bytes
        offload = total.host_optimizer / accelerator.host_speed
        summing = self.machine.gather_seconds(total.gradients, "replica")
        return 2 * (state / accelerator.memory_speed + offload + summing)

    def _chunks_on(self, stage: int) -> list[Units]:
        return [self.chunks[index] for index in self.layout.chunks_on(stage)]

    def total_on(self, stage: int) -> Footprint:
        return _total([unit for units in self._chunks_on(stage) for unit in units])


def _total(units: Units) -> Footprint:
    return jax.tree.map(lambda *parts: sum(parts), *units or [Footprint()])
