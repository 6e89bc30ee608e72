"""How a layer's experts are shared out among the devices of the current mesh."""

import math
from typing import NamedTuple

import jax
from jax.sharding import PartitionSpec


class Ways(NamedTuple):
    """Each mesh axis's size. It counts as 1 where it does not divide what it would split."""

    data: int = 1  # The batch's rows.
    expert: int = 1  # Those too, and the experts.
    context: int = 1  # Their length.
    model: int = 1  # Each expert's hidden width.

    @classmethod
    def of(cls, rows: int, length: int, experts: int, hidden_dims: int) -> "Ways":
        mesh = jax.sharding.get_abstract_mesh().shape

        def ways(axis: str, size: int) -> int:
            return mesh[axis] if axis in mesh and size % mesh[axis] == 0 else 1

        data = ways("data", rows)
        expert = ways("expert", math.gcd(rows // data, experts))
        return cls(data, expert, ways("context", length), ways("model", hidden_dims))

    def axes(self, *names: str) -> tuple[str, ...] | None:
        """Those of these mesh axes that split anything, as an entry of a `PartitionSpec`."""
        return tuple(name for name in names if getattr(self, name) > 1) or None

    @property
    def by_batch(self) -> PartitionSpec:
        return PartitionSpec(self.axes("data", "expert"), self.axes("context"))

    @property
    def by_device(self) -> PartitionSpec:
        """Of each device's own array, joined to the others' along the first axis."""
        return PartitionSpec(self.axes(*self._fields))
