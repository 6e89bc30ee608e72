"""The two ways to tell a model where a token is."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from paxlite.errors import InputError, NonNegative, Positive, Size
from paxlite.hardware.sharding import constrain
from paxlite.layers.linear import matrix_init


class LearnedPositions(nn.Module):
    """Adds a learned vector for each position to the embedded tokens, as GPT does."""

    max_length: Size
    init_std: Positive = 0.02

    not_the_model = ("init_std",)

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

    amplitude = 1.0

    def __call__(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        turns = frequencies * self.original_length / (2 * np.pi)
        return frequencies * np.interp(
            turns, [self.low_turns, self.high_turns], [1 / self.factor, 1]
        )


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Slows every pair by `factor`, as if the positions lay that much closer together."""

    factor: Positive

    amplitude = 1.0

    def __call__(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        return frequencies / self.factor


@dataclasses.dataclass(frozen=True)
class YarnScaling:
    """YaRN's stretch, which also lengthens queries and keys to keep attention as sharp.

    A pair that turns more than `beta_fast` times in the original context is left, one that turns
    fewer than `beta_slow` times is slowed by `factor`, and those between are blended by index.

    Attributes:
        attention_factor: what queries and keys are each multiplied by. None: `1 + ln(factor) / 10`.
        mscale, mscale_all_dim: given both, and no `attention_factor`, it is the ratio of two such
            terms, in which they weigh the logarithm above and below.
        truncate: widen the blend to whole pairs.
    """

    factor: Positive
    original_length: Size
    attention_factor: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)

    def sharpening(self, weight: float) -> float:
        return 1 + weight * (max(0.0, math.log(self.factor)) / 10)

    def __call__(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        pairs = len(frequencies)

        def pair_that_turns(times: float) -> float:
            return pairs * math.log(self.original_length / (2 * math.pi * times), base)

        first, last = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        # The published models were trained with these bounds, though the last pair is `pairs - 1`.
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return frequencies * (1 - slowed + slowed / self.factor)


# Each gives the pairs' new frequencies, and has an `amplitude` that the turned vectors are given.
Scaling = RotaryScaling | LinearScaling | YarnScaling


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns queries and keys by an angle that grows with the position, as Llama does.

    Dimension i of a head is paired with dimension i + H/2.
    """

    base: Positive = 10_000.0
    scaling: Scaling | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scaling, YarnScaling) and self.base <= 1:
            raise InputError(
                f"Rotary.base is {self.base}, but YarnScaling needs each pair to turn more slowly "
                "than the one before. Give a base above 1."
            )

    def __call__(self, x_BTNH: jax.Array, positions_BT: jax.Array) -> jax.Array:
        half = x_BTNH.shape[-1] // 2
        frequencies = self.base ** (-np.arange(half) / half)
        if self.scaling:
            frequencies = self.scaling(frequencies, self.base)
        angles = positions_BT[:, :, None, None] * frequencies.astype(np.float32)
        sin, cos = jnp.sin(angles), jnp.cos(angles)
        if self.scaling:
            sin, cos = sin * self.scaling.amplitude, cos * self.scaling.amplitude
        first, second = jnp.split(x_BTNH.astype(jnp.float32), 2, axis=-1)
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return turned.astype(x_BTNH.dtype)
