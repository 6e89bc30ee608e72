"""What an attention kernel is, and what the fused ones share."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from paxlite.errors import InputError
from paxlite.hardware import sharding
from paxlite.hardware.mesh import Shape
from paxlite.layers.choosing import AcceleratorKernel, name_of, target
from paxlite.layers.context import shared_kv_heads
from paxlite.policy import CONTEXT_STATISTICS
from paxlite.trees import Tree


class Kernel(Protocol):
    """Each query attends to its own segment's keys up to itself: the last `window`, if given.

    The products of queries and keys are divided by the root of H. A kernel that can then cap them
    also declares the keyword `soft_cap`.

    It names its result "context", and whatever else its backward pass needs `CONTEXT_STATISTICS`.
    """

    def __call__(
        self,
        q_BTNH: jax.Array,
        k_BTKH: jax.Array,
        v_BTKH: jax.Array,
        segment_ids_BT: jax.Array,
        window: int | None,
        /,
    ) -> jax.Array: ...


def with_cap(kernel: Kernel, soft_cap: float | None) -> Kernel:
    """`kernel`, given the cap if there is one. `**kwargs` does not count: it could drop the cap."""
    if soft_cap is None:
        return kernel
    if "soft_cap" not in inspect.signature(kernel).parameters:
        raise InputError(
            f"Attention.soft_cap is {soft_cap:g}, but the attention kernel {name_of(kernel)} has "
            "no parameter soft_cap. Give it one, or bind another ATTENTION_KERNEL, such as "
            "@PlatformAttention().",
            "ATTENTION_KERNEL",
        )
    capped: Callable[..., jax.Array] = kernel
    return functools.partial(capped, soft_cap=soft_cap)


class Problem(NamedTuple):
    """What a kernel is asked to compute for one row."""

    length: int
    heads: int
    kv_heads: int
    width: int
    dtype: np.dtype
    window: int | None
    soft_cap: float | None = None

    @classmethod
    def of(
        cls, q_BTNH: jax.Array, k_BTKH: jax.Array, window: int | None, soft_cap: float | None
    ) -> "Problem":
        _, length, heads, width = q_BTNH.shape
        return cls(length, heads, k_BTKH.shape[2], width, q_BTNH.dtype, window, soft_cap)

    def on(self, mesh: Shape) -> "Problem":
        """With the key/value heads that a kernel is given on that mesh."""
        ways = mesh.model * mesh.context
        return self._replace(kv_heads=shared_kv_heads(self.kv_heads, ways))


class FusedKernel(AcceleratorKernel):
    """Runs on each device's own rows and heads, and leaves what it cannot take to `fallback`."""

    fallback: Kernel

    @abc.abstractmethod
    def on_one_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, problem: Problem
    ) -> jax.Array: ...

    def __call__(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        segment_ids: jax.Array,
        window: int | None,
        soft_cap: float | None = None,
    ) -> jax.Array:
        device, problem = target(), Problem.of(q, k, window, soft_cap)
        if device is None or self.obstacle(problem, device):
            return with_cap(self.fallback, soft_cap)(q, k, v, segment_ids, window)
        mesh = jax.sharding.get_abstract_mesh()
        heads = sharding.partition_spec(k.shape, sharding.BY_HEADS, mesh.shape)
        rows = PartitionSpec(heads[0])
        attend = functools.partial(self.on_one_device, problem=problem)
        return jax.shard_map(
            attend, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False
        )(q, k, v, segment_ids)


def first_keys(segment_ids_BT: jax.Array, window: int | None) -> jax.Array:
    """For each query, the position of the first key that it sees. It sees all from there to itself.

    That says what a mask would, since a document's tokens lie together.
    """
    position_T = jnp.arange(segment_ids_BT.shape[1])
    begins_BT = segment_ids_BT != jnp.roll(segment_ids_BT, 1, axis=1)
    first_BT = jax.lax.cummax(jnp.where(begins_BT, position_T, 0), axis=1)
    return jnp.maximum(first_BT, position_T - window + 1) if window else first_BT


def with_named_residuals(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`attend`, naming all that it keeps but its inputs, so that a policy can spare it a rerun.

    It must be given every array that it uses as an argument, and keep those and its result as
    they are.
    """

    def forward(*args: Tree) -> Tree:
        context, pullback = jax.vjp(attend, *args)
        context, inputs = checkpoint_name(context, "context"), jax.tree.leaves(args)

        def named(x: jax.Array) -> jax.Array:
            if any(x is given for given in inputs) or not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            if (x.shape, x.dtype) == (context.shape, context.dtype):
                return context  # To JAX it is another array, which would be kept as well.
            return checkpoint_name(x, CONTEXT_STATISTICS)

        return context, jax.tree.map(named, pullback)

    wrapped = jax.custom_vjp(lambda *args: attend(*args))
    wrapped.defvjp(forward, lambda pullback, d_context: pullback(d_context))
    return wrapped
