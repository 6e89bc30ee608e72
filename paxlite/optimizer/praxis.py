"""The optimizer and the schedule that Pax's gin files ask for, as Praxis 1.4.0 defines them."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from paxlite.errors import Fraction, InputError, NonNegative, Positive, Probability, Step
from paxlite.optimizer.factories import Rate
from paxlite.trees import Weights


def praxis_adam(
    learning_rate: Rate,
    beta1: Probability = 0.9,
    beta2: Probability = 0.999,
    epsilon: NonNegative = 1e-6,
    epsilon_root: NonNegative = 0.0,
    clip_threshold: NonNegative = 1.0,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Adam, with the RMS of each weight's update held to `clip_threshold` (0: no limit).

    The decay comes after that limit, and spares no weight. Praxis stores a norm's scale less one,
    so a scale decays toward one.
    """

    def add_decay(updates: Weights, weights: Weights) -> Weights:
        def decayed(path: KeyPath, update: jax.Array, weight: jax.Array) -> jax.Array:
            is_scale = jax.tree_util.keystr(path[-1:], simple=True) == "scale"
            return update + weight_decay * (weight - 1 if is_scale else weight)

        return jax.tree.map_with_path(decayed, updates, weights)

    return optax.chain(
        optax.scale_by_adam(beta1, beta2, epsilon, epsilon_root),
        optax.clip_by_block_rms(clip_threshold) if clip_threshold else optax.identity(),
        optax.stateless(add_decay),
        optax.scale(-learning_rate),
    )


@dataclasses.dataclass(frozen=True)
class PraxisCosine:
    """Rises in a line from 0 to `learning_rate * max`, stays, then falls along a cosine."""

    learning_rate: NonNegative
    warmup_steps: Step
    decay_start: Step
    decay_end: Step
    min_ratio: Fraction
    max: Positive

    def __post_init__(self) -> None:
        if not self.warmup_steps <= self.decay_start < self.decay_end:
            raise InputError(
                f"warmup_steps (WARMUP_STEPS) is {self.warmup_steps}, PraxisCosine.decay_start is "
                f"{self.decay_start} and decay_end (DECAY_STEPS) is {self.decay_end}. "
                "Put them in that order.",
                "WARMUP_STEPS",
                "DECAY_STEPS",
            )

    def __call__(self, steps_taken: ArrayLike) -> jax.Array:
        step = jnp.asarray(steps_taken, jnp.float32)
        warmup = jnp.minimum(1, step / self.warmup_steps) if self.warmup_steps else 1
        decayed = jnp.clip((step - self.decay_start) / (self.decay_end - self.decay_start), 0, 1)
        ratio = self.min_ratio + (1 - self.min_ratio) * (1 + jnp.cos(jnp.pi * decayed)) / 2
        return self.learning_rate * self.max * warmup * ratio
