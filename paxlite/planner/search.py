"""Finds the schedule, microbatch count, split and policies with the shortest step that fits.

For each schedule and count, it starts from a split that is balanced by FLOPs, or if that is better,
one where each layer goes to the stage that would be least busy under its fastest policy that fits.
The most promising of those plans are then improved a change at a time.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from paxlite.errors import InputError
from paxlite.experiment import Experiment
from paxlite.layers import remat
from paxlite.planner.footprints import Footprint, Rehearsed
from paxlite.planner.holdings import Pieces
from paxlite.planner.machine import Machine
from paxlite.planner.plan import Plan
from paxlite.policy import CheckpointPolicy, Policy
from paxlite.stages import schedules
from paxlite.stages.balance import Split, with_a_layer_moved
from paxlite.stages.layout import piece_sizes
from paxlite.stages.pipelining import Pipelining, split_by_cost
from paxlite.stages.trainee import Contents, LayerKind

# Whether each has a W.
SCHEDULES: dict[Any, bool] = {
    "1f1b": False,
    "interleaved": False,
    "zero_bubble": True,
    "zbv": True,
    "v_half": True,
}
_HOPELESS = 1.15  # How much slower than a plan that fits one may be with unlimited memory.
_BUDGET = 100_000  # The simulated actions that may go on improvement. It bounds the search's time.


class Choice(NamedTuple):
    schedule: Any
    microbatches: int
    split: Split
    policies: tuple[Policy, ...]

    def applied_to(self, experiment: Experiment) -> Experiment:
        settings = dataclasses.replace(
            experiment.pipelining,
            num_stages=len(self.policies),
            num_microbatches=self.microbatches,
            schedule=self.schedule,
            checkpoint_policy=self.policies,
            chunks_per_stage=None,
            layer_split=self.split,
        )
        return experiment.with_pipelining(settings)


class Search:
    def __init__(self, experiment: Experiment, machine: Machine) -> None:
        self.experiment, self.machine, self.trainee = experiment, machine, experiment.trainee
        mesh = machine.mesh.total
        self.rows = experiment.data.rows_per_step(mesh.size)
        most = self.rows // (mesh.replica * mesh.batch_ways)
        self.counts = [count for count in range(1, min(most, 4096) + 1) if most % count == 0]
        names = experiment.model.checkpoint_names(training=True)
        self.policies: list[Policy] = [
            policy for policy in CheckpointPolicy if remat.suits(policy, names)
        ]
        self.plan, self._probes = functools.cache(self._plan), functools.cache(self._probe)
        self._pieces, self._ends = functools.cache(self._chunk), functools.cache(self._probe_ends)
        self._contents, self._spent = functools.cache(self.trainee.contents), 0

    def best(self) -> Choice:
        """If none fits, the nearest."""
        starts = self._given()
        for guide in sorted(self._guides(), key=self._seconds):
            fitting = (self._seconds(start) for start in starts if not self.rank(start)[0])
            if self._seconds(guide) < _HOPELESS * min(fitting, default=math.inf):
                starts.append(self._start(guide))
        self._spent = 0
        return min(map(self._improved, sorted(starts, key=self.rank)), key=self.rank)

    def allow(self, device_memory: float) -> None:
        self.machine = dataclasses.replace(self.machine, device_memory=device_memory)
        self.plan.cache_clear()

    def rank(self, choice: Choice) -> tuple[float, ...]:
        """Among plans that are as fast, the one that offloads least, then that saves most."""
        try:
            plan = self.plan(choice)
            seconds = _rounded(plan.seconds)
        except InputError:  # The schedule cannot keep to MAX_LIVE_MICROBATCHES.
            return math.inf, math.inf
        return plan.excess, seconds, plan.bytes_to_host, sum(map(self.policies.index, choice[3]))

    def _plan(self, choice: Choice) -> Plan:
        self._spent += 3 * choice.microbatches * len(choice.split)
        experiment = choice.applied_to(self.experiment)
        chunks = [
            self.pieces_of(choice, index, chunk.stage, self._contents(chunk.layers))
            for index, chunk in enumerate(experiment.layout.chunks)
        ]
        return Plan(experiment, self.machine, chunks)

    def _seconds(self, choice: Choice) -> float:
        return self.rank(choice)[1]

    def _given(self) -> list[Choice]:
        """The config's own settings, if they are among the choices."""
        settings, layout = self.experiment.pipelining, self.experiment.layout
        policies = tuple(map(layout.policy_on, range(layout.num_stages)))
        split = tuple(len(chunk.layers) for chunk in layout.chunks)
        given = Choice(settings.schedule, settings.num_microbatches, split, policies)
        is_usual = settings.schedule in SCHEDULES and set(policies) <= set(self.policies)
        return [given] if is_usual and given.applied_to(self.experiment).layout == layout else []

    def _guides(self) -> Iterator[Choice]:
        """For each schedule and count, a balanced plan that saves everything, fit or not."""
        settings, policy = self.experiment.pipelining, CheckpointPolicy.SAVE_EVERYTHING
        stages, policies = settings.num_stages, (policy,) * settings.num_stages
        balanced = functools.cache(lambda route: split_by_cost(self.trainee, route, policies))
        for schedule, count in itertools.product(SCHEDULES, self.counts):
            if schedule == "v_half" and count < stages:
                continue
            for passes in {
                None,
                settings.chunks_per_stage
                if settings.goes_by_cost and schedule != "v_half"
                else None,
            }:
                route = Pipelining(stages, count, schedule, policy, passes).route
                if len(route) >= len(Pipelining(stages, count, schedule).route):
                    yield Choice(schedule, count, balanced(tuple(route)), policies)

    def _start(self, guide: Choice) -> Choice:
        layout = self.plan(guide).layout
        outlook, split = _Outlook(self, guide), (0,) * len(guide.split)
        for _ in range(self.trainee.num_layers):
            options: list[Any] = []
            for stage in range(layout.num_stages):
                # A stage's own load cannot show that uneven chunks make the others wait.
                chunk = min(reversed(layout.chunks_on(stage)), key=split.__getitem__)
                more = (*split[:chunk], split[chunk] + 1, *split[chunk + 1 :])
                load = outlook.load(stage, more, outlook.best_policy(stage, more))
                options.append((*load[:2], split[chunk], -chunk, more))
            split = min(options)[-1]
        return min(map(outlook.with_split, (guide.split, split)), key=self.rank)

    def _improved(self, choice: Choice) -> Choice:
        while self._spent < _BUDGET:
            best, outlook = choice, _Outlook(self, choice)
            for near in self._near(choice, outlook):
                if self._spent < _BUDGET and outlook.bound(near) <= self.rank(best)[:2]:
                    best = min(best, near, key=self.rank)
            if best == choice:
                break
            choice = best
        return choice

    def _near(self, choice: Choice, outlook: "_Outlook") -> Iterator[Choice]:
        """With a layer moved, or a stage's policy changed."""
        for split in with_a_layer_moved(choice.split):
            yield from (outlook.with_split(split), choice._replace(split=split))
        for stage, policy in itertools.product(range(len(choice.policies)), self.policies):
            policies = (*choice.policies[:stage], policy, *choice.policies[stage + 1 :])
            yield choice._replace(policies=policies)

    def contents(self, split: Split, chunk: int) -> Contents:
        start = sum(split[:chunk])
        return self._contents(range(start, start + split[chunk]))

    def pieces_of(self, choice: Choice, chunk: int, stage: int, contents: Contents) -> Pieces:
        policy, has_w = choice.policies[stage], SCHEDULES[choice.schedule]
        if chunk == 0:
            has_w &= schedules.splits_first_chunk(len(choice.split), len(choice.policies), policy)
        ends = chunk == 0, chunk == len(choice.split) - 1
        pieces = self._pieces(contents, has_w, policy, choice.microbatches, *ends)
        if not self.experiment.optimizer.is_offloaded(stage):
            return pieces
        return [piece._replace(optimizer=0, host_optimizer=piece.optimizer) for piece in pieces]

    def _chunk(
        self,
        contents: Contents,
        has_w: bool,
        policy: Policy,
        microbatches: int,
        is_first: bool,
        is_last: bool,
    ) -> Pieces:
        """As if a piece's layers of each kind were one unit, and it had its share of each kind."""
        layers = sum(count for _, count in contents)

        @functools.cache
        def units(size: int) -> list[Footprint]:
            probes = ((self._probes(kind, has_w)[policy], count) for kind, count in contents)
            share = size / max(1, layers)
            return [probe.scaled(1 / microbatches, count * share) for probe, count in probes]

        pieces = [list(units(size)) for size in piece_sizes(layers, policy)]
        embedding, head = self._ends(microbatches)
        pieces[0] += [embedding] * is_first
        pieces[-1] += [head] * is_last
        return list(map(Footprint.total, pieces))

    def _probe(self, kind: LayerKind, has_w: bool) -> dict[Policy, Footprint]:
        """From one trace, of a layer under each policy, with the batch as one microbatch."""
        split = (1,) * len(self.policies)
        choice = Choice("zero_bubble" if has_w else "1f1b", 1, split, tuple(self.policies))
        step = self._rehearsed(choice, kind)
        chunks = (unit for unit in step.executor.units if unit.layers)
        return dict(zip(self.policies, map(step.footprint, chunks), strict=True))

    def _probe_ends(self, count: int) -> tuple[Footprint, Footprint]:
        """The embedding's and the head's. The head goes by slices, so it does not scale."""
        choice = Choice("1f1b", count, (1,), (CheckpointPolicy.SAVE_EVERYTHING,))
        ((embedding, _, head),) = self._rehearsed(choice, self.trainee.layers[-1]).pieces
        return embedding, head

    def _rehearsed(self, choice: Choice, kind: LayerKind) -> Rehearsed:
        """With every layer of this kind."""
        settings = choice.applied_to(self.experiment).pipelining
        return Rehearsed(
            self.trainee.with_layers([kind] * sum(choice.split)),
            dataclasses.replace(settings, scan_layers=True),
            dataclasses.replace(self.experiment.optimizer, offload=False),
            self.machine,
            self.rows,
        )


