"""The second copy that some optimizers keep of a weight, and the weight to evaluate that it gives.

Such an optimizer takes its gradients at one point, which is what training holds as the weights, and
means another to be used. A shadow is found by the names in the state, so that the same code serves
a state on the devices and a checkpoint that is read without its config.
"""

import dataclasses
from collections.abc import Collection
from typing import TypeVar

import jax
import numpy as np
import optax
from jax.tree_util import KeyPath

from paxlite import trees
from paxlite.trees import TreeFunction, Weights

Array = TypeVar("Array", jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Kind:
    """A wrapper of Optax's, by the fields of its state."""

    state_type: type
    copies: str  # The field that is a tree like the weights.
    scalar: str  # The other field that `evaluated` needs.
    evaluated: TreeFunction  # From a weight, its copy and the scalar.


def _average(y: Array, z: Array, b1: Array) -> Array:
    """Schedule-free training holds `y = b1 * x + (1 - b1) * z`, and means `x`."""
    return (y - (1 - b1) * z) / b1


def _unperturbed(weight: Array, cached: Array, steps_since_sync: Array) -> Array:
    """Between two of SAM's descents, training holds a point that it has climbed to."""
    return (steps_since_sync == 0) * weight + (steps_since_sync != 0) * cached


SCHEDULE_FREE = Kind(optax.contrib.ScheduleFreeState, "z", "b1", _average)
SAM = Kind(optax.contrib.SAMState, "cache", "steps_since_sync", _unperturbed)
KINDS = (SCHEDULE_FREE, SAM)


@dataclasses.dataclass(frozen=True)
class Shadow:
    """Where one weight's copy lies in an optimizer's state, by the names of arrays."""

    kind: Kind
    wrapper: str  # How the names of the wrapper's fields start.
    copy: str

    def field(self, name: str) -> str:
        return self.wrapper + name

    @property
    def scalar(self) -> str:
        return self.field(self.kind.scalar)

    def evaluated(self, weight: Array, copy: Array, scalar: Array) -> Array:
        """For the weights of experts, `scalar` has an entry for each."""
        padded = scalar.reshape(scalar.shape + (1,) * (weight.ndim - scalar.ndim))
        return self.kind.evaluated(weight, copy, padded)


def find(names: Collection[str]) -> dict[str, Shadow]:
    """By the weight's name, the shadows among the arrays of one layer's optimizer state."""
    found = {}
    for kind in KINDS:
        scalars = (name for name in names if name.split(".")[-1] == kind.scalar)
        for scalar in scalars:
            wrapper = scalar.removesuffix(kind.scalar)
            copies = f"{wrapper}{kind.copies}."
            for name in names:
                if name.startswith(copies):
                    found[name.removeprefix(copies)] = Shadow(kind, wrapper, name)
    return found


def evaluation_weights(weights: Weights, state: optax.OptState) -> Weights:
    """One layer's weights, as its optimizer means them to be used."""
    arrays = trees.by_name(state)
    shadows = find(arrays)

    def evaluated(path: KeyPath, weight: jax.Array) -> jax.Array:
        shadow = shadows.get(trees.name_of(path))
        if shadow is None:
            return weight
        copy = arrays[shadow.copy].astype(weight.dtype)
        return shadow.evaluated(weight, copy, arrays[shadow.scalar]).astype(weight.dtype)

    return jax.tree.map_with_path(evaluated, weights)
