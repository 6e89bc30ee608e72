"""The learning rate of each step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from paxlite.errors import Fraction, InputError, NonNegative, Step

Schedule = Callable[[Any], Any]  # From the number of steps taken to the learning rate.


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

    def __call__(self, steps_taken: Any) -> jax.Array:
        step = jnp.asarray(steps_taken, jnp.float32) + 1  # So that the first step learns too.
        warmup = jnp.minimum(1, step / max(1, self.warmup_steps))
        decayed = (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps)
        cosine = (1 + jnp.cos(jnp.pi * jnp.clip(decayed, 0, 1))) / 2
        return self.learning_rate * warmup * (self.min_ratio + (1 - self.min_ratio) * cosine)
