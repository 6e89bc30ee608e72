"""The compiled programs of one unit.

Activations have a leading replica axis, R, and so do the sums and the gradients. So each replica
adds up its own microbatches, and plain data parallelism costs one reduction a step.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxlite import jaxprs, trees
from paxlite.data.batch import Array, Batch
from paxlite.hardware.sharding import BATCH_AXES, constrain, partition_spec
from paxlite.layers import contract, loss
from paxlite.layers.contract import Sums
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.stack import take
from paxlite.stages import loads, references, split_backward
from paxlite.stages.runtime import Program, Role, Site
from paxlite.stages.units import Unit, shardings, with_axis
from paxlite.trees import Shapes, Tree, TreeFunction, Weights

Carried = Any  # x or its gradient, from unit to unit. None before the embedding.

MICROBATCHES = PartitionSpec(None, "replica", BATCH_AXES)  # [M, R, B, T]
SUMS = PartitionSpec("replica")  # [R]


def activations(mesh: Mesh, length: int) -> NamedSharding:
    """How x lies between units, as `[R, B, T, D]`."""
    (positions,) = partition_spec([length], ["stream_positions"], mesh.shape)
    return NamedSharding(mesh, PartitionSpec("replica", BATCH_AXES, positions))


class Kept(NamedTuple):
    """What F leaves for B, which is the function that `jax.vjp` returns, or B for W."""

    staying: Tree
    leaving: list[jax.Array]  # The arrays that the policy offloads. `staying` refers to them.

    @classmethod
    def of(cls, tree: Tree, leaving: list[jax.Array]) -> "Kept":
        distinct = list({id(array): array for array in leaving}.values())
        return cls(references.refer(tree, distinct, "leaving"), distinct)

    def whole(self) -> Tree:
        return references.resolve(self.staying, self.leaving, "leaving")


class Place(NamedTuple):
    """What a call works on."""

    microbatch: Array
    first_layer: Array


class Inputs(NamedTuple):
    """A step's inputs on one stage. Only `x` travels between stages."""

    batch: Batch  # Each field is [M, R, B, T].
    seed_and_step: jax.Array
    sown_weight: jax.Array | None = None  # See `sown_weight`. Only where a loss is sown.


def sown_weight(batch: Batch) -> jax.Array:
    """What makes a sown loss a mean over positions, once the update has divided by the tokens."""
    return jnp.maximum(batch.counted.sum(), 1) / jnp.maximum(batch.real_positions, 1)


class Programs:
    """What every unit does at the start and at the end of a step."""

    def __init__(self, model: LanguageModel, unit: Unit, site: Site) -> None:
        self.model, self.unit = model, unit
        self.replicas = unit.mesh.shape["replica"]
        self.is_trained = bool(jax.tree.leaves(unit.gradients))
        self.unstacked = isinstance(unit.working, list)
        # The replica axis goes inside a layer axis, where a scan under `vmap` would move it anyway.
        self.replica_axis = 1 if unit.layers and not self.unstacked else 0
        self.activations = activations(unit.mesh, model.max_seq_len)
        self.sums = NamedSharding(unit.mesh, SUMS)
        self.accumulators = shardings(self.per_replica(unit.gradients))

        self.to_working = Program(self._to_working, site, shardings(unit.working), Role.PREPARE)
        self.zeros = Program(self._zeros, site, self.accumulators)
        stored = tuple(bank.trained(bank.stored) for bank in unit.banks)
        reduced = shardings(stored if unit.layers else unit.gradients)
        self.reduce = Program(self._reduce, site, reduced)

    def is_working(self, weights: Weights) -> bool:
        """Whether stored weights can be used as they are, without a copy."""
        form = lambda w: (w.dtype, w.sharding.shard_shape(w.shape))
        return jax.tree.map(form, weights) == jax.tree.map(form, self.unit.working)

    def per_replica(self, shapes: Shapes) -> Shapes:
        add_axis = lambda shape: with_axis(shape, self.replica_axis, self.replicas, "replica")
        return jax.tree.map(add_axis, shapes)

    def _to_working(self, weights: Weights) -> Weights:
        if self.unstacked:
            weights = [take(weights, i) for i in range(len(self.unit.working))]
        return jax.tree.map(lambda w, shape: w.astype(shape.dtype), weights, self.unit.working)

    def _zeros(self) -> Weights:
        shapes = self.per_replica(self.unit.gradients)
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, jnp.float32), shapes)

    def _reduce(self, accumulator: Weights) -> Weights:
        """The gradients, summed over the replicas, in the stored form."""
        sums = jax.tree.map(lambda a: a.sum(self.replica_axis), accumulator)
        return trees.stacked(sums) if self.unstacked else sums

    def _of_trained(self, function: TreeFunction, weights: Weights) -> tuple[TreeFunction, Weights]:
        """`function(weights, x)` as one of the trained weights and x, and those weights."""
        of_trained = lambda part, x: function(trees.replaced(weights, trees.by_name(part)), x)
        return of_trained, trees.replaced(self.unit.gradients, trees.by_name(weights))

    def _over_replicas(self, function: TreeFunction, in_axes: Tree = 0) -> TreeFunction:
        axis_name = "replica" if self.replicas > 1 else None
        return jax.vmap(function, in_axes, spmd_axis_name=axis_name)


