"""Mesh rules, and the checks that go by the mesh."""

import re
from pathlib import Path

import pytest

from paxlite import config

RULES = """
SEED = 1
MAX_STEPS = 1
MESH_RULES = [
  ('tpu-v5e-(4|8)', {'SEED': 2, 'MAX_STEPS': 2, 'BlockwiseAttention.block_size': 64,
                     'CHECKPOINT_POLICY': @tpu/PolicySpec()}),
  ('tpu-.*', {'SEED': 3}),
]
MAX_STEPS = 4
tpu/PolicySpec.names_which_can_be_offloaded = ['ffn1']
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.gin").write_text(RULES)
    return str(tmp_path / "a.gin")


@pytest.mark.parametrize(("selector", "seed"), [(None, 1), ("tpu-v5e-8", 2), ("tpu-v5e-80", 3)])
def test_the_first_rule_that_matches_all_applies_where_the_rules_are_set(file, selector, seed):
    experiment = config.load([file], mesh_selector=selector).experiment
    assert (experiment.training.seed, experiment.training.max_steps) == (seed, 4)
    assert (experiment.model.block.attention.kernel.other.block_size == 64) == (seed == 2)
    assert (str(experiment.layout.policy_on(0)) == "offload ffn1") == (seed == 2)


def test_a_later_binding_beats_a_rule_and_later_rules_replace_earlier_ones(file):
    seed = lambda *more: config.load([file], more, mesh_selector="tpu-v4").experiment.training.seed
    assert (seed("SEED = 9"), seed("MESH_RULES = [('.*', {})]")) == (9, 1)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--mesh_selector=gpu", "matches no rule. The rules are:\n  tpu-v5e-(4|8)\n  tpu-.*\n"),
        ("--gin.MESH_RULES=[('x', {'NUM_STAGE': 2})]", "rule 'x': nothing uses NUM_STAGE. Did you"),
        ("--gin.MESH_RULES=[('x', {'Attention.kernl': 2})]", "Did you mean kernel?"),
    ],
)
def test_a_fault_in_the_rules_or_the_selector(paxlite, file, argument, message):
    status, _, log = paxlite("config", f"--gin_file={file}", argument)
    assert (status, message in log) == (2, True), log


@pytest.mark.parametrize("selector", ["neuron-trn2.48xlarge-64", "neuron-trn2n.48xlarge-64"])
def test_trainium_2_gets_fsdp_with_four_way_tensor_parallelism(selector):
    experiment = config.load(["llama2_7b.gin"], mesh_selector=selector).experiment
    assert experiment.mesh_shape().total.as_given == [1, 1, 16, 4]
    assert not experiment.pipelining.scan_layers
    assert not experiment.model.block.attention.fused_qkv


@pytest.mark.parametrize("stages", [1, 2])
def test_an_axis_that_divides_few_weights_is_refused_with_or_without_a_pipeline(paxlite, stages):
    given = ["config", f"--gin.NUM_STAGES={stages}", f"--gin.ICI_MESH_SHAPE=[{stages}, 1, 3, 1]"]
    given.append("--gin.BATCH_SIZE=12")
    status, _, log = paxlite(*given)
    assert status == 2
    assert re.search(r"feed_forward/up/kernel \[128, 512\]: .* data, 3, does not divide it", log)
    (passing,) = re.findall(r"set SHARDING_TOLERANCE = ([\d.]+)\.\s", log)
    assert passing == "0.667"
    assert paxlite(*given, f"--gin.SHARDING_TOLERANCE={passing}")[0] == 0
    assert paxlite(*given, "--gin.SHARDING_TOLERANCE=0.666")[0] == 2


def test_fsdp_over_512_devices_across_dcn_is_checked_with_none(paxlite):
    given = ["config", "--gin_file=llama2_7b.gin", "--gin.ICI_MESH_SHAPE={data: 8}"]
    given.append("--gin.DCN_MESH_SHAPE={fsdp: -1}")
    assert paxlite(*given, "--gin.NUM_DEVICES=512", "--gin.SHARDING_TOLERANCE=0")[0] == 0
    status, _, log = paxlite(*given, "--gin.NUM_DEVICES=384", "--gin.BATCH_SIZE=384")
    assert (status, "data, 384, does not divide it" in log) == (2, True)


@pytest.mark.parametrize("mesh", [[2, 1, 2, 2], [2, 1, 1, 4], [2, 2, 2, 1]])
def test_the_first_run_passes_on_the_usual_meshes(paxlite, mesh):
    assert paxlite("config", "--gin_file=tiny.gin", f"--gin.ICI_MESH_SHAPE={mesh}")[0] == 0


def test_stages_within_a_large_v5e_slice_get_a_warning(paxlite):
    given = ["config", "--gin_file=llama2_70b.gin", "--mesh_selector=tpu-v5e-256"]
    assert "cannot divide a v5e slice of 256" in paxlite(*given, "--gin.NUM_STAGES=2")[2]


def test_too_few_microbatches_get_a_warning(paxlite):
    assert "idles for 75%" in paxlite("config", "--gin.NUM_STAGES=4")[2]
    assert paxlite("config", "--gin.NUM_STAGES=4", "--gin.NUM_MICROBATCHES=4")[2] == ""
    assert not list(Path().iterdir())
