"""How a layer's experts are shared out among the devices of the current mesh."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec


class Ways(NamedTuple):
    """Each mesh axis's size. It counts as 1 where it does not divide what it would split."""

    data: int = 1  # The batch's rows.
    expert: int = 1  # Those too, and the experts.
    model: int = 1  # Each expert's hidden width.

    @classmethod
    def of(cls, rows: int, experts: int, hidden_dims: int) -> "Ways":
        mesh = jax.sharding.get_abstract_mesh().shape

        def ways(axis: str, size: int) -> int:
            return mesh[axis] if axis in mesh and size % mesh[axis] == 0 else 1

        data = ways("data", rows)
        return cls(
            data, ways("expert", math.gcd(rows // data, experts)), ways("model", hidden_dims)
        )

    def axes(self, *names: str) -> tuple[str, ...] | None:
        """Those of these mesh axes that split anything, as an entry of a `PartitionSpec`."""
        return tuple(name for name in names if getattr(self, name) > 1) or None

    @property
    def by_batch(self) -> PartitionSpec:
        return PartitionSpec(self.axes("data", "expert"))

    @property
    def by_device(self) -> PartitionSpec:
        """Of each device's own array, joined to the others' along the first axis."""
        return PartitionSpec(self.axes(*self._fields))


def on_each_device(
    function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any
) -> Callable[..., Any]:
    """`function` of each device's own parts. Reverse mode must not go through it.

    With nothing checked, JAX would sum a gradient over every axis that a spec leaves out.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
