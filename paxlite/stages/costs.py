"""What a layer computes for one token, in FLOPs."""

import dataclasses
import functools
from collections.abc import Callable, Container
from typing import NamedTuple

import flax.linen as nn
import jax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from paxlite import jaxprs, trees
from paxlite.layers import Repeat, stack
from paxlite.layers.contract import is_loss, sown_arrays
from paxlite.layers.traced import TracedBlock
from paxlite.policy import Policy
from paxlite.stages.actions import Work
from paxlite.trees import Tree, Weights


class Flops(NamedTuple):
    """By the speed that they run at."""

    products: float  # With weights, but for the experts'.
    attention: float = 0  # Between activations, row by row and head by head.
    grouped: float = 0  # The experts'.

    @classmethod
    def of(cls, in_all: float, attention: float, grouped: float) -> "Flops":
        return cls(in_all - attention - grouped, attention, grouped)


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
        return self._flops_in(self.block.matrices)

    @functools.cached_property
    def experts_flops(self) -> float:
        """The part of those that is with the experts that a token has chosen."""
        return self._flops_in(self.block.stacked)

    @functools.cached_property
    def weight_flops(self) -> float:
        """For the gradients of the matrices that are trained."""
        return self._flops_in(self.trained)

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
        given = (w.size / w.shape[-2] * share for w, share in self.block.matrices.values())
        return sum(given) or self.block.width

    def passes(self, policy: Policy) -> Work:
        """What is really computed under a policy, in F, in B and in W."""
        forward, backward = _traced(self, policy).every
        weights = min(self.weight_flops, backward)
        return Work(max(1, forward), backward - weights, weights)

    def by_speed(self, policy: Policy) -> tuple[Flops, Flops, Flops]:
        """The same three, each in its parts."""
        traced = _traced(self, policy)
        attention = Work(*traced.batched, 0) if self.block.attention else Work(0, 0, 0)
        forward, backward = traced.grouped
        weights = min(self._flops_in(self.trained & self.block.stacked.keys()), backward)
        grouped = Work(forward, backward - weights, weights)
        F, B, W = map(Flops.of, self.passes(policy), attention, grouped)
        return F, B, W

    def _flops_in(self, names: Container[str]) -> float:
        """Of one product with each of these weights that is a matrix."""
        used = (used for name, used in self.block.matrices.items() if name in names)
        return sum(2 * matrix.size * share for matrix, share in used)


class _Products(NamedTuple):
    """The FLOPs of each kind, forward and backward."""

    every: tuple[float, float]
    batched: tuple[float, float]
    grouped: tuple[float, float]


@functools.lru_cache(maxsize=256)
def _traced(costs: Costs, policy: Policy) -> _Products:
    block = costs.block

    def both_passes(weights: Weights) -> Tree:
        x, call = block.blank(jax.random.key(0))

        def layer(trained: Weights, x: jax.Array) -> Tree:
            own = trees.replaced(weights, trees.by_name(trained))
            y, sown = stack.run(Repeat(block.module, 1, policy, scan=False), [own], x, call)
            return y, [array for name, array in sown_arrays(sown) if is_loss(name)]

        results, pullback = jax.vjp(layer, trees.selected(weights, costs.trained), x)
        return results[0], pullback(results) if costs.has_backward else None

    traced = jax.make_jaxpr(both_passes)(nn.meta.unbox(block.shapes)).jaxpr
    first, _ = dce_jaxpr(traced, [i == 0 for i in range(len(traced.outvars))])

    def flops(counts: Callable[[JaxprEqn], bool]) -> tuple[float, float]:
        forward, both = (jaxprs.product_flops(j, counts) / block.length for j in (first, traced))
        return forward, (both - forward) * costs.has_backward

    grouped = flops(jaxprs.is_grouped)
    # A capacity below 1 leaves fewer rows than choices. Those that it drops count, as in MFU.
    scale = costs.experts_flops / grouped[0] if grouped[0] else 1
    routed = grouped[0] * scale, grouped[1] * scale
    plain = flops(lambda eqn: jaxprs.is_product(eqn) and not jaxprs.is_grouped(eqn))
    every = plain[0] + routed[0], plain[1] + routed[1]
    return _Products(every, flops(jaxprs.is_batched), routed)
