"""A decoder-only language model: an embedding, a block repeated, and a head."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from paxlite import jaxprs
from paxlite.data.batch import Batch
from paxlite.errors import Count, InputError, Positive, Size, SmallCount
from paxlite.layers import stack
from paxlite.layers.attention import Attention
from paxlite.layers.embedding import TABLE, Embedding, Head
from paxlite.layers.kernels import Kernel, Problem
from paxlite.layers.repeat import Repeat
from paxlite.layers.stack import ROW_STREAM, Call, Weights
from paxlite.policy import Policy

_EMBEDDING, _LAYERS, _HEAD, _DROPOUT = range(4)  # What each use folds into the model's key.


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """The parts of a model, as unbound templates. It knows nothing of stages or devices.

    Attributes:
        norm: the norm before the logits.
        positions: adds positions to the embedded tokens. None suits a block with rotary ones.
        dtype: of the activations and the products. Weights are float32.
        loss_slice_tokens: how many tokens' logits a device holds at a time.
    """

    block: nn.Module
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

    not_the_model = ("init_std", "max_seq_len", "dtype", "loss_slice_tokens", "z_loss")

    def __post_init__(self) -> None:
        known_positions = getattr(self.positions, "max_length", self.max_seq_len)
        if known_positions < self.max_seq_len:
            raise InputError(
                f"MAX_SEQ_LEN is {self.max_seq_len}, but LearnedPositions.max_length is only "
                f"{known_positions}. Raise it, or shorten the rows.",
                "MAX_SEQ_LEN",
            )

    def with_layers(self, count: int) -> "LanguageModel":
        """A copy that keeps what has been traced of this one."""
        other = copy.copy(self)
        object.__setattr__(other, "num_layers", count)
        return other

    @functools.cached_property
    def embedding(self) -> Embedding:
        return Embedding(self.vocab_size, self.model_dims, self.init_std, self.positions)

    @functools.cached_property
    def head(self) -> Head:
        return Head(self.vocab_size, self.init_std, self.norm)

    def init_embedding(self, key: jax.Array) -> Weights:
        tokens = self._blank_row().tokens
        return self.embedding.init(jax.random.fold_in(key, _EMBEDDING), tokens, tokens)["params"]

    def init_layer(self, key: jax.Array, index: int | jax.Array) -> Weights:
        """The weights of layer `index`. They depend on nothing but it and `key`."""
        call = self.call(self._blank_row()).skip(index)
        return stack.init(self.block, jax.random.fold_in(key, _LAYERS), self._blank_x(), call)

    def init_head(self, key: jax.Array) -> Weights:
        """The head's own weights. With tied embeddings it borrows its table."""
        weights = self.head.init(jax.random.fold_in(key, _HEAD), self._blank_x())["params"]
        return {k: w for k, w in weights.items() if k != TABLE or not self.tie_embeddings}

    def dropout_key(self, key: jax.Array, step: int | jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, _DROPOUT), step)

    def embed(self, weights: Weights, batch: Batch) -> jax.Array:
        x_BTD: Any = self.embedding.apply({"params": weights}, batch.tokens, batch.positions)
        return x_BTD.astype(self.dtype)

    def logits(self, weights: Weights, x_BTD: jax.Array) -> Any:
        return self.head.apply({"params": weights}, x_BTD)

    def call(
        self, batch: Batch, first_row: int | jax.Array = 0, key: jax.Array | None = None
    ) -> Call:
        """What the layers are given for `batch`, which starts at `first_row` of the whole batch.

        `key` is the step's dropout key. Without it the layers are deterministic.
        """
        offered = {
            "segment_ids": batch.segment_ids,
            "positions": batch.positions,
            "rows": first_row + jnp.arange(len(batch.tokens)),
            "deterministic": key is None,
        }
        declared = inspect.signature(self.block.__call__).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in declared.values())
        kwargs = {name: v for name, v in offered.items() if takes_any or name in declared}
        if key is None:
            return Call(kwargs=kwargs)
        row_key, stock_key = jax.random.split(key)
        rngs = {ROW_STREAM: row_key, "dropout": jax.random.fold_in(stock_key, first_row)}
        return Call(kwargs=kwargs, rngs=rngs)

    @functools.cached_property
    def layer_shapes(self) -> Weights:
        return shapes_of(lambda key: self.init_layer(key, 0))

    @functools.cached_property
    def parts(self) -> tuple[tuple[nn.Module, tuple[int, ...]], ...]:
        """Every module that one layer calls, with the shape of its input."""
        seen = []

        def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name == "__call__" and args and isinstance(args[0], jax.Array):
                seen.append((context.module.copy(parent=None), args[0].shape))
            return call(*args, **kwargs)

        with nn.intercept_methods(note):
            shapes_of(lambda key: self.init_layer(key, 0))
        return tuple(seen)

    @functools.cached_property
    def attention(self) -> tuple[tuple[Kernel, Problem], ...]:
        """What each of one layer's `Attention` modules asks of its kernel."""
        asked = []
        for part, shape in self.parts:
            if isinstance(part, Attention):
                asked.append((part.kernel, part.problem(shape[1], shape[-1], self.dtype)))
        return tuple(asked)

    def checkpoint_names(self, training: bool) -> frozenset[str]:
        """The names that a policy can go by in the block."""
        return self._training_names if training else self._evaluation_names

    @functools.cached_property
    def _training_names(self) -> frozenset[str]:
        return self._trace_names(training=True)

    @functools.cached_property
    def _evaluation_names(self) -> frozenset[str]:
        return self._trace_names(training=False)

    def _trace_names(self, training: bool) -> frozenset[str]:
        names = []

        def trace(key: jax.Array) -> None:
            call = self.call(self._blank_row(), key=key if training else None)
            names.append(stack.checkpoint_names(self.block, self._blank_x(), call))

        shapes_of(trace)
        return names[0]

    @functools.cached_property
    def matrix_flops(self) -> int:
        """One layer's forward FLOPs for a token, in products with its weights."""
        return sum(2 * w.size for w in jax.tree.leaves(self.layer_shapes) if w.ndim >= 2)

    @functools.cached_property
    def layer_flops(self) -> int:
        """The same with attention, counted only for the keys that a query sees."""
        flops, length = self.matrix_flops, self.max_seq_len
        for part, shape in self.parts:
            if isinstance(part, Attention):
                heads, _, width = part.head_shape(shape[-1])
                reach = min(part.window or length, length)
                flops += 2 * heads * width * reach * (2 * length - reach) // length
        return flops

    @functools.cached_property
    def layer_values(self) -> int:
        """How many numbers one layer's products give for a token. Its other work goes over them."""
        matrices = (w for w in jax.tree.leaves(self.layer_shapes) if w.ndim >= 2)
        return sum(w.shape[-1] for w in matrices) or self.model_dims

    def pass_flops(self, policy: Policy) -> tuple[float, float, float]:
        """What a layer really computes for a token under a policy, in F, in B and in W."""
        forward, backward = self._traced_flops(policy)[0]
        weights = min(self.matrix_flops, backward)
        return max(1, forward), backward - weights, weights

    def attention_flops(self, policy: Policy) -> tuple[float, float]:
        """The part of F's and of B's that is between activations, row by row and head by head."""
        return self._traced_flops(policy)[1] if self.attention else (0, 0)

    @functools.cached_property
    def _traced_flops(self) -> Callable[[Policy], list[tuple[float, float]]]:
        """A token's FLOPs forward and backward: in all products, and in the batched ones."""

        @functools.cache
        def count(policy: Policy) -> list[tuple[float, float]]:
            def both_passes(weights: Weights) -> Any:
                call = self.call(self._blank_row(), key=jax.random.key(0))
                layer = Repeat(self.block, 1, policy, scan=False)
                run = lambda weights, x: stack.run(layer, [weights], x, call)
                y, pullback = jax.vjp(run, weights, self._blank_x())
                return y, pullback(y)

            traced = jax.make_jaxpr(both_passes)(nn.meta.unbox(self.layer_shapes)).jaxpr
            first, _ = dce_jaxpr(traced, [i == 0 for i in range(len(traced.outvars))])
            counts = []
            for batched_only in (False, True):
                forward = jaxprs.product_flops(first, batched_only) / self.max_seq_len
                both = jaxprs.product_flops(traced, batched_only) / self.max_seq_len
                counts.append((forward, both - forward))
            return counts

        return count

    @property
    def num_parameters(self) -> int:
        ends = shapes_of(lambda key: (self.init_embedding(key), self.init_head(key)))
        return size_of(ends) + self.num_layers * size_of(self.layer_shapes)

    @property
    def head_flops(self) -> int:
        return 2 * self.model_dims * self.vocab_size

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, as MFU counts them: recomputation is not useful work."""
        return 3 * (self.num_layers * self.layer_flops + self.head_flops)

    def _blank_row(self) -> Batch:
        return Batch(*map(jnp.zeros_like, Batch.blank(1, self.max_seq_len)))

    def _blank_x(self) -> jax.Array:
        return jnp.zeros((1, self.max_seq_len, self.model_dims), self.dtype)


def shapes_of(init: Callable[[jax.Array], Weights]) -> Weights:
    """What `init` makes from a key, as shapes. No device is touched."""
    return jax.eval_shape(lambda: init(jax.random.key(0)))


def size_of(weights: Weights) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weights))
