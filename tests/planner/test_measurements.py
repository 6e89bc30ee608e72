"""`plan --machine`. The measurements here are made up, so that the right time is known."""

import dataclasses
import json
from pathlib import Path

import pytest

from paxlite.planner.measurements import Measurements, Sample
from tests import plain

TOKENS = 8 * 8
# Products take no time, so a layer takes 1 second forward and 2 backward, and the head 3.
LAYER_VALUES = (4 * 16 + 32 + 16) * TOKENS
MACHINE = Measurements(
    device_kind="cpu",
    dtype="float32",
    attention_kernel="blockwise",
    attention_flops=1e30,
    product_flops=1e30,
    model_axis=1,
    forward=Sample(1, 0, 0, LAYER_VALUES),
    backward=Sample(2, 0, 0, LAYER_VALUES),
    embedding=Sample(1e-9, 0, 0, 1e9),
    head=Sample(3, 0, 0, 256 * TOKENS),
    update_bytes=1e30,
    devices_together=1,
    devices_at_once=2,
    stage_bytes=1e30,
    axis_bytes={},
    host_bytes=1e30,
)
TWO_STAGES = {"NUM_STAGES": 2, "NUM_LAYERS": 3, "LAYER_SPLIT": [2, 1], "NUM_MICROBATCHES": 4}
TWO_STAGES |= {"BATCH_SIZE": 32, "PIPELINE_SCHEDULE": "gpipe"}


@pytest.mark.parametrize(
    ("macros", "changes", "seconds"),
    [
        ({}, {}, 4 * 3 + 3),
        ({"NUM_LAYERS": 8, "BATCH_SIZE": 16}, {}, 2 * (8 * 3 + 3)),
        (TWO_STAGES, {}, 2 + 4 * (1 + 3) + 2 + 4 * 4),
        (TWO_STAGES, {"devices_at_once": 1}, 4 * (3 * 3 + 3)),
        (TWO_STAGES, {"stage_bytes": TOKENS * 16 * 4}, 36 + 2),
        (TWO_STAGES, {"stage_bytes": TOKENS * 16 * 4, "dcn_shape": {"stage": 2}}, 36),
    ],
    ids=[
        "as measured",
        "larger",
        "stages overlap",
        "stages share a core",
        "a slow link",
        "another",
    ],
)
def test_the_time_follows_the_measurements(paxlite, macros, changes, seconds):
    dataclasses.replace(MACHINE, **changes).write("machine.json")
    status, out, log = paxlite("plan", *plain.flags(**macros), "--machine=machine.json", "--json")
    assert status == 0, log
    assert json.loads(out)["estimated_step_seconds"] == pytest.approx(seconds, rel=0.01)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_again_is_the_same(tmp_path, encoding):
    MACHINE.write(file := str(tmp_path / "machine.json"))
    Path(file).write_text(Path(file).read_text(), encoding, newline="\r\n")
    assert Measurements.read(file) == MACHINE


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "is cut short or damaged"),
        (lambda text: "", "is cut short or damaged"),
        (lambda text: "[1, 2]", "another kind of file"),
        (lambda text: text.replace("host_bytes", "other"), "it lacks 'host_bytes'"),
        (lambda text: text.replace('"model_axis": 1', '"model_axis": 0'), "its model_axis is 0"),
        (lambda text: text.replace('"seconds": 2', '"seconds": NaN'), "its seconds is nan"),
        (lambda text: text.replace('"seconds": 2', '"seconds": "2"'), "its seconds is '2'"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade paxlite"),
        (lambda text: text.replace('"cpu"', '"NVIDIA H100"'), "was measured on 'NVIDIA H100', but"),
    ],
)
def test_a_file_that_is_torn_or_from_other_hardware_is_refused(paxlite, spoil, message):
    MACHINE.write("machine.json")
    Path("machine.json").write_text(spoil(Path("machine.json").read_text()))
    status, out, log = paxlite("plan", *plain.flags(), "--machine=machine.json")
    assert (status, out, message in log, log.count("\n")) == (2, "", True, 1), log


def test_a_file_that_is_not_there_is_refused(paxlite):
    status, _, log = paxlite("plan", *plain.flags(), "--machine=absent.json")
    assert (status, "cannot read --machine=absent.json" in log) == (2, True)
