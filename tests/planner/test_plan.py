import json
import re
from pathlib import Path

import jax
import pytest

from paxlite import CheckpointPolicy, config
from paxlite.layers.fused import tokamax_library
from paxlite.planner.request import Request
from paxlite.stages.runtime import Program
from paxlite.stages.train_step import weights_of
from tests import held, plain, runs

SCHEDULES = ["zero_bubble", "1f1b", "gpipe", "interleaved", "1f1b", "zero_bubble", "zbv", "spmd"]
MESHES = [[2, 1, 1, 1], [2, 1, 2, 2], [2, 2, 1, 2]]
LARGER = {"MODEL_DIMS": 64, "HIDDEN_DIMS": 128, "MAX_SEQ_LEN": 16, "NUM_STAGES": 2}
UNLIKE = {
    "NUM_LAYERS": 9,
    "FIRST_BLOCKS": "[@Mixer()]",
    "BLOCK": "[@Sower(), @DecoderBlock()]",
    "FROZEN": "['^embedding/', '^layers/[0-3]/', 'attention/']",
    "ICI_MESH_SHAPE": [2, 1, 2, 1],
    "SHARDING_TOLERANCE": 1,
}
EXPERTS = {"DecoderBlock.feed_forward": "@Experts()", "USE_BIAS": False, "SHARDING_TOLERANCE": 1}
WITH_EXPERTS = {
    "experts": {
        "PIPELINE_SCHEDULE": "zero_bubble",
        "ICI_MESH_SHAPE": {"stage": 2, "expert": 2, "model": 2},
        "CHECKPOINT_POLICY": "[offload_dots, save_everything]",
    },
    "experts with a capacity": {
        "EXPERT_CAPACITY": 1.0,
        "ICI_MESH_SHAPE": {"stage": 2, "data": 2, "expert": 2},
    },
}


def measured(experiment):
    """The most that one device of each stage really holds in a step, by what it is held for."""
    step = plain.train_step(experiment)
    state = step.init(plain.placed(step.executor))
    firsts = jax.devices()[: (size := experiment.mesh_shape().total.size) : size // 2]
    batch = plain.random_batch(0, length=16)
    peaks = held.peaks(step.executor, weights_of(state), batch, firsts)
    moments = [own.optimizer for own in state.values()]
    peaks.update({(s, "optimizer"): held.bytes_on(d, moments) for s, d in enumerate(firsts)})
    return peaks


def cases():
    """Every policy and every schedule, on several meshes."""
    policies = list(CheckpointPolicy)
    pairs = [*zip(policies[:7], policies[:6:-1], strict=True), [CheckpointPolicy.OFFLOAD_DOTS] * 2]
    for index, (schedule, pair) in enumerate(zip(SCHEDULES, pairs, strict=True)):
        macros = {"PIPELINE_SCHEDULE": schedule, "ICI_MESH_SHAPE": MESHES[index % 3]}
        macros["CHECKPOINT_POLICY"] = f"[{', '.join(pair)}]"
        macros["USE_REPEATED_LAYER"] = index != 4
        marks = [pytest.mark.slow] * bool(index)
        yield pytest.param(macros, id="-".join(map(str, macros.values())), marks=marks)
    for schedule in ("1f1b", "zero_bubble", "v_half"):
        macros = {"PIPELINE_SCHEDULE": schedule, "CHECKPOINT_POLICY": "offload_dots"}
        macros |= {"NUM_LAYERS": 11, "NUM_MICROBATCHES": 4}
        yield pytest.param(macros, id=f"pieces-{schedule}", marks=pytest.mark.slow)
    yield pytest.param(UNLIKE | {"PIPELINE_SCHEDULE": "zbv"}, id="unlike", marks=pytest.mark.slow)
    for name, macros in WITH_EXPERTS.items():
        yield pytest.param(EXPERTS | macros, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize("macros", list(cases()))
def test_planned_bytes_are_those_of_a_real_step(macros):
    experiment = plain.experiment(**{"NUM_MICROBATCHES": 2} | LARGER | macros)
    real = measured(experiment)
    for stage, memory in enumerate(Request(experiment).plan().memory):
        for part in ("activations", "host", "waiting", "optimizer"):
            assert getattr(memory, part) == pytest.approx(real[stage, part], rel=0.05, abs=512), (
                part
            )


def test_a_model_of_175_billion_is_planned_with_no_array_and_no_data(paxlite):
    before = len(jax.live_arrays())
    given = ["--gin_file=gpt3_175b.gin", "--mesh_selector=tpu-v5e-256-4", "--gin.TRAIN_FILES=none"]
    status, out, _ = paxlite("plan", *given, "--json")
    plan = json.loads(out)
    assert (status, round(plan["parameters"], -9)) == (0, 175e9)
    assert sum(stage["layers"] for stage in plan["stages"]) == 96
    assert 0 < plan["bubble_fraction"] < 1
    assert sum(array.nbytes for array in jax.live_arrays()[: -before or None]) < 2**20


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    [
        "gpt3_175b.gin",
        "llama2_7b.gin",
        "llama2_70b.gin",
        "llama3_8b.gin",
        "qwen3_8b.gin",
        "gemma3_27b.gin",
        "mixtral_8x7b.gin",
        "qwen3_30b_a3b.gin",
        "deepseek_v3.gin",
    ],
)
def test_the_shipped_rules_fit_their_hardware(file):
    selectors = re.findall(
        r"\('((?:tpu|gpu)-.*)', \{", (runs.TESTS.parent / "gin" / file).read_text()
    )
    plans = (Request(config.load([file], mesh_selector=s).experiment).plan() for s in selectors)
    assert [plan.excess for plan in plans] == [0] * len(selectors) != []


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [[1, 1, 1, 1], [2, 1, 1, 8]])
def test_one_program_takes_about_as_long_as_gpipe(mesh):
    macros = {"MODEL_DIMS": 1024, "HIDDEN_DIMS": 4096, "NUM_HEADS": 8, "MAX_SEQ_LEN": 1024}
    macros |= {"DEVICE_KIND": "'H100 PCIe'", "NUM_STAGES": mesh[0], "ICI_MESH_SHAPE": mesh}
    macros |= {"BATCH_SIZE": 128, "NUM_MICROBATCHES": 4, "BlockwiseAttention.block_size": 512}
    both = (plain.experiment(PIPELINE_SCHEDULE=name, **macros) for name in ("gpipe", "spmd"))
    gpipe, spmd = (Request(experiment).plan().seconds for experiment in both)
    assert spmd == pytest.approx(gpipe, rel=0.15)


