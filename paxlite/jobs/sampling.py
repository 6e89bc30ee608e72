"""`paxlite sample`: continues a prompt on one device, a token at a time."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.module import InterceptorContext

from paxlite.data.batch import Batch
from paxlite.errors import InputError
from paxlite.jobs import weights
from paxlite.jobs.job import Job
from paxlite.layers import (
    Attention,
    DecoderBlock,
    Experts,
    FeedForward,
    LatentAttention,
    blockwise,
    kernels,
    stack,
)
from paxlite.layers.dropout import RowDropout
from paxlite.layers.embedding import TABLE
from paxlite.layers.experts.layer import ExpertLinear
from paxlite.layers.experts.router import Router
from paxlite.layers.kernels import Kernel
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.linear import Linear
from paxlite.layers.norms import OffsetRMSNorm
from paxlite.layers.traced import TracedBlock
from paxlite.stages.executor import ByBank
from paxlite.stages.trainee import EMBEDDING, HEAD
from paxlite.stages.units import Bank
from paxlite.trees import Tree, TreeFunction, Weights

logger = logging.getLogger(__name__)

Cache = tuple[jax.Array, jax.Array]  # One layer's keys and values, each [B, T, K, H].


@dataclasses.dataclass(frozen=True)
class Options:
    prompt: str
    max_tokens: int
    temperature: float  # 0 is greedy.
    top_k: int | None
    chat: bool = False  # Whether the prompt is a user's turn.


def run(job: Job, options: Options) -> str:
    """The prompt and its continuation, or the assistant's answer. Either stops at its end."""
    model, chat = job.experiment.model, job.chat_as_trained
    tokenizer = chat.plain
    if options.chat:
        prompt, ends = chat.prompt(options.prompt), (tokenizer.end_token, chat.end_of_turn)
    else:
        prompt, ends = tokenizer.encode(options.prompt).tolist(), (tokenizer.end_token, None)
    length = min(len(prompt) + options.max_tokens, getattr(model.positions, "max_length", 2**31))
    if not 0 < len(prompt) < length or max(prompt) >= model.vocab_size:
        raise InputError(
            f"--prompt has {len(prompt)} tokens. Give from 1 to {length - 1}, all below VOCAB_SIZE."
        )
    if length < len(prompt) + options.max_tokens:
        logger.info("The model's %d positions leave room for %d.", length, length - len(prompt))

    decoder = Decoder(model, job.executor.banks, weights.newest(job).weights, length)
    tokens, random = list(prompt), np.random.default_rng(job.experiment.training.seed)
    while len(tokens) < length:
        token = choose(decoder.logits(tokens)[: tokenizer.vocab_size], options, random)
        if token in ends:
            break
        tokens.append(token)
    if options.chat:
        if len(tokens) == length:
            logger.info("The answer is cut off after %d tokens.", length - len(prompt))
        return tokenizer.decode(tokens[len(prompt) :])
    # A tokenizer may not give the prompt back as it was typed.
    return options.prompt + tokenizer.decode(tokens)[len(tokenizer.decode(prompt)) :]


def choose(logits: np.ndarray, options: Options, random: np.random.Generator) -> int:
    best = np.argsort(-logits, kind="stable")[: options.top_k]
    noise = options.temperature * random.gumbel(size=len(best))
    return int(best[np.argmax(logits[best] + noise)])


class _Layer(NamedTuple):
    stacked: Weights  # Those of its bank.
    row: int  # Its place in the bank.
    number: int  # Its index in the model.


