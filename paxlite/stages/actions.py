"""What a schedule is made of. A schedule is data: for each stage, its actions in order."""

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Kind(enum.StrEnum):
    FORWARD = "F"
    BACKWARD = "B"  # The gradient by the input; and by the weights, unless the chunk has a W.
    WEIGHTS = "W"  # The gradient by the weights. No other stage waits for it.


class Action(NamedTuple):
    kind: Kind
    chunk: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}(chunk {self.chunk}, microbatch {self.microbatch})"

    def source(self, num_chunks: int) -> "Action | None":
        """The action whose result this one starts from."""
        kind, chunk, microbatch = self
        if kind is Kind.FORWARD:
            return Action(kind, chunk - 1, microbatch) if chunk else None
        if kind is Kind.WEIGHTS:
            return Action(Kind.BACKWARD, chunk, microbatch)
        if chunk == num_chunks - 1:
            return Action(Kind.FORWARD, chunk, microbatch)
        return Action(kind, chunk + 1, microbatch)


Schedule = Sequence[Sequence[Action]]


class Work(NamedTuple):
    """What each kind of action costs for one microbatch, in any unit."""

    forward: float
    backward: float
    weights: float

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip((0, 0, 0), *parts, strict=True)))

    def times(self, factor: float) -> "Work":
        return Work(*(factor * cost for cost in self))

    def of(self, kind: Kind, is_split: bool) -> float:
        if kind is Kind.BACKWARD:
            return self.backward if is_split else self.backward + self.weights
        return self.forward if kind is Kind.FORWARD else self.weights


def split_chunks(schedule: Schedule) -> frozenset[int]:
    """The chunks whose backward pass is split into B and W."""
    return frozenset(a.chunk for actions in schedule for a in actions if a.kind is Kind.WEIGHTS)
