"""The real programs, through the TPU's and the GPU's compiler."""

import json
import sys

import jax
import numpy as np
import pytest

from paxlite import config
from paxlite.errors import InputError
from paxlite.planner import compiler
from paxlite.planner.topologies import Topology
from tests import plain
from tests.test_compilers import H100, TPU, in_isolation

MACROS = {"MODEL_DIMS": 256, "HIDDEN_DIMS": 512, "MAX_SEQ_LEN": 256, "FPROP_DTYPE": "bfloat16"}
MACROS |= {"NUM_STAGES": 2, "NUM_MICROBATCHES": 2, "ICI_MESH_SHAPE": [2, 1, 2, 2]}
MACROS |= {"CHECKPOINT_POLICY": "offload_dots", "PIPELINE_SCHEDULE": "zbv"}
MACROS |= {"LAYER_SPLIT": [1, 1, 1, 1], "OFFLOAD_OPTIMIZER": True}

# Runs the command, and counts what the compiled programs contain.
COUNTING = """
import re, sys
from paxlite.cli.main import main
from paxlite.stages.rehearsal import Compilation

def executables(self, plain=Compilation.executables):
    found = plain(self)
    for program, executable in found.items():
        words = re.findall("splash_mha|mosaic_gpu|reduce-scatter", executable.as_text())
        print(*{f"{program.name}:{word}" for word in words}, file=sys.stderr)
    return found

Compilation.executables = executables
sys.exit(main(sys.argv[1:]))
"""


def assert_the_estimate_is_near(paxlite, plan, compiled, fields, within):
    compiled, estimated = (json.loads(out)["stages"] for out in (compiled, paxlite(*plan)[1]))
    for exact, rough in zip(compiled, estimated, strict=True):
        for field in fields:
            assert 0 < rough[field] == pytest.approx(exact[field], rel=within), field


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("topology", "kind", "kernel"), [(TPU, "TPU v5e", "splash_mha"), (H100, "H100", "mosaic_gpu")]
)
def test_offload_shardings_and_the_kernel_compile_and_keep_what_was_planned(
    paxlite, topology, kind, kernel
):
    plan = ["plan", "--json", *plain.flags(DEVICE_KIND=repr(kind), **MACROS)]
    done = in_isolation(topology, "-c", COUNTING, *plan, f"--topology={topology}")
    wanted = {f"forward:{kernel}", f"backward_input:{kernel}", "backward_weights:reduce-scatter"}
    assert wanted <= set(done.stderr.split())
    fields = ("activation_bytes", "host_bytes", "waiting_bytes")
    assert_the_estimate_is_near(paxlite, plan, done.stdout, fields, 0.1)


@pytest.mark.compiler
def test_the_peak_of_one_program_with_offload_is_near_the_compilers(paxlite):
    """On two hosts, with cuDNN, and with the options of a shipped rule."""
    options = config.load(
        ["llama3_8b.gin"], mesh_selector="gpu-h100-64"
    ).experiment.compiler_options
    macros = {"DEVICE_KIND": "A100", "PIPELINE_SCHEDULE": "spmd", "COMPILER_OPTIONS": options}
    macros |= {"NUM_LAYERS": 6, "NUM_STAGES": 2, "PERCORE_BATCH_SIZE": 32}
    macros |= {"ICI_MESH_SHAPE": {"model": 2}, "DCN_MESH_SHAPE": {"stage": 2}}
    macros["CHECKPOINT_POLICY"] = "offload_layer_input"
    plan = ["plan", "--json", "--gin_file=gpt3_126m.gin"]
    plan += [f"--gin.{name}={value}" for name, value in macros.items()]
    done = in_isolation("a100:2", "-m", "paxlite", *plan, "--topology=a100:2")
    assert json.loads(done.stdout)["attention_kernel"] == "cudnn"
    assert_the_estimate_is_near(paxlite, plan, done.stdout, ("peak_bytes", "host_bytes"), 0.15)


@pytest.mark.parametrize(("topology", "extra"), [(TPU, "tpu"), (H100, "cuda")])
def test_without_the_compiler_the_error_says_how_to_install_it(
    paxlite, monkeypatch, topology, extra
):
    for name in ("libtpu", "jax_cuda12_plugin", "jax_cuda13_plugin"):
        monkeypatch.setitem(sys.modules, name, None)
    status, _, log = paxlite("plan", "--gin_file=tiny.gin", f"--topology={topology}")
    assert (status, f'pip install ".[{extra}]"' in log) == (2, True)


def test_each_stages_own_devices_are_put_to_the_compiler(monkeypatch):
    compile, seen = jax.stages.Lowered.compile, []

    def refuse_the_third(lowered):
        seen.append(sorted(d.id for d in compile(lowered).input_shardings[0][0].device_set))
        if len(seen) == 3:
            raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: no such sub-slice")

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse_the_third)
    with pytest.raises(InputError, match="refuses the devices of stage 2: INVALID_ARGUMENT"):
        compiler._check_each_stage(np.reshape(jax.devices(), (4, 1, 2, 1, 1, 1)), Topology(TPU), {})
    assert seen == [[0, 1], [2, 3], [4, 5]]
