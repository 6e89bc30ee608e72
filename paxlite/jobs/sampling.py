"""`paxlite sample`: continues a prompt on one device, a token at a time."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxlite.data.batch import Batch
from paxlite.errors import InputError
from paxlite.huggingface.from_model import unknown_kernels
from paxlite.jobs import weights
from paxlite.jobs.job import Job
from paxlite.layers import Attention, DecoderBlock, stack
from paxlite.layers.contract import ModelCall
from paxlite.layers.embedding import TABLE
from paxlite.layers.language_model import LanguageModel
from paxlite.stages.executor import ByBank
from paxlite.stages.trainee import EMBEDDING, HEAD

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    prompt: str
    max_tokens: int
    temperature: float  # 0 is greedy.
    top_k: int | None


def run(job: Job, options: Options) -> str:
    """The prompt and its continuation, which stops early at the end of a document."""
    model, tokenizer = job.experiment.model, job.tokenizer
    prompt = tokenizer.encode(options.prompt).tolist()
    length = min(len(prompt) + options.max_tokens, getattr(model.positions, "max_length", 2**31))
    if not 0 < len(prompt) < length or max(prompt) >= model.vocab_size:
        raise InputError(
            f"--prompt has {len(prompt)} tokens. Give from 1 to {length - 1}, all below VOCAB_SIZE."
        )
    if length < len(prompt) + options.max_tokens:
        logger.info("The model's %d positions leave room for %d.", length, length - len(prompt))

    decoder, tokens = Decoder(model, weights.newest(job).weights, length), list(prompt)
    random = np.random.default_rng(job.experiment.training.seed)
    while len(tokens) < length:
        token = choose(decoder.logits(tokens)[: tokenizer.vocab_size], options, random)
        if token == tokenizer.end_token:
            break
        tokens.append(token)
    # A tokenizer may not give the prompt back as it was typed.
    return options.prompt + tokenizer.decode(tokens)[len(tokenizer.decode(prompt)) :]


def choose(logits: np.ndarray, options: Options, random: np.random.Generator) -> int:
    best = np.argsort(-logits, kind="stable")[: options.top_k]
    noise = options.temperature * random.gumbel(size=len(best))
    return int(best[np.argmax(logits[best] + noise)])


class Decoder:
    """Gives the next token's logits, for a row that only ever grows, up to `length`.

    A block or a kernel of the user's own has no cache, so it is given the whole row each time.
    """

    def __init__(self, model: LanguageModel, by_unit: ByBank, length: int) -> None:
        self._model, self._weights, self._length, self._seen = model, by_unit, length, 0
        block: Any = model.block
        self._cache = None
        is_stock = type(block) is DecoderBlock and type(block.attention) is Attention
        if is_stock and not list(unknown_kernels(block.attention.kernel)):
            _, kv_heads, width = block.attention.head_shape(model.model_dims)
            self._cache = jnp.zeros((model.num_layers, 2, 1, length, kv_heads, width), model.dtype)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        start, padding = (0, self._length - len(tokens)) if self._cache is None else (self._seen, 0)
        fresh, self._seen = np.pad(tokens[start:], (0, padding))[None], len(tokens)
        last = len(tokens) - 1 - start
        logits, self._cache = self._step(self._weights, self._cache, fresh, start, last)
        return np.asarray(logits)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def _step(self, by_unit: ByBank, cache: Any, tokens_BT: Any, start: Any, last: Any) -> Any:
        model, positions_BT = self._model, start + jnp.arange(tokens_BT.shape[1])[None]
        batch = Batch(tokens_BT, None, None, jnp.ones_like(tokens_BT), positions_BT)

        def layer(x_BTD: jax.Array, own: Any) -> Any:
            block: Any = model.block
            kernel = _CachedAttention(own[1], start)
            if cache is not None:
                block = block.copy(attention=block.attention.copy(kernel=kernel))
            return stack.run(block, own[0], x_BTD, ModelCall.of(batch))[0], kernel.cache

        (layers,) = (w for name, w in by_unit.items() if name not in (EMBEDDING, HEAD))
        x_BTD, cache = jax.lax.scan(layer, model.embed(by_unit[EMBEDDING], batch), (layers, cache))
        head = {TABLE: by_unit[EMBEDDING][TABLE]} | by_unit[HEAD]
        return model.logits(head, x_BTD[:, last][:, None])[0, 0], cache


@dataclasses.dataclass(eq=False)
class _CachedAttention:
    """A kernel for positions from `start` on. It adds their keys and values to `cache`."""

    cache: Any
    start: jax.Array

    def __call__(self, q: Any, k: Any, v: Any, segment_ids: Any, window: int | None) -> jax.Array:
        self.cache = jax.lax.dynamic_update_slice_in_dim(
            self.cache, jnp.stack([k, v]), self.start, 2
        )
        length = self.cache.shape[2]
        distance = self.start + jnp.arange(q.shape[1])[:, None] - jnp.arange(length)
        is_visible = (distance >= 0) & (distance < (window or length))
        return jax.nn.dot_product_attention(q, self.cache[0], self.cache[1], mask=is_visible)
