"""Gin files in Paxml's dialect."""

import json
import math
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import sentencepiece
from backports import zstd

from paxlite import CheckpointPolicy, config
from tests import plain

PAX = """\
from __gin__ import dynamic_registration
import __main__ as train_script
from jax import numpy as jnp
from paxml.tasks.lm import model_params_with_gin as models
from paxml.tasks.lm.params import datasets_gin
from praxis import optimizers
from praxis import schedules
from praxis.layers import activations
LENGTH = 64
STAGES = 2
MAX_STEPS = 50
EVAL_INTERVAL_STEPS = 2
DATA = @datasets_gin.PileUnsupervisedDataset()
datasets_gin.PileUnsupervisedDataset:
  PERCORE_BATCH_SIZE = 1
  MAX_SEQ_LEN = %LENGTH
OPTIMIZER = @optimizers.Adam.HParams()
optimizers.Adam.HParams:
  learning_rate = 0.5
  beta1 = 0.8
  beta2 = 0.9
  epsilon = 1e-3
  epsilon_root = 1e-2
  clip_threshold = 0.7
  weight_decay = 0.25
  clip_gradient_norm_to_value = 3.0
RATE = @schedules.LinearRampupCosineDecay.HParams()
schedules.LinearRampupCosineDecay.HParams:
  warmup_steps = 2
  decay_start = 4
  decay_end = %MAX_STEPS
  min_ratio = 0.2
  max = 0.1
NETWORK = @models.TransformerLmSpmdPipeline()
models.TransformerLmSpmdPipeline:
  EVAL_INTERVAL_STEPS = 7
  NUM_LAYERS = 4
  MODEL_DIMS = 64
  HIDDEN_DIMS = 128
  DIMS_PER_HEAD = 16
  VOCAB_SIZE = 320
  MAX_SEQ_LEN = %LENGTH
  TRAINABLE_POSITION_EMB = True
  TRAINABLE_PE_MAX_SEQ_LEN = %LENGTH
  ACTIVATION_CLS = @activations.GELU.HParams()
  FPROP_DTYPE = @jnp.float32
  USE_REPEATED_LAYER = True
  NUM_STAGES = %STAGES
  NUM_MICROBATCHES = 1
  ICI_MESH_SHAPE = [%STAGES, 1, 1, 2]
  MAX_STEPS = %MAX_STEPS
  EVAL_INTERVAL_STEPS = %EVAL_INTERVAL_STEPS
WHOLE = @models.Experiment()
models.Experiment:
  dataset = %DATA
  model = %NETWORK
  optimizer = %OPTIMIZER
  scheduler = %RATE
train_script.run:
  experiment_config = %WHOLE
"""
FLAT = re.sub(r"(?m)^ +", "", PAX)


def load(tmp_path, *bindings, text=PAX):
    (tmp_path / "pax.gin").write_text(text)
    return config.load([str(tmp_path / "pax.gin")], bindings)


def test_flat_or_indented_it_has_one_native_equal(tmp_path):
    native = load(tmp_path).text
    assert load(tmp_path, text=FLAT).text == load(tmp_path, text=native).text == native
    assert not re.search("paxml|HParams", native)


def test_each_binding_takes_effect(tmp_path):
    experiment = load(tmp_path).experiment
    model, training = experiment.model, experiment.training
    assert model.block.attention.head_shape(model.model_dims) == (4, 4, 16)
    assert (model.num_layers, model.max_seq_len, model.positions.max_length) == (4, 64, 64)
    assert (model.dtype, model.block.feed_forward.activation.__name__) == ("float32", "gelu")
    assert (training.max_steps, training.eval_interval_steps) == (50, 2)
    assert (experiment.optimizer.clip_norm, experiment.data.rows_per_step(4)) == (3, 4)
    assert experiment.mesh_shape().total.as_given == [2, 1, 1, 2]


