"""A plan as text, as JSON, and a search's choice as a gin file."""

from collections.abc import Sequence

from paxlite import terminal
from paxlite.hardware import accelerators
from paxlite.hardware.mesh import Shape
from paxlite.planner.mesh_search import Entry
from paxlite.planner.plan import Plan
from paxlite.run import display
from paxlite.stages.trainee import Trainee
from paxlite.storage.json_values import JsonObject

SEARCHED = (
    "PIPELINE_SCHEDULE",
    "NUM_MICROBATCHES",
    "CHUNKS_PER_STAGE",
    "LAYER_SPLIT",
    "CHECKPOINT_POLICY",
)
WITH_THE_MESH = ("NUM_STAGES", "ICI_MESH_SHAPE", "DCN_MESH_SHAPE")
_LOSSES = {
    "recomputation": "recomputing",
    "exchanges": "exchanging activations",
    "waits": "waiting for weights or the host",
    "idle": "idle",
    "update": "in the update and the replicas' sum",
}
_PARTS = ("weights", "gradients", "optimizer", "activations", "for W", "scratch", "peak", "host")


def size(count: float) -> str:
    """Bytes, in the largest unit that leaves at least one."""
    power = next((p for p in (4, 3, 2, 1) if count >= 1024**p), 0)
    value = count / 1024**power
    return f"{value:.{3 + (value >= 999.5)}g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def as_text(plan: Plan, source: str) -> str:
    machine, model, settings = plan.machine, plan.experiment.model, plan.experiment.pipelining
    rows = (
        [
            *(str(stage), display.contents(plan.layout, stage), str(plan.layout.policy_on(stage))),
            *(size(part) if part else "-" for part in memory),
            "NO" if machine.excess(memory.peak, memory.host) else "yes",
        ]
        for stage, memory in enumerate(plan.memory)
    )
    speeds = "by measured speeds" if machine.measured else "by assumed speeds (see --machine)"
    lines = [
        f"{_parameters(plan.experiment.trainee)} on {machine.mesh.total.size} x "
        f"{machine.accelerator.kinds[0]}, mesh {machine.mesh.total}; {_schedule(plan)} with "
        f"{settings.num_microbatches} microbatches.",
        f"Bytes for one device, {source}. It has {size(machine.device_memory)}, and "
        f"{size(machine.host_memory)} on the host.",
        terminal.table(["stage", "layers", "policy"], [*_PARTS, "fits"], rows),
        f"bubble {plan.timeline.bubble:.1%} of the busy time, recomputation {plan.recomputed:.1%}",
        f"traffic a step: {size(plan.bytes_between_stages)} between stages, "
        f"{size(plan.bytes_to_host)} to and from the host",
        *dict.fromkeys(f"attention kernel: {k}" for k in machine.kernels(model)),
        *dict.fromkeys(f"experts' kernel: {k}" for k in machine.experts_kernels(model)),
        f"estimate: {plan.seconds:.3g} s a step, MFU {plan.mfu:.0%}, {speeds}",
        _verdict(plan),
    ]
    return "\n".join(lines)


def _verdict(plan: Plan) -> str:
    if not plan.excess:
        return "It fits."
    stage = max(plan.stages, key=lambda stage: plan.memory[stage].host)
    if plan.memory[stage].host > plan.machine.host_memory:
        return f"It does not fit: {too_much_offload(plan, stage, plan.machine.host_memory)}"
    return "It does not fit. --search looks for settings that do."


def too_much_offload(plan: Plan, stage: int, room: float) -> str:
    """What to say of a stage whose host has only `room` for each of its devices."""
    needed, state, ways = plan.memory[stage].host, plan.total_on(stage).host_optimizer, []
    if needed > state:
        ways.append(
            f"give it a policy that keeps less than {plan.layout.policy_on(stage)} "
            "(`paxlite plan --search` chooses)"
        )
    if state:
        ways.append(f"turn OFFLOAD_OPTIMIZER off, which takes {size(state)}")
    if plan.machine.accelerator.platform == "gpu":
        ways.append(
            f"if the host has more, raise {accelerators.PINNED_LIMIT} for the run, and give "
            "`plan` as much in --host_memory"
        )
    return (
        f"each device of stage {stage} offloads {size(needed)}, but the host has {size(room)} for "
        f"it. To make room, {'; or '.join(ways)}."
    )


