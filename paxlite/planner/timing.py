"""How long a device computes for: by what `doctor` has measured, or else by the table."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from paxlite.hardware.sharding import FSDP_AXES
from paxlite.layers.language_model import LanguageModel
from paxlite.planner.footprints import Footprint
from paxlite.planner.machine import Machine
from paxlite.planner.measurements import Sample
from paxlite.policy import Policy
from paxlite.stages.actions import Work
from paxlite.stages.costs import Costs, Flops
from paxlite.stages.layout import Layout
from paxlite.stages.trainee import Contents, Trainee

# The share of its peak at which a device is taken to compute. For a GPU and a TPU it is the best
# MFU that Megatron and MaxText publish for a dense model, and only eight bits can beat it.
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
_DISPATCH_SECONDS = 3e-4  # No call takes less than the host does to start it.


class Losses(NamedTuple):
    """The seconds of a step, on the stages' mean, that go on anything but needed arithmetic."""

    recomputation: float
    exchanges: float  # Of activations, over `model`, `context` and `expert`.
    waits: float  # For weights, for the host's link, and for calls to start.
    idle: float
    update: float  # With the sum over the replicas.

    @classmethod
    def of(
        cls,
        needed: float,
        arithmetic: float,
        exchanges: float,
        busy: float,
        actions: float,
        update: float,
    ) -> "Losses":
        """`actions` is the time from the first to the last, for `busy` of which a stage works."""
        waits = busy - arithmetic - exchanges
        return cls(arithmetic - needed, exchanges, waits, actions - busy, update)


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
        return [*work[:-1], self.with_head(work[-1])]

    def with_head(self, work: Work) -> Work:
        return work._replace(forward=work.forward + self.head)

    def actions(self, for_a_token: Work, tokens: float, chunk: Footprint, calls: int) -> Work:
        """A chunk's seconds, where a device's share of a microbatch is `tokens`.

        FSDP's gathers overlap with the products, but for those of each call's first layer, which
        a measured layer's time has already. Other traffic cannot overlap.
        """
        machine, weights, seconds = self.machine, chunk.working_weights or chunk.weights, []
        is_measured = any(map(machine.was_measured, FSDP_AXES))
        exposed = 0 if is_measured else calls / max(calls, chunk.layers)
        for token_seconds, traffic in zip(for_a_token, chunk.traffic, strict=True):
            busy = token_seconds * tokens + machine.waiting_seconds(traffic)
            gathered = traffic.over_data + traffic.over_batch
            fetching = max(weights, gathered) / machine.accelerator.memory_speed
            gathering = machine.fsdp_seconds(traffic)
            longest = max(busy + exposed * gathering, fetching, gathering)
            seconds.append(longest + calls * _DISPATCH_SECONDS)
        # A chunk may be empty, or frozen.
        runs = bool(chunk.weights), bool(for_a_token.backward), bool(for_a_token.weights)
        return Work(*(each * does for each, does in zip(seconds, runs, strict=True)))

    def update(self, stage: Footprint) -> float:
        machine, state = self.machine, stage.weights + stage.gradients + stage.optimizer
        summing = machine.gather_seconds(stage.gradients, "replica")
        if machine.measured:  # Its figure covers any offload, and the sum over its own replicas.
            unmeasured = 0 if machine.was_measured("replica") else 2 * summing
            return (state + stage.host_optimizer) / machine.measured.update_bytes + unmeasured
        offload = stage.host_optimizer / machine.accelerator.host_speed
        return 2 * (state / machine.accelerator.memory_speed + offload + summing)

    def layers(self, contents: Contents, policy: Policy) -> Work:
        return Work.total(self._of_layer(kind.costs, policy).times(n) for kind, n in contents)

    @functools.cached_property
    def _of_layer(self) -> Callable[[Costs, Policy], Work]:
        return functools.cache(self._layer)

    def _layer(self, costs: Costs, policy: Policy) -> Work:
        dtypes = costs.block.product_dtypes
        is_faster = dtypes and dtypes <= set(self.machine.accelerator.eight_bits)
        gain = _EIGHT_BITS if is_faster and not self.machine.measured else 1
        forward, backward, weights = (
            flops._replace(products=flops.products / gain) for flops in costs.by_speed(policy)
        )
        measured, values = self.machine.measured, costs.values
        first, second = (measured.forward, measured.backward) if measured else (None, None)
        return Work(
            self._seconds(forward, values, like=first),
            self._seconds(backward, values * costs.has_backward, like=second),
            self._seconds(weights, 0, like=second),
        )

    @functools.cached_property
    def head(self) -> float:
        like = self.machine.measured.head if self.machine.measured else None
        return self._seconds(Flops(self.trainee.head_flops), self.model.vocab_size, like)

    def embedding(self, tokens: float) -> float:
        """For a whole microbatch, since its gradient is added to the whole table's."""
        if not ((measured := self.machine.measured) and self.trainee.embedding.trained):
            return 0
        values = (tokens + self.model.vocab_size) * self.model.model_dims
        return self._seconds(Flops(0), values, like=measured.embedding)

    def _seconds(self, flops: Flops, values: float, like: Sample | None) -> float:
        """What a measured sample took beyond its products is put down to its other arithmetic."""
        seconds = self._in_products(flops, self.kernel, self.experts_kernel)
        if not (like and (measured := self.machine.measured)):
            return seconds
        its_flops = Flops(like.product_flops, like.attention_flops, like.grouped_flops)
        explained = self._in_products(its_flops, measured.attention_kernel, measured.experts_kernel)
        if explained > like.seconds:
            return seconds * like.seconds / explained
        return seconds + (like.seconds - explained) * values / like.values

    def _in_products(self, flops: Flops, kernel: str | None, experts_kernel: str | None) -> float:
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