class Decoder:
    """Gives the next token's logits, for a row that only ever grows, up to `length`.

    The layers run as they do in evaluation, but experts drop no token. Where each is made of our
    own parts, they are given only the new tokens, and attention keeps its keys and values. A part
    or a kernel of the user's own may look back in any way, so a model with one is given the whole
    row each time.
    """

    def __init__(
        self, model: LanguageModel, banks: Sequence[Bank], by_bank: ByBank, length: int
    ) -> None:
        self._model, self._length, self._seen = model, length, 0
        self._embedding = by_bank[EMBEDDING]
        self._head = {TABLE: self._embedding[TABLE]} | by_bank[HEAD]
        self._layers = {
            number: _Layer(by_bank[bank.name], row, number)
            for bank in banks
            for row, number in enumerate(bank.layers)
        }
        self._caches: list[Cache | None] = [None] * model.num_layers
        self._can_cache = all(map(_can_cache, model.distinct_blocks))
        self._embed, self._logits = jax.jit(model.embed), jax.jit(self._logits_at)
        self._run = jax.jit(self._run_layer, static_argnums=0, donate_argnums=4)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        start, stop = (self._seen, len(tokens)) if self._can_cache else (0, self._length)
        tokens_BT = np.pad(tokens, (0, stop - len(tokens)))[None, start:]
        positions_BT = np.arange(start, stop)[None]
        batch = jax.device_put(Batch(tokens_BT, None, None, np.ones_like(tokens_BT), positions_BT))
        x_BTD = self._embed(self._embedding, batch)
        for index, cache in enumerate(self._caches):
            block, layer = self._model.traced_at(index), self._layers[index]
            x_BTD, self._caches[index] = self._run(block, layer, x_BTD, batch, cache)
        self._seen = len(tokens)
        return np.asarray(self._logits(self._head, x_BTD, len(tokens) - 1 - start))

    def _run_layer(
        self,
        traced: TracedBlock,
        layer: _Layer,
        x_BTD: jax.Array,
        batch: Batch,
        cache: Cache | None,
    ) -> tuple[jax.Array, Cache | None]:
        block: nn.Module = traced.module
        own = jax.tree.map(lambda weight: weight[layer.row], layer.stacked)
        call = self._model.call(batch).skip(layer.number)
        kernel = None
        if self._can_cache:
            kernel = _Caching(block.attention.kernel, cache, batch.positions[0, 0], self._length)
            block = block.copy(attention=block.attention.copy(kernel=kernel))
        with nn.intercept_methods(_without_capacity):
            x_BTD, _ = stack.run(block, own, x_BTD, call)
        return x_BTD, kernel.cache if kernel else None

    def _logits_at(self, head: Weights, x_BTD: jax.Array, position: jax.Array) -> jax.Array:
        return self._model.logits(head, x_BTD[:, position, None])[0, 0]


def _without_capacity(
    call: TreeFunction, args: Tree, kwargs: Tree, context: InterceptorContext
) -> Tree:
    """Runs each router with no capacity, wherever in a block it is made.

    A capacity goes by the length of a whole row, which a sample does not have yet.
    """
    module = context.module
    if isinstance(module, Router) and module.capacity and context.method_name == "__call__":
        return module.clone(parent=module.scope, capacity=None)(*args, **kwargs)
    return call(*args, **kwargs)


def _can_cache(traced: TracedBlock) -> bool:
    """Whether it looks back only through one call of one of our kernels."""
    block = traced.module
    if type(block) is not DecoderBlock or type(block.attention) not in (Attention, LatentAttention):
        return False
    mixing = [type(part) for part, _ in traced.trace.parts if not _is_pointwise(part)]
    attends_once = mixing == [DecoderBlock, type(block.attention)]
    return attends_once and kernels.is_ours(block.attention.kernel)


def _is_pointwise(part: nn.Module) -> bool:
    if type(part) in (nn.LayerNorm, nn.RMSNorm):
        return part.reduction_axes == part.feature_axes == -1
    of_experts = (Experts, ExpertLinear, Router)  # Once they have no capacity.
    return type(part) in (FeedForward, Linear, OffsetRMSNorm, RowDropout, *of_experts)


@dataclasses.dataclass(eq=False)
class _Caching:
    """`kernel`, for the positions from `start` on. It adds their keys and values to `cache`."""

    kernel: Kernel
    cache: Cache | None  # None at the start of the row.
    start: jax.Array
    length: int

    def __call__(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        segment_ids: jax.Array,
        window: int | None,
        soft_cap: float | None = None,
    ) -> jax.Array:
        if self.cache is None:
            padding = (0, 0), (0, self.length - k.shape[1]), (0, 0), (0, 0)
            self.cache = jnp.pad(k, padding), jnp.pad(v, padding)
            return kernels.with_cap(self.kernel, soft_cap)(q, k, v, segment_ids, window)
        add = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=self.start, axis=1)
        self.cache = add(self.cache[0], k), add(self.cache[1], v)
        return blockwise.attend_from(self.start, q, *self.cache, window, soft_cap)
