"""`InTurn`: bodies that differ, as the one body of a `Repeat` or a `Pipeline`."""

import flax.linen as nn
import jax

from paxlite.layers.repeat import unrolled
from paxlite.layers.stack import Call, Result, Stack
from paxlite.policy import Policy
from paxlite.trees import Weights


class InTurn(Stack):
    """Runs each module of `body`, a tuple, once. Its weights are a tuple of theirs.

    The trainer makes these for a pattern of blocks, and initialises their layers itself.
    """

    body: tuple[nn.Module, ...]  # type: ignore[assignment]

    @property
    def bodies(self) -> tuple[nn.Module, ...]:
        return self.body

    @property
    def size(self) -> int:
        return 1

    @property
    def turns(self) -> int:
        return 1

    @property
    def policies(self) -> tuple[Policy, ...]:
        return ()

    @nn.nowrap
    def run_bodies(self, weights: Weights, x: jax.Array, call: Call) -> Result:
        return unrolled(self.bodies, weights, x, call)
