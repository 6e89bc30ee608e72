"""Attention on a TPU, by JAX's splash kernel."""

import dataclasses
from typing import Any

import jax
from jax.sharding import AbstractDevice

from paxlite.errors import Count
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.choosing import target
from paxlite.layers.fused.kernel import FusedKernel, Kernel, Problem, with_named_residuals

_LANES = 128  # A TPU's vectors are this wide, and splash's blocks must be a multiple of it.
_COMPUTE_BLOCK = 512  # The most keys whose logits it holds at once, in the chip's vector memory.


@dataclasses.dataclass(frozen=True)
class SplashAttention(FusedKernel):
    """On another platform than a TPU it is interpreted, which is slow.

    Attributes:
        block_size: the most queries, and keys, that it fetches at a time.
        fused_backward: one backward kernel in place of two. It is faster, but holds a copy of the
            queries' gradient for each block of keys, so its memory is quadratic in the length.
    """

    block_size: Count = 512
    fallback: Kernel = BlockwiseAttention()
    fused_backward: bool = False

    name = "splash"

    def obstacle(self, problem: Problem, device: AbstractDevice) -> str | None:
        if problem.length % _LANES or self.block_size < _LANES:
            return f"needs MAX_SEQ_LEN, {problem.length}, and its blocks in multiples of {_LANES}"
        return None

    def on_one_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, problem: Problem
    ) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash  # It takes a second.

        (_, T, N, H), window = q.shape, problem.window
        mask = splash.LocalMask((T, T), (window - 1, 0), 0) if window else splash.CausalMask((T, T))
        device = target()
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * N),
            block_sizes=splash.BlockSizes(**self._blocks(T)),
            attn_logits_soft_cap=problem.soft_cap,
            interpret=device is None or device.platform != "tpu",
        )
        q, k, v = (x.swapaxes(1, 2) for x in (q * H**-0.5, k, v))
        segments = splash.SegmentIds(segment_ids, segment_ids)
        attend = with_named_residuals(lambda kernel, *rows: jax.vmap(kernel)(*rows))
        return attend(kernel, q, k, v, segments).swapaxes(1, 2)

    def _blocks(self, length: int) -> dict[str, Any]:
        fetched = _largest_block(length, self.block_size)
        computed = _largest_block(fetched, _COMPUTE_BLOCK)
        sizes = dict.fromkeys(["block_q", "block_kv", "block_q_dkv", "block_kv_dkv"], fetched)
        sizes |= dict.fromkeys(["block_kv_compute", "block_kv_dkv_compute"], computed)
        if self.fused_backward:
            return sizes | {"use_fused_bwd_kernel": True}
        return sizes | {"block_q_dq": fetched, "block_kv_dq": fetched}


def _largest_block(length: int, limit: int) -> int:
    return max(size for size in range(_LANES, limit + 1, _LANES) if length % size == 0)
