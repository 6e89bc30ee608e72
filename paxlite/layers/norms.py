"""The norms that Flax lacks."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from paxlite.errors import NonNegative


class OffsetRMSNorm(nn.Module):
    """Gemma's RMSNorm: it multiplies by `1 + scale`, in float32, and `scale` starts at zero."""

    epsilon: NonNegative = 1e-6

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        wide = x.astype(jnp.float32)
        mean_square = jnp.square(wide).mean(axis=-1, keepdims=True)
        return (wide * jax.lax.rsqrt(mean_square + self.epsilon) * (1 + scale)).astype(x.dtype)
