"""Cuts a model along its layout into units: the embedding, the runs of layers, and the head.

A unit is what has programs of its own, on one mesh. Its weights lie in banks: one for each place
in its run's period, with the layers that stand there stacked on a leading axis. A bank has the
stored form, which the optimizer updates, in float32. The working form is made from a unit's banks
once a step: cast for the products, unstacked if the layers are unrolled, and gathered if FSDP is to
do that only once. Under adapters the base is never updated, so it is stored as it is worked with.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxlite import trees
from paxlite.data.batch import Batch
from paxlite.hardware import sharding
from paxlite.layers import Pipeline, Repeat, stack
from paxlite.layers.experts.router import Router
from paxlite.layers.in_turn import InTurn
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.stack import Call, Result
from paxlite.layers.traced import Trace
from paxlite.optimizer.groups import Assignment
from paxlite.policy import Policy, on_the_device, spec_of
from paxlite.stages.layout import Chunk, Layout
from paxlite.stages.pipelining import Pipelining
from paxlite.stages.runs import Run, runs_of
from paxlite.stages.trainee import EMBEDDING, HEAD, LayerKind, Trainee
from paxlite.trees import Shapes, Shardings, Weights

# From working weights and x; and but for the head, batch and call. What is sown comes as the stored
# weights do: an entry for each bank, with its layers on a leading axis.
Apply = Callable[..., Result]


@dataclasses.dataclass(frozen=True, eq=False)
class Bank:
    """Weights that are stored and updated together."""

    name: str
    stage: int  # Which of the executor's meshes it lies on.
    mesh: Mesh
    stored: Shapes
    assignment: Assignment
    init: Callable[[jax.Array], Weights]  # From the model's key.
    layers: tuple[int, ...] = ()  # The global index of each entry along the leading axis.
    routers: Mapping[str, Router] = dataclasses.field(default_factory=dict)  # Those of one layer.

    def trained(self, weights: Weights) -> Weights:
        """The part of these, its own, that is not frozen."""
        return trees.selected(weights, self.assignment.trained)


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """Its weights are a tuple with an entry for each bank; or unrolled, a list of such tuples."""

    name: str
    banks: tuple[Bank, ...]
    working: Shapes
    gradients: Shapes  # The trained part of those, in float32. Matrices are sharded as when stored.
    apply: Apply
    has_backward: bool  # Whether it, or anything before it, is trained.
    sums: tuple[str, ...] = ()  # The names of those that it gives beside x.
    offloaded: frozenset[str] = frozenset()  # The names of the values that the executor offloads.
    form: Hashable = None  # Units with the same differ only in their weights and their first layer.

    @property
    def stage(self) -> int:
        return self.banks[0].stage

    @property
    def mesh(self) -> Mesh:
        return self.banks[0].mesh

    @property
    def layers(self) -> list[int]:
        return sorted(layer for bank in self.banks for layer in bank.layers)

    @property
    def first_layer(self) -> int:
        return min(self.layers, default=0)

    def own(self, by_bank: Mapping[str, Weights]) -> tuple[Weights, ...]:
        return tuple(by_bank[bank.name] for bank in self.banks)


def embedding(trainee: Trainee, settings: Pipelining, stage: int, mesh: Mesh) -> Unit:
    model, shapes = trainee.model, trainee.model.embedding_shapes
    stored = _placed(shapes, mesh)
    bank = Bank(EMBEDDING, stage, mesh, stored, trainee.embedding, model.init_embedding)
    # Its rows are cast after the lookup, so that their gradients are summed in float32.
    working = _placed(shapes, mesh, settings.gather_weights_once)
    apply: Apply = lambda weights, x, batch, call: (model.embed(weights[0], batch), [{}])
    is_trained = bool(trainee.embedding.trained)
    return Unit(EMBEDDING, (bank,), (working,), (bank.trained(stored),), apply, is_trained)


def head(trainee: Trainee, settings: Pipelining, stage: int, mesh: Mesh) -> Unit:
    model, with_table = trainee.model, trainee.model.head_trace
    stored = model.own_of_head(_stored(with_table, model, mesh))
    bank = Bank(HEAD, stage, mesh, stored, trainee.head, model.init_head)
    working = _placed(with_table.cast(model.dtype), mesh, settings.gather_weights_once)
    gradients = trees.selected(_placed(with_table.shapes, mesh), trainee.trained_in_head)
    apply: Apply = lambda weights, x: (model.logits(weights[0], x), [{}])
    return Unit(HEAD, (bank,), (working,), (gradients,), apply, True, model.objective.names)


def layers(trainee: Trainee, settings: Pipelining, chunk: Chunk, mesh: Mesh) -> list[Unit]:
    """A chunk's runs, each as a `Repeat`."""
    kinds = [trainee.layers[layer] for layer in chunk.layers]

    def unit(run: Run) -> Unit:
        body = _repeated(kinds, run, on_the_device(chunk.policy), settings.scan_layers)
        apply: Apply = lambda weights, x, batch, call: stack.run(body, weights, x, call)
        banks = [_bank(trainee, chunk.layers[place], chunk.stage, mesh) for place in run.places]
        return dataclasses.replace(
            _of_banks(trainee, settings, banks, apply, unrolled=not settings.scan_layers),
            offloaded=frozenset(spec_of(chunk.policy).names_which_can_be_offloaded),
            form=(chunk.stage, tuple(kinds[run.start : run.stop])),
        )

    return [unit(run) for run in runs_of(kinds)]


