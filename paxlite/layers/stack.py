"""What `Repeat` and `Pipeline` share: how a nest of them is initialised and run.

A stack is a chain of wrappers round one block. Only the outermost wrapper is bound as a Flax
module; it owns the weights of all the layers. Below it, wrappers are pure functions of weights, and
each layer runs the block as a Flax root of its own, with keys folded from the layer's global index.
So no wrapper initialises inside another's scan, and neither weights nor dropout masks depend on the
nesting.
"""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import DenyList

from paxlite.errors import InputError
from paxlite.layers import remat, sown
from paxlite.layers.sown import Sown
from paxlite.policy import CheckpointPolicy, Policy, offloads
from paxlite.trees import Tree, Weights

Result = tuple[jax.Array, Sown]  # The output of some layers, and what they have sown.

# The random stream that is the same for every microbatch. Its users fold in the row themselves.
ROW_STREAM = "row_dropout"


@dataclasses.dataclass(frozen=True)
class Call:
    """All that a layer is given besides its weights and `x`."""

    args: tuple[Tree, ...] = ()
    kwargs: Mapping[str, Tree] = dataclasses.field(default_factory=dict)
    rngs: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)
    layer: int | jax.Array = 0  # The global index of the next layer to run.
    policy: Policy = CheckpointPolicy.SAVE_EVERYTHING
    in_scan: bool = False
    fills_scan: bool = False  # Whether what runs next is all that the innermost scan's body holds.
    in_pipeline: bool = False
    collections: tuple[str, ...] = ()  # Those in which what is sown is kept.

    def skip(self, layers: int | jax.Array) -> "Call":
        return dataclasses.replace(self, layer=self.layer + layers)

    def under(self, policy: Policy) -> "Call":
        return dataclasses.replace(self, policy=policy)

    def microbatch(self, index: jax.Array, count: int) -> "Call":
        """This call with its arrays cut to one of `count` microbatches, and keys of its own."""

        def cut(value: Tree) -> Tree:
            if not _has_rows(value):
                return value
            return jnp.asarray(value).reshape(count, -1, *value.shape[1:])[index]

        args, kwargs = jax.tree.map(cut, (self.args, self.kwargs))
        rngs = {
            name: key if name == ROW_STREAM else jax.random.fold_in(key, index)
            for name, key in self.rngs.items()
        }
        return dataclasses.replace(self, args=args, kwargs=kwargs, rngs=rngs)

    def layer_rngs(self) -> dict[str, jax.Array]:
        return {name: jax.random.fold_in(key, self.layer) for name, key in self.rngs.items()}

    def placed(self, x: jax.Array) -> jax.Array:
        """What passes from layer to layer, sharded as it is to be kept."""
        return x

    def given(self, weights: Weights) -> Weights:
        """A layer's weights, as its block is given them."""
        return weights

    def keywords(self, block: nn.Module) -> Mapping[str, Tree]:
        """Those that `block` is given, as the next layer."""
        return self.kwargs

    def kept(self, block: nn.Module, written: Mapping[str, Tree], x: jax.Array) -> Sown:
        """What is passed on, of the collections that `block` has written to when given `x`."""
        return sown.arrays_in({c: written[c] for c in self.collections if c in written})


