"""Finds the schedule, microbatch count, split and policies with the shortest step that fits.

For each schedule and count, it starts from a split that is balanced by FLOPs, or if that is better,
one where each layer goes to the stage that would be least busy under its fastest policy that fits.
The most promising of those plans are then improved a change at a time.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paxlite.errors import InputError
from paxlite.experiment import Experiment
from paxlite.layers import remat
from paxlite.planner.footprints import Footprint
from paxlite.planner.holdings import Pieces
from paxlite.planner.machine import Machine
from paxlite.planner.meshes import divisors
from paxlite.planner.plan import Plan
from paxlite.planner.probes import Probes
from paxlite.policy import CheckpointPolicy, Policy, offloads
from paxlite.stages import pipelining, schedules
from paxlite.stages.balance import Split, with_a_layer_moved
from paxlite.stages.layout import piece_sizes
from paxlite.stages.pipelining import Generator, Pipelining, ScheduleName, split_by_cost
from paxlite.stages.trainee import Contents

SCHEDULES: tuple[ScheduleName, ...] = ("1f1b", "interleaved", "zero_bubble", "zbv", "v_half")
_HOPELESS = 1.15  # How much slower than a plan that fits one may be with unlimited memory.
_BUDGET = 100_000  # The simulated actions that may go on improvement. It bounds the search's time.


class Choice(NamedTuple):
    schedule: ScheduleName | Generator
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


def suitable_policies(experiment: Experiment) -> list[Policy]:
    names = experiment.model.checkpoint_names(training=True)
    return [policy for policy in CheckpointPolicy if remat.suits(policy, names)]


class Search:
    def __init__(
        self,
        experiment: Experiment,
        machine: Machine,
        policies: Sequence[Policy] = (),
        starts: Sequence[tuple[ScheduleName, int]] = (),
        budget: int = _BUDGET,
    ) -> None:
        """`starts` are pairs of a schedule and a count. With none, or no policies, it tries all."""
        self.experiment, self.machine, self.trainee = experiment, machine, experiment.trainee
        mesh = machine.mesh.total
        rows = experiment.data.rows_per_step(mesh.size)
        self.counts = [n for n in divisors(rows // (mesh.replica * mesh.batch_ways)) if n <= 4096]
        self.policies = list(policies) or suitable_policies(experiment)
        self._starts, self._budget, self._spent = starts, budget, 0
        self._probes = Probes(experiment, machine, rows)
        self.plan, self._pieces = functools.cache(self._plan), functools.cache(self._chunk)
        self._contents = functools.cache(self.trainee.contents)
        self.best = functools.cache(self._best)

    def _best(self) -> Choice:
        """If none fits, the nearest."""
        starts = [] if self._starts else self._given()
        for guide in sorted(self._guides(), key=self._seconds):
            fitting = (self._seconds(start) for start in starts if not self.rank(start)[0])
            if self._seconds(guide) < _HOPELESS * min(fitting, default=math.inf):
                starts.append(self._start(guide))
        self._spent = 0
        return min(map(self._improved, sorted(starts, key=self.rank)), key=self.rank)

    def allow(self, device_memory: float) -> None:
        self.machine = dataclasses.replace(self.machine, device_memory=device_memory)
        self.plan.cache_clear()
        self.best.cache_clear()

    def rank(self, choice: Choice) -> tuple[float, ...]:
        """Among plans that are as fast, the one that offloads least, then that saves most."""
        try:
            plan = self.plan(choice)
            seconds = _rounded(plan.seconds)
        except InputError:  # The schedule cannot keep to MAX_LIVE_MICROBATCHES.
            return math.inf, math.inf
        excess = _overall(self.machine.excess(memory.peak, memory.host) for memory in plan.memory)
        return excess, seconds, plan.bytes_to_host, sum(map(self.policies.index, choice.policies))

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
        for schedule, count in self._starts or itertools.product(SCHEDULES, self.counts):
            if count < pipelining.least_microbatches(schedule, stages):
                continue
            takes_any = settings.goes_by_cost and schedule != "v_half"
            for passes in {None, settings.chunks_per_stage if takes_any else None}:
                route = Pipelining(stages, count, schedule, policy, passes).route
                if len(route) >= len(Pipelining(stages, count, schedule).route):
                    yield Choice(schedule, count, balanced(tuple(route)), policies)

    def _start(self, guide: Choice) -> Choice:
        layout = self.plan(guide).layout
        outlook, split = _Outlook(self, guide), (0,) * len(guide.split)
        for _ in range(self.trainee.num_layers):
            options = []
            for stage in range(layout.num_stages):
                # A stage's own load cannot show that uneven chunks make the others wait.
                chunk = min(reversed(layout.chunks_on(stage)), key=split.__getitem__)
                more = (*split[:chunk], split[chunk] + 1, *split[chunk + 1 :])
                excess, busy, _ = outlook.load(stage, more, outlook.best_policy(stage, more))
                options.append((excess, busy, split[chunk], -chunk, more))
            split = min(options)[-1]
        return min(map(outlook.with_split, (guide.split, split)), key=self.rank)

    def _improved(self, choice: Choice) -> Choice:
        while self._spent < self._budget:
            best, outlook = choice, _Outlook(self, choice)
            for near in self._near(choice, outlook):
                if self._spent < self._budget and outlook.bound(near) <= self.rank(best)[:2]:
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
        policy, has_w = choice.policies[stage], pipelining.has_w(choice.schedule)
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
            policies = tuple(self.policies)
            probes = (
                (self._probes.layer(kind, has_w, policies)[policy], n) for kind, n in contents
            )
            share = size / max(1, layers)
            return [probe.scaled(1 / microbatches, count * share) for probe, count in probes]

        pieces = [list(units(size)) for size in piece_sizes(layers, policy)]
        embedding, head = self._probes.ends(microbatches)
        if is_first:
            pieces[0].append(embedding)
        if is_last:
            pieces[-1].append(head)
        return list(map(Footprint.total, pieces))


class _Outlook:
    """Judges a stage alone, as if it held as many microbatches as it does in `guide`."""

    def __init__(self, search: Search, guide: Choice) -> None:
        self._search, self._guide, self._plan = search, guide, search.plan(guide)
        self._chunks_on = [self._plan.layout.chunks_on(stage) for stage in self._plan.stages]
        self._loads, self._busy = functools.cache(self._load), functools.cache(self._busy_seconds)
        self._best_policies = functools.cache(self._best_policy)

    def load(self, stage: int, split: Split, policy: Policy) -> tuple[float, ...]:
        """Its bytes too many, its busy seconds in a step, and its bytes on the host."""
        return self._loads(stage, self._contents(stage, split), policy)

    def best_policy(self, stage: int, split: Split) -> Policy:
        return self._best_policies(stage, self._contents(stage, split))

    def with_split(self, split: Split) -> Choice:
        policies = tuple(self.best_policy(stage, split) for stage in self._plan.stages)
        return self._guide._replace(split=split, policies=policies)

    def bound(self, choice: Choice) -> tuple[float, float]:
        """The best that its rank can start with."""
        loads = [self.load(s, choice.split, policy) for s, policy in enumerate(choice.policies)]
        return _overall(load[0] for load in loads), max(load[1] for load in loads)

    def _contents(self, stage: int, split: Split) -> tuple[Contents, ...]:
        return tuple(self._search.contents(split, chunk) for chunk in self._chunks_on[stage])

    def _best_policy(self, stage: int, own: tuple[Contents, ...]) -> Policy:
        """Memory takes longer to work out than time, so none is tried after a faster one fits."""
        load = functools.partial(self._loads, stage, own)
        best, *slower = sorted(self._search.policies, key=functools.partial(self._busy, stage, own))
        for policy in slower:
            if load(best)[:2] < (0, self._busy(stage, own, policy)):
                break
            best = min(best, policy, key=load)
        return best

    def _load(self, stage: int, own: tuple[Contents, ...], policy: Policy) -> tuple[float, ...]:
        memory = self._plan.memory_of(stage, self._chunks(stage, own, policy))
        excess = self._search.machine.excess(memory.peak, memory.host)
        return excess, self._busy(stage, own, policy), memory.host

    def _busy_seconds(self, stage: int, own: tuple[Contents, ...], policy: Policy) -> float:
        machine, timing = self._search.machine, self._plan.timing
        chunks = self._chunks(stage, own, policy)
        seconds = [timing.layers(contents, policy) for contents in own]
        if self._chunks_on[stage][-1] == len(self._guide.split) - 1:
            seconds[-1] = timing.with_head(seconds[-1])
        busy = self._guide.microbatches * sum(map(sum, map(self._plan.work, seconds, chunks)))
        copying = offloads(policy) and self._plan.holdings[stage].bytes_out(chunks)
        return _rounded(max(busy * machine.slowdown(1), copying / machine.host_speed))

    def _chunks(self, stage: int, own: tuple[Contents, ...], policy: Policy) -> list[Pieces]:
        choice = self._guide._replace(policies=(policy,) * len(self._chunks_on))
        placed = zip(self._chunks_on[stage], own, strict=True)
        return [
            self._search.pieces_of(choice, chunk, stage, contents) for chunk, contents in placed
        ]


def _overall(excesses: Iterable[float]) -> float:
    """It falls with any stage's bytes too many, and most with those of the fullest."""
    return math.hypot(*excesses)


def _rounded(seconds: float) -> float:
    """So that two equal times are not told apart by their last bits."""
    return float(f"{seconds:.7g}")
