"""How arrays lie on a mesh: the one table from logical axis names to mesh axes."""

import math
from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import PartitionSpec

from paxlite.trees import Tree, TreeFunction

BATCH_AXES = ("data", "expert")  # They share out a replica's rows.
FSDP_AXES = (*BATCH_AXES, "context")  # They share out its tokens, and so its weights too.
STREAM_AXES = ("context", "model")  # They cut the residual stream along its length.

Names = Sequence[str | None]  # Logical ones, for each axis of an array.

MESH_AXES_OF: Mapping[str, tuple[str, ...]] = {
    # Weights.
    "width": FSDP_AXES,
    "experts": ("expert",),
    "expert_width": ("data", "context"),
    "heads": ("model",),
    "hidden": ("model",),
    "vocab": ("model",),
    # Activations. Outside a one-program pipeline, the stages' devices share out the rows too.
    "batch": BATCH_AXES,
    "outer_batch": (*BATCH_AXES, "stage"),
    "stage": ("stage",),
    "row_positions": ("context",),
    "stream_positions": STREAM_AXES,
    "row_parts": ("context", *BATCH_AXES, "stage"),  # The head takes each part for a row.
    "whole_row_heads": ("model", "context"),
}
# The layers' `[B, T, D]`, between them and within them; and attention's `[B, T, N, H]`.
STREAM = ("batch", "stream_positions", None)
WITHIN_A_LAYER = ("batch", "row_positions", None)
BY_LENGTH = ("batch", "row_positions", "heads", None)
BY_HEADS = ("batch", None, "whole_row_heads", None)
_FSDP_NAMES = ("width", "expert_width")  # A weight is gathered along these for each use.


def partition_spec(
    shape: Sequence[int], names: Names, mesh_shape: Mapping[str, int]
) -> PartitionSpec:
    """The spec of an array with logical axes `names`. It is replicated where an axis won't fit."""
    entries = []
    for size, name in zip(shape, names, strict=True):
        axes: list[str] = []
        for axis in MESH_AXES_OF.get(name or "", ()):
            ways = mesh_shape.get(axis, 1)
            if ways > 1 and size % (ways * math.prod(mesh_shape[a] for a in axes)) == 0:
                axes.append(axis)
        if name == "stream_positions" and axes == ["model"] and mesh_shape.get("context") == 1:
            axes = list(STREAM_AXES)  # The same split. By this, the planner tells it from heads.
        entries.append(tuple(axes) or None)
    return PartitionSpec(*entries)


def axes_of(spec: PartitionSpec) -> frozenset[str]:
    """The mesh axes that `spec` splits an array over."""
    return frozenset(jax.tree.leaves(tuple(spec)))


def is_annotated(weight: object) -> bool:
    """Whether `weight` names any of its axes from the table."""
    return isinstance(weight, nn.Partitioned) and any(name in MESH_AXES_OF for name in weight.names)


def weight_spec(
    weight: nn.Partitioned | jax.ShapeDtypeStruct,
    mesh_shape: Mapping[str, int],
    gathered: bool = False,
) -> PartitionSpec:
    """The spec of one weight, as it is stored or once FSDP has `gathered` it.

    One without names gets FSDP on its largest axis that divides.
    """
    shape = (weight.value if isinstance(weight, nn.Partitioned) else weight).shape
    if isinstance(weight, nn.Partitioned) and is_annotated(weight):
        names = list(weight.names)
    else:
        ways = math.prod(mesh_shape.get(axis, 1) for axis in FSDP_AXES)
        rank = lambda i: (shape[i] % ways == 0, shape[i])
        largest = max(range(len(shape)), key=rank, default=None)
        names = ["width" if i == largest else None for i in range(len(shape))]
    kept = [None if gathered and name in _FSDP_NAMES else name for name in names]
    return partition_spec(shape, kept, mesh_shape)


def constrain(x: jax.Array, *names: str | None) -> jax.Array:
    """Shards an activation by logical names, on the current mesh. Without a mesh it is `x`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(x.shape, names, mesh.shape))


def from_stream(x_BTD: jax.Array) -> jax.Array:
    """Gathers the positions over `model`, whose devices each need all of them for a product.

    With both ends pinned, the backward pass has the opposite collective in the same place.
    """
    return constrain(constrain(_row_by_row(x_BTD), *STREAM), *WITHIN_A_LAYER)


def to_stream(y_BTD: jax.Array) -> jax.Array:
    """The way back. XLA joins it to the sum over `model` that comes before, as a reduce-scatter."""
    return _row_by_row(constrain(constrain(y_BTD, *WITHIN_A_LAYER), *STREAM))


def _row_by_row(x_BTD: jax.Array) -> jax.Array:
    """Keeps the stream in its usual order in memory.

    A GPU's collectives want the axis that they cut first. Left alone, XLA carries that order back
    to a scan's saved inputs, and transposes them all at once on the device, offloaded or not.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_on_a_gpu = mesh.abstract_device and mesh.abstract_device.platform == "gpu"
    if not is_on_a_gpu or mesh.shape.get("model", 1) == 1:
        return x_BTD
    return with_layout_constraint(x_BTD, Layout(tuple(range(x_BTD.ndim))))


def on_each_device(
    function: TreeFunction, in_specs: tuple[Tree, ...], out_specs: Tree
) -> TreeFunction:
    """`function` of each device's own parts. Reverse mode must not go through it.

    With nothing checked, JAX would sum a gradient over every axis that a spec leaves out.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
