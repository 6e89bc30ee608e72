"""A decoder-only language model: an embedding, layers of blocks, and a head."""

import dataclasses
import functools
import re
import statistics
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from paxlite.data.batch import Batch
from paxlite.errors import Count, InputError, NonNegative, Positive, Size, SmallCount
from paxlite.layers.choosing import AnyKernel
from paxlite.layers.contract import ModelCall
from paxlite.layers.embedding import TABLE, Embedding, Head
from paxlite.layers.experts.kernels import Problem as ExpertsProblem
from paxlite.layers.experts.layer import Experts
from paxlite.layers.kernels import Kernel, Problem
from paxlite.layers.lora import KERNEL, Lora
from paxlite.layers.loss import Objective
from paxlite.layers.traced import Part, Trace, TracedBlock, shapes_of, size_of
from paxlite.trees import Path, Tree, Weights

T = TypeVar("T")

_EMBEDDING, _LAYERS, _HEAD, _DROPOUT = range(4)  # What each use folds into the model's key.


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """The parts of a model, as unbound templates. It knows nothing of stages or devices.

    Attributes:
        block: every layer's, or a pattern that repeats through the layers.
        norm: the norm before the logits.
        positions: adds positions to the embedded tokens. None suits a block with rotary ones.
        dtype: of the activations and the products. Weights are float32.
        loss_slice_tokens: how many tokens' logits a device holds at a time.
        first_blocks: those of the first layers. The pattern starts after them.
        logits_soft_cap: the logits are `cap * tanh(logits / cap)`.
        embedding_scale: multiplies the tokens' rows of the table, before positions are added.
        z_loss: the weight of the squared log-sum-exp of the logits in what is minimised.
        lora_rank, lora_alpha, lora_targets: those of `Lora`. With a rank, only adapters train.
    """

    block: nn.Module | tuple[nn.Module, ...]
    num_layers: SmallCount
    model_dims: Size
    vocab_size: Size
    max_seq_len: Size
    norm: nn.Module
    positions: nn.Module | None = None
    tie_embeddings: bool = True
    init_std: Positive = 0.02
    dtype: np.dtype = dataclasses.field(default=np.dtype("float32"))
    loss_slice_tokens: Count = 1024
    first_blocks: tuple[nn.Module, ...] = ()
    logits_soft_cap: Positive | None = None
    embedding_scale: Positive = 1.0
    z_loss: NonNegative = 0.0
    lora_rank: SmallCount | None = None
    lora_alpha: Positive | None = None
    lora_targets: str | tuple[str, ...] | None = None

    not_the_model = (
        *("init_std", "max_seq_len", "dtype", "loss_slice_tokens", "z_loss"),
        *("lora_rank", "lora_alpha", "lora_targets"),  # A checkpoint's adapters are compared apart.
    )

    def __post_init__(self) -> None:
        if not self.pattern:
            raise InputError("BLOCK is []. Give a block, or a list of one or more.", "BLOCK")
        if len(self.first_blocks) > self.num_layers:
            raise InputError(
                f"FIRST_BLOCKS lists {len(self.first_blocks)} blocks, but NUM_LAYERS, which counts "
                f"them too, is {self.num_layers}. Raise it, or list fewer.",
                "FIRST_BLOCKS",
                "NUM_LAYERS",
            )
        known_positions = getattr(self.positions, "max_length", self.max_seq_len)
        if known_positions < self.max_seq_len:
            raise InputError(
                f"MAX_SEQ_LEN is {self.max_seq_len}, but LearnedPositions.max_length is only "
                f"{known_positions}. Raise it, or shorten the rows.",
                "MAX_SEQ_LEN",
            )

    def of_one_block(self, num_layers: int) -> "LanguageModel":
        """With the commonest block in every layer, and no adapters. It keeps what is traced."""
        block = statistics.mode(map(self._plain_at, range(self.num_layers)))
        other = dataclasses.replace(
            self, block=block.module, first_blocks=(), num_layers=num_layers, lora_rank=None
        )
        object.__setattr__(other, "_traced", [block])
        return other

    def without_adapters(self) -> "LanguageModel":
        if not self.lora_rank:
            return self
        other = dataclasses.replace(self, lora_rank=None)
        object.__setattr__(other, "_traced", self._traced)
        return other

    @property
    def lora(self) -> Lora | None:
        return Lora(self.lora_rank, self.lora_alpha, self.lora_targets) if self.lora_rank else None

    @property
    def pattern(self) -> tuple[nn.Module, ...]:
        return tuple(self.block) if isinstance(self.block, tuple | list) else (self.block,)

    def block_at(self, index: int) -> nn.Module:
        return self.traced_at(index).module

    def traced_at(self, index: int) -> TracedBlock:
        """Layers whose blocks and adapters are equal give the same object."""
        return self._adapted[index] if self.lora_rank else self._plain_at(index)

    def linears_at(self, index: int) -> dict[str, Path]:
        """The projections that can take an adapter, by the paths of their kernels in the model."""
        linears = self._plain_at(index).linears
        return {"/".join(("layers", str(index), *linear, KERNEL)): linear for linear in linears}

    @functools.cached_property
    def _adapted(self) -> list[TracedBlock]:
        """Each layer's."""
        lora, adapted = self.lora, functools.cache(dataclasses.replace)
        assert lora
        is_target = lambda path: any(re.search(each, path) for each in lora.expressions)
        blocks = []
        for index in range(self.num_layers):
            targets = tuple(own for path, own in self.linears_at(index).items() if is_target(path))
            blocks.append(adapted(self._plain_at(index), adapted=targets, rank=lora.rank))
        return blocks

    def _plain_at(self, index: int) -> TracedBlock:
        first = len(self.first_blocks)
        return self._traced[index if index < first else first + (index - first) % len(self.pattern)]

    @functools.cached_property
    def _traced(self) -> list[TracedBlock]:
        """The first blocks, and then the pattern."""
        found: list[TracedBlock] = []
        for block in (*self.first_blocks, *self.pattern):
            new = TracedBlock(block, self.max_seq_len, self.model_dims, self.dtype)
            found.append(next((earlier for earlier in found if earlier.is_of(block)), new))
        return found

    @property
    def distinct_blocks(self) -> list[TracedBlock]:
        return list(dict.fromkeys(map(self.traced_at, range(self.num_layers))))

    @functools.cached_property
    def embedding(self) -> Embedding:
        sizes = self.vocab_size, self.model_dims
        return Embedding(*sizes, self.init_std, self.positions, self.embedding_scale)

    @functools.cached_property
    def head(self) -> Head:
        return Head(self.vocab_size, self.init_std, self.norm, self.logits_soft_cap)

    @property
    def objective(self) -> Objective:
        return Objective(self.z_loss)

    def init_embedding(self, key: jax.Array) -> Weights:
        tokens = jnp.zeros((1, self.max_seq_len), jnp.int32)
        return self.embedding.init(jax.random.fold_in(key, _EMBEDDING), tokens, tokens)["params"]

    def init_head(self, key: jax.Array) -> Weights:
        """The head's own weights. With tied embeddings it borrows its table."""
        return self.own_of_head(self._init_head_and_table(key))

    def _init_head_and_table(self, key: jax.Array) -> Weights:
        x = jnp.zeros((1, self.max_seq_len, self.model_dims), self.dtype)
        return self.head.init(jax.random.fold_in(key, _HEAD), x)["params"]

    def own_of_head(self, head: Weights) -> Weights:
        return {k: w for k, w in head.items() if k != TABLE or not self.tie_embeddings}

    def layers_key(self, key: jax.Array) -> jax.Array:
        return jax.random.fold_in(key, _LAYERS)

    def dropout_key(self, key: jax.Array, step: int | jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, _DROPOUT), step)

    def call(
        self, batch: Batch, first_row: int | jax.Array = 0, key: jax.Array | None = None
    ) -> ModelCall:
        """The call to its layers."""
        return ModelCall.of(batch, first_row, key, self.lora.scale if self.lora else 1.0)

    def embed(self, weights: Weights, batch: Batch) -> jax.Array:
        x_BTD: Tree = self.embedding.apply({"params": weights}, batch.tokens, batch.positions)
        return x_BTD.astype(self.dtype)

    def logits(self, weights: Weights, x_BTD: jax.Array) -> Tree:
        return self.head.apply({"params": weights}, x_BTD)

    @functools.cached_property
    def embedding_shapes(self) -> Weights:
        return shapes_of(self.init_embedding)

    @functools.cached_property
    def head_trace(self) -> Trace:
        """With the table, whether or not it is borrowed."""
        return Trace.of(self._init_head_and_table)

    @property
    def head_shapes(self) -> Weights:
        """Of its own weights."""
        return self.own_of_head(self.head_trace.shapes)

    @property
    def parts(self) -> list[Part]:
        """Every module that the distinct blocks call, with the shape of its input."""
        return [part for block in self.distinct_blocks for part in block.trace.parts]

    @property
    def attention(self) -> list[tuple[Kernel, Problem]]:
        """Each distinct thing that an `Attention` module asks of its kernel."""
        return _distinct([each for block in self.distinct_blocks for each in block.attention])

    def grouped_products(self, model_ways: int) -> list[tuple[AnyKernel, ExpertsProblem]]:
        """The same of `Experts`, where the mesh's `model` axis has that size."""
        return _distinct(
            [
                (module.kernel, module.problem(shape[-1], self.dtype, model_ways))
                for module, shape in self.parts
                if isinstance(module, Experts)
            ]
        )

    def checkpoint_names(self, training: bool) -> frozenset[str]:
        """The names that a policy can go by in any of the blocks."""
        return frozenset().union(*(b.checkpoint_names(training) for b in self.distinct_blocks))

    @property
    def num_parameters(self) -> int:
        layers = [self.traced_at(index).shapes for index in range(self.num_layers)]
        return size_of([self.embedding_shapes, layers, self.head_shapes])

    @property
    def active_parameters(self) -> int:
        """Those that one token uses. All of the embedding's table counts, as publishers count."""
        blocks = map(self.traced_at, range(self.num_layers))
        matrices = (each for block in blocks for each in block.matrices.values())
        unused = sum(matrix.size * (1 - share) for matrix, share in matrices)
        return self.num_parameters - round(unused)


def _distinct(items: list[T]) -> list[T]:
    """By equality, since a kernel of the user's own may have no hash."""
    return [each for index, each in enumerate(items) if each not in items[:index]]
