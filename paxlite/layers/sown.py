"""What layers sow, on its way out through the wrappers round them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

LOSSES, METRICS, INTERMEDIATES = COLLECTIONS = "losses", "metrics", "intermediates"

Sown = Any  # A tree of `Value`s. Each wrapper adds a leading axis to their arrays.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Value:
    array: jax.Array
    # Counted from the end, which new leading axes do not move. None if it has no rows.
    row_axis: int | None = dataclasses.field(metadata={"static": True})


def of_layer(values: Any, x: jax.Array) -> Sown:
    """The `values` that a layer has sown. One that is as long as its input, `x`, has its rows."""

    def wrap(value: Any) -> Value:
        array = jnp.asarray(value)
        return Value(array, -array.ndim if array.ndim and array.shape[:1] == x.shape[:1] else None)

    return jax.tree.map(wrap, values)


def stacked(each: list[Sown]) -> Sown:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)


def joined(sown_M: Sown) -> Sown:
    """From each microbatch's to the batch's: rows are put together, and the rest is averaged."""

    def join(value: Value) -> Value:
        if value.row_axis is None:
            return Value(value.array.mean(axis=0), None)
        return Value(jnp.concatenate(value.array, axis=value.row_axis), value.row_axis)

    return jax.tree.map(join, sown_M, is_leaf=_is_value)


def arrays(sown: Sown) -> Any:
    return jax.tree.map(lambda value: value.array, sown, is_leaf=_is_value)


def _is_value(node: object) -> bool:
    return isinstance(node, Value)
