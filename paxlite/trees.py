"""Trees of arrays, by the names of their leaves."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def name_of(path: jax.tree_util.KeyPath) -> str:
    """As the end of an array's name in a checkpoint."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: Any) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def replaced(tree: Any, leaves: dict[str, Any]) -> Any:
    """`tree`, with `leaves` in place of those that have their names."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(name_of(path), leaf), tree)


def selected(tree: Any, names: Collection[str]) -> Any:
    """The part of `tree` that has the leaves with these names. They keep their names."""
    kept = jax.tree.map_with_path(lambda path, x: x if name_of(path) in names else None, tree)
    return _pruned(kept)


def stacked(each: Sequence[Any]) -> Any:
    """Trees that are alike, as one whose leaves have a leading axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)


def _pruned(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: _pruned(part) for key, part in tree.items() if jax.tree.leaves(part)}
