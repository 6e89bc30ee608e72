"""The two ways to run a layout: stage by stage, or as one program. To the executor they are one."""

import functools
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from paxlite.hardware.mesh import mesh_of
from paxlite.stages import copies, simulator, units
from paxlite.stages.actions import Action, Kind
from paxlite.stages.copies import Copy
from paxlite.stages.layout import Layout, OneProgramLayout
from paxlite.stages.pipelining import Pipelining, work_of
from paxlite.stages.trainee import Trainee
from paxlite.stages.units import Unit


class Engine(NamedTuple):
    """Here, each piece of a chunk that offloads is a chunk of its own."""

    meshes: list[Mesh]
    microbatches: int
    stage_of: list[int]  # Each chunk's mesh.
    chunks: list[list[Unit]]  # Their layers.
    order: list[Action | Copy]


@functools.singledispatch
def engine(layout: Layout, trainee: Trainee, settings: Pipelining, grid: np.ndarray) -> Engine:
    """Each stage has programs of its own, which are called in the schedule's order."""
    meshes = [mesh_of(grid[stage : stage + 1]) for stage in range(len(grid))]
    chunks = [units.layers(trainee, settings, p, meshes[p.stage]) for p in layout.pieces]
    work = work_of(layout, trainee)
    schedule = settings.actions(layout, work)
    timed = ((s.start, s.end, s.action) for s in simulator.simulate(schedule, work).slots)
    order = copies.piece_by_piece(layout, schedule, timed)
    stage_of = [piece.stage for piece in layout.pieces]
    return Engine(meshes, settings.num_microbatches, stage_of, chunks, order)


@engine.register
def _one_program(
    layout: OneProgramLayout, trainee: Trainee, settings: Pipelining, grid: np.ndarray
) -> Engine:
    """One stage with one chunk, and the batch as one microbatch. `Pipeline` does the rest."""
    mesh = mesh_of(grid)
    order: list[Action | Copy] = [Action(Kind.FORWARD, 0, 0), Action(Kind.BACKWARD, 0, 0)]
    return Engine([mesh], 1, [0], [[units.whole_pipeline(trainee, layout, settings, mesh)]], order)
