"""A rough plan for any mesh, quick enough to put a thousand in order.

It takes one trace for all meshes, with one policy on every stage, and the schedules' formulas in
place of the simulator. What it finds promising is then searched and planned in earnest.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from paxlite.experiment import Experiment
from paxlite.hardware.mesh import MeshShape, Shape
from paxlite.planner.footprints import Footprint
from paxlite.planner.machine import Machine
from paxlite.planner.meshes import divisors
from paxlite.planner.probes import Probes
from paxlite.planner.sizes import Traffic
from paxlite.planner.timing import Losses, Timing
from paxlite.policy import CheckpointPolicy, Policy
from paxlite.stages import pipelining
from paxlite.stages.balance import balanced_split
from paxlite.stages.layout import piece_sizes
from paxlite.stages.pipelining import Pipelining, ScheduleName


class _Formula(NamedTuple):
    """Of a schedule, over the figure for 1F1B."""

    bubble: float
    held: float


# In a step. Longer ones would take most of the search's time to order and to simulate, and with so
# many microbatches, more of them or a better order than 1F1B's gains little.
_MOST_FORWARDS, _MOST_UNDER_1F1B = 5000, 25_000
_FORMULAS: dict[ScheduleName, _Formula] = {
    "1f1b": _Formula(1, 1),
    "interleaved": _Formula(1 / 2, 1),
    "zero_bubble": _Formula(1 / 3, 1),
    "zbv": _Formula(1 / 6, 1.5),
    "v_half": _Formula(0.6, 0.6),
}


class Sketch(NamedTuple):
    mesh: MeshShape
    schedule: ScheduleName
    microbatches: int
    policy: Policy
    excess: float  # Bytes too many, on a device of the fullest stage and on its host.
    seconds: float
    losses: Losses

    @property
    def rank(self) -> tuple[float, float]:
        return self.excess, self.seconds


class Sketcher:
    """`traced_on` has 2 for each axis that any mesh will split, so every collective is seen."""

    def __init__(
        self,
        experiment: Experiment,
        machine: Machine,
        traced_on: Shape,
        policies: tuple[Policy, ...],
    ) -> None:
        self._experiment, self._machine, self._trainee = experiment, machine, experiment.trainee
        self._traced_on, self._policies = traced_on, policies
        self._rows = experiment.data.rows_per_step(machine.mesh.total.size)
        self._contents = self._trainee.contents(range(self._trainee.num_layers))
        small = dataclasses.replace(machine, mesh=MeshShape(traced_on, Shape()))
        self._probes = Probes(experiment, small, rows=traced_on.batch_ways)
        self._fullest = functools.cache(self._fullest_of)

    def hope(self, mesh: MeshShape) -> float:
        """Seconds that no sketch on this mesh is under. It leaves memory out of account."""
        by_count = self._by_count(self._timing(mesh), CheckpointPolicy.SAVE_EVERYTHING, False)
        least_bubble = _FORMULAS["zbv"].bubble
        spared = lambda s: s.losses.idle * (1 - least_bubble / _FORMULAS[s.schedule].bubble)
        return min(sketch.seconds - spared(sketch) for own in by_count for sketch in own)

    def every(self, mesh: MeshShape) -> list[Sketch]:
        """The best first. No microbatch is tried that is larger than one that does not fit."""
        timing, found = self._timing(mesh), []
        for policy, has_w in itertools.product(self._policies, {False, mesh.total.stage > 1}):
            for sketches in self._by_count(timing, policy, has_w):
                found += sketches
                if sketches and all(sketch.excess for sketch in sketches):
                    break
        return sorted(found, key=lambda sketch: sketch.rank)

    def _timing(self, mesh: MeshShape) -> Timing:
        return Timing(self._trainee, dataclasses.replace(self._machine, mesh=mesh))

    def _by_count(self, timing: Timing, policy: Policy, has_w: bool) -> Iterator[list[Sketch]]:
        """From the most microbatches to the fewest."""
        mesh = timing.machine.mesh.total
        rows = self._rows // (mesh.replica * mesh.batch_ways)
        for count in (count for count in reversed(divisors(rows)) if count <= 4096):
            yield list(self._of_each_schedule(timing, policy, has_w, count, rows // count))

    def _of_each_schedule(
        self, timing: Timing, policy: Policy, has_w: bool, count: int, rows: int
    ) -> Iterator[Sketch]:
        """`rows` are a device's in a microbatch. The slowest stage is taken to be the fullest."""
        machine, model = timing.machine, self._trainee.model
        mesh, stages = machine.mesh.total, machine.mesh.total.stage
        layers, share = self._fullest(stages)
        own = self._stage(mesh, policy, has_w, rows, layers)
        tokens = rows * model.max_seq_len / (mesh.context * mesh.model)  # A device's share.
        whole_model = timing.with_head(timing.layers(self._contents, policy))
        pieces = piece_sizes(layers, policy)
        work = timing.actions(whole_model.times(share), tokens, own, calls=len(pieces))
        copying = (own.host_activations + own.host_waiting) / machine.host_speed
        turn, update = max(sum(work), copying), timing.update(own)
        x_bytes = tokens * model.model_dims * model.dtype.itemsize
        hops = 2 * (stages - 1) * machine.hop_seconds(x_bytes)
        # No order is shorter than one microbatch's way there and back, with the others after it.
        least_idle = (stages - 1) * (turn - work.weights * has_w)

        evenly = count / (stages * share)  # What the stages' mean is of this one's microbatch.
        saving_all = timing.with_head(
            timing.layers(self._contents, CheckpointPolicy.SAVE_EVERYTHING)
        )
        arithmetic, needed = (sum(w) * tokens * count / stages for w in (whole_model, saving_all))
        exchanges = sum(map(machine.waiting_seconds, own.traffic)) * evenly
        for schedule, formula in _FORMULAS.items():
            settings = Pipelining(stages, count, schedule)
            if pipelining.has_w(schedule) != has_w or not _is_tried(settings):
                continue
            idle = (stages - 1) * turn * formula.bubble
            idle = max(idle, least_idle - (count - 1) * turn * (1 - formula.bubble))
            actions = (count * turn + idle + hops) * machine.slowdown(stages)
            losses = Losses.of(needed, arithmetic, exchanges, turn * evenly, actions, update)
            held = min(count, max(1, formula.held * stages))
            excess = self._excess(machine, own, held, in_transit=3 / max(3, len(pieces)))
            yield Sketch(machine.mesh, schedule, count, policy, excess, actions + update, losses)

    def _excess(self, machine: Machine, own: Footprint, held: float, in_transit: float) -> float:
        embedding, head = self._probes.ends(1)
        ends = [head] if machine.mesh.total.stage > 1 else [embedding, head]
        split_further = self._weight_ways(self._traced_on) / self._weight_ways(machine.mesh.total)
        state = _state(own) + sum(map(_state, ends)) * split_further
        on_host = own.optimizer * self._experiment.optimizer.is_offloaded(0)
        leaving = max(own.host_activations, own.host_waiting)
        kept = held * max(own.activations, own.waiting) + min(own.activations, own.waiting)
        on_device = state - on_host + kept + in_transit * leaving + max(own.scratch)
        return machine.excess(on_device, on_host + held * leaving)

    def _fullest_of(self, stages: int) -> tuple[int, float]:
        """The most layers that a stage has, and the largest share of the work."""
        policy, trainee = CheckpointPolicy.SAVE_EVERYTHING, self._trainee
        layer = sum(map(sum, trainee.layer_flops(policy))) / trainee.num_layers
        costs = [[layer] * trainee.num_layers] * stages
        split = balanced_split(Pipelining(stages).route, costs, trainee.head_flops)
        slowest = max(max(split) * layer, split[-1] * layer + trainee.head_flops)
        return max(split), slowest / (trainee.num_layers * layer + trainee.head_flops)

    def _stage(self, mesh: Shape, policy: Policy, has_w: bool, rows: int, layers: int) -> Footprint:
        """One with its share of each kind of layer."""
        share, each = layers / self._trainee.num_layers, []
        for kind, count in self._contents:
            traced = self._probes.layer(kind, has_w, self._policies)[policy]
            each.append(
                self._on(mesh, traced, rows, count * share, len(piece_sizes(layers, policy)))
            )
        return Footprint.total(each)

    def _on(self, mesh: Shape, layer: Footprint, rows: int, layers: float, calls: int) -> Footprint:
        """From the mesh that was traced to another, and in numbers."""
        traced = self._traced_on
        width = traced.model / mesh.model
        tokens = rows * traced.context / mesh.context
        stored = self._weight_ways(traced) / self._weight_ways(mesh)
        # What grows with the layers alone is split as weights are. What is fixed is gathered.
        held = np.array([width, tokens * width, layers * stored, tokens * width * layers])
        among_experts = tokens * mesh.expert / traced.expert
        moved = Traffic(
            over_data=width * traced.expert / mesh.expert if traced.expert > 1 else width,
            over_batch=width,
            over_model=tokens,
            heads=tokens * width,
            tokens=among_experts,
            slots=tokens,
            rows=among_experts,
        )
        traffic = tuple(
            Traffic(*(size.sum() * layers * times for size, times in zip(each, moved, strict=True)))
            for each in layer.traffic
        )
        in_a_call = held / [1, 1, calls, calls]
        scratch = tuple((size @ in_a_call).max() for size in layer.scratch)
        sizes = jax.tree.map(lambda size: size @ held, layer._replace(traffic=(), scratch=()))
        return sizes._replace(layers=layers, scratch=scratch, traffic=traffic)

    @staticmethod
    def _weight_ways(mesh: Shape) -> int:
        return mesh.fsdp_ways * mesh.model


def _is_tried(settings: Pipelining) -> bool:
    stages, count = settings.num_stages, settings.num_microbatches
    most = _MOST_UNDER_1F1B if settings.schedule == "1f1b" else _MOST_FORWARDS
    least = pipelining.least_microbatches(settings.schedule, stages)
    return least <= count <= most / len(settings.route)


def _state(own: Footprint) -> float:
    return own.weights + own.working_weights + own.gradients + own.optimizer
