"""The same command goes on where it stopped, on any layout, and never from damage."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from paxlite.checkpoints import manifest
from tests import plain, runs


def stored(folder, step):
    return ocp.PyTreeCheckpointer().restore(Path(folder, "checkpoints", str(step)).absolute())


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_ten_steps_are_five_and_five_bit_for_bit(paxlite, unbroken):
    assert paxlite(*runs.flags("run", MAX_STEPS=5))[0] == 0
    status, _, log = paxlite(*runs.flags("run"))
    assert status == 0
    assert "Restored step 5. Changed since then:\n  MAX_STEPS: 5 -> 10\n" in log
    # The shorter run also evaluated at its own end.
    resumed = [row for row in runs.history("run") if "loss" in row or row["step"] != 5]
    assert resumed == runs.history(unbroken)
    jax.tree.map(np.testing.assert_array_equal, stored("run", 10), stored(unbroken, 10))
    assert runs.steps("run") == [6, 8, 10]


def test_a_finished_run_says_so_and_changes_nothing(paxlite, copy):
    before = files(copy)
    status, _, log = paxlite(f"--job_log_dir={copy}")
    assert (status, "This run has finished, at step 10" in log) == (0, True)
    assert files(copy) == before


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(
            {"NUM_STAGES": 1, "USE_REPEATED_LAYER": False, "FUSED_QKV": True, "NUM_KV_HEADS": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"PIPELINE_SCHEDULE": "spmd", "CHUNKS_PER_STAGE": 2, "ICI_MESH_SHAPE": [2, 1, 2, 2]},
            marks=pytest.mark.slow,
        ),
        {
            "LAYER_SPLIT": [1, 3],
            "CHECKPOINT_POLICY": "offload_dots",
            "ICI_MESH_SHAPE": [2, 2, 1, 1],
        },
    ],
    ids=["one stage", "spmd", "replicas"],
)
def test_a_rollback_goes_on_and_saves_on_another_layout(paxlite, copy, unbroken, layout):
    assert paxlite(*runs.flags(copy, **layout), "--checkpoint_step=6")[0] == 0
    plain.assert_close(runs.history(copy), runs.history(unbroken), 1e-4)
    plain.assert_close(stored(copy, 10), stored(unbroken, 10), 1e-3)
    aside = sorted(re.sub(r"\d{9,}-", "", path.name) for path in (copy / "set_aside").iterdir())
    assert aside == ["README", "metrics.jsonl", "rolled-back-10", "rolled-back-8"]


@pytest.mark.slow
def test_blocks_that_differ_resume_on_another_layout_with_what_they_sow(paxlite):
    model = {"NUM_LAYERS": 7, "FIRST_BLOCKS": "[@Mixer()]", "BLOCK": "[@Sower(), @RowMixer()]"}
    model |= {"FROZEN": "['^layers/0/']", "CHECKPOINT_POLICY": "save_dot_only", "MAX_STEPS": 4}
    assert paxlite(*runs.flags("a", **model), "--gin_import=tests.user_code")[0] == 0
    shutil.copytree("a", "b")
    other = runs.flags("b", NUM_STAGES=3, LAYER_SPLIT=[2, 0, 5], **model)
    assert paxlite(*other, "--gin_import=tests.user_code", "--checkpoint_step=2")[0] == 0
    assert {"losses/gate", "metrics/layer"} < plain.metrics(Path("b"))[-1].keys()
    plain.assert_close(
        plain.metrics(Path("b"))[-1]["losses/gate"], plain.metrics(Path("a"))[-1]["losses/gate"]
    )
    plain.assert_close(stored("b", 4), stored("a", 4), 1e-3)


def flip_a_weight(checkpoint):
    wanted = stored(checkpoint.parent.parent, checkpoint.name)["weights"]["embedding"]["table"]
    for file in checkpoint.glob("*/d/*"):
        content = bytearray(file.read_bytes())
        if (at := content.find(wanted.tobytes())) >= 0:
            content[at + 100] ^= 1
            return file.write_bytes(content)
    raise AssertionError


def empty(checkpoint):
    shutil.rmtree(checkpoint)
    checkpoint.mkdir()


def change_the_position(checkpoint):
    file = checkpoint / manifest.FILE_NAME
    file.write_text(file.read_text().replace('"examples": 80', '"examples": 81'))


@pytest.mark.parametrize("damage", [flip_a_weight, empty, runs.truncate, change_the_position])
def test_a_damaged_checkpoint_is_named_and_set_aside(paxlite, copy, damage):
    damage(copy / "checkpoints/10")
    damaged = files(copy / "checkpoints/10")
    status, _, log = paxlite(*runs.flags(copy, MAX_STEPS=8))
    assert status == 0
    assert f"warning: The checkpoint {copy}/checkpoints/10 is damaged" in log
    assert "Restored step 8" in log
    (aside,) = (copy / "set_aside").glob("*-damaged-10")
    assert files(aside) == damaged
    assert runs.steps(copy) == [2, 4, 6, 8]


def test_with_no_whole_checkpoint_it_stops_every_time(paxlite, copy):
    for step in runs.steps(copy):
        runs.truncate(copy / "checkpoints" / str(step))
    before = files(copy)
    for _ in range(2):
        status, _, log = paxlite(*runs.flags(copy))
        assert (status, "is whole: [10, 8, 6, 4, 2]" in log) == (2, True)
    assert files(copy) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"NUM_HEADS": 4}, "width): [(2, 2, 8)] -> [(4, 4, 4)]"),
        ({"NUM_LAYERS": 6}, "NUM_LAYERS: 4 -> 6"),
        ({"NUM_KV_HEADS": 1}, "key.kernel: float32[16, 16] -> float32[16, 8]"),
        ({"FeedForward.activation": "@jax.nn.relu"}, "activation: gelu -> relu"),
        ({"OPTIMIZER": "@optax.lion"}, "another optimizer"),
    ],
)
def test_another_model_is_refused_with_the_differences(paxlite, copy, change, message):
    before = files(copy)
    status, _, log = paxlite(*runs.flags(copy, MAX_STEPS=12, **change))
    assert (status, message in log) == (2, True), log
    assert files(copy) == before


def test_other_data_and_hyperparameters_are_listed(paxlite, copy):
    Path("new.txt").write_text("something else entirely, " * 9)
    changes = {"TRAIN_FILES": "new.txt", "DROPOUT_RATE": 0, "WEIGHT_DECAY": 0, "BATCH_SIZE": 4}
    status, _, log = paxlite(*runs.flags(copy, MAX_STEPS=11, **changes))
    assert status == 0
    for line in ("DROPOUT_RATE: 0.1 -> 0\n", "BATCH_SIZE: 8 -> 4\n", "new.txt is a new source"):
        assert line in log
    assert manifest.Manifest.read(copy / "checkpoints/11").examples == 84


def test_a_step_that_was_never_saved_is_refused_with_those_that_were(paxlite, copy):
    status, _, log = paxlite(*runs.flags(copy), "--checkpoint_step=5")
    assert (status, "[2, 4, 6, 8, 10]" in log) == (2, True)


def test_a_newer_format_is_not_taken_for_damage(paxlite, copy, monkeypatch):
    monkeypatch.setattr(manifest, "FORMAT_VERSION", 0)
    status, _, log = paxlite(*runs.flags(copy))
    assert (status, "Upgrade paxlite" in log, "damaged:" in log) == (2, True, False)


def test_retention_spares_milestones_and_the_users_own_files(paxlite, copy):
    for name in ("notes", "3.partial"):
        (copy / "checkpoints" / name).mkdir()
    kept = {"CHECKPOINTS_TO_KEEP": 1, "KEEP_EVERY_N_STEPS": 4}
    assert paxlite(*runs.flags(copy, MAX_STEPS=11, **kept))[0] == 0
    assert {path.name for path in (copy / "checkpoints").iterdir()} == {"4", "8", "11", "notes"}


def test_init_from_takes_the_weights_alone_and_eval_scores_them(paxlite, unbroken):
    macros = {"INIT_FROM": unbroken, "OPTIMIZER": "@optax.noisy_sgd", "LEARNING_RATE": 0}
    macros |= {"optax.noisy_sgd.key": 0, "optax.noisy_sgd.eta": 0}  # Its state holds a random key.
    status, out, _ = paxlite("eval", *runs.flags("run", **macros))
    assert (status, json.loads(out)["loss"]) == (0, runs.history(unbroken)[-1]["eval_loss"])
    assert not Path("run").exists()

    assert paxlite(*runs.flags("run", MAX_STEPS=1, **macros))[0] == 0
    jax.tree.map(
        np.testing.assert_array_equal, stored("run", 1)["weights"], stored(unbroken, 10)["weights"]
    )
    status, _, log = paxlite(*runs.flags("run", MAX_STEPS=1, **macros | {"INIT_FROM": "gone"}))
    assert (status, "Restored step 1" in log) == (0, True)

    status, _, log = paxlite(*runs.flags("other", INIT_FROM="gone"))
    assert (status, "command line: there is no gone on the disk" in log) == (2, True)
    assert not Path("other").exists()


def test_eval_counts_every_token_and_moves_nothing(paxlite, copy):
    flip_a_weight(copy / "checkpoints/10")
    before = files(copy)
    status, out, log = paxlite("eval", f"--job_log_dir={copy}", "--gin.EVAL_STEPS=None")
    assert "are scored" not in log
    result = json.loads(out)
    assert (status, result["step"], result["tokens"]) == (0, 8, len(runs.TEXT.read_bytes()))
    assert result["perplexity"] == pytest.approx(np.exp(result["loss"]))
    _, out, log = paxlite("eval", f"--job_log_dir={copy}", "--checkpoint_step=4")
    assert re.search(r"EVAL_STEPS is 3, so only \d+ of the \d+ rows of EVAL_FILES are scored", log)
    assert json.loads(out)["loss"] == plain.metrics(copy, "eval_loss")[0]["eval_loss"]
    assert files(copy) == before


def test_stock_orbax_opens_a_checkpoint_by_the_snippet_in_the_docs(copy, monkeypatch):
    page = (runs.TESTS.parent / "docs/checkpoints.md").read_text()
    (snippet,) = (s for s in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "orbax" in s)
    monkeypatch.chdir(copy.parent)
    exec(snippet.replace("runs/first/checkpoints/300", "run/checkpoints/10"), names := {})
    assert names["kernel"].shape == (16, 16)


def test_an_optimizer_in_host_memory_resumes_and_is_resumed_from(paxlite, copy, unbroken):
    offloaded = runs.flags(copy, OFFLOAD_OPTIMIZER=True, MAX_STEPS=8)
    assert paxlite(*offloaded, "--checkpoint_step=6")[0] == 0
    assert paxlite(*runs.flags(copy))[0] == 0
    plain.assert_close(runs.history(copy), runs.history(unbroken))


def test_storage_that_does_not_answer_costs_no_checkpoint(paxlite, copy, monkeypatch):
    def blip(*args):
        raise ValueError("UNAVAILABLE: the server is busy")

    monkeypatch.setattr("paxlite.checkpoints.arrays.Reader._fill", blip)
    status, _, log = paxlite(*runs.flags(copy, MAX_STEPS=11))
    assert (status, "Try again" in log, runs.steps(copy)[-1]) == (1, True, 10)


def test_a_run_can_go_on_from_a_link_to_a_checkpoint(paxlite, unbroken, tmp_path):
    (tmp_path / "fork/checkpoints").mkdir(parents=True)
    (tmp_path / "fork/checkpoints/6").symlink_to(unbroken / "checkpoints/6")
    assert paxlite(*runs.flags("fork", CHECKPOINTS_TO_KEEP=1))[0] == 0
    assert (runs.steps("fork"), 6 in runs.steps(unbroken)) == ([10], True)


def test_a_stop_during_a_repeated_evaluation_takes_no_step(paxlite, unbroken):
    given = runs.flags("run", EVAL_INTERVAL_STEPS=1, MAX_RUN_SECONDS=0.01)
    assert [paxlite(*given)[0], paxlite(*given)[0], runs.steps("run")] == [0, 0, [1]]
