import itertools
import random

import pytest

from paxlite import CheckpointPolicy
from paxlite.errors import InputError
from paxlite.stages import schedules
from paxlite.stages.actions import Work
from paxlite.stages.balance import balanced_split
from paxlite.stages.layout import Layout, round_and_round, there_and_back
from paxlite.stages.pipelining import Pipelining
from paxlite.stages.schedules import gpipe, one_forward_one_backward
from paxlite.stages.simulator import simulate, validate
from tests import plain


def even(stages, passes=1, way=round_and_round):
    policies = [CheckpointPolicy.SAVE_NOTHING] * stages
    return Layout.of([1] * stages * passes, way(stages, passes), policies)


def timeline(name, stages, microbatches, passes=None, **settings):
    """With F, B and W of equal cost."""
    pipelining = Pipelining(stages, microbatches, name, chunks_per_stage=passes, **settings)
    route = pipelining.route
    layout = Layout.of([1] * len(route), route, [CheckpointPolicy.SAVE_NOTHING] * stages)
    work = [Work(1, 1, 1)] * len(route)
    return simulate(pipelining.actions(layout, work), work)


@pytest.mark.parametrize("generate", [gpipe, one_forward_one_backward])
def test_every_size_is_complete_and_free_of_deadlock(generate):
    for stages, passes, microbatches in itertools.product(range(1, 8), range(1, 5), range(1, 24)):
        schedule = generate(even(stages, passes), microbatches)
        validate(schedule, even(stages, passes), microbatches)
        assert sum(map(len, schedule)) == 2 * stages * passes * microbatches


@pytest.mark.parametrize(
    ("generate", "way"),
    [
        (schedules.interleaved, round_and_round),
        (schedules.zero_bubble, round_and_round),
        (schedules.zero_bubble, there_and_back),
    ],
)
def test_any_costs_and_any_room_give_a_valid_schedule_that_keeps_to_the_room(generate, way):
    draw = random.Random(0)
    for _ in range(100):
        stages, passes, microbatches = draw.randint(1, 6), draw.randint(1, 3), draw.randint(1, 14)
        layout, room = even(stages, passes, way), passes * draw.randint(1, stages + 1)
        layers = [draw.choice([0, 1, 2, 5]) for _ in layout.chunks]
        work = [Work(n, n * draw.uniform(1, 2), n * draw.uniform(0.5, 1)) for n in layers]
        schedule = generate(layout, microbatches, work, room)
        validate(schedule, layout, microbatches)
        assert max(map(simulate(schedule, work).peak_live, range(stages))) <= room


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved"])
@pytest.mark.parametrize(("p", "v", "m"), [(2, 1, 8), (4, 1, 3), (4, 2, 8), (4, 3, 12), (3, 2, 7)])
def test_the_bubble_is_the_published_one(name, p, v, m):
    assert timeline(name, p, m, v).bubble == pytest.approx((p - 1) / (v * m))


@pytest.mark.parametrize(("p", "m"), [(2, 8), (4, 8), (4, 16), (8, 32)])
def test_zero_bubble_schedules_meet_their_formulas_in_the_memory_of_1f1b(p, m):
    split, v = timeline("zero_bubble", p, m), timeline("zbv", p, m, max_live_microbatches=p)
    assert split.bubble == pytest.approx((p - 1) / (3 * m))
    # All that is left is the wait for the first microbatch, which no order can fill.
    assert v.bubble == pytest.approx((p - 1) / (6 * m))
    assert max(map(split.peak_live, range(p))) == p == max(map(v.peak_live, range(p))) / 2


def test_1f1b_holds_as_many_microbatches_as_there_are_stages_left():
    assert list(map(timeline("1f1b", 4, 64).peak_live, range(4))) == [4, 3, 2, 1]
    assert timeline("gpipe", 4, 64).peak_live(3) == 64


def test_ordering_by_cost_beats_a_fixed_order_on_uneven_chunks():
    layout, work = even(2, 2), [Work(n, n, n) for n in (4, 1, 1, 4)]
    found = schedules.interleaved(layout, 8, work, schedules.room_for_1f1b(layout, 8) + 2)
    fixed = one_forward_one_backward(layout, 8)
    assert simulate(found, work).duration < simulate(fixed, work).duration


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda actions: actions[:-1], r"stage 1 lacks B\(chunk 1, microbatch 1\)"),
        (lambda actions: actions + actions[:1], "too many"),
        (lambda actions: actions[::-1], r"deadlocks: stage 0 waits at B\(chunk 0"),
    ],
)
def test_the_validator_names_the_fault(spoil, message):
    first, second = gpipe(even(2), 2)
    with pytest.raises(InputError, match=message):
        validate([first, spoil(second)], even(2), 2)


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"PIPELINE_SCHEDULE": "@no_backward"}, "command line: the schedule of stage 0 lacks"),
        ({"PIPELINE_SCHEDULE": "gpipe", "MAX_LIVE_MICROBATCHES": 2}, "stage 0 holds 4"),
        ({"PIPELINE_SCHEDULE": "v_half", "CHUNKS_PER_STAGE": 1}, "has 2 chunks on each stage"),
        ({"PIPELINE_SCHEDULE": "v_half", "NUM_MICROBATCHES": 1}, "too few .* Give at least 2"),
    ],
)
def test_a_schedule_is_checked_with_the_config(macros, message):
    with pytest.raises(InputError, match=message):
        plain.experiment(**{"NUM_STAGES": 2, "NUM_MICROBATCHES": 4} | macros)


def of_alike_layers(count, route, costs, head_cost):
    return list(balanced_split(route, [[cost] * count for cost in costs], head_cost))


def test_the_split_counts_the_head_and_each_stages_recomputation():
    assert of_alike_layers(8, [0, 1], [1, 1], head_cost=2.5) == [5, 3]
    assert of_alike_layers(7, [0, 1, 2, 3], [1] * 4, head_cost=0.5) == [2, 2, 2, 1]
    assert of_alike_layers(8, [0, 1, 0, 1], [1, 1], head_cost=0) == [2, 2, 2, 2]
    assert of_alike_layers(7, [0, 1], [4, 3], head_cost=0) == [3, 4]


@pytest.mark.parametrize("head", [0, 0.4, 1.5, 3.2, 20])
@pytest.mark.parametrize("pattern", [[1], [1, 1, 4], [1] * 6 + [3] * 3, [5, 1, 1, 1, 2]])
def test_no_split_has_a_faster_slowest_stage(head, pattern):
    def slowest(split):
        a, b, _ = itertools.accumulate(split)
        return max(sum(costs[:a]), sum(costs[a:b]), sum(costs[b:]) + head)

    for layers in range(1, 10):
        costs = (pattern * 9)[:layers]
        splits = (s for s in itertools.product(range(10), repeat=3) if sum(s) == layers)
        found = balanced_split([0, 1, 2], [costs] * 3, head)
        assert sum(found) == layers
        assert slowest(found) == min(map(slowest, splits))


def test_v_half_is_valid_at_every_size_in_about_half_the_memory():
    for p, extra in itertools.product(range(1, 12), (0, 1, 7)):
        found = timeline("v_half", p, p + extra)
        assert max(map(found.peak_live, range(p))) <= 2 * (p // 2 + 1)


def test_v_half_has_under_six_tenths_of_the_memory_and_seven_of_the_bubble():
    half, whole = timeline("v_half", 16, 64), timeline("1f1b", 16, 64)
    assert max(map(half.peak_live, range(16))) / 2 <= 0.6 * whole.peak_live(0)
    assert half.bubble <= 0.7 * whole.bubble
