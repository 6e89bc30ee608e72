"""The schedules. Each is a function from a layout and a count of microbatches to the actions."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paxlite.policy import Policy, offloads
from paxlite.stages.actions import Action, Kind, Schedule, Work
from paxlite.stages.layout import Layout
from paxlite.stages.simulator import simulate

F, B, W = Kind
_PERIOD = 6  # The ticks between microbatches in a block: F, B and W for each of two chunks.


def gpipe(layout: Layout, microbatches: int) -> Schedule:
    """Every forward, then every backward."""
    passes = (_passes(layout, stage, [range(microbatches)]) for stage in range(layout.num_stages))
    return [forwards + backwards for forwards, backwards in passes]


def one_forward_one_backward(layout: Layout, microbatches: int) -> Schedule:
    """Each stage runs just far enough ahead to fill the pipeline, then alternates.

    With several chunks on a stage, microbatches go round in groups, and a group passes through one
    chunk before it starts on the stage's next.
    """
    schedule = []
    for stage in range(layout.num_stages):
        forwards, backwards = _passes(layout, stage, _groups(layout, microbatches))
        lead = room_for_1f1b(layout, microbatches) - 1 - stage
        alternating = itertools.chain(*itertools.zip_longest(forwards[lead:], backwards))
        schedule.append(forwards[:lead] + [action for action in alternating if action])
    return schedule


def room_for_1f1b(layout: Layout, microbatches: int) -> int:
    """How many forwards the first stage has live under `one_forward_one_backward`, at most."""
    later_chunks = len(layout.chunks_on(0)) - 1
    return layout.num_stages + later_chunks * len(_groups(layout, microbatches)[0])


def interleaved(layout: Layout, microbatches: int, work: Sequence[Work], room: int) -> Schedule:
    """The fastest order found for these costs, with at most `room` forwards live on a stage."""
    found = [_Play(layout, microbatches, work, room, range(0), t).schedule() for t in _TACTICS]
    if room >= room_for_1f1b(layout, microbatches):
        found.insert(0, one_forward_one_backward(layout, microbatches))
    return min(found, key=lambda schedule: simulate(schedule, work).duration)


def zero_bubble(layout: Layout, microbatches: int, work: Sequence[Work], room: int) -> Schedule:
    """As `interleaved`, but each W is put off until its stage would idle or needs the room."""
    chunks = len(layout.chunks)
    first = 0 if splits_first_chunk(chunks, layout.num_stages, layout.policy_on(0)) else 1
    plays = (_Play(layout, microbatches, work, room, range(first, chunks), t) for t in _TACTICS)
    found = [play.schedule() for play in plays]
    return min(found, key=lambda schedule: simulate(schedule, work).duration)


def splits_first_chunk(chunks: int, stages: int, policy: Policy) -> bool:
    """Under `zero_bubble`. No stage waits for that chunk's B, so alone, it has no use for a W.

    Its W would follow at once, and what waited for that would stay on a device meant to offload.
    """
    return not (chunks == stages > 1 and offloads(policy))


def v_half(layout: Layout, microbatches: int) -> Schedule:
    """One block of six actions for each stage, repeated for each microbatch, on the V layout.

    It is from Qi and others, "Pipeline parallelism with controllable memory" (2024). A stage holds
    an action's results for as many microbatches as start while they wait, so the block is short.
    """
    schedule = []
    for stage in range(layout.num_stages):
        ticks = _v_half_block(stage, layout.num_stages)
        actions = (Action(*own, m) for own in ticks for m in range(microbatches))
        schedule.append(sorted(actions, key=lambda a: ticks[a[:2]] + _PERIOD * a.microbatch))
    return schedule


def _v_half_block(stage: int, stages: int) -> dict[tuple[Kind, int], int]:
    """When each kind of action on each of the stage's chunks takes the first microbatch.

    A pass takes two ticks from stage to stage on its way down, and one on its way back. With an
    even count of stages, the backward pass waits for three, or it would meet a forward's tick.
    """
    early, late = stage, 2 * stages - 1 - stage
    turn = 3 * stages - 1 + (0 if stages % 2 else 3)
    ticks = {
        (F, early): 2 * stage,
        (F, late): 3 * stages - 2 - stage,
        (B, late): turn + 2 * stage,
        (B, early): turn + 3 * stages - 1 - stage,
    }
    for chunk in (late, early):
        taken = {tick % _PERIOD for tick in ticks.values()}
        later = itertools.count(ticks[B, chunk])
        ticks[W, chunk] = next(tick for tick in later if tick % _PERIOD not in taken)
    return ticks


def _passes(layout: Layout, stage: int, groups: list[range]) -> tuple[list[Action], list[Action]]:
    """A stage's forwards in order, and its backwards in order."""
    chunks = layout.chunks_on(stage)
    return (
        [Action(F, c, m) for group in groups for c in chunks for m in group],
        [Action(B, c, m) for group in groups for c in chunks[::-1] for m in group],
    )


