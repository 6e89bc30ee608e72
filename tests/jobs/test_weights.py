"""Every command takes the weights that the optimizer means to be used."""

import json
from pathlib import Path

import pytest

from paxlite.checkpoints import arrays, evaluation_weights
from tests import plain, runs

SCHEDULE_FREE = {"OPTIMIZER": "@optax.contrib.schedule_free_adamw", "MAX_STEPS": 4}


def test_a_schedule_free_run_is_scored_by_its_average(paxlite, monkeypatch):
    def held_out_loss(folder, **macros):
        status, out, log = paxlite("eval", *runs.light(folder, **SCHEDULE_FREE, **macros))
        assert status == 0, log
        return json.loads(out)["loss"]

    assert paxlite(*runs.light("run", **SCHEDULE_FREE))[0] == 0
    (row,) = plain.metrics(Path("run"), "eval_loss")
    assert held_out_loss("run") == pytest.approx(row["eval_loss"], rel=1e-6)
    assert held_out_loss("other", INIT_FROM="run") == pytest.approx(row["eval_loss"], rel=1e-6)

    with monkeypatch.context() as patch:
        patch.setattr(evaluation_weights, "filled_by", lambda fill, arrays: fill)
        assert held_out_loss("run") != pytest.approx(row["eval_loss"], rel=1e-4)

    def with_z_spoilt(reader, wanted, read=arrays.Reader.fill):
        read(reader, wanted)
        for piece in wanted:
            piece.data[...] += "z" in piece.path

    monkeypatch.setattr(arrays.Reader, "fill", with_z_spoilt)
    status, _, log = paxlite("eval", *runs.light("run", **SCHEDULE_FREE))
    assert (status, "does not match its checksum" in log) == (2, True)