def as_json(plan: Plan) -> JsonObject:
    stages = [
        {
            "layers": len(plan.layout.layers_on(stage)),
            "policy": str(plan.layout.policy_on(stage)),
            "parameter_bytes": round(plan.total_on(stage).weights),
            "working_weight_bytes": round(plan.total_on(stage).working_weights),
            "gradient_bytes": round(memory.gradients),
            "optimizer_bytes": round(memory.optimizer),
            "activation_bytes": round(memory.activations),
            "waiting_bytes": round(memory.waiting),
            "scratch_bytes": round(memory.scratch),
            "host_bytes": round(memory.host),
            "peak_bytes": round(memory.peak),
            "fits": not plan.machine.excess(memory.peak, memory.host),
        }
        for stage, memory in enumerate(plan.memory)
    ]
    return {
        "parameters": plan.experiment.model.num_parameters,
        "active_parameters": plan.experiment.model.active_parameters,
        "trained_parameters": plan.experiment.trainee.trained_parameters,
        "ici_mesh_shape": plan.machine.mesh.ici._asdict(),
        "dcn_mesh_shape": plan.machine.mesh.dcn._asdict(),
        "schedule": _schedule(plan),
        "microbatches": plan.experiment.pipelining.num_microbatches,
        "layer_split": [len(chunk.layers) for chunk in plan.layout.chunks],
        "attention_kernel": plan.timing.kernel,
        "experts_kernel": plan.timing.experts_kernel,
        "fits": not plan.excess,
        "bubble_fraction": plan.timeline.bubble,
        "recomputed_fraction": plan.recomputed,
        "bytes_between_stages": round(plan.bytes_between_stages),
        "bytes_to_host": round(plan.bytes_to_host),
        "estimated_step_seconds": plan.seconds,
        "estimated_mfu": plan.mfu,
        "stages": stages,
    }


def _parameters(trainee: Trainee) -> str:
    total = trainee.model.num_parameters
    parts = {"active": trainee.model.active_parameters, "trained": trainee.trained_parameters}
    fewer = ", ".join(f"{count:,} {word}" for word, count in parts.items() if count < total)
    return f"{total:,} parameters" + (f" ({fewer})" if fewer else "")


def _schedule(plan: Plan) -> str:
    schedule = plan.experiment.pipelining.schedule
    return str(getattr(schedule, "__name__", schedule))


def as_gin(plan: Plan) -> str:
    settings, layout = plan.experiment.pipelining, plan.layout
    policies = "".join(f"  %CheckpointPolicy.{layout.policy_on(stage)},\n" for stage in plan.stages)
    split = [len(chunk.layers) for chunk in layout.chunks]
    values = repr(settings.schedule), settings.num_microbatches, None, split, f"[\n{policies}]"
    return "\n".join(f"{macro} = {value}" for macro, value in zip(SEARCHED, values, strict=True))


def mesh_as_gin(plan: Plan) -> str:
    mesh = plan.machine.mesh
    values = mesh.total.stage, _by_name(mesh.ici), _by_name(mesh.dcn) or None
    return "\n".join(f"{name} = {value}" for name, value in zip(WITH_THE_MESH, values, strict=True))


def _by_name(shape: Shape) -> dict[str, int]:
    return {axis: ways for axis, ways in shape._asdict().items() if ways > 1}


def runners_up(entries: Sequence[Entry]) -> str:
    """The first is the winner."""
    words = lambda shape: ", ".join(f"{axis} {n}" for axis, n in _by_name(shape).items()) or "-"
    rows = (
        [
            *(words(entry.mesh.ici), words(entry.mesh.dcn), entry.schedule),
            *(_why_it_lost(entry, entries[0]), str(entry.microbatches)),
            f"{'' if entry.search else '~'}{entry.seconds:.3g}",
        ]
        for entry in entries
    )
    table = terminal.table(["ICI", "DCN", "schedule", "why it lost"], ["microbatches", "s"], rows)
    return f"The meshes that came nearest. Those with ~ were only sketched.\n{table}"


def _why_it_lost(entry: Entry, winner: Entry) -> str:
    if entry.excess:
        return f"over by {size(entry.excess)}"
    if entry is winner:
        return "-"
    if entry.seconds < winner.seconds:
        return "not among the best sketches, so not searched"
    more = {name: getattr(entry.losses, name) - getattr(winner.losses, name) for name in _LOSSES}
    most = max(more, key=more.__getitem__)
    is_level = more[most] < 1e-3 * winner.seconds
    return "no faster" if is_level else f"{more[most]:.2g} s more {_LOSSES[most]}"