def whole_pipeline(trainee: Trainee, layout: Layout, settings: Pipelining, mesh: Mesh) -> Unit:
    """Every chunk in one unit on the whole mesh, run as `Repeat(Pipeline(a chunk's runs))`."""
    stages, chunk = layout.num_stages, layout.chunks[-1]
    passes, kinds = len(layout.chunks) // stages, [trainee.layers[layer] for layer in chunk.layers]
    runs = runs_of(kinds)
    stage_body = InTurn(tuple(_repeated(kinds, run, None, settings.scan_layers) for run in runs))
    pipeline = Pipeline(stage_body, stages, settings.num_microbatches, chunk.policy)
    body = Repeat(pipeline, passes, scan=passes > 1)

    def by_pass(weight: jax.Array) -> jax.Array:
        return weight.reshape(stages, passes, -1, *weight.shape[1:]).swapaxes(0, 1)

    def by_layer(sown: jax.Array) -> jax.Array:
        return sown.swapaxes(0, 1).reshape(-1, *sown.shape[3:])

    def apply(weights: Weights, x: jax.Array, batch: Batch, call: Call) -> Result:
        by_bank = iter(jax.tree.map(by_pass, weights))
        by_run = tuple(tuple(next(by_bank) for _ in run.places) for run in runs)
        y, sown = stack.run(body, by_run, sharding.constrain(x, *sharding.STREAM), call)
        return y, jax.tree.map(by_layer, [kept for of_a_run in sown for kept in of_a_run])

    # Stored stage by stage, so that sharding the leading axis puts each layer on its own stage.
    by_stage = sorted(layout.chunks, key=lambda chunk: chunk.stage)
    places = (place for run in runs for place in run.places)
    orders = ([layer for chunk in by_stage for layer in chunk.layers[place]] for place in places)
    return _of_banks(trainee, settings, [_bank(trainee, order, 0, mesh) for order in orders], apply)


def _repeated(kinds: Sequence[LayerKind], run: Run, policy: Policy | None, scan: bool) -> Repeat:
    period = InTurn(tuple(kinds[place.start].block.module for place in run.places))
    return Repeat(period, run.repeats, policy, scan)


def _bank(trainee: Trainee, order: Sequence[int], stage: int, mesh: Mesh) -> Bank:
    kind = trainee.layers[order[0]]

    def init(key: jax.Array) -> Weights:
        key = trainee.model.layers_key(key)
        return jax.vmap(lambda index: kind.block.init(key, index))(jnp.array(order))

    stored = _stacked(_stored(kind.block.trace, trainee.model, mesh), len(order))
    return Bank(
        _name(order), stage, mesh, stored, kind.assignment, init, tuple(order), kind.block.routers
    )


def _of_banks(
    trainee: Trainee,
    settings: Pipelining,
    banks: Sequence[Bank],
    apply: Apply,
    unrolled: bool = False,
) -> Unit:
    def in_working_form(one_period: list[Shapes]) -> Shapes:
        if unrolled:
            return [tuple(one_period)] * len(banks[0].layers)
        return tuple(_stacked(one, len(b.layers)) for one, b in zip(one_period, banks, strict=True))

    working, gradients, sums = [], [], set[str]()
    for bank in banks:
        block = trainee.layers[bank.layers[0]].block
        cast = block.trace.cast(trainee.model.dtype)
        working.append(_placed(cast, bank.mesh, settings.gather_weights_once))
        gradients.append(bank.trained(_layer_gradients(block.shapes, bank.mesh)))
        sums.update(block.sown_names)
    every = [layer for bank in banks for layer in bank.layers]
    return Unit(
        _name(every),
        tuple(banks),
        in_working_form(working),
        in_working_form(gradients),
        apply,
        has_backward=trainee.layers[max(every)].has_backward,
        sums=tuple(sorted(sums)),
    )


def _stored(trace: Trace, model: LanguageModel, mesh: Mesh) -> Shapes:
    return _placed(trace.cast(model.dtype) if model.lora else trace.shapes, mesh)


def _name(layers: Sequence[int]) -> str:
    return f"layers {min(layers)}-{max(layers)}"


def _stacked(one_layer: Shapes, count: int) -> Shapes:
    return jax.tree.map(lambda shape: with_axis(shape, 0, count, "stage"), one_layer)


def _layer_gradients(weights: Weights, mesh: Mesh) -> Shapes:
    """FSDP scatters a vector's gradient only at the end of the step.

    To scatter a norm's in each layer, XLA for GPUs would transpose a chunk's saved activations.
    """
    scattered, whole = (_placed(weights, mesh, gathered) for gathered in (False, True))
    return jax.tree.map(lambda part, all_of: all_of if part.ndim == 1 else part, scattered, whole)


def _placed(weights: Weights, mesh: Mesh, gathered: bool = False) -> Shapes:
    """The shapes of `weights` on `mesh`."""

    def place(weight: Weights) -> jax.ShapeDtypeStruct:
        value = weight.value if isinstance(weight, nn.Partitioned) else weight
        where = NamedSharding(mesh, sharding.weight_spec(weight, mesh.shape, gathered))
        return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=where)

    return jax.tree.map(place, weights, is_leaf=lambda w: isinstance(w, nn.Partitioned))


def with_axis(shape: Shapes, axis: int, size: int, mesh_axis: str) -> jax.ShapeDtypeStruct:
    """`shape` with a new axis of `size`, sharded over `mesh_axis`."""
    sizes, spec = list(shape.shape), list(shape.sharding.spec)
    sizes.insert(axis, size)
    spec.insert(axis, mesh_axis)
    where = NamedSharding(shape.sharding.mesh, PartitionSpec(*spec))
    return jax.ShapeDtypeStruct(tuple(sizes), shape.dtype, sharding=where)


def shardings(shapes: Shapes) -> Shardings:
    return jax.tree.map(lambda shape: shape.sharding, shapes)
