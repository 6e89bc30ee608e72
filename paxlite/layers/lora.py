"""LoRA: an adapter is two more weights beside a `Linear`'s kernel, and the rest is frozen.

A `Linear` that finds them adds `x @ lora_a @ lora_b` to its product. This file says which have
them, how they start, and what `lora_b` is scaled by on its way to a layer.
"""

import dataclasses
import zlib
from collections.abc import Collection, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from paxlite import trees
from paxlite.trees import Weights

KERNEL, A, B = "kernel", "lora_a", "lora_b"

Path = tuple[str, ...]  # Of a `Linear`, within its block.


@dataclasses.dataclass(frozen=True)
class Lora:
    """The settings of a model's adapters.

    Attributes:
        alpha: an adapter's product is scaled by this over `rank`. None: by 1.
        targets: regular expressions for the paths of the kernels that get one. None: all that can.
    """

    rank: int
    alpha: float | None = None
    targets: str | tuple[str, ...] | None = None

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    @property
    def expressions(self) -> tuple[str, ...]:
        if self.targets is None:
            return ("",)
        return (self.targets,) if isinstance(self.targets, str) else self.targets


def is_adapter(path: Sequence[str]) -> bool:
    """Of the path of a weight."""
    return path[-1] in (A, B)


def adapters_of(weights: Weights) -> Weights:
    names = (name for name in trees.by_name(weights) if is_adapter(name.split(".")))
    return trees.selected(weights, set(names))


def first_value(
    key: jax.Array, layer: int | jax.Array, path: Path, shape: Sequence[int]
) -> jax.Array:
    """Of the weight at `path` in a layer. As in `peft`, B is zeros, so the pair adds nothing."""
    if path[-1] == B:
        return jnp.zeros(shape, jnp.float32)
    key = jax.random.fold_in(jax.random.fold_in(key, layer), zlib.crc32("/".join(path).encode()))
    limit = shape[0] ** -0.5
    return jax.random.uniform(key, shape, jnp.float32, -limit, limit)


def with_adapters(
    weights: Weights, targets: Collection[Path], rank: int, key: jax.Array, layer: int | jax.Array
) -> Weights:
    """A layer's annotated weights, and a new adapter for each of `targets`."""
    flat = traverse_util.flatten_dict(weights)
    for target in targets:
        kernel = flat[*target, KERNEL]
        (inputs, outputs), (input_axis, output_axis) = kernel.value.shape, kernel.names
        # FSDP may cut the rank, and gathers it for each use. The `model` axis leaves it whole.
        for name, shape, axes in (
            (A, (inputs, rank), (input_axis, _if_fsdp(output_axis))),
            (B, (rank, outputs), (_if_fsdp(input_axis), output_axis)),
        ):
            value = first_value(key, layer, (*target, name), shape)
            flat[*target, name] = nn.LogicallyPartitioned(value, axes)
    return traverse_util.unflatten_dict(flat)


def scaled(weights: Weights, scale: float) -> Weights:
    """A layer's weights, as its `Linear`s take them."""
    if scale == 1:
        return weights
    return jax.tree.map_with_path(
        lambda path, weight: weight * scale if trees.name_of(path[-1:]) == B else weight, weights
    )


def _if_fsdp(axis: str) -> str | None:
    return axis if axis == "width" else None
