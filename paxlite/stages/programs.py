"""The compiled programs of one unit.

Activations have a leading replica axis, R, and so do the accumulated gradients. So each replica
adds up its own microbatches, and plain data parallelism costs one reduction a step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from paxlite.data.batch import Batch
from paxlite.hardware.compiler_options import Options
from paxlite.layers import loss
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.stack import Weights, take
from paxlite.stages import references, split_backward
from paxlite.stages.runtime import Program
from paxlite.stages.units import Unit, shardings, with_axis

ACTIVATIONS = PartitionSpec("replica", "data")  # [R, B, T, D]
MICROBATCHES = PartitionSpec(None, "replica", "data")  # [M, R, B, T]

Residuals = Any  # What `jax.vjp` returns: a tree of the arrays that the backward pass needs.


class Inputs(NamedTuple):
    """A step's inputs on one stage. Only `x` travels between stages."""

    batch: Batch  # Each field is [M, R, B, T].
    seed_and_step: jax.Array


class Programs:
    """What every unit does at the start and at the end of a step."""

    def __init__(self, model: LanguageModel, unit: Unit, compiler_options: Options) -> None:
        self.model, self.unit, self.compiler_options = model, unit, compiler_options
        self.replicas = unit.mesh.shape["replica"]
        self.unstacked = isinstance(unit.working, list)
        # The replica axis goes inside a layer axis, where a scan under `vmap` would move it anyway.
        self.replica_axis = 1 if unit.layers and not self.unstacked else 0
        self.activations = NamedSharding(unit.mesh, ACTIVATIONS)
        self.accumulators = shardings(self.per_replica(unit.gradients))

        self.to_working = self._program(self._to_working, shardings(unit.working))
        self.zeros = self._program(self._zeros, self.accumulators)
        stored = shardings(unit.stored if unit.layers else unit.gradients)
        self.reduce = self._program(self._reduce, stored)

    def is_working(self, weights: Weights) -> bool:
        """Whether stored weights can be used as they are, without a copy."""
        form = lambda w: (w.dtype, w.sharding.shard_shape(w.shape))
        return jax.tree.map(form, weights) == jax.tree.map(form, self.unit.working)

    def _program(self, function: Callable[..., Any], outputs: Any, **options: Any) -> Program:
        where = self.unit.name, self.unit.stage, self.unit.mesh
        return Program(function, *where, self.compiler_options, outputs, **options)

    def per_replica(self, shapes: Any) -> Any:
        add_axis = lambda shape: with_axis(shape, self.replica_axis, self.replicas, "replica")
        return jax.tree.map(add_axis, shapes)

    def _to_working(self, weights: Weights) -> Weights:
        if self.unstacked:
            weights = [take(weights, i) for i in range(len(self.unit.layers))]
        return jax.tree.map(lambda w, shape: w.astype(shape.dtype), weights, self.unit.working)

    def _zeros(self) -> Weights:
        shapes = self.per_replica(self.unit.gradients)
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, jnp.float32), shapes)

    def _reduce(self, accumulator: Weights) -> Weights:
        """The gradients, summed over the replicas, in the stored form."""
        sums = jax.tree.map(lambda a: a.sum(self.replica_axis), accumulator)
        return jax.tree.map(lambda *layers: jnp.stack(layers), *sums) if self.unstacked else sums

    def _over_replicas(self, function: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
        axis_name = "replica" if self.replicas > 1 else None
        return jax.vmap(function, in_axes, spmd_axis_name=axis_name)


class LayerPrograms(Programs):
    """The embedding's or a chunk's. For the embedding, `x` is None."""

    def __init__(self, model: LanguageModel, unit: Unit, compiler_options: Options) -> None:
        super().__init__(model, unit, compiler_options)
        dx = self.activations if unit.layers else NamedSharding(unit.mesh, PartitionSpec())
        done, sums = NamedSharding(unit.mesh, PartitionSpec()), self.accumulators
        self.forward = self._program(self._forward, (self.activations, None))
        self.backward = self._program(self._backward, (dx, sums), donate=3)
        self.backward_input = self._program(self._backward_input, (dx, sums, None), donate=3)
        self.backward_weights = self._program(self._backward_weights, (done, sums), donate=1)
        self.evaluate = self._program(self._evaluate, self.activations)

    def _forward(
        self, weights: Weights, x: Any, inputs: Inputs, microbatch: jax.Array
    ) -> tuple[jax.Array, Residuals]:
        seed, step = inputs.seed_and_step
        key = self.model.dropout_key(jax.random.key(seed), step)
        weights = self._spread(weights)
        y, pullback = jax.vjp(self._function(inputs, microbatch, key), weights, x)
        return y, references.refer(pullback, weights)

    def _backward(
        self, weights: Weights, residuals: Residuals, dy: jax.Array, accumulator: Weights
    ) -> tuple[Any, Weights]:
        d_weights, dx = references.resolve(residuals, self._spread(weights))(dy)
        return _done() if dx is None else dx, _add(accumulator, d_weights)

    def _backward_input(
        self, weights: Weights, residuals: Residuals, dy: jax.Array, accumulator: Weights
    ) -> tuple[jax.Array, Weights, Any]:
        """B. The rest of the backward pass refers to the residuals and `dy` that it needs."""
        weights = self._spread(weights)

        def backward(weights: Weights, residuals: Residuals, dy: jax.Array) -> tuple[Any, Weights]:
            return references.resolve(residuals, weights)(dy)[::-1]

        dx, d_weights, rest = split_backward.start(backward, weights, residuals, dy)
        return dx, _add(accumulator, d_weights), references.refer(rest, (residuals, dy))

    def _backward_weights(self, rest: Any, accumulator: Weights) -> Any:
        """W."""
        return _done(), _add(accumulator, rest())

    def _evaluate(self, weights: Weights, x: Any, inputs: Inputs, microbatch: jax.Array) -> Any:
        return self._function(inputs, microbatch, key=None)(self._spread(weights), x)

    def _function(
        self, inputs: Inputs, microbatch: jax.Array, key: jax.Array | None
    ) -> Callable[[Weights, Any], jax.Array]:
        """The unit on one microbatch, as a function of each replica's weights and `x`."""
        batch = jax.tree.map(lambda field: field[microbatch], inputs.batch)
        replicas, rows = batch.tokens.shape[:2]
        first_rows = (microbatch * replicas + jnp.arange(replicas)) * rows

        def one_replica(weights: Weights, x: Any, batch: Batch, first_row: jax.Array) -> jax.Array:
            return self.unit.apply(weights, x, batch, self.model.call(batch, first_row, key))

        every_replica = self._over_replicas(one_replica, (self.replica_axis, 0, 0, 0))
        return lambda weights, x: every_replica(weights, x, batch, first_rows)

    def _spread(self, weights: Weights) -> Weights:
        """Gives each replica weights, and so a gradient, of its own. No device holds any more."""

        def spread(weight: jax.Array, shape: Any) -> jax.Array:
            copies = jnp.broadcast_to(jnp.expand_dims(weight, self.replica_axis), shape.shape)
            return jax.lax.with_sharding_constraint(copies, shape.sharding.spec)

        return jax.tree.map(spread, weights, self.per_replica(self.unit.working))


class HeadPrograms(Programs):
    """The head's. Each adds to `tally`, which holds each replica's loss and count of tokens."""

    def __init__(self, model: LanguageModel, unit: Unit, compiler_options: Options) -> None:
        super().__init__(model, unit, compiler_options)
        tally = NamedSharding(unit.mesh, PartitionSpec("replica"))
        self.empty_tally = self._program(self._empty_tally, tally)
        self.forward_and_backward = self._program(
            self._forward_and_backward, (self.activations, self.accumulators, tally), donate=4
        )
        self.evaluate = self._program(self._evaluate, tally)

    def _empty_tally(self) -> jax.Array:
        return jnp.zeros((self.replicas, 2))

    def _forward_and_backward(
        self,
        weights: Weights,
        x: jax.Array,
        inputs: Inputs,
        microbatch: jax.Array,
        accumulator: Weights,
        tally: jax.Array,
    ) -> tuple[jax.Array, Weights, jax.Array]:
        def one_replica(part: loss.Slice, accumulator: Weights) -> tuple[Any, ...]:
            return loss.loss_sum_and_gradients(
                self.model.logits, weights, part, self._slice_length(x), accumulator
            )

        part = self._with_targets(x, inputs, microbatch)
        loss_R, dx, accumulator = self._over_replicas(one_replica)(part, accumulator)
        return dx, accumulator, self._add(tally, loss_R, part)

    def _evaluate(
        self, weights: Weights, x: jax.Array, inputs: Inputs, microbatch: jax.Array, tally: Any
    ) -> jax.Array:
        def one_replica(part: loss.Slice) -> jax.Array:
            return loss.loss_sum(self.model.logits, weights, part, self._slice_length(x))

        part = self._with_targets(x, inputs, microbatch)
        return self._add(tally, self._over_replicas(one_replica)(part), part)

    def _slice_length(self, x_RBTD: jax.Array) -> int:
        rows_on_a_device = x_RBTD.shape[1] // self.unit.mesh.shape["data"]
        return max(1, self.model.loss_slice_tokens // rows_on_a_device)

    @staticmethod
    def _with_targets(x: jax.Array, inputs: Inputs, microbatch: jax.Array) -> loss.Slice:
        return x, inputs.batch.targets[microbatch], inputs.batch.counted[microbatch]

    @staticmethod
    def _add(tally: jax.Array, loss_R: jax.Array, part: loss.Slice) -> jax.Array:
        return tally + jnp.stack([loss_R, part[2].sum(axis=(1, 2))], axis=1)


def _add(accumulator: Weights, gradients: Weights) -> Weights:
    """A gradient that is None is left to another program."""
    return jax.tree.map(lambda total, g: total if g is None else total + g, accumulator, gradients)


def _done() -> jax.Array:
    """What a program returns in place of a gradient to send on, so the host can see it end."""
    return jnp.zeros(())