@pytest.mark.parametrize(("caps", "expected"), [((30, 50.0), (30, 50)), ((0, 0.0), (None, None))])
def test_logit_caps_carry_over_and_zero_is_off(tmp_path, caps, expected):
    lines = "  SOFTMAX_CAP_LOGITS = {}\n  ATTEN_LOGIT_CAP = {}\n".format(*caps)
    model = load(
        tmp_path, text=PAX.replace("  NUM_LAYERS", f"{lines}  NUM_LAYERS")
    ).experiment.model
    assert (model.logits_soft_cap, model.block.attention.soft_cap) == expected


def test_three_updates_follow_praxiss_formulas(tmp_path):
    optimizer = load(tmp_path).experiment.optimizer
    rate = lambda taken: float(optimizer.schedule(taken))
    cosine = 0.2 + 0.8 * (1 + math.cos(math.pi * 6 / 46)) / 2
    expected = {0: 0, 1: 0.025, 2: 0.05, 4: 0.05, 10: 0.05 * cosine, 50: 0.01, 99: 0.01}
    assert {taken: rate(taken) for taken in expected} == pytest.approx(expected)

    # Praxis folds the bias correction into the decay, and keeps a norm's scale less one.
    theirs = {"kernel": np.array([[1.0, -2.0], [0.5, 3.0]]), "scale": np.array([0.5, -0.25])}
    ours = {"kernel": jnp.array(theirs["kernel"]), "scale": jnp.array(theirs["scale"] + 1)}
    assignment = optimizer.assignment("head", ours)
    state, m, v, clipped = (
        optimizer.init(assignment, ours),
        dict.fromkeys(theirs, 0),
        dict.fromkeys(theirs, 0),
        [],
    )
    for t in (1, 2, 3):
        gradients = {
            "kernel": np.array([[2.0, -1], [t, 0.5]]),
            "scale": np.array([0.01, -0.02]) * t,
        }
        d1, d2 = (b * (1 - b ** (t - 1)) / (1 - b**t) for b in (0.8, 0.9))
        for name, g in gradients.items():
            m[name], v[name] = d1 * m[name] + (1 - d1) * g, d2 * v[name] + (1 - d2) * g**2
            update = m[name] / (np.sqrt(v[name] + 1e-2) + 1e-3)
            clipped.append(divisor := max(1, np.sqrt(np.mean(update**2)) / 0.7))
            theirs[name] = theirs[name] - expected[t - 1] * (update / divisor + 0.25 * theirs[name])
        changes, state = optimizer.update(
            assignment, gradients, state, ours, optimizer.schedule(t - 1)
        )
        ours = {name: ours[name] + changes[name] for name in ours}
        plain.assert_close(ours, theirs | {"scale": theirs["scale"] + 1}, 1e-6)
    assert min(clipped) == 1 < max(clipped)


@pytest.mark.parametrize(
    ("binding", "policy"),
    [
        ("CHECKPOINT_POLICY = %CheckpointPolicy.OFFLOAD_DOTS", "OFFLOAD_DOTS"),
        ("CHECKPOINT_POLICY = %layers.AutodiffCheckpointType.SAVE_CONTEXT", "SAVE_CONTEXT"),
        ("CHECKPOINT_POLICY = save_encoded_and_out_proj", "SAVE_CONTEXT_AND_OUT_PROJ"),
        (
            "TransformerLmSpmdPipeline.CHECKPOINT_POLICY = SAVE_QKV_OUT_PROJ_SEPARATE",
            "SAVE_QKV_OUT_PROJ",
        ),
    ],
)
def test_the_command_line_wins_in_either_spelling(tmp_path, binding, policy):
    more = ["NUM_MICROBATCHES = 4", "optimizers.Adam.HParams.clip_gradient_norm_to_value = 0"]
    experiment = load(tmp_path, binding, *more).experiment
    assert experiment.layout.policy_on(1) is CheckpointPolicy[policy]
    assert (experiment.pipelining.num_microbatches, experiment.optimizer.clip_norm) == (4, None)


