"""Trees of arrays, by the names of their leaves."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

# JAX has no types for trees, so these names only say what the leaves are.
Tree = Any
Weights = Any  # Arrays, or where a model is only traced, their shapes.
Shapes = Any  # `jax.ShapeDtypeStruct`s, each with its sharding.
Shardings = Any
TreeFunction = Callable[..., Tree]

Path = tuple[str, ...]  # The keys that lead to a leaf.


def name_of(path: KeyPath) -> str:
    """As the end of an array's name in a checkpoint."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: Tree) -> dict[str, Tree]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def replaced(tree: Tree, leaves: dict[str, Tree]) -> Tree:
    """`tree`, with `leaves` in place of those that have their names."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(name_of(path), leaf), tree)


def selected(tree: Tree, names: Collection[str]) -> Tree:
    """The part of `tree` that has the leaves with these names. They keep their names."""
    kept = jax.tree.map_with_path(lambda path, x: x if name_of(path) in names else None, tree)
    return _pruned(kept)


def stacked(each: Sequence[Tree]) -> Tree:
    """Trees that are alike, as one whose leaves have a leading axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)


def _pruned(tree: Tree) -> Tree:
    if not isinstance(tree, dict):
        return tree
    return {key: _pruned(part) for key, part in tree.items() if jax.tree.leaves(part)}
