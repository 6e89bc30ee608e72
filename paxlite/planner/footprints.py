"""What each unit and each stage of the trainer takes on one device, found by rehearsing a step."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Traced
from jax.typing import DTypeLike

from paxlite import trees
from paxlite.hardware import sharding
from paxlite.hardware.sharding import BATCH_AXES
from paxlite.layers.fused import stand_in
from paxlite.optimizer.rule import Optimizer
from paxlite.planner import sizes
from paxlite.planner.machine import Machine
from paxlite.planner.sizes import LAYERS, ROWS, Amount, Axes, Bytes, Traffic, axes_of
from paxlite.stages import rehearsal
from paxlite.stages.executor import Executor
from paxlite.stages.pipelining import Pipelining
from paxlite.stages.programs import Kept
from paxlite.stages.runtime import Program, Role
from paxlite.stages.train_step import TrainStep
from paxlite.stages.trainee import Trainee
from paxlite.stages.units import Unit
from paxlite.trees import Tree, Weights

Key = tuple[str, Role]  # A program's owner and role.
PASSES = Role.FORWARD, Role.BACKWARD, Role.WEIGHTS


class Figures(NamedTuple):
    """One program's bytes."""

    kept: Bytes = sizes.fixed(0)  # What F leaves on the device for B, or what has waited for W.
    offloaded: Bytes = sizes.fixed(0)  # And what goes to the host.
    scratch: Bytes = sizes.fixed(0)
    traffic: Traffic = sizes.NO_TRAFFIC


class Footprint(NamedTuple):
    """A unit's bytes on one device. Each triple is for F, B and W."""

    layers: Amount = 0  # How many.
    weights: Weights = 0
    working_weights: Amount = 0
    gradients: Weights = 0
    optimizer: Amount = 0
    host_optimizer: Amount = 0
    activations: Amount = 0  # These four are for one microbatch.
    host_activations: Amount = 0
    waiting: Amount = 0
    host_waiting: Amount = 0
    reduced: Amount = 0  # The copy of its gradients that is made at the end of the step.
    scratch: tuple[Amount, ...] = (0, 0, 0)
    traffic: tuple[Traffic, ...] = (Traffic(),) * 3

    def scaled(self, rows: float = 1, layers: float = 1) -> "Footprint":
        """From `sizes.Bytes` to numbers."""
        return jax.tree.map(lambda size: sizes.scaled(size, rows, layers), self)

    @classmethod
    def total(cls, parts: Sequence["Footprint"]) -> "Footprint":
        """Of units that run one after another."""
        if len(parts) < 2:
            return parts[0] if parts else cls()
        sums = jax.tree.map(lambda *sizes: sum(sizes), *parts)
        scratch = tuple(map(max, *(part.scratch for part in parts)))
        return sums._replace(scratch=scratch, reduced=max(part.reduced for part in parts))


@dataclasses.dataclass(frozen=True, eq=False)
class _Result:
    shape: tuple[int, ...]
    dtype: DTypeLike
    axes: Axes
    is_on_host: bool

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


class _Estimate(rehearsal.Rehearsal):
    def __init__(self, meshes: Sequence[Mesh]) -> None:
        super().__init__(meshes)
        self.figures: dict[Key, Figures] = {}
        self._mesh = dict(meshes[0].shape)

    def is_local(self, stage: int) -> bool:
        return True

    def chosen(self, program: Program, traced: Traced, args: Tree) -> Sequence[_Result]:
        given = [self._axes(leaf) for leaf in jax.tree.leaves(args)]
        walk = sizes.Walk(traced.jaxpr, given, self._mesh)
        is_kept = [not sharding for sharding in rehearsal.given(program, traced)]
        pairs = zip(traced.jaxpr.out_avals, walk.axes, strict=True)
        results = [
            _Result(aval.shape, aval.dtype, axes, sizes.is_on_host(aval)) for aval, axes in pairs
        ]
        figures = Figures(scratch=walk.scratch(is_kept), traffic=walk.traffic)
        if program.role is Role.FORWARD:
            *_, kept = jax.tree.unflatten(jax.tree.structure(traced.out_info), results)
        else:
            kept = args[0] if program.role is Role.WEIGHTS else None
        if isinstance(kept, Kept):
            staying = list({id(leaf): leaf for leaf in jax.tree.leaves(kept.staying)}.values())
            # Stages that share a program offload within it.
            on_host = [leaf for leaf in staying if getattr(leaf, "is_on_host", False)]
            figures = figures._replace(
                kept=self.bytes(staying) - self.bytes(on_host),
                offloaded=self.bytes([on_host, kept.leaving]),
            )
        self.figures[program.owner, program.role] = figures
        return results

    def bytes(self, tree: Tree) -> Bytes:
        each = (sizes.bytes_of(x, self._axes(x), self._mesh) for x in jax.tree.leaves(tree))
        return sum(each, start=sizes.fixed(0))

    def _axes(self, leaf: Tree) -> Axes:
        if isinstance(leaf, _Result):
            return leaf.axes
        if not hasattr(leaf, "sharding"):
            return Axes()
        spec = leaf.sharding.spec
        has_rows = ("replica", BATCH_AXES) in itertools.pairwise(spec)
        is_stacked = spec[:1] == ("stage",) and self._mesh["stage"] == 1
        grows_with = {ROWS: has_rows, LAYERS: is_stacked}
        return axes_of(spec) | {axis for axis, does in grows_with.items() if does}


