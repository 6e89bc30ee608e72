"""The learning rate of each step."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from paxlite.errors import Fraction, InputError, NonNegative, Step

Schedule = Callable[[jax.Array], ArrayLike]  # From the number of steps taken to the learning rate.


@dataclasses.dataclass(frozen=True)
class WarmupCosine:
    """Rises in a line to `learning_rate`, falls along a cosine until `decay_steps`, then stays."""

    learning_rate: NonNegative
    warmup_steps: Step
    decay_steps: Step
    min_ratio: Fraction = 0.1

    def __post_init__(self) -> None:
        if self.decay_steps < self.warmup_steps:
            raise InputError(
                f"DECAY_STEPS is {self.decay_steps}, before the end of WARMUP_STEPS, "
                f"{self.warmup_steps}. It is the step at which the decay ends: raise it, or "
                "shorten the warm-up.",
                "DECAY_STEPS",
                "WARMUP_STEPS",
            )

    def __call__(self, steps_taken: ArrayLike) -> jax.Array:
        step = jnp.asarray(steps_taken, jnp.float32) + 1  # So that the first step learns too.
        warmup = jnp.minimum(1, step / max(1, self.warmup_steps))
        decayed = (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps)
        cosine = (1 + jnp.cos(jnp.pi * jnp.clip(decayed, 0, 1))) / 2
        return self.learning_rate * warmup * (self.min_ratio + (1 - self.min_ratio) * cosine)


@dataclasses.dataclass(frozen=True)
class WarmupStableDecay:
    """Rises in a line to `learning_rate`, stays, and after `decay_start` falls in a line.

    No step up to `decay_start` depends on the decay, so that can be settled when a run resumes.

    Attributes:
        decay_start: the last step at the full rate. None: the rate stays.
        decay_steps: the step at which it reaches `min_ratio` of the full rate.
    """

    learning_rate: NonNegative
    warmup_steps: Step
    decay_start: Step | None
    decay_steps: Step
    min_ratio: Fraction = 0.1

    def __post_init__(self) -> None:
        start = self.decay_start
        if start is not None and not self.warmup_steps <= start < self.decay_steps:
            raise InputError(
                f"WARMUP_STEPS is {self.warmup_steps}, DECAY_START is {start} and DECAY_STEPS is "
                f"{self.decay_steps}. The last is the step at which the decay ends. Put them in "
                "that order.",
                "WARMUP_STEPS",
                "DECAY_START",
                "DECAY_STEPS",
            )

    def __call__(self, steps_taken: ArrayLike) -> jax.Array:
        step = jnp.asarray(steps_taken, jnp.int32) + 1  # So that the first step learns too.
        rate = self.learning_rate * jnp.minimum(1, step / max(1, self.warmup_steps))
        if self.decay_start is None:
            return rate
        left = jnp.maximum(0, self.decay_steps - step) / (self.decay_steps - self.decay_start)
        decayed = self.learning_rate * (self.min_ratio + (1 - self.min_ratio) * left)
        return jnp.where(step <= self.decay_start, rate, decayed)
