"""Folders like the published DeepSeek V3, in and out. Nothing here needs PyTorch."""

import json
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paxlite.checkpoints.pieces import Piece
from paxlite.huggingface import configs, writing
from paxlite.huggingface.reading import Published
from tests.huggingface.test_families import awkward

# What the published config has, and `transformers` does not read.
PUBLISHED = {"auto_map": {"AutoModel": "modeling_deepseek.DeepseekV3Model"}, "ep_size": 1}
PUBLISHED |= {"aux_loss_alpha": 0.001, "seq_aux": True, "moe_layer_freq": 1}
PUBLISHED |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
CONFIG = awkward("deepseek") | PUBLISHED | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
FLOAT8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [4, 7]}
UP = "model.layers.1.mlp.experts.{}.up_proj.weight"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def random_tensors(config):
    family, a = configs.read(config)
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(tensor.published_shape, np.float32)
        for tensor in family.tensors(a)
        for name in tensor.names
    }


def publish(config, tensors):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config))
    save_file(tensors, "model/model.safetensors")


def exported(paxlite, *flags):
    """The log of an import and an export, and the config and tensors that came out."""
    status, text, first_log = paxlite("import", "model")
    assert status == 0, first_log
    Path("model.gin").write_text(text)
    status, _, log = paxlite("export", "--gin_file=model.gin", "--output_dir=out", *flags)
    assert status == 0, log
    config = json.loads(Path("out/config.json").read_text())
    return first_log + log, config, load_file("out/model.safetensors")


def test_what_an_export_leaves_behind_is_said_and_gone_from_its_config(paxlite):
    tensors = random_tensors(CONFIG)
    publish(CONFIG, tensors | {"model.layers.2.eh_proj.weight": np.ones((24, 48), np.float32)})
    log, config, again = exported(paxlite, "--gin.EXPERT_CAPACITY=1.5")
    assert "for multi-token prediction are passed over" in log
    assert "cannot carry EXPERT_CAPACITY" in log
    assert (config["num_nextn_predict_layers"], "auto_map" in config) == (0, False)
    assert "BALANCE_LOSS = 0.001\n" in Path("model.gin").read_text()
    np.testing.assert_equal(again, tensors)


def test_an_expert_or_a_layer_too_many_or_too_few_is_named(paxlite):
    tensors = random_tensors(CONFIG)
    for extra in (UP.format(12), "model.layers.3.eh_proj.weight"):
        publish(CONFIG, tensors | {extra: tensors[UP.format(0)]})
        assert f"has the tensor {extra}, which" in paxlite("import", "model")[2]
    del tensors[UP.format(7)]
    publish(CONFIG, tensors)
    assert f"lacks the tensor {UP.format(7)}" in paxlite("import", "model")[2]


@pytest.fixture
def in_float8():
    """Publishes a quantized model. Gives the tensors that are stored, and those that they mean."""
    meant, random = random_tensors(CONFIG), np.random.default_rng(1)
    stored = dict(meant)
    for name in (name for name in meant if "_proj" in name):
        stored[name] = meant[name].astype(jnp.float8_e4m3fn)
        rows, columns = meant[name].shape
        scales = random.random((-(-rows // 4), -(-columns // 7)), np.float32)
        stored[f"{name}_scale_inv"] = scales
        for_each = np.kron(scales, np.ones((4, 7), np.float32))[:rows, :columns]
        meant[name] = stored[name].astype(np.float32) * for_each
    publish(CONFIG | {"quantization_config": FLOAT8}, stored)
    return stored, meant


def test_float8_goes_out_as_bfloat16_but_for_the_router(paxlite, in_float8):
    _, config, again = exported(paxlite)
    assert (config["dtype"], "quantization_config" in config) == ("bfloat16", False)
    for name, meant in in_float8[1].items():
        expected = meant if ".mlp.gate." in name else meant.astype(jnp.bfloat16)
        assert (again[name].dtype, again[name].tobytes()) == (expected.dtype, expected.tobytes())


def test_a_shard_of_some_experts_can_start_within_a_block(in_float8):
    where = (slice(3, 6), slice(12, 24), slice(6, 12))
    path = ("weights", "layers", "1", "feed_forward", "up", "kernel")
    piece = Piece(path, (12, 24, 12), where, np.empty((3, 12, 6), np.float32))
    Published("model").fill([piece])
    whole = np.stack([in_float8[1][UP.format(expert)].T for expert in range(12)])
    np.testing.assert_array_equal(piece.data, whole[where])


def test_float8_without_its_scales_is_refused(paxlite, in_float8):
    stored, _ = in_float8
    publish(CONFIG, stored)
    assert "as F8_E4M3" in paxlite("import", "model")[2]
    del stored[UP.format(2) + "_scale_inv"]
    publish(CONFIG | {"quantization_config": FLOAT8}, stored)
    assert f"lacks the tensor {UP.format(2)}_scale_inv" in paxlite("import", "model")[2]


def test_less_than_a_layer_is_in_memory_on_the_way_in_and_out():
    config = awkward("mixtral") | {"num_hidden_layers": 6, "intermediate_size": 2048}
    publish(config, random_tensors(config))
    published = Published("model")
    tensors = list(published.family.tensors(published.architecture))
    present = {path for tensor in tensors for path in tensor.ours}
    tracemalloc.start()
    try:
        writing.write_tensors(Path(), tensors, present, published.fill, "float32")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < Path("model.safetensors").stat().st_size / 6
