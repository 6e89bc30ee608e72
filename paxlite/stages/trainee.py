"""A model together with how each of its weights is trained. That is what gets laid out."""

import collections
import dataclasses
import functools
from collections.abc import Iterable

import flax.linen as nn

from paxlite import trees
from paxlite.layers import lora
from paxlite.layers.embedding import TABLE
from paxlite.layers.experts.router import bias_name
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.traced import TracedBlock, size_of
from paxlite.optimizer.groups import NO_EXPERTS, Assignment, ExpertWeights
from paxlite.optimizer.rule import Optimizer
from paxlite.policy import Policy
from paxlite.stages.actions import Work
from paxlite.stages.costs import Costs
from paxlite.trees import Weights

EMBEDDING, HEAD = "embedding", "head"


@dataclasses.dataclass(frozen=True, eq=False)
class LayerKind:
    """What layers must share to be stacked and scanned together. Those that do have one object."""

    block: TracedBlock
    assignment: Assignment
    has_backward: bool  # Whether it, or anything before it, is trained.

    @functools.cached_property
    def costs(self) -> Costs:
        return Costs(self.block, self.assignment.trained, self.has_backward)


Contents = tuple[tuple[LayerKind, int], ...]  # How many of each kind some layers are.


@dataclasses.dataclass(frozen=True, eq=False)
class Trainee:
    model: LanguageModel
    embedding: Assignment
    layers: tuple[LayerKind, ...]
    head: Assignment

    @classmethod
    def of(cls, model: LanguageModel, optimizer: Optimizer) -> "Trainee":
        special = expert_weights(model)
        embedding, *layers, head = (
            optimizer.assignment(owner, weights, special[owner])
            for owner, weights in trainable(model).items()
        )
        kind, kinds, has_backward = functools.cache(LayerKind), [], bool(embedding.trained)
        for index, assignment in enumerate(layers):
            has_backward |= bool(assignment.trained)
            kinds.append(kind(model.traced_at(index), assignment, has_backward))
        return cls(model, embedding, tuple(kinds), head)

    def with_layers(self, layers: Iterable[LayerKind]) -> "Trainee":
        """Other layers between the same ends, to measure them."""
        return dataclasses.replace(self, layers=tuple(layers))

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def trains_before(self, layer: int) -> bool:
        """Whether the gradient by that layer's input is needed."""
        return self.layers[layer - 1].has_backward if layer else bool(self.embedding.trained)

    def contents(self, layers: range) -> Contents:
        return tuple(collections.Counter(self.layers[layers.start : layers.stop]).items())

    @property
    def trained_in_head(self) -> frozenset[str]:
        """A borrowed table is, if it is in the embedding."""
        is_borrowed = self.model.tie_embeddings
        return self.head.trained | (self.embedding.trained & {TABLE} if is_borrowed else set())

    @property
    def trained_parameters(self) -> int:
        assignments = [self.embedding, *(kind.assignment for kind in self.layers), self.head]
        pairs = zip(owners(self.model).values(), assignments, strict=True)
        return size_of([trees.selected(shapes, assignment.changed) for shapes, assignment in pairs])

    @property
    def head_flops(self) -> float:
        """For a token, in both passes."""
        products = 3 if TABLE in self.trained_in_head else 2
        return products * 2 * self.model.model_dims * self.model.vocab_size

    def layer_flops(self, policy: Policy) -> list[Work]:
        """What each layer really computes for a token."""
        by_kind = {kind: kind.costs.passes(policy) for kind in set(self.layers)}
        return [by_kind[kind] for kind in self.layers]

    @functools.cached_property
    def flops_per_token(self) -> float:
        """As MFU counts them."""
        return sum(kind.costs.useful_flops for kind in self.layers) + self.head_flops

    def difference(self, one: int, other: int) -> str | None:
        """Why two layers cannot be run and updated by one function, if they cannot."""
        a, b = self.layers[one], self.layers[other]
        if a.block.module is b.block.module and a.block.adapted != b.block.adapted:
            return "have different adapters by LORA_TARGETS"
        if a.block is not b.block:
            names = f"{a.block.name} and {b.block.name}"
            return f"have different blocks ({names}) by BLOCK and FIRST_BLOCKS"
        if a.assignment.changed != b.assignment.changed:
            return "have different weights FROZEN"
        return None if a.assignment == b.assignment else "are in different PARAMETER_GROUPS"


def owners(model: LanguageModel) -> dict[str, Weights]:
    """The shapes of the weights, in the model's order, by the start of their paths."""
    unboxed = {block: nn.meta.unbox(block.shapes) for block in model.distinct_blocks}
    return {
        EMBEDDING: nn.meta.unbox(model.embedding_shapes),
        **{f"layers/{i}": unboxed[model.traced_at(i)] for i in range(model.num_layers)},
        HEAD: nn.meta.unbox(model.head_shapes),
    }


def trainable(model: LanguageModel) -> dict[str, Weights]:
    """The part of `owners` that is trained unless it is `FROZEN`. With adapters, only they are."""
    if not model.lora:
        return owners(model)
    return {owner: lora.adapters_of(weights) for owner, weights in owners(model).items()}


def expert_weights(model: LanguageModel) -> dict[str, ExpertWeights]:
    """For each of `owners`."""

    def of(block: TracedBlock) -> ExpertWeights:
        with_bias = (name for name, router in block.routers.items() if router.bias_rate is not None)
        return ExpertWeights(block.stacked, frozenset(map(bias_name, with_bias)))

    layers = {f"layers/{i}": of(model.traced_at(i)) for i in range(model.num_layers)}
    return {EMBEDDING: NO_EXPERTS, **layers, HEAD: NO_EXPERTS}
