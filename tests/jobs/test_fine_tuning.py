"""A run with adapters on conversations, from its base to its exports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paxlite.checkpoints import adapters
from paxlite.checkpoints.pieces import Piece
from paxlite.cli.main import main
from tests import plain, runs, sharing
from tests.data.conversations import said, write

ROWS = [{"messages": said(user=f"{n}?", assistant="Yes\x1b⟦"[: 3 + n])} for n in range(3)] * 4
MACROS = {"NUM_LAYERS": 2, "MAX_SEQ_LEN": 64, "BlockwiseAttention.block_size": 64, "BATCH_SIZE": 4}
MACROS |= {"USE_BIAS": True}  # As GPT-2 has, which it is exported as.
MACROS |= {"CHAT_TEMPLATE": "chatml", "TRAIN_FILES": "chat.jsonl", "EVAL_FILES": "chat.jsonl"}
MACROS |= {"CHECKPOINT_EVERY_N_STEPS": 3, "EVAL_INTERVAL_STEPS": 0, "LEARNING_RATE": 0.03}
LORA = {"LORA_RANK": 2, "LORA_ALPHA": 4, "INIT_FROM": "base", "NUM_EPOCHS": 2}


def flags(folder, **macros):
    return [f"--job_log_dir={folder}", *plain.flags(**MACROS | macros)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A run `first` without adapters, its export `base`, and the run `tuned` on that."""
    folder = tmp_path_factory.mktemp("fine_tuning")
    write(folder / "chat.jsonl", ROWS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        sharing.share_programs(patch)
        assert main(flags("first", MAX_STEPS=40, CHECKPOINT_EVERY_N_STEPS=40)) == 0
        assert main(["export", "--job_log_dir=first", "--output_dir=base"]) == 0
        assert main(flags("tuned", **LORA)) == 0
    # A checkpoint names its base by its whole path. With none there, it goes by INIT_FROM.
    return folder.rename(folder.with_name(f"{folder.name}_moved"))


@pytest.fixture
def run(made, paxlite, tmp_path):
    """The command, in a copy of those folders. It must succeed, unless a status is given."""
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)

    def run(*arguments, status=0):
        result = runs.Result(*paxlite(*arguments))
        assert result.status == status, result.log
        return result

    return run


def loss(run, *arguments):
    return json.loads(run("eval", *arguments).out)["loss"]