class LayerPrograms(Programs):
    """The embedding's or a run's. For the embedding, `x` is None."""

    def __init__(self, model: LanguageModel, unit: Unit, site: Site) -> None:
        super().__init__(model, unit, site)
        self.has_w = bool(unit.layers) and self.is_trained  # If the schedule has any.
        self.losses = [name for name in unit.sums if contract.is_loss(name) and unit.has_backward]
        done, totals = NamedSharding(unit.mesh, PartitionSpec()), self.accumulators
        y, dx = self.activations, self.activations if unit.layers else done
        self.forward = Program(self._forward, site, (y, self.sums, None), Role.FORWARD)
        self.backward = Program(self._backward, site, (dx, totals), Role.BACKWARD, donate=3)
        self.backward_input = Program(
            self._backward_input, site, (dx, totals, None), Role.BACKWARD, donate=3
        )
        self.backward_weights = Program(
            self._backward_weights, site, (done, totals), Role.WEIGHTS, donate=1
        )
        self.evaluate = Program(self._evaluate, site, y)

    def shared_with(self, unit: Unit) -> "LayerPrograms":
        """The same programs, for a unit of the same form."""
        other = copy.copy(self)
        other.unit = unit
        return other

    def place(self, microbatch: int) -> Place:
        return Place(np.int32(microbatch), np.int32(self.unit.first_layer))

    def _forward(
        self, weights: Weights, x: Carried, inputs: Inputs, place: Place, sums: Sums
    ) -> tuple[jax.Array, Sums, Kept | None]:
        seed, step = inputs.seed_and_step
        key = self.model.dropout_key(jax.random.key(seed), step)
        function, weights = self._function(inputs, place, key), self._spread(weights)
        if not self.unit.has_backward:
            y, own = function(weights, x)
            return y, _add(sums, own), None

        def with_losses(weights: Weights, x: Carried) -> tuple[tuple[jax.Array, Sums], Sums]:
            y, own = function(weights, x)
            weight = cast(jax.Array, inputs.sown_weight)
            return (y, {name: weight * own[name] for name in self.losses}), own

        def with_pullback(weights: Weights, x: Carried) -> tuple[jax.Array, Sums, Tree]:
            of_trained = self._of_trained(with_losses, weights)
            (y, _), pullback, own = jax.vjp(*of_trained, x, has_aux=True)
            return y, own, references.refer(pullback, weights, "weights")

        if not self.unit.offloaded:
            y, own, pullback = with_pullback(weights, x)
            return y, _add(sums, own), Kept(pullback, [])
        (y, own, pullback), names = _with_names(with_pullback, weights, x)
        arrays = zip(jax.tree.leaves(pullback), jax.tree.leaves(names[2]), strict=True)
        leaving = [array for array, name in arrays if name in self.unit.offloaded]
        return y, _add(sums, own), Kept.of(pullback, leaving)

    def _pulled_back(
        self, weights: Weights, residuals: Kept, dy: jax.Array
    ) -> tuple[Carried, Weights]:
        """The gradients by x and by the trained weights, from `dy` and the unit's own losses."""
        seeds = {name: jnp.ones(self.replicas) for name in self.losses}
        d_weights, dx = references.resolve(residuals.whole(), weights, "weights")((dy, seeds))
        return dx, d_weights

    def _backward(
        self, weights: Weights, residuals: Kept, dy: jax.Array, accumulator: Weights
    ) -> tuple[Carried, Weights]:
        dx, d_weights = self._pulled_back(self._spread(weights), residuals, dy)
        return _done() if dx is None else dx, _add(accumulator, d_weights)

    def _backward_input(
        self, weights: Weights, residuals: Kept, dy: jax.Array, accumulator: Weights
    ) -> tuple[jax.Array, Weights, Tree]:
        """B. The rest of the backward pass refers to the residuals and `dy` that it needs."""
        given = self._spread(weights), residuals, dy
        dx, d_weights, rest = split_backward.start(self._pulled_back, *given)
        return dx, _add(accumulator, d_weights), references.refer(rest, (residuals, dy), "given")

    def _backward_weights(self, rest: Kept, accumulator: Weights) -> tuple[jax.Array, Weights]:
        """W."""
        return _done(), _add(accumulator, rest.whole()())

    def _evaluate(self, weights: Weights, x: Carried, inputs: Inputs, place: Place) -> jax.Array:
        return self._function(inputs, place, key=None)(self._spread(weights), x)[0]

    def _function(
        self, inputs: Inputs, place: Place, key: jax.Array | None
    ) -> Callable[[Weights, Carried], tuple[jax.Array, Sums]]:
        """The unit on one microbatch, as a function of each replica's weights and `x`."""
        batch = jax.tree.map(lambda field: field[place.microbatch], inputs.batch)
        replicas, rows = batch.tokens.shape[:2]
        first_rows = (place.microbatch * replicas + jnp.arange(replicas)) * rows

        def one_replica(
            weights: Weights, x: Carried, batch: Batch, first_row: jax.Array
        ) -> tuple[jax.Array, Sums]:
            call = self.model.call(batch, first_row, key).skip(place.first_layer)
            y, sown = self.unit.apply(weights, x, batch, call)
            return y, contract.sums_of(sown, batch) | loads.counted(self.unit.banks, sown)

        every_replica = self._over_replicas(one_replica, (self.replica_axis, 0, 0, 0))
        return lambda weights, x: every_replica(weights, x, batch, first_rows)

    def _spread(self, weights: Weights) -> Weights:
        """Gives each replica weights, and so a gradient, of its own. No device holds any more."""

        def spread(weight: jax.Array, shape: Shapes) -> jax.Array:
            copies = jnp.broadcast_to(jnp.expand_dims(weight, self.replica_axis), shape.shape)
            return jax.lax.with_sharding_constraint(copies, shape.sharding.spec)

        return jax.tree.map(spread, weights, self.per_replica(self.unit.working))


