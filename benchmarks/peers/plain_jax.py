"""The benchmark's model as one jitted step on the whole batch. `speed.py` starts it."""

import functools
import json
import sys
import time
from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import optax

from paxlite.hardware.host import keep_freed_memory
from paxlite.layers import Rotary

settings = SimpleNamespace(**json.loads(sys.argv[1]))
Dense = functools.partial(nn.Dense, use_bias=False)
Norm = nn.RMSNorm if settings.llama else functools.partial(nn.LayerNorm, use_bias=False)


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, positions = settings.width, np.arange(settings.length)[None]
        table = nn.Embed(settings.vocab, width)
        x = table(tokens) + (0 if settings.llama else nn.Embed(settings.length, width)(positions))
        for _ in range(settings.layers):
            y = Norm()(x)
            q, k, v = (Dense(width)(y).reshape(*tokens.shape, settings.heads, -1) for _ in "qkv")
            if settings.llama:
                q, k = Rotary()(q, positions), Rotary()(k, positions)
            context = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += Dense(width)(context.reshape(x.shape))
            y = Norm()(x)
            up = Dense(settings.hidden)(y)
            x += Dense(width)(
                nn.silu(Dense(settings.hidden)(y)) * up if settings.llama else nn.gelu(up)
            )
        return (Dense(settings.vocab) if settings.llama else table.attend)(Norm()(x))


def main() -> None:
    keep_freed_memory()
    model, rule = Model(), optax.chain(optax.clip_by_global_norm(1), optax.adamw(3e-4))

    def loss(weights: optax.Params, tokens: jax.Array) -> jax.Array:
        logits = model.apply(weights, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        weights: optax.Params, state: optax.OptState, tokens: jax.Array
    ) -> tuple[optax.Params, optax.OptState]:
        changes, state = rule.update(jax.grad(loss)(weights, tokens), state, weights)
        return optax.apply_updates(weights, changes), state

    weights = jax.jit(model.init)(jax.random.key(0), np.zeros((1, settings.length), int))
    state, random = jax.jit(rule.init)(weights), np.random.default_rng(0)
    for _ in range(settings.steps):
        started = time.monotonic()
        tokens = random.integers(settings.vocab, size=(settings.rows, settings.length + 1))
        weights, state = jax.block_until_ready(step(weights, state, tokens))
        with open(f"{settings.folder}/metrics.jsonl", "a") as metrics:
            print(json.dumps({"step_seconds": time.monotonic() - started}), file=metrics)


if __name__ == "__main__":
    main()