class Stack(nn.Module):
    """A wrapper that runs `size` copies of `body` in sequence."""

    body: nn.Module

    axis_name: ClassVar[str | None] = None  # The name of the axis that it adds to each weight.

    @property
    def bodies(self) -> tuple[nn.Module, ...]:
        return (self.body,)

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def turns(self) -> int:
        """The length of this wrapper's scan. 1 if it has none."""
        raise NotImplementedError

    @property
    def policies(self) -> tuple[Policy, ...]:
        """The policies that this wrapper sets, if any."""
        raise NotImplementedError

    @nn.nowrap
    def run_bodies(self, weights: Weights, x: jax.Array, call: Call) -> Result:
        raise NotImplementedError

    @nn.nowrap
    def may_scan(self, call: Call) -> bool:
        """XLA cannot carry a value in host memory through two nested scans, on a TPU or a GPU.

        So a stack that offloads keeps one scan. A `Pipeline`'s comes first, since its turns share
        their weights and, unrolled, each would keep a copy. Otherwise it is the longest.
        """
        chain = wrappers(self)
        policies = [call.policy, *(policy for wrapper in chain for policy in wrapper.policies)]
        if not any(map(offloads, policies)):
            return True
        rank = lambda wrapper: (bool(wrapper.axis_name) and wrapper.turns > 1, wrapper.turns)
        return not call.in_scan and rank(self) == max(map(rank, chain))

    @nn.compact
    def __call__(self, x: jax.Array, *args: Tree, **kwargs: Tree) -> jax.Array:
        """Runs every layer on `x`. Each layer is also given `args` and `kwargs`.

        What the layers sow lies under `layers`, as their weights do, with the same leading axes.
        """
        assert self.scope is not None
        stack, x = self.copy(parent=None), jnp.asarray(x)
        streams = {name: self.make_rng(name) for name in self.scope.rngs}
        collections = tuple(filter(self.is_mutable_collection, sown.COLLECTIONS))
        call = Call(args, kwargs, streams, collections=collections)
        _check(stack, x, call)
        weights = self.param("layers", lambda key: init(stack, key, x, call))
        y, values = run(stack, weights, x, call)
        for collection, tree in values.items():
            self.sow(collection, "layers", tree, reduce_fn=sown.appended, init_fn=dict)
        return y


def init(module: nn.Module, key: jax.Array, x: jax.Array, call: Call) -> Weights:
    """The weights of a block or a stack, with one leading axis for each wrapper."""
    if not isinstance(module, Stack):
        return _init_layer(module, key, x, call)
    inner = dataclasses.replace(call, in_pipeline=call.in_pipeline or bool(module.axis_name))
    offsets = jnp.arange(module.size) * depth(module.body)
    weights = jax.vmap(lambda offset: init(module.body, key, x, inner.skip(offset)))(offsets)
    axis_name = None if call.in_pipeline else module.axis_name
    return nn.meta.add_axis(weights, 0, {nn.PARTITION_NAME: axis_name})


def run(module: nn.Module, weights: Weights, x: jax.Array, call: Call) -> Result:
    """Applies a block or a stack.

    The policy is handed down and applied once, round the block. Applied on two levels, it would run
    each forward pass three times. `SAVE_ITERATION_INPUT` goes round the whole stage instead.
    """
    if not isinstance(module, Stack):
        return _run_layer(module, weights, x, call)
    if len(set(module.policies)) == 1:
        call = call.under(module.policies[0])
    is_one_stage = not any(wrapper.axis_name for wrapper in wrappers(module))
    if is_one_stage and call.policy is CheckpointPolicy.SAVE_ITERATION_INPUT:
        inner = call.under(CheckpointPolicy.SAVE_EVERYTHING)
        stage = remat.checkpoint(
            lambda weights, x: module.run_bodies(weights, x, inner), call.policy, call.fills_scan
        )
        return stage(weights, x)
    return module.run_bodies(weights, x, call)


def wrappers(module: nn.Module) -> list[Stack]:
    """The wrappers of a stack, outermost first."""
    if not isinstance(module, Stack):
        return []
    return [module, *(inner for body in module.bodies for inner in wrappers(body))]


def block_of(module: nn.Module) -> nn.Module:
    return block_of(module.body) if isinstance(module, Stack) else module


def depth(module: nn.Module) -> int:
    """How many layers a block or a stack has."""
    return module.size * sum(map(depth, module.bodies)) if isinstance(module, Stack) else 1


def take(weights: Weights, index: int) -> Weights:
    """The weights of one body. A list holds weights that are already unstacked."""
    if isinstance(weights, list):
        return weights[index]
    return jax.tree.map(lambda weight: weight[index], weights)