def test_a_gpu_can_offload_only_as_much_as_xla_pins():
    machine = Request(plain.experiment(DEVICE_KIND="'H100'")).machine
    assert [machine.excess(0, gib * 2**30) > 0 for gib in (64, 65)] == [False, True]


@pytest.mark.parametrize(
    ("kind", "dtype", "kernel", "most"),
    [
        ("H100", "bfloat16", "mosaic_gpu", 0.48),
        ("A100", "bfloat16", "cudnn", 0.48),
        ("TPU v5p", "bfloat16", "splash", 0.65),
        ("H100", "float32", "blockwise", 0.12),
        ("Trainium2", "bfloat16", "blockwise", 0.12),
    ],
)
def test_a_plan_names_its_kernel_and_promises_no_more_than_the_peers_have_measured(
    paxlite, monkeypatch, kind, dtype, kernel, most
):
    monkeypatch.setattr(tokamax_library, "_is_installed", lambda: True)
    macros = {"NUM_LAYERS": 8, "BATCH_SIZE": 4, "DEVICE_KIND": repr(kind), "FPROP_DTYPE": dtype}
    given = [f"--gin.{name}={value}" for name, value in macros.items()]
    status, out, log = paxlite("plan", "--gin_file=llama3_8b.gin", *given, "--json")
    plan = json.loads(out)
    assert (status, plan["attention_kernel"]) == (0, kernel), log
    assert most / 2 < plan["estimated_mfu"] <= most


def test_more_experts_add_weights_but_no_work(paxlite):
    def planned(count):
        given = ["--gin_file=tiny_moe.gin", f"--gin.NUM_EXPERTS={count}", "--json"]
        return json.loads(paxlite("plan", *given)[1])

    few, many = planned(8), planned(16)
    layers, width, hidden = sum(few["layer_split"]), 64, 128
    routers, experts = layers * 8 * width, layers * 8 * 2 * width * hidden
    assert many["parameters"] - few["parameters"] == routers + experts
    assert many["active_parameters"] - few["active_parameters"] == routers
    assert many["estimated_step_seconds"] == pytest.approx(few["estimated_step_seconds"], rel=0.03)
    assert few["experts_kernel"] == "tile_loop"


def test_a_plan_names_the_users_own_kernel(paxlite):
    given = ["--gin_import=tests.user_code", "--gin.ATTENTION_KERNEL=@ignores_segments"]
    assert (
        json.loads(paxlite("plan", *given, "--json")[1])["attention_kernel"] == "ignores_segments"
    )


def test_the_table_says_which_stage_does_not_fit_and_the_plot_is_drawn(paxlite):
    status, out, _ = paxlite(
        "plan",
        "--gin_file=tiny.gin",
        "--device_memory=8MiB",
        "--plot=p.png",
        "--gin.CHECKPOINT_POLICY=[save_nothing, save_everything]",
        "--gin.LAYER_SPLIT=[2, 2]",
    )
    assert (status, [line.split()[-1] for line in out.splitlines() if "SAVE_" in line]) == (
        0,
        ["yes", "NO"],
    )
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--device_memory=16", "Give a size with its unit"),
        ("--plot=plan", "ending in .png"),
        ("--gin.DEVICE_KIND='abacus'", "figures only for TPU v4"),
        ("--topology=h900:8", "no --topology=h900:8. Give a GPU (a100, h100, h200, b200)"),
        ("--topology=v100:8", "no --topology=v100:8"),
        ("--topology=h100", "how many a host has"),
        ("--topology=h100:0", "how many a host has"),
        ("--gin.COMPILER_OPTIONS={'xla_gpu_lucky': True}", "command line: COMPILER_OPTIONS has"),
        ("--gin.NUM_DEVICES=1", "gives each stage devices of its own"),
    ],
)
def test_what_cannot_be_planned_for_is_refused(paxlite, flag, message):
    status, _, log = paxlite("plan", "--gin_file=tiny.gin", flag)
    assert (status, message in log) == (2, True)


@pytest.mark.unshared
def test_running_out_of_memory_names_the_stage_and_the_planner(paxlite, monkeypatch):
    def too_large(*args):
        return jax.numpy.zeros(2**47, "int8").block_until_ready()

    make = Program.__init__

    def spoil(self, *args, **options):
        make(self, *args, **options)
        if (self.name, self.stage) == ("forward", 1):
            self.run = too_large

    monkeypatch.setattr(Program, "__init__", spoil)
    monkeypatch.setattr("paxlite.stages.train_step.TrainStep.compile", lambda *args, **named: None)
    status, _, log = paxlite(*runs.flags("run"))
    assert (status, "stage 1 ran out of memory" in log, "paxlite plan" in log) == (1, True, True)