def test_a_parameter_leaves_the_files_macro_of_the_same_name_alone(tmp_path):
    experiment = load(
        tmp_path, text=PAX.replace("  MAX_STEPS = %MAX_STEPS", "  MAX_STEPS = 9")
    ).experiment
    assert (experiment.training.max_steps, experiment.optimizer.schedule.decay_end) == (9, 50)


@pytest.mark.parametrize("text", [PAX, FLAT], ids=["indented", "flat"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("beta1 =", "ema_decay =", "no equal of Pax's optimizers.Adam.HParams.ema_decay"),
        ("NUM_LAYERS =", "NUM_LAYER =", "Did you mean NUM_LAYERS?"),
        ("POSITION_EMB = True", "POSITION_EMB = False", "TRAINABLE_POSITION_EMB = False"),
        ("@optimizers.Adam.", "@optimizers.Lion.", "no equal of Pax's optimizers.Lion.HParams"),
        ("model = %NETWORK", "model = %DATA", "must be a TransformerLmSpmdPipeline"),
        ("NUM_LAYERS = 4", "NUM_LAYERS = 0", "NUM_LAYERS is 0"),
        (
            "NUM_LAYERS = 4",
            "CHECKPOINT_POLICY = %AutodiffCheckpointType.SAVE_QUANTIZED",
            "SAVE_QUANTIZED",
        ),
        (
            "320\n  MAX_SEQ_LEN = %LENGTH",
            "320\n  MAX_SEQ_LEN = 8",
            "is 8 here, but 64 at pax.gin:16",
        ),
    ],
)
def test_what_we_lack_is_named_with_its_line(paxlite, text, old, new, message):
    old, new = (s if text == PAX else s.replace("\n  ", "\n") for s in (old, new))
    Path("pax.gin").write_text(text.replace(old, new))
    line = text[: text.index(old) + len(old)].count("\n") + 1
    status, _, log = paxlite("config", "--gin_file=pax.gin")
    assert (status, log.startswith(f"paxlite: pax.gin:{line}: "), message in log) == (
        2,
        True,
        True,
    ), log


def test_it_trains_from_a_paxml_command_line(paxlite):
    Path("pax.gin").write_text(FLAT)
    sentencepiece.SentencePieceTrainer.train(
        input=json.__file__, model_prefix="spm", vocab_size=300, minloglevel=2
    )
    documents = Path(json.__file__).read_text().split("\n\n")
    Path("pile/train").mkdir(parents=True)
    for name, part in {"train/00": documents[2:], "val": documents[:2]}.items():
        lines = "".join(json.dumps({"text": text, "meta": {}}) + "\n" for text in part)
        Path(f"pile/{name}.jsonl.zst").write_bytes(zstd.compress(lines.encode()))
    status, _, log = paxlite(
        *("--exp=tasks.lm.params.c4.Any", "--gin_file=pax.gin", "--tfds_data_dir=pile"),
        *("--vocab_path=spm.model", "--pmap_use_tensorstore=True", "--job_log_dir=logs"),
        *("--alsologtostderr", "--gin.LENGTH=16", "--gin.MAX_STEPS=6"),
    )
    assert status == 0, log
    assert log.count("--exp and --pmap_use_tensorstore mean nothing here") == 1
    first, last = plain.metrics(Path("logs"))
    assert (first["learning_rate"], last["step"]) == (0, 6)
    assert [row["step"] for row in plain.metrics(Path("logs"), "eval_loss")] == [2, 4, 6]


def test_a_mesh_rule_comes_after_the_files_pax_bindings(tmp_path):
    (file := tmp_path / "a.gin").write_text(PAX + "MESH_RULES = [('x', {'NUM_LAYERS': 8})]\n")
    assert config.load([str(file)], mesh_selector="x").experiment.model.num_layers == 8