def manifest(folder, step):
    return json.loads(Path(folder, "checkpoints", str(step), "paxlite.json").read_text())


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_epochs_give_the_last_step_and_the_end_of_the_decay(run):
    rates = [row["learning_rate"] for row in runs.history("tuned")]
    assert (len(rates), rates[1], rates[-1]) == pytest.approx((2 * 12 // 4, 0.03, 0.003))
    assert "MAX_STEPS =" not in Path("tuned/config.gin").read_text()
    assert "To go on, raise NUM_EPOCHS" in run("--job_log_dir=tuned").log

    # 24 rows are done, so the 18 that are left take three steps of 6.
    more = "--gin.NUM_EPOCHS=3.5", "--gin.BATCH_SIZE=6", "--gin.CHECKPOINT_EVERY_N_STEPS=0"
    log = run("--job_log_dir=tuned", *more, "--gin.WarmupCosine.warmup_steps=10", status=2).log
    assert "the run ends at step 9. But then DECAY_STEPS is 9, before the end of WARMUP" in log
    log = run("--job_log_dir=tuned", "--gin.WARMUP_STEPS=6").log
    assert "NUM_EPOCHS gives only 6 steps. The warm-up takes a tenth" in log
    log = run("--job_log_dir=tuned", "--gin.MAX_STEPS=9", status=2).log
    assert "nothing uses MAX_STEPS. NUM_EPOCHS gives it" in log
    log = run(*flags("other", TRAIN_FILES="@RandomTokens()", NUM_EPOCHS=1), status=2).log
    assert "random tokens have no epochs" in log


def test_a_checkpoint_holds_only_adapters_and_the_run_goes_on_from_it_bit_for_bit(run):
    stored = manifest("tuned", 6)
    weights = [name for name in stored["arrays"] if name.startswith("weights.")]
    assert {name.rpartition(".")[2] for name in weights} == {"lora_a", "lora_b"}
    assert "weights.embedding.table" in stored["base"]["arrays"]
    history = runs.history("tuned")
    assert "hold only the adapters" in run("--job_log_dir=tuned", "--checkpoint_step=3").log
    assert (runs.history("tuned"), manifest("tuned", 6)["arrays"]) == (history, stored["arrays"])
    assert manifest("tuned", 6)["base"]["place"] == str(Path("base").absolute())


def test_a_base_that_has_changed_or_gone_is_refused_and_a_copy_will_do(run):
    before, resume = files("tuned"), ["--job_log_dir=tuned", "--gin.NUM_EPOCHS=3"]
    shutil.copytree("base", "copy")
    tensors = load_file("base/model.safetensors")
    tensors["transformer.h.1.mlp.c_fc.weight"][3, 5] += 1e-6
    save_file(tensors, "base/model.safetensors")
    log = run(*resume, status=2).log
    assert "now has other values for weights.layers.1.feed_forward.up.kernel. Nothing was" in log
    alone = "export", "--job_log_dir=tuned", "--adapter", "--output_dir=none"
    assert "now has other values" in run(*alone, "--gin.INIT_FROM=base", status=2).log
    shutil.rmtree("base")
    assert "holds only adapters, for the base that was at" in run(*resume, status=2).log
    assert "which './cpy' is not" in run(*resume, "--gin.INIT_FROM=./cpy", status=2).log
    assert not Path("none").exists()
    assert files("tuned") == before
    run("export", "--job_log_dir=tuned", "--adapter", "--output_dir=adapter")
    run("export", "--job_log_dir=tuned", "--adapter", "--output_dir=b", "--gin.INIT_FROM=copy")
    settings = json.loads(Path("b/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(Path("copy").absolute())
    run("--job_log_dir=tuned", "--checkpoint_step=3", "--gin.INIT_FROM=copy")


def test_a_run_that_is_kept_whole_needs_no_base_and_stays_whole(run):
    expected = loss(run, "--job_log_dir=tuned")
    log = run("--job_log_dir=tuned", "--gin.CHECKPOINT_BASE=True", status=2).log
    assert "has finished, so CHECKPOINT_BASE saves nothing" in log
    run("--job_log_dir=tuned", "--checkpoint_step=3", "--gin.CHECKPOINT_BASE=True")
    shutil.rmtree("base")
    assert loss(run, "--job_log_dir=tuned") == expected
    log = run("--job_log_dir=tuned", "--gin.CHECKPOINT_BASE=False").log
    assert "Checkpoints go on holding the base" in log


def test_other_adapters_are_refused_on_a_resume(run):
    log = run("--job_log_dir=tuned", "--gin.LORA_ALPHA=8", status=2).log
    assert "LORA_ALPHA over LORA_RANK: 2.0 -> 4.0" in log
    log = run(*flags("first", LORA_RANK=2, LORA_ALPHA=4), status=2).log
    assert "does not have this run's adapters" in log


def test_a_new_adapter_changes_nothing_and_a_trained_one_can_be_merged_or_taken_over(run):
    first, tuned = loss(run, "--job_log_dir=first"), loss(run, "--job_log_dir=tuned")
    assert tuned < first - 1e-3
    run("export", "--job_log_dir=tuned", "--output_dir=merged")
    assert loss(run, *flags("none", **LORA)) == pytest.approx(first, rel=1e-6)
    assert loss(run, *flags("none", **LORA | {"INIT_FROM": "tuned"})) == tuned
    for source in ("merged", "tuned"):
        found = loss(run, *flags("none", INIT_FROM=source))
        assert found == pytest.approx(tuned, rel=1e-5)


def test_a_run_that_took_adapters_over_finds_their_base_however_that_run_is_named(run):
    run(*flags("second", **LORA | {"INIT_FROM": "tuned"}))
    for spelt in ("tuned/", "tuned/checkpoints/6"):
        assert loss(run, "--job_log_dir=second", f"--gin.INIT_FROM={spelt}") < 1


def test_the_base_of_a_base_may_move(run):
    run("--job_log_dir=tuned", "--checkpoint_step=3")
    on_top = flags("second", **LORA | {"INIT_FROM": "tuned", "LORA_RANK": 1, "NUM_EPOCHS": 1})
    run(*on_top)
    expected = loss(run, "--job_log_dir=second")
    Path("base").rename("elsewhere")
    log = run("eval", "--job_log_dir=second", status=2).log
    assert (log.count("holds only adapters"), "tuned/checkpoints/6 holds" in log) == (1, True)
    assert loss(run, "--job_log_dir=second", "--gin.INIT_FROM=elsewhere") == expected
    assert "start from that export" in run(*flags("third", INIT_FROM="tuned"), status=2).log


def test_merged_weights_have_the_same_bits_however_they_are_cut():
    random = np.random.default_rng(0)
    shapes = {"kernel": (576, 1536), "lora_a": (576, 16), "lora_b": (16, 1536)}
    stored = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}

    def apart(wanted, holders):
        for piece in wanted:
            piece.data[...] = stored[piece.path[-1]][piece.where]

    def read(*where):
        piece = Piece(("kernel",), shapes["kernel"], where, stored["kernel"][where].copy())
        adapters.merged(apart, shapes, 0.5)([piece], 1)
        return piece.data

    whole = read(slice(None), slice(None))
    plain.assert_close(whole, stored["kernel"] + 0.5 * stored["lora_a"] @ stored["lora_b"], 1e-6)
    for where in (np.s_[:, 768:], np.s_[:288, :96], np.s_[5:6, :]):
        np.testing.assert_array_equal(read(*where), whole[where])


def test_another_runs_checkpoint_can_be_the_base(run):
    run(*flags("second", **LORA | {"INIT_FROM": "first"}))
    assert runs.history("second") == runs.history("tuned")
    assert loss(run, "--job_log_dir=second") == loss(run, "--job_log_dir=tuned")
    runs.truncate(Path("first/checkpoints/40"))
    log = run("--job_log_dir=second", status=2).log
    assert ("holds only adapters" in log, runs.steps("second")) == (True, [3, 6])


def test_a_chat_sample_is_the_answer_alone_and_stops(run):
    asked = "--job_log_dir=tuned", "--chat", "--prompt=0?", "--temperature=0"
    result = run("sample", *asked)
    answers = {row["messages"][1]["content"] + "\n" for row in ROWS}
    assert (result.out in answers, "cut off" in result.log) == (True, False)
    assert "cut off after 2 tokens" in run("sample", *asked, "--max_tokens=2").log


def test_an_export_carries_the_template(run):
    settings = json.loads(Path("base/tokenizer_config.json").read_text())
    assert "<|im_start|>" in settings["chat_template"]
    own = run("preview", *flags("first")).out
    assert run("preview", *flags("first", CHAT_TEMPLATE=None, VOCAB_PATH="base")).out == own
    log = run("export", "--job_log_dir=first", "--adapter", "--output_dir=a", status=2).log
    assert "--adapter is for a run with LORA_RANK" in log


def test_an_export_and_a_sample_have_the_templates_file_as_it_was_in_training(run):
    def exported(name, *more):
        run("export", "--job_log_dir=first", f"--output_dir={name}", *more)
        return json.loads(Path(name, "tokenizer_config.json").read_text())["chat_template"]

    trained = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    Path("own.jinja").write_text(trained)
    run("--job_log_dir=first", "--gin.CHAT_TEMPLATE=own.jinja", "--gin.MAX_STEPS=41")
    Path("own.jinja").write_text("Edited" + trained)
    assert exported("a") == trained
    Path("own.jinja").rename("other.jinja")
    run("sample", "--job_log_dir=first", "--chat", "--prompt=0?", "--max_tokens=1")
    assert exported("b", "--gin.CHAT_TEMPLATE=other.jinja") == "Edited" + trained


def test_a_preview_marks_what_counts_and_nothing_in_the_text_can(run):
    out = run("preview", "--job_log_dir=first", "--rows=12").out
    assert "<|im_start|>user\n0?<0xFF>\n<|im_start|>assistant\n⟦Yes<0xFF>⟧\n" in out
    assert (out.count("⟦Yes\\x1b\\u27e6<0xFF>⟧"), out.count("==== row ")) == (4, 12)
    assert "4 of 64 positions count, and 17 are padding" in out
    log = run("preview", *plain.flags(TRAIN_FILES="@RandomTokens()", VOCAB_SIZE=999), status=2).log
    assert "Set VOCAB_PATH to the one that made the tokens" in log


def test_the_plan_counts_gradients_and_moments_for_the_adapters_alone(run):
    trained = 2 * 2 * (4 * (16 + 16) + 2 * (16 + 32))
    whole = json.loads(run("plan", "--json", "--job_log_dir=first").out)["parameters"]
    for dtype, saved in (("float32", 0), ("bfloat16", 2 * 2 * (4 * 16 * 16 + 2 * 16 * 32))):
        plan = run("plan", "--json", "--job_log_dir=tuned", f"--gin.FPROP_DTYPE={dtype}")
        plan = json.loads(plan.out)
        (stage,) = plan["stages"]
        assert (plan["parameters"], plan["trained_parameters"]) == (whole + trained, trained)
        assert stage["optimizer_bytes"] == pytest.approx(8 * trained, abs=16)
        assert stage["gradient_bytes"] == 4 * trained
        assert stage["parameter_bytes"] == 4 * (whole + trained) - saved
        assert stage["working_weight_bytes"] <= 4 * 256 * 16  # The table that the head borrows.


@pytest.mark.slow
def test_it_goes_on_in_two_processes_and_in_bfloat16_whole_or_not(run):
    history = runs.history("tuned")
    sharded = ["--gin.NUM_STAGES=2", "--gin.NUM_MICROBATCHES=2", "--gin.ICI_MESH_SHAPE=[2,1,2,1]"]
    for result in runs.several(2, [*flags("two", **LORA), *sharded]):
        assert result.status == 0, result.log
    losses = [[row["loss"] for row in rows] for rows in (runs.history("two"), history)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert manifest("two", 6)["base"]["arrays"] == manifest("tuned", 6)["base"]["arrays"]

    narrow = "--gin.FPROP_DTYPE=bfloat16", "--gin.CHECKPOINT_BASE=True"
    run("--job_log_dir=tuned", "--checkpoint_step=3", *narrow)
    kernel = manifest("tuned", 6)["arrays"]["weights.layers.0.attention.key.kernel"]
    assert kernel["dtype"] == "bfloat16"
    found = loss(run, "--job_log_dir=tuned", "--gin.FPROP_DTYPE=float32")
    assert found == pytest.approx(loss(run, "--job_log_dir=two"), abs=0.02)
