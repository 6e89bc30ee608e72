"""Keeps a program from returning arrays that its caller has already, which would copy them.

The residuals of a forward pass include the weights, and what B leaves for W includes residuals.
"""

import dataclasses

import jax

from paxlite.trees import Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Reference:
    source: str
    index: int


def refer(tree: Tree, known: Tree, source: str) -> Tree:
    """`tree`, with a reference in place of each array that is one of `known`, by that name."""
    arrays = enumerate(jax.tree.leaves(known))
    references = {id(array): _Reference(source, index) for index, array in arrays}
    return jax.tree.map(lambda leaf: references.get(id(leaf), leaf), tree)


def resolve(tree: Tree, known: Tree, source: str) -> Tree:
    """Undoes `refer`."""
    arrays = jax.tree.leaves(known)
    is_reference = lambda node: isinstance(node, _Reference) and node.source == source
    array_for = lambda leaf: arrays[leaf.index] if is_reference(leaf) else leaf
    return jax.tree.map(array_for, tree, is_leaf=is_reference)
