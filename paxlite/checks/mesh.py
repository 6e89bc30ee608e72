"""Checks that the model, the batch and the schedule fit the mesh."""

import logging

from paxlite.checks import sharding
from paxlite.errors import INT32_MAX, InputError
from paxlite.experiment import Experiment
from paxlite.hardware import accelerators
from paxlite.hardware.mesh import Shape
from paxlite.layers import Experts, FeedForward
from paxlite.layers.attention import SelfAttention
from paxlite.stages.pipelining import work_of

logger = logging.getLogger(__name__)

_MESH = ("ICI_MESH_SHAPE", "DCN_MESH_SHAPE")


def check(experiment: Experiment, device_count: int | None) -> None:
    """Checks that the batch and the model divide over the mesh."""
    shape = experiment.mesh_shape(device_count)
    _check_sizes(experiment, shape.total)
    _check_batch(experiment, shape.total)
    sharding.check(experiment, shape.total)
    _check_schedule(experiment)
    _check_slice(experiment, shape.ici)


def check_axes(experiment: Experiment) -> None:
    """The part of that which is about the model alone."""
    mesh = experiment.mesh_shape().total
    _check_sizes(experiment, mesh)
    sharding.check(experiment, mesh)


def _check_sizes(experiment: Experiment, mesh: Shape) -> None:
    _check_expert_axis(experiment, mesh)
    for part, shape in experiment.model.parts:
        if isinstance(part, SelfAttention):
            heads, kv_heads, _ = part.head_shape(shape[-1])
            _check_model_axis(mesh, "NUM_HEADS", heads)
            _check_model_axis(mesh, "NUM_KV_HEADS", kv_heads)
            _check_heads(heads, mesh)
        elif isinstance(part, FeedForward):
            _check_model_axis(mesh, "HIDDEN_DIMS", part.hidden_dims)
        elif isinstance(part, Experts):
            name = "Experts.hidden_dims" if part.hidden_dims else "HIDDEN_DIMS"
            _check_model_axis(mesh, name, part.expert_width)
    _check_length(experiment.model.max_seq_len, mesh)


def _check_expert_axis(experiment: Experiment, mesh: Shape) -> None:
    counts = {n for block in experiment.model.distinct_blocks for n in block.stacked.values()}
    if mesh.expert > 1 and not counts:
        raise InputError(
            f"the mesh's expert axis is {mesh.expert}, but the model has no experts. Give those "
            "devices to the data axis, or include moe.gin.",
            *_MESH,
        )
    for count in sorted(counts):
        if count % mesh.expert:
            raise InputError(
                f"NUM_EXPERTS is {count}, which the mesh's expert axis, {mesh.expert}, does not "
                f"divide. Make it a multiple of {mesh.expert}, or change the axis.",
                "NUM_EXPERTS",
                *_MESH,
            )


def _check_length(length: int, mesh: Shape) -> None:
    if length % mesh.context:
        raise InputError(
            f"MAX_SEQ_LEN is {length}, which the mesh's context axis, {mesh.context}, does not "
            f"divide. Make it a multiple of {mesh.context}, such as "
            f"{length + -length % mesh.context}, or change the axis.",
            "MAX_SEQ_LEN",
            *_MESH,
        )


def _check_heads(heads: int, mesh: Shape) -> None:
    own = heads // mesh.model
    if own % mesh.context:
        by_model = ""
        if mesh.model > 1:
            by_model = f", and the model axis, {mesh.model}, leaves {own} on a device"
        sizes = ", ".join(str(n) for n in range(1, own + 1) if own % n == 0)
        raise InputError(
            f"NUM_HEADS is {heads}{by_model}, which the mesh's context axis, "
            f"{mesh.context}, does not divide. Attention gives each of its devices whole heads: "
            f"make the axis one of {sizes}.",
            "NUM_HEADS",
            *_MESH,
        )


def _check_slice(experiment: Experiment, ici: Shape) -> None:
    accelerator = accelerators.find(experiment.mesh.device_kind or "")
    is_divided = ici.stage > 1 and experiment.layout.num_meshes > 1
    if accelerator and is_divided and not accelerator.can_divide(ici.size):
        logger.warning(
            "The TPU compiler cannot divide a v5e slice of %d chips among stages. Give each stage "
            "a slice, with DCN_MESH_SHAPE = {'stage': %d}, or use PIPELINE_SCHEDULE 'spmd'.",
            ici.size,
            experiment.pipelining.num_stages,
        )


def _check_schedule(experiment: Experiment) -> None:
    layout = experiment.layout
    if not experiment.pipelining.goes_by_cost:  # Those are right by construction, and take a while.
        experiment.pipelining.actions(layout, work_of(layout, experiment.trainee))
    stages, microbatches = experiment.pipelining.num_stages, experiment.pipelining.num_microbatches
    busy = microbatches * len(layout.chunks) / stages
    if (idle := (stages - 1) / (stages - 1 + busy)) >= 0.5:
        logger.warning(
            "With NUM_MICROBATCHES %d, each of the %d stages idles for %.0f%% of a step. "
            "With %d it would be under 20%%.",
            microbatches,
            stages,
            100 * idle,
            4 * stages,
        )


def _check_batch(experiment: Experiment, mesh: Shape) -> None:
    rows = experiment.data.rows_per_step(mesh.size)
    microbatches = experiment.pipelining.num_microbatches
    unit = microbatches * mesh.replica * mesh.batch_ways
    macro = "BATCH_SIZE" if experiment.data.batch_size else "PERCORE_BATCH_SIZE"
    if rows > INT32_MAX:
        raise InputError(f"{macro} gives {rows} rows. Give {INT32_MAX} at most.", macro)
    if rows % unit:
        by_experts = f" times expert {mesh.expert}" if mesh.expert > 1 else ""
        raise InputError(
            f"{macro} gives {rows} rows, which do not divide into NUM_MICROBATCHES "
            f"{microbatches} times replica {mesh.replica} times data {mesh.data}{by_experts}. "
            f"Make the batch a multiple of {unit}, such as {unit * (rows // unit + 1)}, or cut it "
            "into fewer.",
            macro,
            "NUM_MICROBATCHES",
            *_MESH,
        )


def _check_model_axis(mesh: Shape, macro: str, size: int) -> None:
    if size % mesh.model:
        raise InputError(
            f"{macro} is {size}, which the mesh's model axis, {mesh.model}, does not divide. "
            f"Make it a multiple of {mesh.model}, or change the axis.",
            macro,
            *_MESH,
        )
