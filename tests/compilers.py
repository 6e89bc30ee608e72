"""Compiles for a TPU or a GPU that is not there. Their compilers refuse much that the CPU's takes.

`test_compilers.py` runs this in a process of its own, with a topology and a case or a seed.
"""

import contextlib
import random
import re
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from paxlite import CheckpointPolicy
from paxlite.errors import InputError
from paxlite.hardware import mesh
from paxlite.layers import Attention, DecoderBlock, Experts, FeedForward, Repeat, Rotary, kernels
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.planner import compiler
from paxlite.planner.machine import Machine
from paxlite.planner.topologies import Topology
from paxlite.policy import offloads
from tests import plain, random_runs
from tests.layers.test_pipeline import OFFLOADING

# Large enough for the accelerators' kernels and tiles.
SIZES = {"MODEL_DIMS": 256, "HIDDEN_DIMS": 512, "MAX_SEQ_LEN": 256}
SIZES |= {"BlockwiseAttention.block_size": 128, "LanguageModel.loss_slice_tokens": 128}
KERNEL_CALL = re.compile(r'custom_call_target="(?:mosaic_gpu|__cudnn\$fmha|tpu_custom_call)')


def nestings(topology, devices):
    where = jax.sharding.make_single_device_sharding(devices[0])
    placed = lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=where)
    x = placed(np.zeros((64, 128), np.float32))
    for stack, _ in OFFLOADING.values():
        variables = jax.tree.map(placed, jax.eval_shape(stack.init, jax.random.key(0), x))
        gradient = jax.jit(jax.grad(lambda v, x, stack=stack: (stack.apply(v, x) ** 2).sum()))
        compiled = gradient.lower(variables, x).compile(topology.options(uses_cudnn=False))
        assert compiled.memory_analysis().host_temp_size_in_bytes


def attention(topology, devices):
    """Scanned layers so narrow that a byte for each query and key would be most of the scratch."""
    alone = mesh.mesh_of(np.array(devices[:1]).reshape(mesh.Shape()))
    where = jax.NamedSharding(alone, jax.P())
    placed = lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=where)

    def compiled(kernel, length):
        layer = Attention(4, 1, 128, rotary=Rotary(), kernel=kernel)
        block = DecoderBlock(nn.RMSNorm(), layer, FeedForward(512))
        stack = Repeat(block, 2, CheckpointPolicy.SAVE_DOT_EXCEPT_LOGITS)
        x = jax.ShapeDtypeStruct((1, length, 512), jnp.bfloat16)
        ids = jax.ShapeDtypeStruct((1, length), jnp.int32)
        variables = nn.meta.unbox(jax.eval_shape(lambda x: stack.init(jax.random.key(0), x), x))
        total = lambda v, x, ids: stack.apply(v, x, ids, ids).astype(jnp.float32).sum()
        with jax.sharding.use_abstract_mesh(alone.abstract_mesh), jax.default_device(devices[0]):
            lowered = jax.jit(jax.grad(total)).lower(*jax.tree.map(placed, (variables, x, ids)))
        return lowered.compile(topology.options(isinstance(kernel, kernels.CudnnAttention)))

    # Each with its calls at the two lengths, and its loops: those over the layers, and over tiles.
    expected = [(kernels.CudnnAttention(), [2, 8], 2), (BlockwiseAttention(), [0, 0], 4)]
    if topology.name.startswith("h100"):
        expected = [(kernels.MosaicGpuAttention(), [3, 3], 2)]
    for kernel, calls, loops in expected:
        both = compiled(kernel, 8192), compiled(kernel, 32768)
        assert [len(KERNEL_CALL.findall(each.as_text())) for each in both] == calls, kernel
        assert [each.as_text().count(" while(") for each in both] == [loops] * 2, kernel
        short, long = (each.memory_analysis().temp_size_in_bytes for each in both)
        assert long <= 4.4 * short, (kernel, short, long)


def compiled_step(topology, devices, experiment):
    machine = Machine.of(devices[0].device_kind, shape := experiment.mesh_shape())
    return compiler.compiled(experiment, machine, topology, devices[: shape.total.size])


def hands_over(compilation, forward):
    """Whether a stage's forward program gives arrays for the schedule to copy to the host."""
    return bool(jax.tree.leaves(compilation.results[forward][-1].leaving))


def experts_step(topology, devices, **macros):
    macros = SIZES | {"FPROP_DTYPE": "bfloat16", "SHARDING_TOLERANCE": 1} | macros
    return compiled_step(topology, devices, plain.experiment("llama.gin", "moe.gin", **macros))


def experts_programs(compilation):
    """The passes of the first stage's layers, each with its executable."""
    return {
        program: executable
        for program, executable in compilation.executables().items()
        if program.stage == 0 and grouped_calls(executable) != (0, 0)
    }


def grouped_calls(executable):
    """Those that multiply by the matrices, and those that give their gradient."""
    calls = [line for line in executable.as_text().splitlines() if KERNEL_CALL.search(line)]
    names = "/ragged_dot_sm90/", "/ragged_contracting_dim_dot_sm90/"
    return tuple(sum(name in call for call in calls) for name in names)


