"""`plan --search_mesh`, and the sketches that it goes by."""

import dataclasses
import json
import math
from pathlib import Path

import pytest

from paxlite import CheckpointPolicy
from paxlite.hardware.mesh import MeshShape, Shape
from paxlite.planner import meshes
from paxlite.planner.machine import Machine
from paxlite.planner.request import planned
from paxlite.planner.search import Choice
from paxlite.planner.sketch import Sketcher
from paxlite.stages.pipelining import Pipelining, has_w
from tests import plain, runs
from tests.planner.test_search import REAL


@pytest.mark.parametrize(("devices", "together"), [(64, 8), (48, 8), (12, 12), (7, 1)])
def test_every_mesh_fills_the_hosts_and_keeps_the_talkative_axes_inside(devices, together):
    found = list(meshes.every_mesh(devices, together, most_stages=4))
    assert {(mesh.ici.size, mesh.total.size) for mesh in found} == {(together, devices)}
    assert {(mesh.dcn.model, mesh.dcn.context, mesh.dcn.expert) for mesh in found} == {(1, 1, 1)}
    assert len({mesh.total for mesh in found}) == len(found)
    assert {mesh.total.stage for mesh in found} == {n for n in (1, 2, 3, 4) if devices % n == 0}


@pytest.mark.slow
def test_a_sketch_from_one_trace_is_near_the_plan_of_each_mesh():
    experiment = plain.experiment(NUM_LAYERS=16, BATCH_SIZE=64, **REAL)
    policy = CheckpointPolicy.SAVE_DOT_EXCEPT_LOGITS
    machine = Machine.of("TPU v5p", MeshShape(Shape(replica=16), Shape()), device_memory=1000)
    sketcher = Sketcher(experiment, machine, Shape(data=2, context=2, model=2), (policy,))
    for total, schedule in [
        (Shape(data=16), "1f1b"),
        (Shape(stage=2, replica=2, model=4), "zero_bubble"),
        (Shape(stage=2, data=2, context=4), "interleaved"),
    ]:
        mesh = MeshShape(total, Shape())
        by_count = sketcher._by_count(sketcher._timing(mesh), policy, has_w(schedule))
        sketch = next(s for own in by_count for s in own if s[1:3] == (schedule, 4))
        settings = Pipelining(total.stage, 4, schedule, policy)
        split = tuple(len(chunk.layers) for chunk in settings.layout(experiment.trainee).chunks)
        choice = Choice(schedule, 4, split, (policy,) * total.stage)
        own = choice.applied_to(experiment.on(mesh))
        plan = planned(own, dataclasses.replace(machine, mesh=mesh))
        assert sketch.seconds == pytest.approx(plan.seconds, rel=0.15)
        assert sketch.excess == pytest.approx(max(m.peak for m in plan.memory), rel=0.25)
        needed = sketch.seconds - sum(sketch.losses)
        assert math.isclose(needed, plan.seconds - sum(plan.losses), rel_tol=1e-6)


@pytest.mark.slow
def test_the_layout_that_it_writes_leaves_the_margin_and_trains_as_it_is(paxlite):
    Path("mine.gin").write_text(paxlite("config", *runs.light("run", MAX_STEPS=2))[1])
    given = [f"--gin_import={runs.TESTS / 'user_code.py'}", "--gin_file=mine.gin"]
    given += ["--gin.NUM_DEVICES=4"]
    limit = ["--device_memory=400KB", "--margin=0.5"]
    status, found, log = paxlite("plan", *given, "--search_mesh", *limit)
    assert (status, "why it lost" in log) == (0, True)
    Path("found.gin").write_text(found)
    plan = json.loads(paxlite("plan", *given, "--gin_file=found.gin", "--json")[1])
    assert max(stage["peak_bytes"] for stage in plan["stages"]) <= 200_000
    assert math.prod(plan["ici_mesh_shape"].values()) == 4
    assert paxlite(*given, "--gin_file=found.gin")[0] == 0

    status, out, log = paxlite("plan", *given, "--search_mesh", "--device_memory=20KB")
    assert (status, out, "nothing fits" in log, "is over by" in log) == (2, "", True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--search_mesh"], "Set NUM_DEVICES"),
        (["--search_mesh", "--gin.NUM_STAGES=2"], "would override the NUM_STAGES"),
        (["--search_mesh", "--gin.OFFLOAD_OPTIMIZER=[True,False]"], "Give True or False"),
        (["--search_mesh", "--gin.NUM_DEVICES=7"], "no mesh of 7 devices"),
        (["--search", "--margin=10"], "from 0 to under 1"),
        (["--margin=0.1"], "Add --search or --search_mesh"),
    ],
)
def test_what_cannot_be_searched_is_refused(paxlite, flags, message):
    status, _, log = paxlite("plan", "--gin_file=tiny.gin", *flags)
    assert (status, message in log) == (2, True)
