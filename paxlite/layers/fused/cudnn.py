"""Attention on any NVIDIA GPU from Ampere on, by cuDNN.

cuDNN tells documents apart only by a mask of queries by keys. So that memory stays linear in the
length, a long row's queries go in bands, and each band's mask is made just before its call, in the
backward pass too. In shapes, `t` counts a band's queries and `s` the keys that they can reach.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractDevice

from paxlite.errors import Count
from paxlite.hardware import accelerators
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.fused import stand_in
from paxlite.layers.fused.kernel import FusedKernel, Kernel, Problem, first_keys
from paxlite.policy import CONTEXT_STATISTICS
from paxlite.trees import Tree, TreeFunction

Arrays = tuple[jax.Array, ...]
Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None], jax.Array]


@dataclasses.dataclass(frozen=True)
class CudnnAttention(FusedKernel):
    """NVIDIA's fused kernel.

    Attributes:
        packed: whether a row can hold several documents. If not, it needs no mask: causality
            hides its padding.
        band_size: the most queries in one call with a mask, which takes 2 bytes a query and key.
    """

    packed: bool = True
    fallback: Kernel = BlockwiseAttention()
    band_size: Count = 8192

    name = "cudnn"

    def obstacle(self, problem: Problem, device: AbstractDevice) -> str | None:
        generation = accelerators.cuda_generation(device) or 0
        widest = 256 if generation >= 9 else 128
        if generation < 8:
            return "needs an NVIDIA GPU from Ampere on"
        if problem.soft_cap is not None:
            return "needs Attention.soft_cap to be None"
        if problem.dtype != jnp.bfloat16:
            return "needs FPROP_DTYPE 'bfloat16'"
        if problem.width % 8 or problem.width > widest:
            return f"needs DIMS_PER_HEAD, {problem.width}, to be a multiple of 8 up to {widest}"
        if self.packed and (problem.length % 2 or self.band_size % 2):
            return f"needs MAX_SEQ_LEN, {problem.length}, and its bands to be even"
        return None

    def on_one_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, problem: Problem
    ) -> jax.Array:
        bands = self._bands(problem.length, problem.window)
        return _attend(bands, q, k, v, first_keys(segment_ids, problem.window))

    def _bands(self, length: int, window: int | None) -> tuple["_Band", ...]:
        if not self.packed:
            return (_Band(0, length, 0, is_masked=False, call=_call(True, window)),)
        bands = []
        for start in range(0, length, self.band_size):
            reach = max(0, start - window + 1) if window else 0
            first_key = reach - reach % self.band_size
            # cuDNN's own causal mask, which spares it half the work, fits only a square.
            call = _call(is_causal=first_key == start, window=None)
            bands.append(_Band(start, min(start + self.band_size, length), first_key, True, call))
        return tuple(bands)


def _call(is_causal: bool, window: int | None) -> Attend:
    def by_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> jax.Array:
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=mask,
            is_causal=is_causal,
            local_window_size=(window - 1, 0) if window else None,
            implementation="cudnn",
        )

    def by_stand_in(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> jax.Array:
        return stand_in.attend(q, k, v, None if mask is None else mask.astype(q.dtype))

    return by_stand_in if stand_in.is_in_use() else by_cudnn


class _Band(NamedTuple):
    start: int
    stop: int
    first_key: int
    is_masked: bool
    call: Attend

    @property
    def queries(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def keys(self) -> slice:
        return slice(self.first_key, self.stop)

    def vjp(
        self, q: jax.Array, k: jax.Array, v: jax.Array, first_BT: jax.Array, after: Tree
    ) -> tuple[jax.Array, "_Pullback"]:
        """Its context, and its pullback. Its mask is made no sooner than the arrays `after`.

        Without that tie, every band's mask could be made at once, or lifted out of a scan.
        """
        mask_B1ts = None
        if self.is_masked:
            reach = first_BT[:, None, self.queries, None], jnp.arange(self.start, self.stop)
            (first_B1t1, last_t), _ = jax.lax.optimization_barrier((reach, after))
            key_s = jnp.arange(self.first_key, self.stop)
            mask_B1ts = (first_B1t1 <= key_s) & (key_s <= last_t[:, None])
        own = q[:, self.queries], k[:, self.keys], v[:, self.keys]
        context, pullback = jax.vjp(lambda q, k, v: self.call(q, k, v, mask_B1ts), *own)
        return context, _Pullback(pullback, own)


class _Pullback(NamedTuple):
    """JAX has no public way to cuDNN's backward pass, but a pullback is a tree of its operands."""

    function: TreeFunction
    qkv: Arrays

    def statistics(self) -> jax.Array:
        (log_total_BNt,) = (x for x in jax.tree.leaves(self.function) if x.dtype == jnp.float32)
        return log_total_BNt

    def given(self, context: jax.Array, statistics: jax.Array) -> Callable[[jax.Array], Arrays]:
        """It, with the results of an earlier forward call. XLA then drops its own as unused."""

        def swap(x: jax.Array) -> jax.Array:
            if x.dtype == jnp.float32:
                return statistics
            is_input = any(x is operand for operand in self.qkv)
            return context if x.shape == context.shape and not is_input else x

        return jax.tree.map(swap, self.function)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    bands: tuple[_Band, ...], q: jax.Array, k: jax.Array, v: jax.Array, first_BT: jax.Array
) -> jax.Array:
    return _forward(bands, q, k, v, first_BT)[0]