class _Outlook:
    """Judges a stage alone, as if it held as many microbatches as it does in `guide`."""

    def __init__(self, search: Search, guide: Choice) -> None:
        self._search, self._guide, self._plan = search, guide, search.plan(guide)
        self._chunks_on = [self._plan.layout.chunks_on(stage) for stage in self._plan.stages]
        self._loads = functools.cache(self._load)

    def load(self, stage: int, split: Split, policy: Policy) -> tuple[float, ...]:
        """Its bytes too many, its busy seconds in a step, and its bytes on the host."""
        own = tuple(self._search.contents(split, chunk) for chunk in self._chunks_on[stage])
        return self._loads(stage, own, policy)

    def best_policy(self, stage: int, split: Split) -> Policy:
        return min(self._search.policies, key=functools.partial(self.load, stage, split))

    def with_split(self, split: Split) -> Choice:
        policies = tuple(self.best_policy(stage, split) for stage in self._plan.stages)
        return self._guide._replace(split=split, policies=policies)

    def bound(self, choice: Choice) -> tuple[float, float]:
        """The best that its rank can start with."""
        loads = [self.load(s, choice.split, policy) for s, policy in enumerate(choice.policies)]
        return sum(load[0] for load in loads), max(load[1] for load in loads)

    def _load(self, stage: int, own: tuple[Contents, ...], policy: Policy) -> tuple[float, ...]:
        choice = self._guide._replace(policies=(policy,) * len(self._chunks_on))
        machine, timing, chunks, work = self._search.machine, self._plan.timing, [], []
        for chunk, contents in zip(self._chunks_on[stage], own, strict=True):
            seconds = timing.layers(contents, policy)
            if chunk == len(choice.split) - 1:
                seconds = seconds._replace(forward=seconds.forward + timing.head)
            chunks.append(self._search.pieces_of(choice, chunk, stage, contents))
            work.append(self._plan.work(seconds, chunks[-1]))
        busy = choice.microbatches * sum(map(sum, work)) * machine.slowdown(1)
        busy = max(busy, self._plan.holdings[stage].bytes_out(chunks) / machine.host_speed)
        memory = self._plan.memory_of(stage, chunks)
        return machine.excess(memory.peak, memory.host), _rounded(busy), memory.host


def _rounded(seconds: float) -> float:
    """So that two equal times are not told apart by their last bits."""
    return float(f"{seconds:.7g}")
