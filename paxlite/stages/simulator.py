"""Plays a schedule through without running it: to check it, to order it and to time it."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paxlite.errors import InputError
from paxlite.stages.actions import Action, Kind, Schedule, Work, split_chunks
from paxlite.stages.copies import Copy, Trips
from paxlite.stages.host_link import Cargo, HostLink
from paxlite.stages.layout import Layout


class Slot(NamedTuple):
    start: float
    end: float
    stage: int
    action: Action


class Held(NamedTuple):
    """By chunk, how many microbatches a stage holds once an action is done."""

    slot: Slot
    for_backward: collections.Counter[int]
    for_weights: collections.Counter[int]


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Every action by its starting time. None comes before one that it waits for."""

    slots: tuple[Slot, ...]
    num_stages: int
    split: frozenset[int]
    copies: Sequence[Sequence[tuple[float, float, Copy]]]  # Each stage's, with starts and ends.

    @property
    def duration(self) -> float:
        return max(slot.end for slot in self.slots)

    @property
    def bubble(self) -> float:
        """The stages' idle time over their busy time."""
        busy = sum(slot.end - slot.start for slot in self.slots)
        return self.duration * self.num_stages / busy - 1

    def time_by_busy_stages(self) -> dict[int, float]:
        """For each count, how long just that many stages are at work."""
        starts = [(slot.start, 1) for slot in self.slots]
        ends = [(slot.end, -1) for slot in self.slots]
        spans, busy = collections.defaultdict[int, float](float), 0
        for (time, change), (next_time, _) in itertools.pairwise(sorted(starts + ends)):
            busy += change
            spans[busy] += next_time - time
        return spans

    def held(self, stage: int) -> Iterator[Held]:
        for_backward, for_weights = collections.Counter[int](), collections.Counter[int]()
        for slot in (slot for slot in self.slots if slot.stage == stage):
            kind, chunk, _ = slot.action
            for_backward[chunk] += (kind is Kind.FORWARD) - (kind is Kind.BACKWARD)
            if chunk in self.split:
                for_weights[chunk] += (kind is Kind.BACKWARD) - (kind is Kind.WEIGHTS)
            yield Held(slot, for_backward.copy(), for_weights.copy())

    def peak_live(self, stage: int) -> int:
        """The most forwards of `stage` whose backward pass is unfinished at once."""
        return max(h.for_backward.total() + h.for_weights.total() for h in self.held(stage))


def validate(schedule: Schedule, layout: Layout, microbatches: int) -> None:
    """Refuses a schedule that leaves out, repeats or misplaces an action, or that deadlocks."""
    if len(schedule) != layout.num_stages:
        raise _fault(f"has {len(schedule)} stages, not {layout.num_stages}")
    split = split_chunks(schedule)
    for stage, actions in enumerate(schedule):
        every = itertools.product(Kind, layout.chunks_on(stage), range(microbatches))
        wanted = collections.Counter(
            Action(kind, c, m) for kind, c, m in every if kind is not Kind.WEIGHTS or c in split
        )
        given = collections.Counter(actions)
        for action in given - wanted:
            raise _fault(f"of stage {stage} has one {action} too many")
        for action in wanted - given:
            raise _fault(f"of stage {stage} lacks {action}")
    simulate(schedule, [Work(1, 1, 1)] * len(layout.chunks))


def simulate(
    schedule: Schedule,
    work: Sequence[Work],
    hop: float = 0,
    cargo: Mapping[int, Cargo] | None = None,
) -> Timeline:
    """Starts each action as soon as its stage is free and its input is there.

    `work` is each chunk's, and `hop` is the time that an input takes from one stage to another.
    `cargo` has the chunks that offload. Without it, no copy is made.
    """
    queues, split = [collections.deque(actions) for actions in schedule], split_chunks(schedule)
    free_at = [0.0] * len(queues)
    trips = Trips(schedule if cargo else [])
    links = [HostLink(trips) for _ in queues]
    done: dict[Action, Slot] = {}
    while any(queues):
        placed = len(done)
        for stage, queue in enumerate(queues):
            while queue and ((source := queue[0].source(len(work))) is None or source in done):
                action, start = queue.popleft(), free_at[stage]
                if source:
                    start = max(start, done[source].end + hop * (done[source].stage != stage))
                seconds = work[action.chunk].of(action.kind, action.chunk in split)
                if cargo and (own := cargo.get(action.chunk)):
                    start, free_at[stage] = links[stage].run(action, own, start, seconds)
                else:
                    free_at[stage] = start + seconds
                done[action] = Slot(start, free_at[stage], stage, action)
        if len(done) == placed:
            stuck = (f"stage {s} waits at {queue[0]}" for s, queue in enumerate(queues) if queue)
            raise _fault(f"deadlocks: {'; '.join(stuck)}")
    # The sort is stable, so an action that takes no time still comes before those that wait for it.
    slots = tuple(sorted(done.values(), key=lambda slot: slot.start))
    return Timeline(slots, len(queues), split, [link.copies for link in links])


def _fault(what: str) -> InputError:
    rule = "Each chunk needs one F, then one B, for each microbatch, and may have a W after each B."
    return InputError(f"the schedule {what}. {rule}", "PIPELINE_SCHEDULE")
