"""Where each layer lives. Everything that needs to know asks the `Layout`."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from paxlite.policy import Policy, offloads

_MOST_PIECES = 8  # More would leave less on the device, for more calls and smaller copies.


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive layers that run together on one stage. There may be none."""

    stage: int
    layers: range
    policy: Policy

    @property
    def pieces(self) -> list["Chunk"]:
        """The parts that it is run in, so that it can offload one while it works on the next."""
        sizes = piece_sizes(len(self.layers), self.policy)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=self.layers.start))
        return [Chunk(self.stage, range(*bound), self.policy) for bound in bounds]


def piece_sizes(layers: int, policy: Policy) -> list[int]:
    """All but the last are equal, so that they can share their programs."""
    if not (layers and offloads(policy)):
        return [layers]
    size = -(-layers // _MOST_PIECES)
    return [min(size, layers - start) for start in range(0, layers, size)]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The chunks in model order. The embedding goes with the first, and the head with the last."""

    chunks: tuple[Chunk, ...]

    @classmethod
    def of(cls, split: Sequence[int], route: Sequence[int], policies: Sequence[Policy]) -> "Layout":
        """Chunks with these layer counts, on the stages of `route`. Each stage has a policy."""
        bounds = itertools.pairwise(itertools.accumulate(split, initial=0))
        placed = zip(route, bounds, strict=True)
        return cls(tuple(Chunk(stage, range(*bound), policies[stage]) for stage, bound in placed))

    @functools.cached_property
    def num_stages(self) -> int:
        return 1 + max(chunk.stage for chunk in self.chunks)

    @property
    def num_meshes(self) -> int:
        """Stages that share a mesh share their programs. Here, none do."""
        return self.num_stages

    @property
    def pieces(self) -> list[Chunk]:
        return [piece for chunk in self.chunks for piece in chunk.pieces]

    def chunks_on(self, stage: int) -> list[int]:
        return [index for index, chunk in enumerate(self.chunks) if chunk.stage == stage]

    def layers_on(self, stage: int) -> list[int]:
        return [layer for index in self.chunks_on(stage) for layer in self.chunks[index].layers]

    def policy_on(self, stage: int) -> Policy:
        return self.chunks[self.chunks_on(stage)[0]].policy


class OneProgramLayout(Layout):
    """Chunks that are all alike, which the `Pipeline` layer runs inside a single program."""

    @property
    def num_meshes(self) -> int:
        return 1


def round_and_round(stages: int, passes: int) -> list[int]:
    """Each chunk's stage, when every pass starts from the first."""
    return [*range(stages)] * passes


def there_and_back(stages: int, passes: int) -> list[int]:
    """Each chunk's stage, when every other pass runs backwards: a V."""
    return [stage for turn in range(passes) for stage in range(stages)[:: -1 if turn % 2 else 1]]
