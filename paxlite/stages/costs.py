"""What a layer computes for one token, in FLOPs."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
from jax.interpreters.partial_eval import dce_jaxpr

from paxlite import jaxprs, trees
from paxlite.layers import Repeat, stack
from paxlite.layers.contract import is_loss, sown_arrays
from paxlite.layers.traced import TracedBlock
from paxlite.policy import Policy
from paxlite.stages.actions import Work


@dataclasses.dataclass(frozen=True)
class Costs:
    """Of a block with these weights trained. With no backward pass, nothing is.

    A part of the block may state what its weights do not show: `mixing_flops(length, width)`, for
    its products between activations, and `used_share`, if a token meets only some of its matrices.
    """

    block: TracedBlock
    trained: frozenset[str]
    has_backward: bool

    @functools.cached_property
    def matrix_flops(self) -> float:
        """Forward, in products with the weights."""
        return sum(2 * matrix.size * share for matrix, share in self._matrices.values())

    @functools.cached_property
    def weight_flops(self) -> float:
        """For the gradients of the matrices that are trained."""
        used = (used for name, used in self._matrices.items() if name in self.trained)
        return sum(2 * matrix.size * share for matrix, share in used)

    @functools.cached_property
    def useful_flops(self) -> float:
        """Forward and backward, as MFU counts them: recomputation is not useful work."""
        parts = (p for p in self.block.trace.parts if hasattr(p.module, "mixing_flops"))
        mixing = sum(p.module.mixing_flops(self.block.length, p.shape[-1]) for p in parts)
        backward = self.matrix_flops + 2 * mixing + self.weight_flops
        return self.matrix_flops + mixing + backward * self.has_backward

    @functools.cached_property
    def values(self) -> float:
        """How many numbers the products give. The layer's other work goes over them."""
        given = (w.size / w.shape[-2] * share for w, share in self._matrices.values())
        return sum(given) or self.block.width

    def passes(self, policy: Policy) -> Work:
        """What is really computed under a policy, in F, in B and in W."""
        forward, backward = _traced(self, policy)[0]
        weights = min(self.weight_flops, backward)
        return Work(max(1, forward), backward - weights, weights)

    def attention(self, policy: Policy) -> tuple[float, float]:
        """The part of F's and of B's that is between activations, row by row and head by head."""
        return _traced(self, policy)[1] if self.block.attention else (0, 0)

    @functools.cached_property
    def _matrices(self) -> dict[str, tuple[jax.ShapeDtypeStruct, float]]:
        """By name, each with the share of it that a token meets."""
        found = {}
        for key_path, weight in jax.tree.leaves_with_path(nn.meta.unbox(self.block.shapes)):
            if weight.ndim >= 2:
                owner = self.block.trace.owner_of(key_path)
                found[trees.name_of(key_path)] = weight, getattr(owner, "used_share", 1)
        return found


@functools.lru_cache(maxsize=256)
def _traced(costs: Costs, policy: Policy) -> list[tuple[float, float]]:
    """Forward and backward: in all products, and in the batched ones."""
    block = costs.block

    def both_passes(weights: stack.Weights) -> Any:
        x, call = block.blank(jax.random.key(0))

        def layer(trained: stack.Weights, x: jax.Array) -> Any:
            own = trees.replaced(weights, trees.by_name(trained))
            y, sown = stack.run(Repeat(block.module, 1, policy, scan=False), [own], x, call)
            return y, [array for name, array in sown_arrays(sown) if is_loss(name)]

        results, pullback = jax.vjp(layer, trees.selected(weights, costs.trained), x)
        return results[0], pullback(results) if costs.has_backward else None

    traced = jax.make_jaxpr(both_passes)(nn.meta.unbox(block.shapes)).jaxpr
    first, _ = dce_jaxpr(traced, [i == 0 for i in range(len(traced.outvars))])
    counts = []
    for batched_only in (False, True):
        forward = jaxprs.product_flops(first, batched_only) / block.length
        both = jaxprs.product_flops(traced, batched_only) / block.length
        counts.append((forward, (both - forward) * costs.has_backward))
    return counts
