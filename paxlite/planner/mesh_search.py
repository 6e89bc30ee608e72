"""Finds the whole layout: every mesh is sketched, and the few best are searched in earnest."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from paxlite.checks.mesh import check_axes
from paxlite.errors import InputError
from paxlite.experiment import Experiment
from paxlite.hardware.mesh import MeshShape, Shape
from paxlite.planner import meshes
from paxlite.planner.machine import Machine
from paxlite.planner.plan import Plan
from paxlite.planner.search import Search, suitable_policies
from paxlite.planner.sketch import Sketch, Sketcher
from paxlite.planner.timing import Losses
from paxlite.policy import CheckpointPolicy, Policy

logger = logging.getLogger(__name__)

_FINALISTS = 3
_SHOWN = 8  # Meshes in the table.
_STARTS = 3  # Pairs of a schedule and a count of microbatches, for each finalist.
_BUDGET = 30_000  # Simulated actions, for each finalist.
# Each of these is nearly another policy, and tracing is most of the search's time.
_LEFT_OUT = (
    *(CheckpointPolicy.SAVE_QKV_OUT_PROJ, CheckpointPolicy.SAVE_OUT_PROJ),
    *(CheckpointPolicy.SAVE_CONTEXT, CheckpointPolicy.SAVE_ITERATION_INPUT),
    CheckpointPolicy.OFFLOAD_FEED_FORWARD,
)


class Entry(NamedTuple):
    """The best that was found for one mesh."""

    mesh: MeshShape
    schedule: str
    microbatches: int
    excess: float
    seconds: float
    losses: Losses
    search: Search | None = None  # None: it was only sketched.

    @classmethod
    def of(cls, plan: Plan, search: Search) -> "Entry":
        machine, settings = plan.machine, plan.experiment.pipelining
        excess = max(machine.excess(memory.peak, memory.host) for memory in plan.memory)
        pipeline = str(settings.schedule), settings.num_microbatches
        return cls(machine.mesh, *pipeline, excess, plan.seconds, plan.losses, search)

    @property
    def rank(self) -> tuple[float, float]:
        return self.excess, self.seconds


class MeshSearch:
    """For the machine's devices, of which as many lie together as its `mesh.ici` has."""

    def __init__(self, experiment: Experiment, machine: Machine) -> None:
        self._experiment, self._machine = experiment, machine
        suitable = suitable_policies(experiment)
        self._policies: tuple[Policy, ...] = tuple(p for p in suitable if p not in _LEFT_OUT)
        self._refusal: InputError | None = None

    def run(self, in_full: Callable[[Search], Plan]) -> tuple[Plan, list[Entry]]:
        """The winner's plan; and the finalists, with it first, and then the runners-up.

        `in_full` plans a search's choice from a trace of its own, which may show it to be worse.
        """
        sketched, plans = self._sketched(), dict[Search, Plan]()
        searches = map(self._search, sketched[:_FINALISTS])
        entries = {search: Entry.of(search.plan(search.best()), search) for search in searches}
        while (best := min(entries, key=lambda search: entries[search].rank)) not in plans:
            plans[best] = in_full(best)
            entries[best] = Entry.of(plans[best], best)
        others = [
            Entry(s.mesh, s.schedule, s.microbatches, s.excess, s.seconds, s.losses)
            for s, *_ in sketched[_FINALISTS:_SHOWN]
        ]
        return plans[best], sorted(entries.values(), key=lambda entry: entry.rank) + others

    def _sketched(self) -> list[list[Sketch]]:
        """Each mesh's, by the best. Of meshes that differ only in `data` and `replica`, one."""
        possible = self._possible()
        largest = Shape(*map(max, zip(*(mesh.total for mesh in possible), strict=True)))
        traced_on = Shape(*(min(2, ways) for ways in largest))._replace(stage=1, replica=1)
        sketcher = Sketcher(self._experiment, self._machine, traced_on, self._policies)
        hopes = [(sketcher.hope(mesh), mesh) for mesh in possible]
        logger.info("Sketching %d meshes.", len(hopes))
        best: dict[Shape, list[Sketch]] = {}
        for hope, mesh in sorted(hopes, key=lambda pair: pair[0]):
            family = mesh.total._replace(replica=1, data=1)
            ranks = sorted(sketches[0].rank for sketches in best.values())
            if len(ranks) >= _SHOWN and ranks[_FINALISTS - 1] <= (0, hope):
                break
            to_beat = best[family][0].rank if family in best else (math.inf, 0)
            if (0, hope) >= to_beat:
                continue
            own = sketcher.every(mesh)
            if own[0].rank < to_beat and self._divides(mesh):
                best[family] = own
        if not best:
            assert self._refusal
            raise self._refusal
        return sorted(best.values(), key=lambda sketches: sketches[0].rank)

    def _possible(self) -> list[MeshShape]:
        """Those whose `expert`, `context` and `model` the model has the sizes for.

        What `context` costs is known only for attention, not for another way to mix positions.
        """
        blocks = self._experiment.model.distinct_blocks
        experiment, given = self._experiment, self._machine.mesh
        rows = experiment.data.rows_per_step(given.total.size)
        lenient = dataclasses.replace(experiment.mesh, sharding_tolerance=1)
        taken: dict[Shape, bool] = {}

        def is_possible(mesh: MeshShape) -> bool:
            within = mesh.total._replace(stage=1, replica=1, data=1)
            if within not in taken:
                alone = dataclasses.replace(experiment, mesh=lenient)
                taken[within] = self._divides(MeshShape(within, Shape()), alone)
            cuts_the_batch = rows % (mesh.total.replica * mesh.total.batch_ways) == 0
            compiles = mesh.ici.stage == 1 or self._machine.accelerator.can_divide(mesh.ici.size)
            is_costed = mesh.ici.context == 1 or all(b.attention for b in blocks)
            return taken[within] and cuts_the_batch and compiles and is_costed

        every = meshes.every_mesh(given.total.size, given.ici.size, experiment.model.num_layers)
        if found := list(filter(is_possible, every)):
            return found
        raise InputError(
            f"no mesh of {given.total.size} devices divides both the model and a batch of {rows} "
            f"rows. Give a batch that is a multiple of {given.total.size}, or "
            "another NUM_DEVICES.",
            "BATCH_SIZE",
            "PERCORE_BATCH_SIZE",
            "NUM_DEVICES",
        )

    def _divides(self, mesh: MeshShape, experiment: Experiment | None = None) -> bool:
        try:
            check_axes((experiment or self._experiment).on(mesh))
        except InputError as error:
            self._refusal = error
            return False
        return True

    def _search(self, sketches: list[Sketch]) -> Search:
        mesh = sketches[0].mesh
        logger.info("Searching the mesh %s.", mesh.total)
        machine = dataclasses.replace(self._machine, mesh=mesh)
        starts = list(dict.fromkeys((s.schedule, s.microbatches) for s in sketches))[:_STARTS]
        return Search(self._experiment.on(mesh), machine, self._policies, starts, _BUDGET)
