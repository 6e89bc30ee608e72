"""Blocks and optimizers as a user would write them, for `--gin_import`."""

from os import system  # noqa: F401  (A gin file must not be able to reach it.)

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
import optax

from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.dropout import RowDropout
from paxlite.layers.experts.tile_loop import TileLoop


class Mixer(nn.Module):
    """No annotations, no checkpoint names, and only one of the keywords."""

    width: int = 8
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, deterministic=True):
        hidden = nn.Dropout(self.rate)(nn.tanh(nn.Dense(self.width)(x)), deterministic)
        return x + nn.Dense(x.shape[-1])(hidden)


@gin.configurable
class Decorated(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(x.shape[-1])(nn.Dense(self.width, name="up")(x))


class RunningMean(nn.Module):
    """It looks back without attention."""

    def __call__(self, x):
        return x.cumsum(axis=1) / jnp.arange(1, x.shape[1] + 1)[:, None]


class ByDepth(nn.Module):
    @nn.compact
    def __call__(self, x, layer):
        self.sow("losses", "size", jnp.square(x).mean(axis=-1))
        return x + nn.Dense(x.shape[-1])(RunningMean()(x)) / (1 + layer)


class NotFinite(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1])(x) * jnp.nan


class Broken(nn.Module):
    def __call__(self, x):
        return x.no_such_attribute


@gin.configurable
def sign_descent(learning_rate, scale=1.0):
    return optax.chain(optax.scale_by_sign(), optax.scale(-learning_rate * scale))


def injected_sgd(learning_rate):
    return optax.inject_hyperparams(optax.sgd)(learning_rate=learning_rate)


class BuildsItsOwn(nn.Module):
    given: nn.Module

    @nn.compact
    def __call__(self, x):
        return Decorated(name="own")(self.given(x))


class AlwaysDrops(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.1, deterministic=False)(nn.Dense(x.shape[-1])(x))


def last_first(layout, microbatches):
    """GPipe, with the backward passes in reverse, and the first stage's Ws at the very end."""
    schedule = []
    for stage in range(layout.num_stages):
        (chunk,) = layout.chunks_on(stage)
        orders = {"F": range(microbatches), "B": range(microbatches)[::-1]}
        orders |= {"W": range(microbatches)} if stage == 0 else {}
        schedule.append([(kind, chunk, m) for kind, order in orders.items() for m in order])
    return schedule


def no_backward(layout, microbatches):
    return [[("F", stage, 0)] for stage in range(layout.num_stages)]


def ignores_segments(q, k, v, segment_ids, window):
    return BlockwiseAttention(4)(q, k, v, jnp.ones_like(segment_ids), window)


def plain_kernel(q, k, v, segment_ids, window):
    same = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=True)


class ForgetsAnExpert(TileLoop):
    def weight_gradient(self, x, dy, sizes):
        return super().weight_gradient(x, dy, sizes).at[-1].set(0)


class RowMixer(nn.Module):
    """As `Mixer`, with dropout that does not depend on the layout."""

    @nn.compact
    def __call__(self, x, rows, deterministic=True):
        hidden = RowDropout(0.1)(nn.tanh(nn.Dense(8)(x)), rows, deterministic)
        return x + nn.Dense(x.shape[-1], use_bias=False)(hidden)


class Sower(nn.Module):
    """It goes by its place in the model, and sows for each position, for each row and once."""

    @nn.compact
    def __call__(self, x, layer, rows):
        hidden = nn.tanh(nn.Dense(8, name="up")(x))
        gate = self.param("gate", nn.initializers.ones, ())
        self.sow("losses", "size", jnp.square(hidden).mean(axis=-1))
        self.sow("losses", "gate", 0.1 * gate**2)
        self.sow("metrics", "mean", hidden.mean(axis=-1))
        self.sow("metrics", "row", rows[:, None])
        self.sow("metrics", "layer", layer)
        return x + gate * nn.Dense(x.shape[-1], name="down")(hidden) / (1 + layer)


class Sows(nn.Module):
    collection: str = "losses"
    label: str = "a"
    shape: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, x):
        self.sow(self.collection, self.label, jnp.ones(self.shape))
        return nn.Dense(x.shape[-1])(x)


class Stating(nn.Module):
    product_weights: object = ()
    used_share: object = 1
    table: object = None

    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1])(x) * self.param("count", nn.initializers.ones, x.shape[-1:])


class MarksAString(Stating):
    not_the_model = "table"


def ones(size=3):
    return jnp.ones(size)


def kernel_of(dense):
    return f"Dense_{dense}/kernel"


def flat_adam(learning_rate):
    return optax.flatten(optax.adam(learning_rate))


class Annotated(nn.Module):
    names: tuple[str, ...]

    @nn.compact
    def __call__(self, x):
        init = nn.with_logical_partitioning(nn.initializers.normal(), self.names)
        return x @ self.param("mixing", init, (x.shape[-1], x.shape[-1]))