def experts(topology, devices):
    """More experts take no more scratch, but for the transposed copy of a matrix or two."""
    alone = mesh.mesh_of(np.array(devices[:1]).reshape(mesh.Shape()))
    where = jax.NamedSharding(alone, jax.P())
    placed = lambda a: jax.ShapeDtypeStruct(a.shape, jnp.bfloat16, sharding=where)
    layers, x = 4, placed(np.zeros((1, 1000, 448)))  # Neither size fills whole tiles of 128.

    def scratch(count):
        stack = Repeat(Experts(FeedForward(1024, gated=True), count, 2), layers)
        variables = nn.meta.unbox(jax.eval_shape(lambda x: stack.init(jax.random.key(0), x), x))
        replicas = jax.vmap(stack.apply, (None, 0))  # The trainer maps even a single one.
        total = lambda v, x: replicas(v, x[None]).astype(jnp.float32).sum()
        with jax.sharding.use_abstract_mesh(alone.abstract_mesh), jax.default_device(devices[0]):
            given = jax.tree.map(placed, variables), x
            lowered = [jax.jit(each).lower(*given) for each in (total, jax.grad(total))]
        both = [each.compile(topology.options(uses_cudnn=False)) for each in lowered]
        assert [grouped_calls(each) for each in both] == [(3, 0), (6, 3)]
        assert [each.as_text().count(" while(") for each in both] == [1, 2]  # Over the layers.
        return np.array([each.memory_analysis().temp_size_in_bytes for each in both])

    forward, backward = (scratch(64) - scratch(8)) / ((64 - 8) * 3 * 448 * 1024 * 2)
    assert (forward < 0.01, backward < 0.7) == (True, True), (forward, backward)


def experts_with_zero_bubble(topology, devices):
    compilation = experts_step(
        *(topology, devices),
        NUM_STAGES=2,
        NUM_MICROBATCHES=2,
        PIPELINE_SCHEDULE="zbv",
        CHECKPOINT_POLICY="offload_dots",
        ICI_MESH_SHAPE={"stage": 2, "expert": 2, "model": 2},
    )
    found = experts_programs(compilation)
    assert {program.name: grouped_calls(executable) for program, executable in found.items()} == {
        "forward": (3, 0),
        "backward_input": (3, 0),
        "backward_weights": (0, 3),
    }
    assert all(hands_over(compilation, program) for program in found if program.name == "forward")


def experts_with_spmd(topology, devices):
    compilation = experts_step(
        *(topology, devices),
        NUM_STAGES=2,
        NUM_MICROBATCHES=2,
        PIPELINE_SCHEDULE="spmd",
        EXPERT_CAPACITY=1.25,
        ICI_MESH_SHAPE={"stage": 2, "replica": 2, "expert": 2},
    )
    found = {program.name: each for program, each in experts_programs(compilation).items()}
    assert [grouped_calls(found[name]) for name in ("forward", "backward")] == [(3, 0), (3, 3)]
    assert "all-to-all" in found["forward"].as_text()


def long_rows_in_eight_bits(topology, devices):
    macros = SIZES | {"FPROP_DTYPE": "bfloat16", "PRODUCT_DTYPE": "float8", "NUM_HEADS": 4}
    macros |= {"NUM_STAGES": 2, "NUM_MICROBATCHES": 2, "PIPELINE_SCHEDULE": "v_half"}
    macros |= {"ICI_MESH_SHAPE": {"stage": 2, "context": 2, "model": 2}, "SHARDING_TOLERANCE": 1}
    compilation = compiled_step(topology, devices, plain.experiment("llama.gin", **macros))
    texts = {
        program.name: executable.as_text()
        for program, executable in compilation.executables().items()
        if program.owner.startswith("layers")
    }
    for name in ("forward", "backward_input"):
        assert "all-to-all" in texts[name], name
        assert KERNEL_CALL.search(texts[name]), name
    for name in ("forward", "backward_input", "backward_weights"):
        assert "f8e4m3fn" in texts[name], name


def draw(seed):
    """The first of the dense draws that can run. Most of its stages offload."""
    pick, schedule = random.Random(seed).choice, random_runs.schedule_of(seed)
    policies = [str(p) for p in CheckpointPolicy for _ in range(5 if offloads(p) else 1)]
    while True:
        files = ["llama.gin"] * pick([0, 1])
        macros = random_runs.draw_ends(pick) | random_runs.draw_attention(pick)
        macros |= random_runs.draw_layout(pick, schedule, policies) | SIZES
        macros["PACKED_INPUT"] = pick([True, True, False])
        macros["FPROP_DTYPE"] = pick(["float32", *["bfloat16"] * 5])
        with contextlib.suppress(InputError):
            return plain.experiment(*files, **macros), (files, macros)


def a_step(topology, devices, seed):
    experiment, settings = draw(seed)
    print(*settings, flush=True)
    machine = Machine.of(devices[0].device_kind, experiment.mesh_shape())
    is_fused = any(choice.name != "blockwise" for choice in machine.kernels(experiment.model))
    assert is_fused == (experiment.model.dtype == jnp.bfloat16) or not topology.gpus
    is_one = experiment.pipelining.schedule == "spmd"
    compilation = compiled_step(topology, devices, experiment)
    for program, executable in compilation.executables().items():
        if program.name == "forward" and program.owner.startswith("layers"):
            on_host = executable.memory_analysis().host_output_size_in_bytes
            does = offloads(experiment.layout.policy_on(program.stage))
            assert bool(on_host) == (does and is_one)  # One program offloads by itself.
            assert hands_over(compilation, program) == (does and not is_one)
            assert bool(KERNEL_CALL.search(executable.as_text())) == is_fused


if __name__ == "__main__":
    chosen, case = Topology.parse(sys.argv[1]), sys.argv[2]
    if case.isdecimal():
        a_step(chosen, chosen.devices(1), int(case))
    else:
        cases = nestings, attention, experts, experts_with_zero_bubble, experts_with_spmd
        cases += (long_rows_in_eight_bits,)
        {each.__name__: each for each in cases}[case](chosen, chosen.devices(1))
