"""`Repeat`: a body applied several times in sequence, each time with its own weights."""

import dataclasses
import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from paxlite import trees
from paxlite.errors import SmallCount
from paxlite.layers.sown import Sown
from paxlite.layers.stack import Call, Result, Stack, depth, run, take
from paxlite.policy import Policy, one_for_each_stage
from paxlite.trees import Tree, Weights


class Repeat(Stack):
    """Runs `num_repeats` copies of `body` in sequence.

    Attributes:
        body: maps `x` to an array of the same shape. Each weight gains a leading axis.
        num_repeats: how many copies of `body` there are.
        checkpoint_policy: None leaves the choice to another wrapper of the same stack; if none
            chooses, everything is saved.
        scan: compile `body` once and loop over it, or else unroll. The weights are the same.
            Layers that offload run under one scan at most: see `Stack.may_scan`.
    """

    num_repeats: SmallCount
    checkpoint_policy: Policy | None = None
    scan: bool = True

    not_the_model = ("checkpoint_policy", "scan")

    @property
    def size(self) -> int:
        return self.num_repeats

    @property
    def turns(self) -> int:
        return self.num_repeats if self.scan else 1

    @property
    def policies(self) -> tuple[Policy, ...]:
        if self.checkpoint_policy is None:
            return ()
        return one_for_each_stage([self.checkpoint_policy], 1)

    @nn.nowrap
    def run_bodies(self, weights: Weights, x: jax.Array, call: Call) -> Result:
        if not (self.scan and self.may_scan(call)):
            unstacked = [take(weights, i) for i in range(self.num_repeats)]
            x, each = unrolled([self.body] * self.num_repeats, unstacked, x, call)
            return x, trees.stacked(each)

        call = dataclasses.replace(call, in_scan=True, fills_scan=True)

        def step(x: jax.Array, repeat: tuple[Weights, jax.Array]) -> Result:
            weights, i = repeat
            return run(self.body, weights, x, call.skip(i * depth(self.body)))

        return jax.lax.scan(step, x, (weights, jnp.arange(self.num_repeats)))


def unrolled(
    bodies: Sequence[nn.Module], weights: Sequence[Weights], x: jax.Array, call: Call
) -> tuple[jax.Array, list[Sown]]:
    """Runs each of `bodies` in turn, with its own weights."""
    call = dataclasses.replace(call, fills_scan=call.fills_scan and len(bodies) == 1)
    each = []
    for body, own in zip(bodies, weights, strict=True):
        if call.in_scan and not call.fills_scan:
            own, x = _with_gradients_together((own, x))
        x, values = run(body, own, x, call)
        each.append(values)
        call = call.skip(depth(body))
    return x, each


@jax.custom_jvp
def _with_gradients_together(arrays: Tree) -> Tree:
    """`arrays`. In the backward pass, none of their gradients is used until all are there.

    In a scan's body, XLA would leave every unrolled layer's weight gradients to the end, and keep
    each layer's activations for them.
    """
    return arrays


@functools.partial(_with_gradients_together.defjvp, symbolic_zeros=True)
def _tangents_together(primals: tuple[Tree], tangents: tuple[Tree]) -> tuple[Tree, Tree]:
    """JAX transposes a barrier to a barrier, but only one that has no constant among its arrays."""
    leaves, tree = jax.tree.flatten(tangents[0])
    varying = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}
    tied = jax.lax.optimization_barrier(varying)
    return primals[0], jax.tree.unflatten(tree, [tied.get(i, x) for i, x in enumerate(leaves)])
