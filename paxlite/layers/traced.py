"""What tracing tells of a block or of the head: its weights, its parts and its names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from flax.linen.module import InterceptorContext
from jax.tree_util import KeyPath

from paxlite import trees
from paxlite.data.batch import Batch
from paxlite.hardware import sharding
from paxlite.layers import lora, stack
from paxlite.layers.attention import SelfAttention
from paxlite.layers.contract import ModelCall
from paxlite.layers.experts.layer import ExpertLinear
from paxlite.layers.experts.router import Router
from paxlite.layers.kernels import Kernel, Problem
from paxlite.layers.linear import Linear
from paxlite.layers.sown import LOADS
from paxlite.trees import Path, Tree, TreeFunction, Weights


class Part(NamedTuple):
    """A call of a module."""

    module: nn.Module
    shape: tuple[int, ...]  # Of its input.


@dataclasses.dataclass(frozen=True)
class Trace:
    """Of an initialisation."""

    shapes: Weights  # With their annotations.
    parts: tuple[Part, ...]
    owners: dict[Path, nn.Module]

    @classmethod
    def of(cls, init: Callable[[jax.Array], Weights]) -> "Trace":
        parts, owners = [], {}

        def note(call: TreeFunction, args: Tree, kwargs: Tree, context: InterceptorContext) -> Tree:
            if context.module.scope is not None:
                owners[context.module.path] = module = context.module.copy(parent=None)
                if context.method_name == "__call__" and args and isinstance(args[0], jax.Array):
                    parts.append(Part(module, args[0].shape))
            return call(*args, **kwargs)

        with nn.intercept_methods(note):
            return cls(shapes_of(init), tuple(parts), owners)

    def owner_of(self, weight: KeyPath) -> nn.Module | None:
        return self.owners.get(tuple(trees.name_of((key,)) for key in weight[:-1]))

    def cast(self, dtype: np.dtype) -> Weights:
        """The shapes that a step works with: those that are only multiplied by are in `dtype`.

        A module names these in `product_weights`. Without that, they are its annotated matrices.
        """

        def cast(key_path: KeyPath, weight: Weights) -> Tree:
            named = getattr(self.owner_of(key_path), "product_weights", None)
            is_matrix = sharding.is_annotated(weight) and weight.value.ndim >= 2
            is_cast = is_matrix if named is None else trees.name_of(key_path[-1:]) in named
            return jax.tree.map(lambda w: w.update(dtype=dtype), weight) if is_cast else weight

        return jax.tree.map_with_path(cast, self.shapes, is_leaf=_is_boxed)


@dataclasses.dataclass(frozen=True, eq=False)
class TracedBlock:
    """One of a model's distinct blocks, at the model's sizes. Each thing is traced only once."""

    module: nn.Module
    length: int
    width: int
    dtype: np.dtype
    adapted: tuple[Path, ...] = ()  # Those of its `linears` that have an adapter.
    rank: int = 0  # Of the adapters.

    def __post_init__(self) -> None:
        object.__setattr__(self, "checkpoint_names", functools.cache(self.checkpoint_names))

    @property
    def name(self) -> str:
        return type(self.module).__name__

    def is_of(self, block: nn.Module) -> bool:
        """Whether `block` is known to equal its own."""
        try:
            return bool(self.module == block)
        except (ValueError, TypeError):  # Each has an array of its own as a field.
            return False

    def init(self, key: jax.Array, index: int | jax.Array) -> Weights:
        """Its weights as layer `index`. They depend on nothing but that and `key`."""
        x, call = self.blank()
        weights = stack.init(self.module, key, x, call.skip(index))
        if not self.adapted:
            return weights
        return lora.with_adapters(weights, self.adapted, self.rank, key, index)

    def blank(self, key: jax.Array | None = None, rows: int = 1) -> tuple[jax.Array, ModelCall]:
        """An input, and the call that goes with it. With `key`, it is a call in training."""
        batch = Batch(*map(jnp.zeros_like, Batch.blank(rows, self.length)))
        return jnp.zeros((rows, self.length, self.width), self.dtype), ModelCall.of(batch, key=key)

    @functools.cached_property
    def trace(self) -> Trace:
        return Trace.of(lambda key: self.init(key, 0))

    @property
    def shapes(self) -> Weights:
        return self.trace.shapes

    @functools.cached_property
    def attention(self) -> tuple[tuple[Kernel, Problem], ...]:
        """What each of its attention layers asks of its kernel."""
        return tuple(
            (module.kernel, module.problem(shape[1], shape[-1], self.dtype))
            for module, shape in self.trace.parts
            if isinstance(module, SelfAttention)
        )

    @functools.cached_property
    def matrices(self) -> dict[str, tuple[jax.ShapeDtypeStruct, float]]:
        """By name, each with the share of it that a token meets."""
        found = {}
        for key_path, weight in jax.tree.leaves_with_path(nn.meta.unbox(self.shapes)):
            if weight.ndim >= 2:
                owner = self.trace.owner_of(key_path)
                found[trees.name_of(key_path)] = weight, getattr(owner, "used_share", 1)
        return found

    @functools.cached_property
    def linears(self) -> tuple[Path, ...]:
        """The projections that can take an adapter."""
        weights = traverse_util.flatten_dict(self.shapes)
        owners = (path[:-1] for path in weights if path[-1] == lora.KERNEL)
        return tuple(path for path in owners if isinstance(self.trace.owners.get(path), Linear))

    @functools.cached_property
    def product_dtypes(self) -> frozenset[str | None]:
        """Those of its projections."""
        modules = self.trace.owners.values()
        return frozenset(m.product_dtype for m in modules if isinstance(m, Linear | ExpertLinear))

    @functools.cached_property
    def routers(self) -> dict[str, Router]:
        """By the name of each, which its weights' names start with."""
        owners = self.trace.owners.items()
        return {".".join(path): module for path, module in owners if isinstance(module, Router)}

    @functools.cached_property
    def stacked(self) -> dict[str, int]:
        """The weights whose first axis is annotated `experts`, by name, with its length."""
        return {
            trees.name_of(path): weight.value.shape[0]
            for path, weight in jax.tree.leaves_with_path(self.shapes, is_leaf=_is_boxed)
            if _is_boxed(weight) and weight.names[:1] == ("experts",)
        }

    def checkpoint_names(self, training: bool) -> frozenset[str]:
        """The names that a policy can go by."""
        names = []

        def trace(key: jax.Array) -> None:
            x, call = self.blank(key if training else None)
            names.append(stack.checkpoint_names(self.module, x, call))

        shapes_of(trace)
        return names[0]

    @functools.cached_property
    def sown_names(self) -> tuple[str, ...]:
        """The losses and the metrics that it sows in training."""
        rows = 3 if self.length == 2 else 2  # So that a value for each row cannot pass for another.
        run = lambda key, weights: stack.run(self.module, weights, *self.blank(key, rows))[1]
        kept = jax.eval_shape(run, shapes_of(lambda key: key), nn.meta.unbox(self.shapes))
        return tuple(name for name in kept if name != LOADS)


def _is_boxed(weight: object) -> bool:
    return isinstance(weight, nn.Partitioned)


def shapes_of(init: Callable[[jax.Array], Weights]) -> Weights:
    """What `init` makes from a key, as shapes. No device is touched."""
    return jax.eval_shape(lambda: init(jax.random.key(0)))


def size_of(weights: Weights) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weights))
