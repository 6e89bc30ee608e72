"""What a config means. `make golden` rewrites the golden files."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from paxlite import CheckpointPolicy, config
from paxlite.config.sources import SHIPPED
from paxlite.layers.language_model import shapes_of
from tests import plain

GOLDEN = Path(__file__).parent / "golden"


SELECTORS = {
    "gpt3_175b.gin": ["tpu-v5e-256-4", "tpu-v5p-1024", "gpu-h100-512"],
    "llama2_7b.gin": ["tpu-v5e-256", "tpu-v5p-256", "gpu-h100-64"],
    "llama3_8b.gin": ["tpu-v5e-256", "tpu-v5p-256", "gpu-h100-64", "gpu-h100-64-128k"],
    "qwen3_8b.gin": ["tpu-v5e-256", "tpu-v5p-256", "gpu-h100-64"],
    "gemma3_27b.gin": ["tpu-v5e-256", "tpu-v5p-512", "gpu-h100-128"],
    "llama2_70b.gin": ["tpu-v5e-256", "tpu-v5e-64-4", "tpu-v5p-1024", "gpu-h100-256"],
}
TRAINIUM = ["neuron-trn1.32xlarge-32", "neuron-trn2.48xlarge-64"]
WITH_EXPERTS = {
    "mixtral_8x7b.gin": ["tpu-v5p-256", "gpu-h100-256"],
    "qwen3_30b_a3b.gin": ["tpu-v5p-256", "gpu-h100-256"],
    "deepseek_v3.gin": ["tpu-v5p-1024", "gpu-h100-256"],
}
SEARCHED = {
    "gpt3_175b.gin": ["tpu-v5e-256-4", "tpu-v5p-1024", "gpu-h100-512"],
    "llama2_7b.gin": ["tpu-v5e-256"],
    "llama3_8b.gin": ["tpu-v5e-256"],
    "qwen3_8b.gin": ["tpu-v5e-256"],
    "gemma3_27b.gin": ["tpu-v5e-256", "gpu-h100-128"],
    "llama2_70b.gin": ["tpu-v5e-256", "tpu-v5e-64-4", "gpu-h100-256"],
    "mixtral_8x7b.gin": ["gpu-h100-256"],
    "qwen3_30b_a3b.gin": ["gpu-h100-256"],
    "deepseek_v3.gin": ["tpu-v5p-1024", "gpu-h100-256"],
}
CASES = [(path.name, "") for path in sorted(SHIPPED.glob("*.gin"))]
CASES += [(name, s) for name, selectors in SELECTORS.items() for s in selectors + TRAINIUM]
CASES += [(name, s) for name, selectors in WITH_EXPERTS.items() for s in selectors]
CASES += [(name, f"{s}-searched") for name, selectors in SEARCHED.items() for s in selectors]


@pytest.mark.parametrize(("name", "selector"), CASES)
def test_a_shipped_file_resolves_to_its_golden_form_which_stands_alone(paxlite, name, selector):
    chosen = [f"--mesh_selector={selector}"] if selector else []
    status, text, log = paxlite("config", f"--gin_file=gin/{name}", *chosen)
    assert (status, log) == (0, "")
    golden = GOLDEN / (name.replace(".gin", f".{selector}.gin") if selector else name)
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(text)
    assert text == golden.read_text()
    assert paxlite("config", f"--gin_file={golden}")[1] == text


def test_every_shipped_rule_has_a_golden_file():
    for path in SHIPPED.glob("*.gin"):
        rules = len(re.findall(r"^  \('", path.read_text(), re.MULTILINE))
        assert rules == sum(name == path.name and bool(selector) for name, selector in CASES)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama2_7b.gin", 6_738_415_616),
        ("llama2_70b.gin", 68_976_648_192),
        ("llama3_8b.gin", 8_030_261_248),
        ("qwen3_8b.gin", 8_190_735_360),
        ("gemma3_27b.gin", 27_009_346_304),
        ("gpt3_175b.gin", pytest.approx(174.6e9, rel=1e-4)),
    ],
)
def test_the_large_models_have_the_published_parameter_counts(name, published):
    model = config.load([name]).experiment.model
    count = lambda shapes: sum(leaf.size for leaf in jax.tree.leaves(shapes))
    ends = count([shapes_of(model.init_embedding), shapes_of(model.init_head)])
    assert ends + model.num_layers * count(model.traced_at(0).shapes) == published


@pytest.mark.parametrize(
    ("name", "published", "active_billions"),
    [
        ("mixtral_8x7b.gin", 46_702_792_704, 12.9),
        ("qwen3_30b_a3b.gin", 30_532_122_624, 3.3),
        ("deepseek_v3.gin", 671_026_419_200, 37.5),
    ],
)
def test_so_have_those_with_experts(name, published, active_billions):
    model = config.load([name]).experiment.model
    assert model.num_parameters == published
    assert model.active_parameters / 1e9 == pytest.approx(active_billions, abs=0.1)


def test_macros_override_a_resolved_file():
    experiment = config.load([str(GOLDEN / "gpt3_126m.gin")], ["NUM_STAGES = 2"]).experiment
    assert experiment.mesh_shape().total.as_given == [2, 1, 1, 2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_means_the_same(tmp_path, encoding):
    text = "USE_BIAS = true  # Größe\nAttention:\n\tnum_heads = 2\n\nMAX_STEPS = 1e5"
    (tmp_path / "a.gin").write_text(text, encoding, newline="\r\n")
    experiment = config.load([str(tmp_path / "a.gin")]).experiment
    attention, steps = experiment.model.block.attention, experiment.training.max_steps
    assert (attention.use_bias, attention.num_heads, repr(steps)) == (True, 2, "100000")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("data/a b#1.txt", "data/a b#1.txt"),
        ("/data/**/*.jsonl", "/data/**/*.jsonl"),
        ("2024-01/it's.txt", "2024-01/it's.txt"),
        ("corpus", "corpus"),
        ("data#1.txt", "data#1.txt"),
        ("[ab]*.txt", "[ab]*.txt"),
        ("a=b\\c", "a=b\\c"),
        ("[a.txt, /b/*.txt]", ("a.txt", "/b/*.txt")),
        ("['a,b', 'c']", ("a,b", "c")),
        ("none", None),
    ],
)
def test_a_bare_word_or_path_is_a_string_and_stays_one(tmp_path, typed, expected):
    loaded = config.load(bindings=[f"TRAIN_FILES={typed}"])
    (tmp_path / "again.gin").write_text(loaded.text)
    assert loaded.experiment.data.train_files == expected
    assert config.load([str(tmp_path / "again.gin")]).experiment.data.train_files == expected


@pytest.mark.parametrize(
    "typed", ["Save_Nothing", "'SAVE_NOTHING'", "[save_nothing]", "%CheckpointPolicy.SAVE_NOTHING"]
)
def test_a_policy_in_any_spelling(typed):
    layout = plain.experiment(CHECKPOINT_POLICY=typed).layout
    assert layout.policy_on(0) is CheckpointPolicy.SAVE_NOTHING


@pytest.mark.parametrize("typed", ["bfloat16", "@jnp.bfloat16", "@jax.numpy.bfloat16"])
def test_a_dtype_in_any_spelling(typed):
    assert plain.experiment(FPROP_DTYPE=typed).model.dtype == np.dtype("bfloat16")


def test_bindings_apply_after_the_files_in_order_however_they_are_spelt(paxlite):
    spellings = ["--gin.SEED=1", "--gin_param=SEED = 2", "--gin_bindings=SEED = 3"]
    for last in range(3):
        given = spellings[last + 1 :] + spellings[: last + 1]
        assert f"SEED = {last + 1}\n" in paxlite("config", *given, "--gin_file=base.gin")[1]


def test_an_include_is_found_beside_its_file_then_in_the_search_paths(paxlite):
    for name, text in {
        "a/x.gin": "include 'y.gin'\ninclude 'z.gin'",
        "a/y.gin": "SEED = 5",
        "y.gin": "SEED = 6",
        "b/z.gin": "MAX_STEPS = 7",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    _, text, _ = paxlite("config", "--gin_file=x.gin", "--gin_search_paths=a,b")
    assert "\nSEED = 5\n" in text
    assert "\nMAX_STEPS = 7\n" in text


def test_a_copy_of_base_gin_is_checked_where_it_differs(paxlite):
    Path("gin").mkdir()
    Path("gin/base.gin").write_text(text := (SHIPPED / "base.gin").read_text())
    assert paxlite("config", "--gin_file=gin/base.gin")[0] == 0
    Path("gin/base.gin").write_text(text + "NUM_LAYRS = 8\n")
    assert "nothing uses NUM_LAYRS" in paxlite("config", "--gin_file=gin/base.gin")[2]


def test_a_decorated_class_keeps_its_bindings_where_the_users_code_calls_it():
    bound = {"BuildsItsOwn.given": "@Decorated()", "Decorated.width": 5}
    experiment = plain.experiment(
        BLOCK="@BuildsItsOwn()", CHECKPOINT_POLICY="save_nothing", **bound
    )
    assert {w["up"]["kernel"].shape for w in experiment.model.traced_at(0).shapes.values()} == {
        (16, 5)
    }


def test_imports_are_aliases(tmp_path):
    (tmp_path / "a.gin").write_text(
        "from __gin__ import dynamic_registration\nfrom paxlite import layers as L\n"
        "from jax import nn\nL.FeedForward.activation = @nn.relu"
    )
    activation = config.load(
        [str(tmp_path / "a.gin")]
    ).experiment.model.block.feed_forward.activation
    assert activation(-1.0) == 0


def test_a_later_line_may_leave_an_earlier_one_unread():
    lines = ["LR_SCHEDULE = @optax.constant_schedule()", "optax.constant_schedule.value = 0.25"]
    loaded = config.load(["tiny.gin"], lines)
    assert loaded.experiment.optimizer.schedule(3) == 0.25
    assert "WARMUP_STEPS" not in loaded.text


def test_a_decorated_block_and_optimizer_keep_their_bindings():
    bound = {"Decorated.width": 5, "sign_descent.scale": 4.0, "WEIGHT_DECAY": 0}
    experiment = plain.experiment(
        BLOCK="@Decorated()", OPTIMIZER="@sign_descent()", CHECKPOINT_POLICY="save_nothing", **bound
    )
    _, weights = plain.train_in_stages(experiment, [plain.random_batch(0)])
    assert weights["layers"][3]["up"]["kernel"].shape == (16, 5)
    np.testing.assert_allclose(np.abs(weights["layers"][3]["up"]["bias"]), 4 * 0.005, rtol=1e-5)


@pytest.mark.parametrize(
    ("tree", "layers"),
    [
        ({"STACK": "@Pipeline()", "Pipeline.body": "@Repeat()"}, [[0, 1], [2, 3]]),
        ({"STACK": "@Repeat()", "Repeat.body": "@Pipeline()"}, [[0, 2], [1, 3]]),
        (
            {"STACK": "@Repeat()", "Repeat.body": "@Pipeline()", "Pipeline.body": "@in/Repeat()"}
            | {"in/Repeat.body": "%BLOCK", "in/Repeat.num_repeats": 1},
            [[0, 2], [1, 3]],
        ),
    ],
    ids=["pipeline(repeat)", "repeat(pipeline)", "repeat(pipeline(repeat))"],
)
def test_each_nesting_is_shorthand_for_a_layout(tree, layers):
    sizes = {"Repeat.num_repeats": 2, "Pipeline.num_stages": 2, "Pipeline.num_microbatches": 2}
    policies = {"Pipeline.checkpoint_policy": "[offload_dots, save_nothing]"}
    experiment = plain.experiment(NUM_LAYERS=99, **tree, **sizes, **policies)
    assert [experiment.layout.layers_on(stage) for stage in (0, 1)] == layers
    assert experiment.layout.policy_on(1) is CheckpointPolicy.SAVE_NOTHING
    # Nothing is left of the tree but these macros, so it trains as they do.
    passes = 1 if layers[0] == [0, 1] else 2
    macros = {"NUM_STAGES": 2, "NUM_MICROBATCHES": 2, "CHUNKS_PER_STAGE": passes}
    macros |= {"LAYER_SPLIT": [2 // passes] * 2 * passes}
    longhand = plain.experiment(CHECKPOINT_POLICY="[offload_dots, save_nothing]", **macros)
    assert (experiment.model, experiment.pipelining) == (longhand.model, longhand.pipelining)
