import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

from paxlite.jobs.report import Run
from paxlite.run.clock import Attempt
from tests import runs


def test_work_that_a_restart_repeats_is_not_goodput():
    def attempt(started, first, last):
        return Attempt(started, first, last, {"compiling": 10, "steps": last - first})

    attempts = [attempt(0, 0, 50), attempt(100, 40, 45), attempt(200, 30, 100)]
    run = Run("run", {"loss": {100: 1.0}, "eval_loss": {}}, attempts)
    assert run.seconds()["redone after a restart"] == pytest.approx(20 + 5)
    assert "goodput 64.5% of 155.0 s, in 3 attempts with 125.0 s between" in run.summary()


def test_runs_are_drawn_side_by_side_even_with_odd_names_and_cut_lines(paxlite, copy, unbroken):
    assert paxlite(*runs.flags(copy), "--checkpoint_step=6")[0] == 0
    odd = shutil.copytree(unbroken, Path("_$\\oops$"))
    shutil.rmtree(odd / "attempts")
    with (odd / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "loss": null}\r\n\n{"step": 12, "lo')
    status, out, log = paxlite("report", copy, odd, "--output=new/both.png")
    assert (status, "in 2 attempts" in out, "no record of its wall time" in out) == (0, True, True)
    assert "metrics.jsonl:16 is no row" in log
    assert Path("new/both.png").read_bytes().startswith(b"\x89PNG")
    assert all(seconds > 0 for seconds in Run.read(str(copy)).seconds().values())


def test_each_named_loss_and_metric_has_a_panel_under_its_own_name(paxlite, copy, unbroken):
    named = {"losses/z": 0.1, "metrics/<b>$\\oops$": -2.0, "eval_loss/_web": 3.0}
    with (copy / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 10} | named))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        status, out, _ = paxlite("report", copy, unbroken, "--output=both.svg")
    assert (status, "eval_loss/_web 3.0000 at step 10" in out) == (0, True)
    assert {*named, "gradient norm"} <= set(ElementTree.parse("both.svg").getroot().itertext())
    assert Run.read(str(copy)).curves["losses/z"] == {10: 0.1}


def test_what_is_no_run_is_refused(paxlite, copy):
    assert "cannot read the run nowhere" in paxlite("report", "nowhere")[2]
    assert "needs a run folder" in paxlite("report")[2]
    (copy / "attempts/9.json").write_text(json.dumps({"version": 2}))
    assert "Upgrade paxlite" in paxlite("report", copy)[2]
