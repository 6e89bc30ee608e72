import functools
import itertools
import json
from pathlib import Path

import pytest

from paxlite import CheckpointPolicy, config
from paxlite.planner.request import Request
from paxlite.planner.search import SCHEDULES, Choice, Search
from tests import plain, runs

REAL = {"MODEL_DIMS": 2048, "HIDDEN_DIMS": 8192, "NUM_HEADS": 16, "MAX_SEQ_LEN": 2048}
REAL |= {"VOCAB_SIZE": 16384, "FPROP_DTYPE": "bfloat16", "DEVICE_KIND": "'H100'"}
FEW = ["SAVE_EVERYTHING", "SAVE_CONTEXT_AND_OUT_PROJ", "SAVE_NOTHING", "OFFLOAD_DOTS"]


@pytest.fixture(scope="module")
def search():
    macros = REAL | {"BlockwiseAttention.block_size": 512}
    experiment = plain.experiment(NUM_STAGES=2, NUM_LAYERS=4, BATCH_SIZE=4, **macros)
    search = Search(experiment, Request(experiment).machine)
    search.policies = [CheckpointPolicy[name] for name in FEW]
    return search


def every_choice(search):
    for schedule, count in itertools.product(SCHEDULES, search.counts):
        if schedule == "v_half" and count < 2:
            continue
        chunks = 4 if schedule in ("interleaved", "zbv", "v_half") else 2
        splits = itertools.product(range(5), repeat=chunks)
        for split in (split for split in splits if sum(split) == 4):
            for policies in itertools.product(search.policies, repeat=2):
                yield Choice(schedule, count, split, policies)


@pytest.mark.slow
def test_the_search_finds_the_optimum_of_trying_every_choice(search):
    plans = [search.plan(choice) for choice in every_choice(search)]
    plans = [(max(memory.peak for memory in plan.memory), plan.seconds) for plan in plans]
    least, needed = min(plans)[0], min(plans, key=lambda plan: plan[::-1])[0]
    for share in (0.01, 0.1, 0.2, 0.35, 0.5, 0.75, 2):
        search.allow(limit := least + share * (needed - least))
        found = search.plan(search.best())
        best = min(seconds for peak, seconds in plans if peak <= limit)
        assert (found.excess, found.seconds) == (0, pytest.approx(best)), share


@pytest.mark.slow
def test_a_large_model_does_no_worse_than_under_its_best_even_split():
    kind = ["DEVICE_KIND = 'TPU v5e'"]
    experiment = config.load(["llama2_70b.gin"], kind, mesh_selector="tpu-v5e-64-4").experiment
    search = Search(experiment, Request(experiment).machine)
    even = Choice("interleaved", 16, (10,) * 8, (CheckpointPolicy.OFFLOAD_FEED_FORWARD,) * 4)
    assert search.rank(search.best()) <= search.rank(even)


def test_with_plenty_of_memory_all_is_saved_on_the_device(search):
    search.allow(1e15)
    assert set(search.best().policies) == {CheckpointPolicy.SAVE_EVERYTHING}


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_figures_that_are_scaled_from_one_trace_are_those_of_a_trace_of_their_own(search, schedule):
    split = (3, 1) if schedule == "1f1b" else (0, 3, 0, 1)
    choice = Choice(schedule, 2, split, tuple(search.policies[::3]))
    experiment = choice.applied_to(search.experiment)
    exact = Request(experiment).plan()
    for scaled, own in zip(search.plan(choice).memory, exact.memory, strict=True):
        assert scaled == pytest.approx(own, rel=0.02)
    assert search.plan(choice).seconds == pytest.approx(exact.seconds)


@pytest.mark.slow
def test_it_counts_each_layer_by_its_own_block_and_by_what_is_frozen():
    macros = REAL | {"BLOCK": "[@wide/DecoderBlock(), @DecoderBlock()]", "NUM_LAYERS": 9}
    macros |= {"wide/FeedForward.hidden_dims": 16384, "FROZEN": "['^embedding/', 'layers/[0-4]/']"}
    experiment = plain.experiment(NUM_STAGES=2, **macros | {"BlockwiseAttention.block_size": 512})
    search = Search(experiment, Request(experiment).machine)
    best = search.best()
    exact = Request(best.applied_to(experiment)).plan()
    for scaled, own in zip(search.plan(best).memory, exact.memory, strict=True):
        assert scaled.peak == pytest.approx(own.peak, rel=0.05)
    assert search.plan(best).seconds == pytest.approx(exact.seconds)
    assert exact.seconds <= Request(experiment).plan().seconds


@pytest.mark.slow
def test_what_it_prints_fits_and_trains_as_it_is(paxlite):
    Path("mine.gin").write_text(paxlite("config", *runs.light("run", MAX_STEPS=2))[1])
    paxlite = functools.partial(paxlite, "--gin_import=" + str(runs.TESTS / "user_code.py"))
    plan = lambda *more: json.loads(paxlite("plan", "--gin_file=mine.gin", "--json", *more)[1])
    limit = f"--device_memory={max(stage['peak_bytes'] for stage in plan()['stages']) * 0.9:.0f}B"
    Path("found.gin").write_text(paxlite("plan", "--gin_file=mine.gin", "--search", limit)[1])
    assert (plan(limit)["fits"], plan(limit, "--gin_file=found.gin")["fits"]) == (False, True)
    assert paxlite("--gin_file=mine.gin", "--gin_file=found.gin")[0] == 0

    status, out, log = paxlite("plan", "--gin_file=mine.gin", "--search", "--device_memory=20KB")
    assert (status, out, "nothing fits" in log, "add stages" in log) == (2, "", True, True)


@pytest.mark.parametrize("given", ["--gin.NUM_MICROBATCHES=2", "--gin_file=tiny_nested.gin"])
def test_a_setting_that_would_override_its_answer_is_refused(paxlite, given):
    status, _, log = paxlite("plan", "--gin_file=tiny.gin", given, "--search")
    assert (status, "would override" in log) == (2, True)
