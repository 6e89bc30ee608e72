"""How long a device computes for: by what `doctor` has measured, or else by the table."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp

from paxlite.layers.language_model import LanguageModel
from paxlite.planner.machine import Machine
from paxlite.planner.measurements import Sample
from paxlite.policy import Policy
from paxlite.stages.actions import Work
from paxlite.stages.costs import Costs
from paxlite.stages.layout import Layout
from paxlite.stages.trainee import Contents, Trainee

# The share of its peak at which a device is taken to compute. For a GPU and a TPU it is the best
# MFU that Megatron and MaxText publish for a dense model, so no plan promises more than that.
_EFFICIENCY = {"gpu": 0.48, "tpu": 0.65, "neuron": 0.35, "cpu": 0.7}
# A kernel's speed on an accelerator, over that of the products. These are guesses. cuDNN has a mask
# to read, and the blockwise kernel launches a dozen small kernels for each tile.
_ATTENTION = {"splash": 1.0, "mosaic_gpu": 1.0, "cudnn": 0.7}
_UNFUSED = 0.05
# The same for the experts. The tile loop fetches an expert's matrix again for each small tile.
_GROUPED = {"ragged_dot": 1.0, "mosaic_gpu": 1.0}
_TILED = 0.1
# How much faster a projection is in eight bits, with its rounding. It gives a dense model about the
# 28% that torchtitan publishes for float8 on H100.
_EIGHT_BITS = 1.35


class _Flops(NamedTuple):
    """By the speed that they run at."""

    products: float
    attention: float = 0
    grouped: float = 0


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds for one token, if one device did it all. A stage's devices share them out."""

    trainee: Trainee
    machine: Machine

    @property
    def model(self) -> LanguageModel:
        return self.trainee.model

    @functools.cached_property
    def kernel(self) -> str | None:
        """The attention kernel's name. Of several, the slowest one's."""
        names = (choice.name for choice in self.machine.kernels(self.model))
        return min(names, key=lambda name: _ATTENTION.get(name, _UNFUSED), default=None)

    @functools.cached_property
    def experts_kernel(self) -> str | None:
        """The same for the experts."""
        names = (choice.name for choice in self.machine.experts_kernels(self.model))
        return min(names, key=lambda name: _GROUPED.get(name, _TILED), default=None)

    def chunks(self, layout: Layout) -> list[Work]:
        """Each chunk's. The head goes both ways at once, in the last forward."""
        work = [self.layers(self.trainee.contents(c.layers), c.policy) for c in layout.chunks]
        work[-1] = work[-1]._replace(forward=work[-1].forward + self.head)
        return work

    def layers(self, contents: Contents, policy: Policy) -> Work:
        each = ((self._layer(kind.costs, policy), count) for kind, count in contents)
        return Work.total(Work(*(count * seconds for seconds in one)) for one, count in each)

    def _layer(self, costs: Costs, policy: Policy) -> Work:
        passes = costs.passes(policy), (*costs.attention(policy), 0), costs.grouped(policy)
        dtypes = costs.block.product_dtypes
        is_faster = dtypes and dtypes <= set(self.machine.accelerator.eight_bits)
        gain = _EIGHT_BITS if is_faster and not self.machine.measured else 1
        forward, backward, weights = (
            _Flops((every - attention - grouped) / gain, attention, grouped)
            for every, attention, grouped in zip(*passes, strict=True)
        )
        measured, values = self.machine.measured, costs.values
        first, second = (measured.forward, measured.backward) if measured else (None, None)
        return Work(
            self._seconds(forward, values, like=first),
            self._seconds(backward, values * costs.has_backward, like=second),
            self._seconds(weights, 0, like=second),
        )

    @property
    def head(self) -> float:
        like = self.machine.measured.head if self.machine.measured else None
        return self._seconds(_Flops(self.trainee.head_flops), self.model.vocab_size, like)

    def embedding(self, tokens: float) -> float:
        """For a whole microbatch, since its gradient is added to the whole table's."""
        if not ((measured := self.machine.measured) and self.trainee.embedding.trained):
            return 0
        values = (tokens + self.model.vocab_size) * self.model.model_dims
        return self._seconds(_Flops(0), values, like=measured.embedding)

    def _seconds(self, flops: _Flops, values: float, like: Sample | None) -> float:
        """What a measured sample took beyond its products is put down to its other arithmetic."""
        seconds = self._in_products(flops, self.kernel, self.experts_kernel)
        if not (like and (measured := self.machine.measured)):
            return seconds
        its_flops = _Flops(like.product_flops, like.attention_flops, like.grouped_flops)
        explained = self._in_products(its_flops, measured.attention_kernel, measured.experts_kernel)
        if explained > like.seconds:
            return seconds * like.seconds / explained
        return seconds + (like.seconds - explained) * values / like.values

    def _in_products(self, flops: _Flops, kernel: str | None, experts_kernel: str | None) -> float:
        return (
            flops.products / self._product_speed
            + flops.attention / self._attention_speed(kernel)
            + flops.grouped / self._grouped_speed(experts_kernel)
        )

    @property
    def _product_speed(self) -> float:
        if self.machine.measured:
            return self.machine.measured.product_flops
        accelerator = self.machine.accelerator
        is_halved = accelerator.platform == "gpu" and self.model.dtype == jnp.float32  # As TF32.
        return accelerator.peak_flops * _EFFICIENCY[accelerator.platform] / (2 if is_halved else 1)

    def _attention_speed(self, kernel: str | None) -> float:
        measured = self.machine.measured
        if measured and measured.attention_flops and kernel == measured.attention_kernel:
            return measured.attention_flops
        if self.machine.accelerator.platform == "cpu":
            return self._product_speed
        return self._product_speed * _ATTENTION.get(kernel or "", _UNFUSED)

    def _grouped_speed(self, kernel: str | None) -> float:
        if self.machine.accelerator.platform == "cpu":
            return self._product_speed
        return self._product_speed * _GROUPED.get(kernel or "", _TILED)
