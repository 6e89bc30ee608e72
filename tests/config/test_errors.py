"""Bad config exits 2 with one message: the place, the values and the way out."""

import shlex
from pathlib import Path

import pytest

# The lines of a file, the last of which is at fault, and what the message says.
FAULTS = [
    ("NUM_STAGE = 2", "nothing uses NUM_STAGE. Did you mean NUM_STAGES?"),
    ("NUM_LAYERS = %NUM_STAGE", "%NUM_STAGE is not defined. Did you mean NUM_STAGES?"),
    ("Attention.num_head = 2", "no parameter num_head. Did you mean num_heads?"),
    ("Atention.num_heads = 2", "Did you mean Attention?"),
    ("optax.lion.b1 = 0.9", "This run has no such optax.lion"),
    ("BLOCK = @mine/DecoderBlock()\nmyne/Attention.num_heads = 2", "Did you mean mine?"),
    ("LanguageModel.num_layers = 2\nNUM_LAYERS = 3", "which this run binds directly"),
    ("CHECKPOINT_POLICY = %CheckpointPolicy.SAVE_NOTHIN", "Did you mean SAVE_NOTHING?"),
    ("CHECKPOINT_POLICY = ['offload_dot']", "Did you mean OFFLOAD_DOTS?"),
    ("PIPELINE_SCHEDULE = 'gpip'", "one of '1f1b', 'gpipe'"),
    ("NUM_LAYERS = 2.5", "NUM_LAYERS is 2.5, but it must be a whole number, from 1"),
    ("NUM_LAYERS = '4'", "must be a whole number"),
    ("NUM_LAYERS = True", "must be a whole number"),
    ("NUM_LAYERS = 1e999", "must be a whole number"),
    ("LEARNING_RATE = 1e30", "LEARNING_RATE is 1e+30, which is too large"),
    ("optax.adamw.eps = 1e39", "optax.adamw.eps is 1e+39, which is too large"),
    ("MAX_STEPS = 2147483648", "counted in 32 bits. Give 2147483647 at most"),
    ("DECAY_STEPS = 1e10", "a whole number, from 0 to 2147483647"),
    ("VOCAB_SIZE = 1e10", "a whole number, from 1 to 2147483647"),
    ("BATCH_SIZE = 1e10", "Give 2147483647 at most"),
    ("NUM_LAYERS = %DEPTH\nDEPHT = 2", "nothing uses DEPHT. Did you mean DEPTH?"),
    ("OPTIMIZER = @optax.contrib.sophia", "optax.contrib.sophia's estimate of the Hessian"),
    (
        "CHECKPOINT_POLICY = 'save_nothing'\nAnnotated.names = ['width']\nBLOCK = @Annotated()",
        "the weight layers/mixing [128, 128] is annotated ('width',). Give one name",
    ),
    ("DROPOUT_RATE = 1", "at least 0 and below 1"),
    ("USE_BIAS = 1", "must be True or False"),
    ("FPROP_DTYPE = 'float16'", "one of 'float32', 'bfloat16'"),
    ("BLOCK = @Rotary()", "must be a Module"),
    ("optax.adamw.b1 = 'high'", "optax.adamw.b1 is 'high'"),
    ("optax.adamw.learning_rate = 0.1", "Set LEARNING_RATE or LR_SCHEDULE"),
    ("OPTIMIZER = @Rotary", "must take a learning_rate"),
    ("LR_SCHEDULE = @optax.linear_schedule()", "Add `optax.linear_schedule.init_value = ...`"),
    ("LR_SCHEDULE = @optax.linear_schedule", "calling LR_SCHEDULE"),
    ("WARMUP_STEPS = 2000", "DECAY_STEPS is 1000, before the end of WARMUP_STEPS, 2000"),
    (
        "NUM_STAGES = 4\nCHECKPOINT_POLICY = ['save_nothing', 'save_nothing', 'save_nothing']",
        "lists 3 policies, but NUM_STAGES is 4. Give one policy, or one for each stage. "
        "(NUM_STAGES is set at mine.gin:1.)",
    ),
    (
        "PolicySpec.names_which_can_be_offloaded = ['contxt']\nCHECKPOINT_POLICY = @PolicySpec()",
        "Did you mean context? Its names are context, ffn1, ffn2, key_proj",
    ),
    ("NUM_STAGES = 2\nLAYER_SPLIT = [1, 1, 2]", "has 3 chunks, but NUM_STAGES is 2"),
    ("NUM_STAGES = 2\nLAYER_SPLIT = [1, 2]", "adds up to 3, but NUM_LAYERS is 4"),
    ("NUM_STAGES = 5", "too few for NUM_STAGES"),
    (
        "NUM_STAGES = 3\nPIPELINE_SCHEDULE = 'spmd'",
        "equal chunks, but 4 layers split as [1, 1, 2]. Use '1f1b'",
    ),
    (
        "NUM_STAGES = 2\nCHECKPOINT_POLICY = ['save_nothing', 'offload_dots']\n"
        "PIPELINE_SCHEDULE = 'spmd'",
        "[SAVE_NOTHING, OFFLOAD_DOTS]. Use '1f1b'",
    ),
    ("ICI_MESH_SHAPE = [2, 1, 1, 1]", "NUM_STAGES is 1, but the mesh's stage axis is 2"),
    ("ICI_MESH_SHAPE = [1, 1, 1]", "a mesh has 4 axes"),
    ("ICI_MESH_SHAPE = {'modle': 2}", "Did you mean model?"),
    ("ICI_MESH_SHAPE = [1, -1, -1, 1]", "more than one -1"),
    ("ICI_MESH_SHAPE = [1, 0, 1, 1]", "at least 1, or -1"),
    ("ICI_MESH_SHAPE = [1, 1, 2, 1]\nNUM_DEVICES = 3", "takes 2 devices, but NUM_DEVICES is 3"),
    ("NUM_MICROBATCHES = 3", "a multiple of 3, such as 18"),
    (
        "NUM_MICROBATCHES = 4\nData.batch_size = 6",
        "(NUM_MICROBATCHES is set at mine.gin:1; Data.batch_size",
    ),
    ("PERCORE_BATCH_SIZE = 2", "set the other to None"),
    ("ICI_MESH_SHAPE = [1, 1, 1, 3]", "NUM_HEADS is 4, which the mesh's model axis, 3, does not"),
    ("ICI_MESH_SHAPE = [1, 1, 1, 2]\nNUM_KV_HEADS = 1", "NUM_KV_HEADS is 1, which the mesh's"),
    ("ICI_MESH_SHAPE = [1, 1, 1, 2]\nHIDDEN_DIMS = 33", "HIDDEN_DIMS is 33, which the mesh's"),
    ("NUM_KV_HEADS = 3", "no multiple of NUM_KV_HEADS, 3"),
    ("NUM_HEADS = 3", "that divides the first, or both"),
    ("BLOCK = @Mixer()", "Choose a policy that needs no names"),
    (
        "EVAL_FILES = 'a'\nCHECKPOINT_POLICY = 'save_nothing'\nBLOCK = @AlwaysDrops()",
        "tracing AlwaysDrops for evaluation",
    ),
    ("CHECKPOINT_POLICY = %SAVE_NOTHING", "Did you mean CheckpointPolicy.SAVE_NOTHING?"),
    ("SHARDING_TOLERANCE = 2", "from 0 to 1"),
    ("TRAIN_FILES = {'a': 0}", "above 0"),
    ("MESH_RULES = ['tpu']", "must be a list of ('regular expression'"),
    ("MESH_RULES = [('tpu(', {})]", "no regular expression"),
    (
        "CHECKPOINT_POLICY = 'save_unet_conv'",
        "no equal of Praxis's checkpoint policy SAVE_UNET_CONV",
    ),
    ("Attention:\nnum_heads = 2\nnum_head = 2", "no parameter num_head"),
    ("TRAIN_FILES = 2024", "put it in quotes"),
    ("BLOCK = @Broken()", "user_code.py:"),
    ("STACK = @Repeat()\nRepeat.num_repeats = 2\nNUM_LAYERS = 3", "STACK gives it"),
    ("Repeat.num_repeats = 2\nSTACK = @Repeat()\nRepeat.body = @Repeat()", "give each use a scope"),
    ("NUM_LAYERS = %NUM_LAYERS", "goes round in a circle"),
    ("TRAIN_FILES = data.txt", "Put a string in quotes"),
    ("NUM_LAYERS = 2 * 3", "no arithmetic"),
    ("LEARNING_RATE = -%INIT_STD", "Only a number can have a minus sign"),
    ("NUM_LAYERS 4", "Write `NAME = value`"),
    ("LAYER_SPLIT = [1, 2", "not closed"),
    ("LAYER_SPLIT = {[1]: 2}", "cannot be a dict's key"),
    ("include 'nowhere.gin'", "there is no gin file 'nowhere.gin'"),
    ("include 'mine.gin'", "include one another: mine.gin -> mine.gin"),
    ("import os", "cannot run code"),
    ("from tests.user_code import system", "cannot run code"),
    ("BLOCK = @tests.user_code.system()", "there is no class or function"),
]


