"""Causal attention a tile at a time, so that memory is linear in the length.

The forward pass keeps a running softmax over the tiles that any query can see. The backward pass
recomputes each tile's probabilities from the log-sum-exp. In shapes, `n` counts the blocks of a
row, and `t` and `s` are the query and key positions within a block.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from paxlite.errors import Count
from paxlite.layers.derivatives import Arrays, with_backward
from paxlite.policy import CONTEXT_STATISTICS

_MASKED = -1e30  # Finite, so that a tile that is all masked makes no NaN.
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_traced_once = functools.partial(jax.jit, static_argnums=0)  # For each shape, not each layer.


class _Settings(NamedTuple):
    size: int  # Of a block.
    window: int
    soft_cap: float | None


class Tile(NamedTuple):
    queries: jax.Array  # The index of a block.
    keys: jax.Array
    visible_Bts: jax.Array


@dataclasses.dataclass(frozen=True)
class BlockwiseAttention:
    """The attention kernel that runs on any backend."""

    block_size: Count = 128

    name = "blockwise"

    def __call__(
        self,
        q_BTNH: jax.Array,
        k_BTKH: jax.Array,
        v_BTKH: jax.Array,
        segment_ids_BT: jax.Array,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> jax.Array:
        length = q_BTNH.shape[1]
        size = min(self.block_size, length)

        def pad(x: jax.Array) -> jax.Array:
            # The padding comes last, where causality hides it from every real query.
            return jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))

        settings = _Settings(size, window or length + size, soft_cap)
        attend = with_backward(
            functools.partial(_forward, settings), functools.partial(_backward, settings)
        )
        return attend(*map(pad, (q_BTNH, k_BTKH, v_BTKH, segment_ids_BT)))[:, :length]


def attend_from(
    start: jax.Array,
    q_BtNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKH: jax.Array,
    window: int | None,
    soft_cap: float | None,
) -> jax.Array:
    """What the kernel gives at a few positions from `start` on, in a row of one document.

    It is one tile, of those queries by all the keys.
    """
    count, (_, length, kv_heads, _) = q_BtNH.shape[1], k_BTKH.shape
    q, k, v = (_to_blocks(x, x.shape[1], kv_heads)[0] for x in (q_BtNH, k_BTKH, v_BTKH))
    visible_ts = _in_reach(start + jnp.arange(count), jnp.arange(length), window or length)
    _, total, context = _add_keys(_no_keys(q), q, k, v, visible_ts[None], soft_cap)
    return _from_blocks((context / total)[None], count, q_BtNH)


def _forward(settings: _Settings, *inputs: jax.Array) -> tuple[jax.Array, Arrays]:
    context_BTNH, log_total = _context_and_log_total(settings, *inputs)
    # Both are named here: a policy that kept only the first would still run attention again.
    context_BTNH = checkpoint_name(context_BTNH, "context")
    return context_BTNH, (context_BTNH, checkpoint_name(log_total, CONTEXT_STATISTICS))


@_traced_once
def _context_and_log_total(
    settings: _Settings,
    q_BTNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKH: jax.Array,
    segments_BT: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    size = settings.size
    q, k, v = (_to_blocks(x, size, k_BTKH.shape[2]) for x in (q_BTNH, k_BTKH, v_BTKH))

    def add_tile(running: Arrays, tile: Tile) -> Arrays:
        i, j, visible_Bts = tile
        own = tuple(x[i] for x in running)
        own = _add_keys(own, q[i], k[j], v[j], visible_Bts, settings.soft_cap)
        return tuple(x.at[i].set(block) for x, block in zip(running, own, strict=True))

    peak, total, context = _over_tiles(add_tile, _no_keys(q), segments_BT, settings, after=q)
    return _from_blocks(context / total, size, q_BTNH), (peak + jnp.log(total))[..., 0]


def _no_keys(q: jax.Array) -> Arrays:
    """A running softmax: each query's highest logit, its total weight and its weighted values."""
    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    return zeros + _MASKED, zeros, jnp.zeros(q.shape, jnp.float32)


def _add_keys(
    running: Arrays,
    q_BKtH: jax.Array,
    k_BKsH: jax.Array,
    v_BKsH: jax.Array,
    visible_Bts: jax.Array,
    soft_cap: float | None,
) -> Arrays:
    peak, total, context = running
    logits = _masked(_logits(q_BKtH, k_BKsH, soft_cap), visible_Bts)
    new_peak = jnp.maximum(peak, logits.max(axis=-1, keepdims=True))
    weights, decay = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
    total = decay * total + weights.sum(axis=-1, keepdims=True)
    context = decay * context + _einsum("bkts,bksh->bkth", weights.astype(v_BKsH.dtype), v_BKsH)
    return new_peak, total, context