class HeadPrograms(Programs):
    def __init__(self, model: LanguageModel, unit: Unit, site: Site) -> None:
        super().__init__(model, unit, site)
        results = self.activations, self.accumulators, self.sums
        self.forward_and_backward = Program(
            self._forward_and_backward, site, results, Role.FORWARD, donate=4
        )
        self.evaluate = Program(self._evaluate, site, self.sums)

    def _forward_and_backward(
        self,
        weights: Weights,
        x: jax.Array,
        inputs: Inputs,
        microbatch: jax.Array,
        accumulator: Weights,
        sums: Sums,
    ) -> tuple[jax.Array, Weights, Sums]:
        def one_replica(part: loss.Slice, accumulator: Weights) -> tuple[Sums, jax.Array, Weights]:
            logits, trained = self._of_trained(self._logits, weights)
            sums, dx, accumulator = self.model.objective.sums_and_gradients(
                logits, trained, self._in_parts(part), self._slice_length(x), accumulator
            )
            return sums, self._joined(dx), accumulator

        part = self._with_targets(x, inputs, microbatch)
        own, dx, accumulator = self._over_replicas(one_replica)(part, accumulator)
        return dx, accumulator, _add(sums, own)

    def _evaluate(
        self, weights: Weights, x: jax.Array, inputs: Inputs, microbatch: jax.Array, sums: Sums
    ) -> Sums:
        def one_replica(part: loss.Slice) -> Sums:
            given = self._in_parts(part), self._slice_length(x)
            return self.model.objective.sums(self._logits, weights, *given)

        part = self._with_targets(x, inputs, microbatch)
        return _add(sums, self._over_replicas(one_replica)(part))

    def _logits(self, weights: Weights, x: jax.Array) -> jax.Array:
        return self.unit.apply(weights, x)[0]

    def _in_parts(self, rows: loss.Slice) -> loss.Slice:
        """Each device's part of a row as a row of its own, so that all have a share of a slice."""
        parts = self.unit.mesh.shape["context"]

        def cut(x_BT: jax.Array) -> jax.Array:
            rest = [None] * (x_BT.ndim - 2)
            x_BT = constrain(x_BT, "outer_batch", "row_positions", *rest)
            by_part = x_BT.reshape(len(x_BT), parts, -1, *x_BT.shape[2:]).swapaxes(0, 1)
            return constrain(by_part.reshape(-1, *by_part.shape[2:]), "row_parts", None, *rest)

        return jax.tree.map(cut, rows)

    def _joined(self, x_BTD: jax.Array) -> jax.Array:
        """Undoes `_in_parts`."""
        by_part = x_BTD.reshape(self.unit.mesh.shape["context"], -1, *x_BTD.shape[1:])
        x_BTD = by_part.swapaxes(0, 1).reshape(by_part.shape[1], -1, x_BTD.shape[-1])
        return constrain(x_BTD, "outer_batch", "row_positions", None)

    def _slice_length(self, x_RBTD: jax.Array) -> int:
        rows_on_a_device = self.activations.shard_shape(x_RBTD.shape)[1]
        return max(1, self.model.loss_slice_tokens // rows_on_a_device)

    @staticmethod
    def _with_targets(x: jax.Array, inputs: Inputs, microbatch: jax.Array) -> loss.Slice:
        return x, inputs.batch.targets[microbatch], inputs.batch.counted[microbatch]


def _with_names(function: TreeFunction, *args: Tree) -> tuple[Tree, Tree]:
    """`function(*args)`, and in a tree of the same form each result's checkpoint name, or ""."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    tree = jax.tree.structure(shapes)
    results = jaxpr_as_fun(traced)(*jax.tree.leaves(args))
    names = [name or "" for name in jaxprs.names_of_results(traced)]
    return jax.tree.unflatten(tree, results), jax.tree.unflatten(tree, names)


def _add(totals: Tree, more: Tree) -> Tree:
    """What is None in `more` is left to another program."""
    return jax.tree.map(lambda total, part: total if part is None else total + part, totals, more)


def _done() -> jax.Array:
    """What a program returns in place of a gradient to send on, so the host can see it end."""
    return jnp.zeros(())