@pytest.mark.parametrize(("lines", "message"), FAULTS, ids=[lines for lines, _ in FAULTS])
def test_a_fault_in_a_file(paxlite, lines, message):
    Path("mine.gin").write_text(lines + "\n")
    status, out, error = paxlite("config", "--gin_file=mine.gin", "--gin_import=tests.user_code")
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert error.startswith(f"paxlite: mine.gin:{len(lines.splitlines())}: ")
    assert message in error


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--gin.NUM_STAGE=2", "command line: nothing uses NUM_STAGE. Did you mean NUM_STAGES?"),
        ("--gin.NUM_STAGES=4", "(CHECKPOINT_POLICY is set at gin/tiny.gin:"),
        ("--gin.NUM_STAGES", "command line: cannot read `NUM_STAGES`"),
        ("--gin.TRAIN_FILES=None", "command line: TRAIN_FILES is not set"),
        ("--gin.TRAIN_FILES=nowhere/*.txt", "command line: TRAIN_FILES names 'nowhere/*.txt'"),
        ("--gin.EVAL_FILES=empty.txt", "command line: EVAL_FILES has no text"),
        ("--gin.VOCAB_SIZE=100", "has 256 tokens, but VOCAB_SIZE is 100"),
        ("--gin.DEVICE_KIND=H100", "the devices here are 'cpu'"),
        ("--gin_file=tini.gin", "Did you mean tiny.gin?"),
        ("--gin_import=nowhere.py", "--gin_import=nowhere.py failed"),
        ("--gin_files=x", "Did you mean --gin_file?"),
        ("--job_log_dir=empty.txt", "Give another --job_log_dir"),
        ("tiny.gin", "Write --gin_file=tiny.gin"),
        ("confg", "Did you mean config?"),
    ],
)
def test_a_fault_on_the_command_line_leaves_no_run_behind(paxlite, argument, message):
    Path("empty.txt").touch()
    status, _, error = paxlite("--gin_file=tiny.gin", argument)
    assert status == 2
    assert message in error.splitlines()[-1]
    assert list(Path().iterdir()) == [Path("empty.txt")]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("# padding\n" * 200_000, id="large"),
        pytest.param("LAYER_SPLIT = " + "[" * 5000 + "]" * 5000, id="deep"),
        pytest.param(
            "".join(f"A{i} = [%A{i + 1}, %A{i + 1}]\n" for i in range(40))
            + "A40 = 1\nLAYER_SPLIT = %A0",
            id="doubling",
        ),
    ],
)
def test_a_file_past_the_limits_is_refused(paxlite, text):
    Path("mine.gin").write_text(text)
    status, _, error = paxlite("config", "--gin_file=mine.gin")
    assert (status, error.count("\n")) == (2, 1)


