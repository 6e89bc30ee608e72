"""From each stage's sums to a step's figures."""

import collections

import jax
import jax.numpy as jnp
import optax

from paxlite.data.batch import Batch
from paxlite.layers import contract
from paxlite.layers.contract import Sums
from paxlite.layers.loss import LOSS, TOKENS, Z_LOSS
from paxlite.stages.loads import Fullest
from paxlite.stages.trainee import Trainee
from paxlite.trees import Weights

# A step's figures, from before its update, by their names in the log. Every stage has the same.
Summary = dict[str, jax.Array]

GRAD_NORM, PROMPT_TOKENS = "grad_norm", "prompt_tokens"
MAX_LOAD, COLLAPSE = "metrics/max_load", "collapse"  # As in `Fullest`.
_POSITIONS, _SQUARED_NORM = "positions", "squared_norm"


class Ledger:
    """The sums of a step, as one vector, so that they take one transfer from each stage."""

    def __init__(self, trainee: Trainee, stages: int) -> None:
        sown = (name for kind in trainee.layers for name in kind.block.sown_names)
        self._sowing_layers = collections.Counter(sown)
        of_the_head = trainee.model.objective.names
        self._names = [*of_the_head, *self._sowing_layers, PROMPT_TOKENS, _POSITIONS, _SQUARED_NORM]
        # A largest value cannot be summed, so each stage has entries of its own.
        has_routers = any(kind.block.routers for kind in trainee.layers)
        self._largest = {
            name: [f"{name} of stage {stage}" for stage in range(stages)]
            for name in (MAX_LOAD, COLLAPSE)
            if has_routers
        }
        self._names += [entry for entries in self._largest.values() for entry in entries]

    def share(
        self,
        stage: int,
        gradients: Weights,
        sums: list[Sums],
        fullest: Fullest,
        batch: Batch | None,
    ) -> jax.Array:
        """One stage's, from its units' sums. Only one stage is given the batch."""
        own = dict.fromkeys(self._names, jnp.float32(0))
        own[_SQUARED_NORM] += optax.tree.norm(gradients, squared=True)
        for name, by_replica in (item for of_a_unit in sums for item in of_a_unit.items()):
            if name in own:  # The experts' counts stay on their stage.
                own[name] += by_replica.sum()
        if self._largest:
            own[self._largest[MAX_LOAD][stage]] = fullest.load
            own[self._largest[COLLAPSE][stage]] = fullest.collapse
        if batch:
            own[PROMPT_TOKENS] += batch.prompt_tokens
            own[_POSITIONS] += batch.real_positions
        return jnp.stack(list(own.values()))

    def summary(self, total: jax.Array) -> Summary:
        """From the sum of the shares."""
        sums = dict(zip(self._names, total, strict=True))
        per_token, per_position = (1 / jnp.maximum(sums[name], 1) for name in (TOKENS, _POSITIONS))
        summary = {name: sums[name] for name in (TOKENS, PROMPT_TOKENS)}
        summary[GRAD_NORM] = jnp.sqrt(sums[_SQUARED_NORM]) * per_token
        for name in (name for name in (LOSS, Z_LOSS) if name in sums):
            summary[name] = sums[name] * per_token
        for name, layers in self._sowing_layers.items():
            summary[name] = sums[name] * per_position / (1 if contract.is_loss(name) else layers)
        for name, entries in self._largest.items():
            summary[name] = jnp.stack([sums[entry] for entry in entries]).max()
        return summary


def is_finite(summary: Summary) -> jax.Array:
    """Whether what is minimised is, and its gradient. A metric need not be."""
    names = [LOSS, GRAD_NORM, *filter(contract.is_loss, summary)]
    return jnp.isfinite(jnp.stack([summary[name] for name in names])).all()