def _forward(bands: tuple[_Band, ...], *inputs: jax.Array) -> tuple[jax.Array, Arrays]:
    @_folding_vmaps
    def every_band(q: jax.Array, k: jax.Array, v: jax.Array, first_BT: jax.Array) -> Arrays:
        contexts, statistics, latest = [], [], q
        for band in bands:
            latest, pullback = band.vjp(q, k, v, first_BT, after=latest)
            contexts.append(latest)
            statistics.append(pullback.statistics())
        return jnp.concatenate(contexts, axis=1), jnp.concatenate(statistics, axis=2)

    context_BTNH, log_total_BNT = every_band(*inputs)
    context_BTNH = checkpoint_name(context_BTNH, "context")
    return context_BTNH, (*inputs, context_BTNH, checkpoint_name(log_total_BNT, CONTEXT_STATISTICS))


def _backward(bands: tuple[_Band, ...], residuals: Arrays, d_context: jax.Array) -> Tree:
    @_folding_vmaps
    def every_band(*arrays: jax.Array) -> Arrays:
        q, k, v, first_BT, context_BTNH, log_total_BNT, d_context_BTNH = arrays
        dqs, dk, dv = [], jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
        latest: Tree = d_context_BTNH
        for band in bands:
            _, pullback = band.vjp(q, k, v, first_BT, after=latest)
            saved = context_BTNH[:, band.queries], log_total_BNT[:, :, band.queries]
            dq, more_dk, more_dv = pullback.given(*saved)(d_context_BTNH[:, band.queries])
            dqs.append(dq)
            latest = dk, dv = dk.at[:, band.keys].add(more_dk), dv.at[:, band.keys].add(more_dv)
        return jnp.concatenate(dqs, axis=1), dk.astype(k.dtype), dv.astype(v.dtype)

    return *every_band(*residuals, d_context), None


_attend.defvjp(_forward, _backward)


def _folding_vmaps(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """`function` of arrays that lead with the rows. Under `vmap` it is given more rows.

    cuDNN's own rule for `vmap` takes a mask to have every head.
    """
    folding = jax.custom_batching.custom_vmap(function)

    @folding.def_vmap
    def rule(size: int, are_mapped: list[bool], *arrays: jax.Array) -> Tree:
        rows = []
        for x, is_mapped in zip(arrays, are_mapped, strict=True):
            x = x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
            rows.append(x.reshape(-1, *x.shape[2:]))
        results = tuple(y.reshape(size, -1, *y.shape[1:]) for y in folding(*rows))
        return results, (True,) * len(results)

    return folding
