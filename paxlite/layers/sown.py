"""What layers sow, on its way out through the wrappers round them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from paxlite.errors import InputError
from paxlite.trees import Tree

LOSSES, METRICS, INTERMEDIATES = "losses", "metrics", "intermediates"
LOADS = "loads"  # How often each row has chosen each of a router's experts.
COLLECTIONS = LOSSES, METRICS, INTERMEDIATES, LOADS

Sown = Tree  # A tree of arrays. Each wrapper adds a leading axis to them.


def arrays_in(values: Tree) -> Sown:
    """None takes the place of anything else, which could not leave a scan."""
    is_numeric = lambda value: isinstance(value, jax.Array | np.ndarray | np.number | int | float)
    return jax.tree.map(lambda value: jnp.asarray(value) if is_numeric(value) else None, values)


def joined(sown_MS: Sown, of_whole_batch: Sown) -> Sown:
    """From each microbatch's to the batch's, given the shapes that one stage would sow for that.

    A value is put together along the axis that grows with the rows. One with none is averaged.
    """

    def join(path: KeyPath, array_MS: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
        part = array_MS.shape[2:]
        if part == whole.shape:
            return array_MS.mean(axis=0)
        for axis in range(len(part)):
            if (*part[:axis], len(array_MS) * part[axis], *part[axis + 1 :]) == whole.shape:
                return jnp.concatenate(array_MS, axis=1 + axis)
        raise InputError(
            f"what is sown as {jax.tree_util.keystr(path)} has the shape {part} for a microbatch "
            f"and {whole.shape} for the batch, so Pipeline cannot put it together. Sow a value "
            "with one axis of rows, or none."
        )

    return jax.tree.map_with_path(join, sown_MS, of_whole_batch)


def appended(earlier: Sown, later: Sown) -> Sown:
    """For a stack that is called twice. Tuples grow, as in `sow`; any other value is replaced."""
    add = lambda old, new: old + new if isinstance(new, tuple) else new
    is_leaf = lambda node: isinstance(node, tuple)
    return jax.tree.map(add, earlier, later, is_leaf=is_leaf) if earlier else later