def _groups(layout: Layout, microbatches: int) -> list[range]:
    """As many groups as can each fill the stages, near equal in size, the largest first."""
    count = max(1, microbatches // layout.num_stages)
    bounds = [-(-microbatches * i // count) for i in range(count + 1)]
    return [range(*bound) for bound in itertools.pairwise(bounds)]


class _Tactic(NamedTuple):
    """How a stage chooses among the actions that are ready. No one way is best for all costs."""

    alternate: bool  # Between F and B, or else B comes first.
    in_groups: bool  # The oldest group comes first, or else the oldest microbatch.
    admitted: float  # How many microbatches may be in the pipeline, for each stage.


_TACTICS = (
    _Tactic(alternate=True, in_groups=False, admitted=math.inf),
    _Tactic(alternate=True, in_groups=True, admitted=math.inf),
    _Tactic(alternate=True, in_groups=False, admitted=1.5),
    _Tactic(alternate=False, in_groups=False, admitted=1.5),
)


@dataclasses.dataclass
class _Play:
    """Plays a step through. Whenever a stage is free, it takes the best action that is ready."""

    layout: Layout
    microbatches: int
    work: Sequence[Work]
    room: int
    split: range  # The chunks that have a W.
    tactic: _Tactic

    def __post_init__(self) -> None:
        stages, groups = range(self.layout.num_stages), _groups(self.layout, self.microbatches)
        self.chunks_on = [self.layout.chunks_on(stage) for stage in stages]
        self.candidates = [
            [(kind, c) for kind in Kind for c in chunks if kind is not W or c in self.split]
            for chunks in self.chunks_on
        ]
        self.group_of = [number for number, group in enumerate(groups) for _ in group]
        self.started = {kind: [0] * len(self.work) for kind in Kind}  # Counts, by chunk.
        self.end_of: dict[Action | None, float] = {None: 0}
        self.previous = [B for _ in stages]  # Each stage's latest F or B.

    def schedule(self) -> Schedule:
        actions: list[list[Action]] = [[] for _ in self.chunks_on]
        free_at, wake_ups = [0.0] * len(actions), [(0.0, 0)]
        while wake_ups:
            now, stage = heapq.heappop(wake_ups)
            ready = self._ready(stage, now) if free_at[stage] <= now else ()
            if action := min(ready, key=lambda a: self._rank(a, stage), default=None):
                kind, chunk, _ = action
                actions[stage].append(action)
                self.started[kind][chunk] += 1
                self.previous[stage] = self.previous[stage] if kind is W else kind
                end = now + self.work[chunk].of(kind, is_split=chunk in self.split)
                free_at[stage] = self.end_of[action] = end
                for neighbour in self.layout.chunks[max(0, chunk - 1) : chunk + 2]:
                    heapq.heappush(wake_ups, (end, neighbour.stage))
        return actions

    def _ready(self, stage: int, now: float) -> Iterator[Action]:
        for kind, chunk in self.candidates[stage]:
            action = Action(kind, chunk, self.started[kind][chunk])
            source_ends = self.end_of.get(action.source(len(self.work)), math.inf)
            if source_ends <= now and (kind is not F or self._may_start(action, stage)):
                yield action

    def _may_start(self, forward: Action, stage: int) -> bool:
        """Each chunk keeps room for one, so the oldest microbatch can always go on: no deadlock."""
        finished = lambda chunk: self.started[W if chunk in self.split else B][chunk]
        live = {chunk: self.started[F][chunk] - finished(chunk) for chunk in self.chunks_on[stage]}
        has_room = not live[forward.chunk] or sum(max(1, n) for n in live.values()) < self.room
        in_pipeline = forward.microbatch - self.started[B][0]
        is_admitted = in_pipeline < self.tactic.admitted * self.layout.num_stages
        return has_room and is_admitted and forward.microbatch < self.microbatches

    def _rank(self, action: Action, stage: int) -> tuple[bool, bool, int, int]:
        kind, chunk, microbatch = action
        yields = kind is (self.previous[stage] if self.tactic.alternate else F)
        age = self.group_of[microbatch] if self.tactic.in_groups else microbatch
        return kind is W, yields, age, chunk if kind is F else -chunk
