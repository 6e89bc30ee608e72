"""The two ways to tell a model where a token is."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from paxlite.errors import Positive, Size
from paxlite.hardware.sharding import constrain
from paxlite.layers.linear import matrix_init


class LearnedPositions(nn.Module):
    """Adds a learned vector for each position to the embedded tokens, as GPT does."""

    max_length: Size
    init_std: Positive = 0.02

    @nn.compact
    def __call__(self, x_BTD: jax.Array, positions_BT: jax.Array) -> jax.Array:
        shape = (self.max_length, x_BTD.shape[-1])
        table = self.param("table", matrix_init(self.init_std, "vocab", "width"), shape)
        return x_BTD + constrain(table, None, None)[positions_BT]


@dataclasses.dataclass(frozen=True)
class RotaryScaling:
    """Llama 3's stretch to a longer context, by how often a pair turns in the original one.

    Below `low_turns` it is slowed by `factor`, above `high_turns` it is left, and between, blended.
    """

    factor: Positive = 8.0
    low_turns: Positive = 1.0
    high_turns: Positive = 4.0
    original_length: Size = 8192

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_length / (2 * np.pi)
        return frequencies * np.interp(
            turns, [self.low_turns, self.high_turns], [1 / self.factor, 1]
        )


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns queries and keys by an angle that grows with the position, as Llama does.

    Dimension i of a head is paired with dimension i + H/2.
    """

    base: Positive = 10_000.0
    scaling: RotaryScaling | None = None

    def __call__(self, x_BTNH: jax.Array, positions_BT: jax.Array) -> jax.Array:
        half = x_BTNH.shape[-1] // 2
        frequencies = self.base ** (-np.arange(half) / half)
        frequencies = self.scaling(frequencies) if self.scaling else frequencies
        angles = positions_BT[:, :, None, None] * frequencies.astype(np.float32)
        sin, cos = jnp.sin(angles), jnp.cos(angles)
        first, second = jnp.split(x_BTNH.astype(jnp.float32), 2, axis=-1)
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return turned.astype(x_BTNH.dtype)
