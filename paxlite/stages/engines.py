"""The two ways to run a layout: stage by stage, or as one program. To the executor they are one."""

import functools
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from paxlite.hardware.mesh import mesh_of
from paxlite.stages import simulator, units
from paxlite.stages.actions import Action, Kind
from paxlite.stages.layout import Layout, OneProgramLayout
from paxlite.stages.pipelining import Pipelining, work_of
from paxlite.stages.trainee import Trainee
from paxlite.stages.units import Unit


class Engine(NamedTuple):
    meshes: list[Mesh]
    microbatches: int
    stage_of: list[int]  # Each chunk's mesh.
    chunks: list[list[Unit]]  # Their layers.
    order: list[Action]


@functools.singledispatch
def engine(layout: Layout, trainee: Trainee, settings: Pipelining, grid: np.ndarray) -> Engine:
    """Each stage has programs of its own, which are called in the schedule's order."""
    meshes = [mesh_of(grid[stage : stage + 1]) for stage in range(len(grid))]
    chunks = [units.layers(trainee, settings, c, meshes[c.stage]) for c in layout.chunks]
    work = work_of(layout, trainee)
    order = [slot.action for slot in simulator.simulate(settings.actions(layout, work), work).slots]
    return Engine(meshes, settings.num_microbatches, settings.route, chunks, order)


@engine.register
def _one_program(
    layout: OneProgramLayout, trainee: Trainee, settings: Pipelining, grid: np.ndarray
) -> Engine:
    """One stage with one chunk, and the batch as one microbatch. `Pipeline` does the rest."""
    mesh = mesh_of(grid)
    order = [Action(Kind.FORWARD, 0, 0), Action(Kind.BACKWARD, 0, 0)]
    return Engine([mesh], 1, [0], [[units.whole_pipeline(trainee, layout, settings, mesh)]], order)
