"""Offload as steps of the schedule: their order, and their time in the simulator."""

import itertools
import random
import types

import pytest

from paxlite import CheckpointPolicy
from paxlite.planner.request import Request
from paxlite.stages import copies
from paxlite.stages.actions import Action, Work
from paxlite.stages.copies import Copy, Direction
from paxlite.stages.host_link import Cargo
from paxlite.stages.layout import Layout
from paxlite.stages.pipelining import Pipelining
from paxlite.stages.simulator import simulate
from tests import plain, runs

OFFLOAD, SAVE = CheckpointPolicy.OFFLOAD_DOTS, CheckpointPolicy.SAVE_NOTHING


def scheduled(name, microbatches, layers, policies):
    settings = Pipelining(len(policies), microbatches, name)
    layout = Layout.of([layers() for _ in settings.route], settings.route, policies)
    work = [Work(*[len(chunk.layers)] * 3) for chunk in layout.chunks]
    return layout, settings.actions(layout, work), work


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "v_half"])
def test_what_goes_out_comes_back_one_piece_before_it_is_needed(name):
    draw, trips = random.Random(0), 0
    for _ in range(30):
        policies = draw.choices([OFFLOAD, SAVE], k=draw.randint(1, 4))
        layers = lambda: draw.choice([0, 1, 3, 11])
        layout, schedule, work = scheduled(name, draw.randint(4, 6), layers, policies)
        timed = [(s.start, s.end, s.action) for s in simulate(schedule, work).slots]
        order, pieces, done = copies.piece_by_piece(layout, schedule, timed), layout.pieces, {None}
        for action in (step for step in order if isinstance(step, Action)):
            assert action.source(len(pieces)) in done
            done.add(action)
        for stage, policy in enumerate(policies):
            own, on_host = [step for step in order if pieces[step.chunk].stage == stage], set()
            for index, step in enumerate(own):
                if not isinstance(step, Copy):
                    assert step not in on_host
                    latest = step
                elif step.kind is Direction.OUT:
                    assert (policy, latest[1:]) == (OFFLOAD, step.user[1:])
                    on_host.add(step.user)
                    trips += 1
                else:
                    on_host.remove(step.user)
                    assert next(s for s in own[index:] if isinstance(s, Action)) == step.user
            assert not on_host
    assert trips


def test_copies_cost_no_time_until_the_link_is_the_slower():
    _, schedule, work = scheduled("1f1b", 16, lambda: 8, [OFFLOAD] * 4)
    timed = lambda seconds: simulate(schedule, work, 0, {0: Cargo([seconds] * 8, [0] * 8)})
    assert timed(0.9).duration == simulate(schedule, work).duration
    slow = timed(4)
    assert slow.duration > 16 * 8 * 4
    for direction in Direction:
        spans = [span for *span, copy in slow.copies[0] if copy.kind is direction]
        assert len(spans) == 16 * 8
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


@pytest.mark.slow
def test_under_zero_bubble_offload_holds_under_half_of_what_1f1b_saves():
    def held(schedule, policy):
        macros = {"NUM_LAYERS": 32, "NUM_STAGES": 4, "NUM_MICROBATCHES": 16, "BATCH_SIZE": 16}
        macros |= {"PIPELINE_SCHEDULE": schedule, "CHECKPOINT_POLICY": policy, "MAX_SEQ_LEN": 64}
        plan = Request(plain.experiment("llama.gin", HIDDEN_DIMS=56, **macros)).plan()
        return [plan.bytes_over_time(stage)[1][:2].sum(axis=0).max() for stage in plan.stages]

    *offloading, _ = held("zero_bubble", "offload_dots")
    assert max(offloading) < held("1f1b", "save_dot_except_logits")[0] / 2


def test_more_offload_than_the_host_has_is_refused_before_anything_is_written(
    paxlite, monkeypatch, tmp_path
):
    given = runs.light("run", CHECKPOINT_POLICY="offload_layer_input")
    assert "but the host has 1000 B for it" in paxlite("plan", *given, "--host_memory=1KB")[1]
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=1000))
    status, _, log = paxlite(*given)
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert "each device of stage 0 offloads 8 KiB, but the host has 1000 B" in log
