import numpy as np
import optax
import pytest

from paxlite.optimizer.schedules import WarmupStableDecay
from tests import runs

STABLE = {"LR_SCHEDULE": "@WarmupStableDecay()", "EVAL_FILES": None, "NUM_STAGES": 1}


def test_the_rate_rises_stays_and_falls_in_lines():
    parts = optax.linear_schedule(0, 2, 4), optax.linear_schedule(2, 0.5, 6)
    expected = optax.join_schedules(parts, [10])(np.arange(1, 21))
    np.testing.assert_allclose(WarmupStableDecay(2, 4, 10, 16, 0.25)(np.arange(20)), expected, 1e-6)
    assert WarmupStableDecay(2, 4, None, 1)(10**9) == 2


@pytest.mark.slow
def test_a_decay_set_on_resuming_gives_the_run_that_had_it_from_the_start(paxlite):
    decay = {"DECAY_START": 4, "DECAY_STEPS": 8, "MAX_STEPS": 8}
    assert paxlite(*runs.light("planned", **STABLE | decay))[0] == 0
    assert paxlite(*runs.light("later", **STABLE, MAX_STEPS=6))[0] == 0
    assert runs.history("later")[-1]["learning_rate"] == pytest.approx(1e-2)
    status, _, log = paxlite(*runs.light("later", **STABLE | decay))
    assert (status, "the rate drops at once" in log) == (0, True)
    status, _, log = paxlite(*runs.light("later", **STABLE | decay), "--checkpoint_step=4")
    assert (status, "the rate drops at once" in log) == (0, False)
    assert runs.history("later") == runs.history("planned")
    assert runs.history("later")[-1]["learning_rate"] == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        (STABLE | {"DECAY_START": 1}, "WARMUP_STEPS is 2, DECAY_START is 1 and"),
        (STABLE | {"DECAY_START": 1000}, "DECAY_START is 1000 and DECAY_STEPS is 1000"),
        ({"DECAY_START": 5}, "nothing uses DECAY_START"),
    ],
)
def test_a_decay_that_cannot_start_is_refused(paxlite, macros, message):
    status, _, log = paxlite("config", *runs.light("run", **macros))
    assert (status, message in log) == (2, True), log
