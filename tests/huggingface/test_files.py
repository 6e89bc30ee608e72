"""Import and export, on folders that paxlite itself has written. Nothing here needs PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paxlite.huggingface import writing
from tests import plain, runs


@pytest.fixture
def model(paxlite, unbroken):
    assert paxlite("export", f"--job_log_dir={unbroken}", "--output_dir=model")[0] == 0
    return Path("model")


def test_an_exported_run_comes_back_with_the_same_loss(paxlite, unbroken, monkeypatch):
    monkeypatch.setattr(writing, "FILE_BYTES", 20_000)
    assert paxlite("export", f"--job_log_dir={unbroken}", "--output_dir=model")[0] == 0
    assert len(list(Path("model").glob("model-0*.safetensors"))) > 2
    Path("model.gin").write_text(paxlite("import", "model")[1])
    spread = plain.flags(NUM_STAGES=2, ICI_MESH_SHAPE=[2, 1, 2, 2], NUM_MICROBATCHES=2)
    data = [f"--gin.EVAL_FILES={runs.TEXT}", "--gin.EVAL_STEPS=3"]
    status, out, log = paxlite("eval", "--gin_file=model.gin", *spread, *data)
    assert status == 0, log
    assert json.loads(out)["loss"] == pytest.approx(runs.history(unbroken)[-1]["eval_loss"], 1e-5)


def test_bfloat16_goes_out_and_comes_back_bit_for_bit(paxlite, unbroken):
    paxlite("export", f"--job_log_dir={unbroken}", "--output_dir=a", "--dtype=bfloat16")
    Path("a.gin").write_text(paxlite("import", "a")[1])
    assert paxlite("export", "--gin_file=a.gin", "--output_dir=b")[0] == 0
    assert json.loads(Path("b/config.json").read_text())["dtype"] == "bfloat16"
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "its model_type is 'mamba'"),
        ({"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
        ({"auto_map": {"AutoModel": "evil.Model"}}, "its auto_map is"),
        ({"scale_attn_weights": False}, "its scale_attn_weights is False"),
        ({"activation_function": "mish"}, "its activation_function is 'mish'"),
        ({"n_layer": "4"}, "its n_layer is '4'"),
        ({"n_layer": 5}, "lacks the tensor transformer.h.4.ln_1.weight"),
        ({"n_layer": 3}, "has the tensor transformer.h.3."),
        ({"n_inner": 33}, "h.0.mlp.c_fc.weight as F32[16, 32], but its config calls for [16, 33]"),
    ],
)
def test_a_config_that_we_would_misread_is_refused(paxlite, model, changes, message):
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    status, out, log = paxlite("import", model)
    assert (status, out, message in log) == (2, "", True), log


def test_a_rotary_scaling_that_is_not_llamas_is_refused(paxlite):
    Path("config.json").write_text('{"model_type": "llama", "rope_scaling": {"type": "yarn"}}')
    assert "its rope_scaling is {'rope_type': 'yarn'" in paxlite("import", ".")[2]


def test_missing_and_cut_files_are_named(paxlite, model):
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert "cannot read model/model.safetensors" in paxlite("import", model)[2]
    file.rename(model / "pytorch_model.bin")
    assert "lacks model.safetensors" in paxlite("import", model)[2]
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "b.safetensors"}}')
    assert "lacks b.safetensors" in paxlite("import", model)[2]
    assert "there is no nobody/nothing on the disk" in paxlite("import", "nobody/nothing")[2]


def test_tensors_without_a_prefix_and_with_old_masks_are_read(paxlite, model):
    expected, file = paxlite("import", model)[1], model / "model.safetensors"
    tensors = {name.removeprefix("transformer."): v for name, v in load_file(file).items()}
    save_file(tensors | {"h.0.attn.bias": np.ones((1, 1, 8, 8), "float32")}, file)
    assert paxlite("import", model)[:2] == (0, expected)


def test_weights_are_not_read_into_another_model(paxlite, model):
    Path("model.gin").write_text(paxlite("import", model)[1])
    heads = ["--gin.NUM_HEADS=4", "--gin.NUM_KV_HEADS=4", "--gin.DIMS_PER_HEAD=4"]
    status, _, log = paxlite("--gin_file=model.gin", "--gin.TRAIN_FILES=@RandomTokens()", *heads)
    assert (status, "its heads is 4, not 2" in log) == (2, True)


@pytest.mark.parametrize(
    ("binding", "reason"),
    [
        ("FeedForward.gated = True", "GPT2LMHeadModel: its gated is True, not False"),
        ("Attention.rotary = @Rotary()", "both learned and rotary"),
    ],
)
def test_a_model_that_no_family_can_express_is_refused(paxlite, binding, reason):
    status, _, log = paxlite("export", f"--gin_bindings={binding}", "--output_dir=out")
    assert (status, reason in log, Path("out").exists()) == (2, True, False)


def test_export_overwrites_nothing_and_passes_over_a_damaged_checkpoint(paxlite, copy, model):
    assert "new or empty" in paxlite("export", f"--job_log_dir={copy}", f"--output_dir={model}")[2]
    runs.truncate(copy / "checkpoints/10")
    assert "10 is damaged" in paxlite("export", f"--job_log_dir={copy}", "--output_dir=a")[2]
    paxlite("export", f"--job_log_dir={copy}", "--checkpoint_step=8", "--output_dir=b")
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()


def test_a_second_fine_tuning_keeps_the_first_models_config(paxlite, model):
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"bos_token_id": 7, "n_special": 0}))
    Path("model.gin").write_text(paxlite("import", model)[1])
    step = ["--gin_file=model.gin", "--gin.TRAIN_FILES=@RandomTokens()", "--gin.MAX_STEPS=1"]
    assert paxlite(*step, "--job_log_dir=first")[0] == 0
    paxlite("export", "--gin_file=model.gin", "--gin.INIT_FROM=first", "--output_dir=out")
    assert json.loads(Path("out/config.json").read_text())["bos_token_id"] == 7
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1