def test_a_macro_that_nothing_uses_is_no_correction(paxlite):
    status, _, error = paxlite("config", "--gin.MY_THING=1", "--gin.MY_THINK=2")
    assert status == 2
    assert "nothing uses MY_THING. Remove it" in error


@pytest.mark.parametrize("field", ["True", "123", "1e3"])
def test_the_quoting_that_is_suggested_works_in_a_shell(paxlite, field):
    status, _, error = paxlite("config", f"--gin.TEXT_FIELD={field}")
    assert status == 2
    (flag,) = shlex.split(error[error.index("--gin.") :])
    assert f"TEXT_FIELD = '{field}'\n" in paxlite("config", flag)[1]


def test_quotes_are_suggested_for_none_where_only_a_string_will_do(paxlite):
    Path("none").mkdir()
    Path("none/train.txt").write_text("Some text.")
    files = ["--gin.TRAIN_FILES=@folder_split()", "--gin.folder_split.split=train"]
    status, _, error = paxlite("config", *files, "--gin.folder_split.folder=none")
    assert status == 2
    (flag,) = shlex.split(error[error.index("--gin.") :])
    assert "folder = 'none'\n" in paxlite("config", *files, flag)[1]


@pytest.mark.parametrize(("typed", "value"), [("none", "None"), ("'none'", "'none'")])
def test_none_is_a_string_only_in_quotes(paxlite, typed, value):
    assert f"TEXT_FIELD = {value}\n" in paxlite("config", f"--gin.TEXT_FIELD={typed}")[1]


@pytest.mark.parametrize(
    ("names", "axis", "other_axis"),
    [(("width", "width"), "data", "model"), (("heads", "hidden"), "model", "data")],
)
def test_a_weight_is_refused_only_where_one_mesh_axis_would_split_it_twice(
    paxlite, names, axis, other_axis
):
    block = ["--gin_import=tests.user_code", "--gin.BLOCK=@Annotated()"]
    block += [f"--gin.Annotated.names={names}", "--gin.CHECKPOINT_POLICY=save_nothing"]
    block += ["--gin.SHARDING_TOLERANCE=1"]
    status, _, error = paxlite("config", *block, f"--gin.ICI_MESH_SHAPE={{'{axis}': 2}}")
    assert status == 2
    assert f"layers/mixing [128, 128] is annotated {names}, which asks the mesh's {axis}" in error
    assert paxlite("config", *block, f"--gin.ICI_MESH_SHAPE={{'{other_axis}': 2}}")[0] == 0
