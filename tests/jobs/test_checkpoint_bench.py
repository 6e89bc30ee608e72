import csv
from pathlib import Path

import jax
import pytest

from paxlite import config
from paxlite.cli import flags
from paxlite.jobs import checkpoint_bench
from tests import plain, runs


def table(folder):
    return [
        row
        for file in sorted(Path(folder).iterdir())
        for row in csv.DictReader(file.open(newline=""))
    ]


def test_rounds_are_recorded_and_leave_nothing_to_resume_from(paxlite):
    given = ["--rounds=2", "--metrics_path=csv", '--node_attribute=rack=a,"b', "--job_log_dir=run"]
    status, out, _ = paxlite("checkpoint_bench", *plain.flags(NUM_STAGES=2), *given)
    assert status == 0
    assert "GB/s" in out
    assert "page cache" in out
    first, second = table("csv")
    assert list(first) == [*checkpoint_bench.COLUMNS[:3], "rack", *checkpoint_bench.COLUMNS[3:]]
    assert (second["checkpoint_id"], second["rank"], second["rack"]) == ("2", "0", 'a,"b')
    weights = sum(w.nbytes for w in jax.tree.leaves(plain.init(plain.experiment().model)))
    assert int(first["bytes"]) == 3 * weights + 4 * (4 + 2)  # Adam's moments, and its counts.
    assert 0 < float(first["save_blocking_seconds"]) < float(first["save_seconds"])
    assert not list(Path("run").iterdir())


@pytest.mark.parametrize("axis", ["data", "replica"])
def test_each_process_writes_its_own_share_and_its_own_file(tmp_path, axis):
    """Replicas hold the same state, and share out the writing."""
    given = ["--parameters=1M", "--rounds=1", f"--metrics_path={tmp_path}/csv"]
    given.append(f"--gin.ICI_MESH_SHAPE={{{axis}: 2}}")
    results = runs.several(2, ["checkpoint_bench", *given, f"--job_log_dir={tmp_path}"])
    assert [result.status for result in results] == [0, 0], results
    assert [row["rank"] for row in table(tmp_path / "csv")] == ["0", "1"]
    assert [int(row["bytes"]) for row in table(tmp_path / "csv")] == pytest.approx(
        [6e6] * 2, rel=0.02
    )


@pytest.mark.parametrize(
    ("text", "count"), [("100k", 1e5), ("500M", 5e8), ("1e9", 1e9), ("64B", 64e9)]
)
def test_a_model_is_sized_within_two_percent(text, count):
    bindings = checkpoint_bench.sized_model(flags.parameter_count(text))
    banks = plain.train_step(config.load(bindings=bindings).experiment).executor.banks
    sizes = (leaf.size for bank in banks for leaf in jax.tree.leaves(bank.stored))
    assert sum(sizes) == pytest.approx(count, rel=0.02)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--parameters=10T", "GB of this host's memory"),
        ("--parameters=10T", "GB of the disk"),
        ("--parameters=lots", "as in 500M"),
        ("--node_attribute=rank=1", "not a column yet"),
        ("--rounds=0", "positive integer"),
    ],
)
def test_refuses_before_it_allocates(paxlite, argument, message):
    status, _, log = paxlite("checkpoint_bench", argument)
    assert (status, message in log) == (2, True), log
    assert not list(Path().iterdir())