@_traced_once
def _backward(
    settings: _Settings, residuals: Arrays, d_context_BTNH: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    size = settings.size
    q_BTNH, k_BTKH, v_BTKH, segments_BT, context_BTNH, log_total = residuals
    q, k, v, context, d_context = (
        _to_blocks(x, size, k_BTKH.shape[2])
        for x in (q_BTNH, k_BTKH, v_BTKH, context_BTNH, d_context_BTNH)
    )
    mean_d_weight = (context.astype(jnp.float32) * d_context).sum(axis=-1, keepdims=True)
    # The gradients by k and v are summed transposed, so that no product has to transpose a tile.
    q_mT, d_context_mT = q.mT, d_context.mT

    def add_tile(gradients: Arrays, tile: Tile) -> Arrays:
        (dq, dk, dv), (i, j, visible_Bts) = gradients, tile
        logits = _logits(q[i], k[j], settings.soft_cap)
        weights = jnp.exp(_masked(logits, visible_Bts) - log_total[i][..., None])
        d_weights = _einsum("bkth,bksh->bkts", d_context[i], v[j])
        d_logits = weights * (d_weights - mean_d_weight[i])
        if settings.soft_cap is not None:
            d_logits *= 1 - jnp.square(logits / settings.soft_cap)  # The slope of tanh.
        d_logits = (d_logits * q.shape[-1] ** -0.5).astype(q.dtype)
        return (
            dq.at[i].add(_einsum("bkts,bksh->bkth", d_logits, k[j])),
            dk.at[j].add(_einsum("bkht,bkts->bkhs", q_mT[i], d_logits)),
            dv.at[j].add(_einsum("bkht,bkts->bkhs", d_context_mT[i], weights.astype(v.dtype))),
        )

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k.mT, v.mT))
    dq, dk, dv = _over_tiles(add_tile, zeros, segments_BT, settings, after=d_context)
    return (
        _from_blocks(dq, size, q_BTNH),
        _from_blocks(dk.mT, size, k_BTKH),
        _from_blocks(dv.mT, size, v_BTKH),
        None,
    )


def _over_tiles(
    add_tile: Callable[[Arrays, Tile], Arrays],
    sums: Arrays,
    segments_BT: jax.Array,
    settings: _Settings,
    after: jax.Array,
) -> Arrays:
    """Adds every tile on or below the diagonal that the window reaches, row by row.

    The masks are the same for every layer, so JAX would lift them out of a scan over the layers,
    and keep all of them at once. Counting the tiles from a start that waits for `after`, one of
    this layer's own arrays, leaves nothing in the loop that it can lift.
    """
    size, window, _ = settings
    segments_Bns = segments_BT.reshape(len(segments_BT), -1, size)
    reach = (window + size - 2) // size  # How many earlier blocks a block's first query can see.
    count = sum(1 + min(i, reach) for i in range(segments_Bns.shape[1]))
    offsets = jnp.arange(size)

    def step(carry: tuple[Arrays, Arrays], _: None) -> tuple[tuple[Arrays, Arrays], None]:
        sums, (i, j) = carry
        is_near = _in_reach(i * size + offsets, j * size + offsets, window)
        visible_Bts = is_near & (segments_Bns[:, i, :, None] == segments_Bns[:, j, None, :])
        ends_row = j == i
        following = i + ends_row, jnp.where(ends_row, jnp.maximum(0, i + 1 - reach), j + 1)
        return (add_tile(sums, Tile(i, j, visible_Bts)), following), None

    zero, _ = jax.lax.optimization_barrier((jnp.int32(0), after))
    start: tuple[Arrays, Arrays] = sums, (zero, zero)
    return jax.lax.scan(step, start, length=count)[0][0]


def _in_reach(queries_t: jax.Array, keys_s: jax.Array, window: int) -> jax.Array:
    distance_ts = queries_t[:, None] - keys_s
    return (distance_ts >= 0) & (distance_ts < window)


def _logits(q_BKtH: jax.Array, k_BKsH: jax.Array, soft_cap: float | None) -> jax.Array:
    """One tile's logits. Along `t` lie the queries of all G heads that share these keys."""
    logits = _einsum("bkth,bksh->bkts", q_BKtH, k_BKsH) * q_BKtH.shape[-1] ** -0.5
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


def _masked(logits_BKts: jax.Array, visible_Bts: jax.Array) -> jax.Array:
    groups = logits_BKts.shape[2] // visible_Bts.shape[1]
    # JAX would lift a plain constant out of the loop, as a whole tile that each turn then reads.
    hidden_BKts = jnp.minimum(logits_BKts, _MASKED)
    return jnp.where(jnp.tile(visible_Bts, (1, groups, 1))[:, None], logits_BKts, hidden_BKts)


def _to_blocks(x_BTNH: jax.Array, size: int, kv_heads: int) -> jax.Array:
    """To `[n, B, K, G * size, H]`, which makes each of a tile's products a plain batched one."""
    rows, length, _, width = x_BTNH.shape
    x_BntKGH = x_BTNH.reshape(rows, length // size, size, kv_heads, -1, width)
    return x_BntKGH.transpose(1, 0, 3, 4, 2, 5).reshape(length // size, rows, kv_heads, -1, width)


def _from_blocks(blocks: jax.Array, size: int, like_BTNH: jax.Array) -> jax.Array:
    x_nBKGtH = blocks.reshape(*blocks.shape[:3], -1, size, blocks.shape[-1])
    return x_nBKGtH.transpose(1, 0, 4, 2, 3, 5).reshape(like_BTNH.shape).astype(like_BTNH.dtype)