def checkpoint_names(block: nn.Module, x: jax.Array, call: Call) -> frozenset[str]:
    """The names that a policy can go by in `block`."""
    key = jax.eval_shape(lambda: jax.random.key(0))
    weights = jax.eval_shape(lambda key, x: _init_layer(block, key, x, call), key, x)
    layer = lambda weights, x: _apply_block(block, weights, x, call)
    return remat.names_in(layer, nn.meta.unbox(weights), x)


def _init_layer(block: nn.Module, key: jax.Array, x: jax.Array, call: Call) -> Weights:
    rngs = call.layer_rngs() | {"params": jax.random.fold_in(key, call.layer)}
    variables = block.init(rngs, x, *call.args, **call.keywords(block))
    _refuse_other_collections(block, variables)
    return variables.get("params", {})


def _run_layer(block: nn.Module, weights: Weights, x: jax.Array, call: Call) -> Result:
    layer = lambda weights, x: _apply_block(block, weights, x, call)
    return remat.checkpoint(layer, call.policy, call.fills_scan)(weights, call.placed(x))


def _apply_block(block: nn.Module, weights: Weights, x: jax.Array, call: Call) -> Result:
    fixed = {"params", sown.INTERMEDIATES}.difference(call.collections)
    options: dict[str, Tree] = {"rngs": call.layer_rngs(), "mutable": DenyList(sorted(fixed))}
    variables = {"params": call.given(weights)}
    y, written = block.apply(variables, x, *call.args, **call.keywords(block), **options)
    _refuse_other_collections(block, written)
    if getattr(y, "shape", None) != x.shape:
        raise InputError(
            f"{type(block).__name__} maps an array of shape {x.shape} to "
            f"{jax.tree.map(jnp.shape, y)}. A layer must return one array of its input's shape."
        )
    if y.dtype != x.dtype and not jnp.issubdtype(x.dtype, jnp.inexact):
        raise InputError(f"a layer maps {x.dtype} to {y.dtype}. Give the stack an x of {y.dtype}.")
    return y.astype(x.dtype), call.kept(block, written, x)  # A scan's carry keeps its dtype.


def _refuse_other_collections(block: nn.Module, variables: Mapping[str, Tree]) -> None:
    if others := sorted(set(variables) - {"params", *sown.COLLECTIONS}):
        raise InputError(
            f"{type(block).__name__} has the variable collections {others}, but a repeated or "
            "pipelined layer can have only 'params', and sow only into 'losses', 'metrics' and "
            "'intermediates'. Pass other state in as an argument."
        )


def _has_rows(value: Tree) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and value.ndim > 0


def check_wrappers(stack: Stack) -> tuple[Policy, ...]:
    """Refuses a nest that contradicts itself. Returns the policies that it sets, if any."""
    for wrapper in wrappers(stack):
        if wrapper.size < 1:
            raise InputError(f"{type(wrapper).__name__} needs at least 1 body, not {wrapper.size}.")
    chosen = [wrapper.policies for wrapper in wrappers(stack) if wrapper.policies]
    if len(chosen) > 1:
        raise InputError(
            "several wrappers of one stack set checkpoint_policy "
            f"({'; '.join(', '.join(map(str, policies)) for policies in chosen)}). "
            "A layer runs under one policy: set it on one wrapper."
        )
    return chosen[0] if chosen else ()


def _check(stack: Stack, x: jax.Array, call: Call) -> None:
    policies = check_wrappers(stack)
    if any(wrapper.axis_name for wrapper in wrappers(stack)):
        for value in filter(_has_rows, jax.tree.leaves((call.args, call.kwargs))):
            if len(value) != len(x):
                raise InputError(
                    f"an argument of shape {value.shape} does not lead with the batch axis of x, "
                    f"{x.shape}, so it cannot be cut into microbatches. Broadcast it to {len(x)}."
                )
    block = block_of(stack)
    remat.check_names(policies, type(block).__name__, lambda: checkpoint_names(block, x, call))
