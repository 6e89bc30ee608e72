"""Refuses weights that cannot be sharded as they ask, or are not enough. It needs only shapes."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax

from paxlite.errors import InputError
from paxlite.experiment import Experiment
from paxlite.hardware import sharding
from paxlite.hardware.mesh import Shape
from paxlite.trees import Shapes, Weights

_SPLITTING = (*sharding.FSDP_AXES, "model")  # The mesh axes that split a stage's weights.


class _Weight(NamedTuple):
    name: str
    held: float  # Bytes on one device, of all its copies in the stage's layers.
    excess: float  # How many of those a perfect split would save.
    why: str


def check_axis_counts(layer: Weights) -> None:
    """Refuses a weight whose annotation fits it on no mesh."""
    for name, weight in _named("layers", layer):
        if sharding.is_annotated(weight) and len(weight.names) != weight.value.ndim:
            raise InputError(
                f"the weight {name} is annotated {weight.names}. Give one name, or None, for each "
                f"of its {weight.value.ndim} axes.",
                "BLOCK",
            )


def check(experiment: Experiment, mesh: Shape) -> None:
    """Compares each stage with a perfect split of its weights over all its devices but replicas."""
    stages, tolerance = _stages(experiment, mesh), experiment.mesh.sharding_tolerance
    shares = {
        stage: sum(w.excess for w in weights) / max(1, sum(w.held for w in weights))
        for stage, weights in stages.items()
    }
    stage = max(shares, key=shares.__getitem__)
    worst, weights = shares[stage], stages[stage]
    if worst <= tolerance:
        return
    culprits = sorted((w for w in weights if w.excess), key=lambda w: -w.excess)
    listed = "".join(
        f"\n  {w.name}: {w.excess:,.0f} bytes too many; {w.why}" for w in culprits[:10]
    )
    raise InputError(
        f"too little is sharded on the mesh {mesh}. Of the {sum(w.held for w in weights):,.0f} "
        f"bytes of weights on a device of stage {stage}, a perfect split would save {worst:.1%}, "
        f"but SHARDING_TOLERANCE is {tolerance:g}. To blame:{listed}\nChoose axes that divide "
        f"these sizes, or set SHARDING_TOLERANCE = {math.ceil(worst * 1000) / 1000:g}.",
        "SHARDING_TOLERANCE",
        "ICI_MESH_SHAPE",
        "DCN_MESH_SHAPE",
        "NUM_DEVICES",
    )


def _stages(experiment: Experiment, mesh: Shape) -> dict[int, list[_Weight]]:
    # An adapter is too thin to be split both ways, and no setting could change that.
    model, layout = experiment.model.without_adapters(), experiment.layout
    embedding, head = model.embedding_shapes, model.head_trace.shapes  # With a borrowed table.
    stages: dict[int, list[_Weight]] = collections.defaultdict(list)
    stages[layout.chunks[0].stage] += _weights("embedding", embedding, 1, mesh)
    stages[layout.chunks[-1].stage] += _weights("head", head, 1, mesh)
    for stage in range(layout.num_stages):
        blocks = collections.Counter(map(model.traced_at, layout.layers_on(stage)))
        for block, count in blocks.items():
            stages[stage] += _weights("layers", block.shapes, count, mesh)
    return stages


def _named(unit: str, shapes: Shapes) -> Iterator[tuple[str, Weights]]:
    """Each weight, with its annotation if it has one, and how a message names it."""
    is_boxed = lambda weight: isinstance(weight, nn.Partitioned)
    for path, weight in jax.tree.leaves_with_path(shapes, is_leaf=is_boxed):
        where = jax.tree_util.keystr(path, simple=True, separator="/")
        yield f"{unit}/{where} {list(_unboxed(weight).shape)}", weight


def _unboxed(weight: Weights) -> jax.ShapeDtypeStruct:
    return weight.value if isinstance(weight, nn.Partitioned) else weight


def _check_split_once(name: str, weight: Weights, mesh: Shape) -> None:
    splits = jax.tree.leaves(tuple(sharding.weight_spec(weight, mesh._asdict())))
    for axis in _SPLITTING:
        if splits.count(axis) > 1:
            raise InputError(
                f"the weight {name} is annotated {weight.names}, which asks the mesh's {axis} "
                f"axis, {getattr(mesh, axis)}, to split {splits.count(axis)} of its axes. It can "
                "split one: annotate the others with None.",
                "BLOCK",
                "ICI_MESH_SHAPE",
                "DCN_MESH_SHAPE",
            )


def _weights(unit: str, shapes: Shapes, copies: int, mesh: Shape) -> Iterator[_Weight]:
    sizes = mesh._asdict()
    for name, weight in _named(unit, shapes):
        _check_split_once(name, weight, mesh)
        value = _unboxed(weight)
        used = sharding.axes_of(sharding.weight_spec(weight, sizes))
        unused = (axis for axis in _SPLITTING if sizes[axis] > 1 and axis not in used)
        reasons = [f"{axis}, {sizes[axis]}, {_why_unused(axis, weight)}" for axis in unused]
        whole = copies * value.size * value.dtype.itemsize
        held = whole / math.prod(sizes[axis] for axis in used)
        yield _Weight(name, held, held - whole / (mesh.fsdp_ways * mesh.model), "; ".join(reasons))


def _why_unused(axis: str, weight: Weights) -> str:
    names = getattr(weight, "names", ())
    meant = {each for name in names for each in sharding.MESH_AXES_OF.get(name, ())}
    is_meant = axis in (meant or sharding.FSDP_AXES)
    return "does not divide it" if is_meant else "is not among its axes"
