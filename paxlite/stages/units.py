"""Cuts a model along its layout into units: the embedding, the chunks of layers, and the head.

A unit has weights of its own on one mesh. They have two forms. The stored form is what the
optimizer updates: float32, and for layers, stacked on one leading axis. The working form is made
from it once a step: cast for the products, unstacked if the layers are unrolled, and gathered if
FSDP is to do that only once.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxlite.data.batch import Batch
from paxlite.hardware import sharding
from paxlite.layers import Pipeline, Repeat, stack
from paxlite.layers.embedding import TABLE
from paxlite.layers.language_model import LanguageModel, shapes_of
from paxlite.layers.stack import Call, Weights
from paxlite.stages.layout import Chunk, Layout
from paxlite.stages.pipelining import Pipelining

EMBEDDING, HEAD = "embedding", "head"

Shapes = Any  # A tree of `jax.ShapeDtypeStruct`s, each with its sharding.


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    name: str
    stage: int  # Which of the executor's meshes it lies on.
    mesh: Mesh
    stored: Shapes
    working: Shapes
    gradients: Shapes  # As the working weights, but float32. Matrices are sharded as when stored.
    init: Callable[[jax.Array], Weights]  # From the model's key to the stored weights.
    apply: Callable[[Weights, Any, Batch, Call], jax.Array]  # From the working weights and x.
    layers: tuple[int, ...] = ()  # The global index of each entry along the leading axis.


def embedding(model: LanguageModel, settings: Pipelining, stage: int, mesh: Mesh) -> Unit:
    # Its rows are cast after the lookup, so that their gradients are summed in float32.
    shapes = shapes_of(model.init_embedding)
    stored, working = _placed(shapes, mesh), _placed(shapes, mesh, settings.gather_weights_once)
    apply = lambda weights, x, batch, call: model.embed(weights, batch)
    return Unit(EMBEDDING, stage, mesh, stored, working, stored, model.init_embedding, apply)


def head(model: LanguageModel, settings: Pipelining, stage: int, mesh: Mesh) -> Unit:
    own = shapes_of(model.init_head)
    with_table = {TABLE: shapes_of(model.init_embedding)[TABLE]} | own
    working = _placed(with_table, mesh, settings.gather_weights_once, model.dtype)
    stored, gradients = _placed(own, mesh), _placed(with_table, mesh)
    apply = lambda weights, x, batch, call: model.logits(weights, x)
    return Unit(HEAD, stage, mesh, stored, working, gradients, model.init_head, apply)


def layers(model: LanguageModel, settings: Pipelining, chunk: Chunk, mesh: Mesh) -> Unit:
    """One chunk, run as a `Repeat`."""
    body = Repeat(model.block, len(chunk.layers), chunk.policy, settings.scan_layers)

    def apply(weights: Weights, x: jax.Array, batch: Batch, call: Call) -> jax.Array:
        return stack.run(body, weights, x, call.skip(chunk.layers.start))

    unit = _stacked(model, settings, chunk.layers, chunk.stage, mesh, apply)
    if settings.scan_layers:
        return unit
    working = _placed(model.layer_shapes, mesh, settings.gather_weights_once, model.dtype)
    gradients, count = _layer_gradients(model, mesh), len(chunk.layers)
    return dataclasses.replace(unit, working=[working] * count, gradients=[gradients] * count)


def whole_pipeline(model: LanguageModel, layout: Layout, settings: Pipelining, mesh: Mesh) -> Unit:
    """Every chunk in one unit on the whole mesh, run as `Repeat(Pipeline(Repeat(block)))`."""
    stages, chunk = layout.num_stages, layout.chunks[0]
    passes = len(layout.chunks) // stages
    stage_body = Repeat(model.block, len(chunk.layers), scan=settings.scan_layers)
    pipeline = Pipeline(stage_body, stages, settings.num_microbatches, chunk.policy)
    body = Repeat(pipeline, passes, scan=passes > 1)

    def by_pass(weight: jax.Array) -> jax.Array:
        return weight.reshape(stages, passes, -1, *weight.shape[1:]).swapaxes(0, 1)

    def apply(weights: Weights, x: jax.Array, batch: Batch, call: Call) -> jax.Array:
        x = sharding.constrain(x, "batch", None, None)
        return stack.run(body, jax.tree.map(by_pass, weights), x, call)

    # Stored stage by stage, so that sharding the leading axis puts each layer on its own stage.
    order = [layer for stage in range(stages) for layer in layout.layers_on(stage)]
    return _stacked(model, settings, order, 0, mesh, apply)


def _stacked(
    model: LanguageModel,
    settings: Pipelining,
    order: Sequence[int],
    stage: int,
    mesh: Mesh,
    apply: Callable[..., Any],
) -> Unit:
    def init(key: jax.Array) -> Weights:
        return jax.vmap(lambda index: model.init_layer(key, index))(jnp.array(order))

    def stacked(one_layer: Shapes) -> Shapes:
        return jax.tree.map(lambda shape: with_axis(shape, 0, len(order), "stage"), one_layer)

    stored = stacked(_placed(model.layer_shapes, mesh))
    working = stacked(_placed(model.layer_shapes, mesh, settings.gather_weights_once, model.dtype))
    name, gradients = f"layers {min(order)}-{max(order)}", stacked(_layer_gradients(model, mesh))
    return Unit(name, stage, mesh, stored, working, gradients, init, apply, tuple(order))


def _layer_gradients(model: LanguageModel, mesh: Mesh) -> Shapes:
    """FSDP scatters a vector's gradient only at the end of the step.

    To scatter a norm's in each layer, XLA for GPUs would transpose a chunk's saved activations.
    """
    scattered, whole = (_placed(model.layer_shapes, mesh, gathered) for gathered in (False, True))
    return jax.tree.map(lambda part, all_of: all_of if part.ndim == 1 else part, scattered, whole)


def _placed(
    weights: Weights, mesh: Mesh, gathered: bool = False, product_dtype: np.dtype | None = None
) -> Shapes:
    """The shapes of `weights` on `mesh`. Annotated matrices take `product_dtype`, if given."""
    sizes = {**mesh.shape, "data": 1} if gathered else mesh.shape

    def place(weight: Any) -> jax.ShapeDtypeStruct:
        value = weight.value if isinstance(weight, nn.Partitioned) else weight
        is_cast = product_dtype is not None and sharding.is_annotated(weight) and value.ndim >= 2
        where = NamedSharding(mesh, sharding.weight_spec(weight, sizes))
        dtype = product_dtype if is_cast else value.dtype
        return jax.ShapeDtypeStruct(value.shape, dtype, sharding=where)

    return jax.tree.map(place, weights, is_leaf=lambda w: isinstance(w, nn.Partitioned))


def with_axis(shape: Any, axis: int, size: int, mesh_axis: str) -> jax.ShapeDtypeStruct:
    """`shape` with a new axis of `size`, sharded over `mesh_axis`."""
    sizes, spec = list(shape.shape), list(shape.sharding.spec)
    sizes.insert(axis, size)
    spec.insert(axis, mesh_axis)
    where = NamedSharding(shape.sharding.mesh, PartitionSpec(*spec))
    return jax.ShapeDtypeStruct(tuple(sizes), shape.dtype, sharding=where)


def shardings(shapes: Shapes) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)