class Rehearsed:
    """A step on the shapes alone."""

    def __init__(
        self,
        trainee: Trainee,
        settings: Pipelining,
        optimizer: Optimizer,
        machine: Machine,
        rows: int,
    ) -> None:
        grid = np.full((settings.num_stages, *machine.mesh.total[1:]), machine.device)
        self.executor = Executor(trainee, settings, grid)
        self._step = TrainStep(self.executor, optimizer, seed=0)
        self._estimate = _Estimate(self.executor.meshes)
        with stand_in.in_use():
            self._step.rehearse(self._estimate, rows)
        self.figures = self._estimate.figures
        self._count_whole_batches(rows)

    def _count_whole_batches(self, rows: int) -> None:
        """Stages that share a program each hold all that enters it and leaves it, not a share."""
        model, mesh = self.executor.model, self.executor.meshes[0].shape
        x_bytes = rows * model.max_seq_len * model.model_dims * model.dtype.itemsize
        x_bytes //= math.prod(
            mesh[a] for a in sharding.axes_of(self.executor.head.activations.spec)
        )
        missed = 2 * x_bytes * (1 - 1 / mesh["stage"])
        owners = {unit.name for unit in self.executor.units if unit.layers}
        for (owner, role), found in self.figures.items():
            if owner in owners and role in (Role.FORWARD, Role.BACKWARD):
                scratch = found.scratch + sizes.fixed(missed)
                self.figures[owner, role] = found._replace(scratch=scratch)

    def replace(self, better: Mapping[Key, Mapping[str, float]]) -> None:
        """Puts the compiler's figures in place of the estimates."""
        for key, found in better.items():
            exact: dict[str, Amount] = {name: sizes.fixed(count) for name, count in found.items()}
            self.figures[key] = self.figures[key]._replace(**exact)

    def footprint(self, unit: Unit) -> Footprint:
        """In `sizes.Bytes`."""
        size, programs = self._estimate.bytes, self.executor.programs[unit.name]
        owner = programs.reduce.owner  # The first of the units that share these programs.
        # A unit that is frozen, or that a schedule does not split, lacks some of the passes.
        passes = F, _, W = [self.figures.get((owner, role), Figures()) for role in PASSES]
        states = unit.own(self._step.shapes)
        moments = jax.tree.leaves([state.optimizer for state in states])
        is_offloaded = lambda moment: moment.sharding.memory_kind == "pinned_host"
        stored = tuple(state.weights for state in states)
        if (owner, Role.PREPARE) in self.figures:
            copies = unit.working
        else:  # Only what is borrowed.
            own = trees.by_name(stored)
            copies = [w for name, w in trees.by_name(unit.working).items() if name not in own]
        gradients = size(programs.per_replica(unit.gradients))
        return Footprint(
            layers=sizes.for_each_layer(len(unit.layers)),
            weights=size(stored),
            working_weights=size(copies),
            gradients=gradients,
            optimizer=size([moment for moment in moments if not is_offloaded(moment)]),
            host_optimizer=size(list(filter(is_offloaded, moments))),
            activations=F.kept,
            host_activations=F.offloaded,
            waiting=W.kept,
            host_waiting=W.offloaded,
            reduced=gradients,
            scratch=tuple(figures.scratch for figures in passes),
            traffic=tuple(figures.traffic for figures in passes),
        )

    @functools.cached_property
    def pieces(self) -> list[list[Footprint]]:
        """The units of each piece of each chunk, in numbers. The head goes with the last."""
        units = [[programs.unit for programs in chunk] for chunk in self.executor.chunks]
        units[-1].append(self.executor.head.unit)
        return [[self.footprint(unit).scaled() for unit in chunk] for chunk in units]
