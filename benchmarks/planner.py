"""Holds the planner's estimates to the compilers' figures.

    python benchmarks/planner.py [accuracy] [gpu_accuracy] [batch] [search]

`gpu_accuracy` needs the `cuda` extra, and `accuracy` and `batch` the `tpu` one.
Compiling takes from one to five minutes for each row of a table.
"""

import bisect
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

from paxlite import CheckpointPolicy, config
from paxlite.errors import RunError
from paxlite.jobs import backend
from paxlite.planner import tables
from paxlite.planner.plan import Plan
from paxlite.planner.request import Request
from paxlite.planner.search import SCHEDULES, Choice, Search
from paxlite.stages.pipelining import Pipelining

Where = tuple[str, str | None, str]  # The gin file, the mesh rule, and the topology.
SMALL = "gpt3_126m.gin", None, "v5e:2x4"
LARGE = "llama2_70b.gin", "tpu-v5e-64-4", "v5e:8x8"
TWO_STAGES = "NUM_STAGES = 2", "ICI_MESH_SHAPE = [2, 1, 2, 2]", "PERCORE_BATCH_SIZE = 16"
CONFIGS = [
    (SMALL,),
    (SMALL, *TWO_STAGES, "CHECKPOINT_POLICY = [offload_dots, save_everything]"),
    (SMALL, *TWO_STAGES, "PIPELINE_SCHEDULE = zero_bubble"),
    (SMALL, *TWO_STAGES, "PIPELINE_SCHEDULE = spmd"),
    (SMALL, *TWO_STAGES, "PIPELINE_SCHEDULE = spmd", "CHECKPOINT_POLICY = offload_layer_input"),
    (LARGE,),
    (("llama2_7b.gin", "tpu-v5e-256", "v5e:16x16"),),
    (("llama3_8b.gin", "tpu-v5p-256", "v5p:4x4x8"),),
    (SMALL, "PERCORE_BATCH_SIZE = 160", "CHECKPOINT_POLICY = save_nothing"),
    (SMALL, "PERCORE_BATCH_SIZE = 336", "CHECKPOINT_POLICY = offload_layer_input"),
    (LARGE, "CHECKPOINT_POLICY = save_nothing"),
    (LARGE, "BATCH_SIZE = 4096", "CHECKPOINT_POLICY = offload_layer_input"),
]
ON_H100 = "gpt3_126m.gin", None, "h100:8"
GPU_CONFIGS = [
    (ON_H100, *TWO_STAGES, "PIPELINE_SCHEDULE = zero_bubble"),
    (ON_H100, *TWO_STAGES, "PIPELINE_SCHEDULE = spmd", "CHECKPOINT_POLICY = offload_layer_input"),
    (("llama3_8b.gin", "gpu-h100-64", "h100:8"),),
    (("llama3_8b.gin", "gpu-h100-64-128k", "h100:8"),),
    (("llama2_70b.gin", "gpu-h100-256", "h100:8"),),
    (("gemma3_27b.gin", "gpu-h100-128", "h100:8"),),
    (("gpt3_175b.gin", "gpu-h100-512", "h100:8"),),
    (("mixtral_8x7b.gin", "gpu-h100-256", "h100:8"),),
    (("qwen3_30b_a3b.gin", "gpu-h100-256", "h100:8"),),
    (("deepseek_v3.gin", "gpu-h100-256", "h100:8"),),
    (("llama2_70b.gin", "gpu-h100-256-searched", "h100:8"),),
    (("gemma3_27b.gin", "gpu-h100-128-searched", "h100:8"),),
    (("gpt3_175b.gin", "gpu-h100-512-searched", "h100:8"),),
    (("mixtral_8x7b.gin", "gpu-h100-256-searched", "h100:8"),),
    (("qwen3_30b_a3b.gin", "gpu-h100-256-searched", "h100:8"),),
    (("deepseek_v3.gin", "gpu-h100-256-searched", "h100:8"),),
]


def request(where: Where, *bindings: str, compiled: bool = False) -> Request:
    file, selector, topology = where
    name = topology.partition(":")[0]
    kind = f"DEVICE_KIND = '{'TPU ' * name.startswith('v')}{name}'"
    experiment = config.load([file], [kind, *bindings], mesh_selector=selector).experiment
    return Request(experiment, topology if compiled else None)


def peak(plan: Plan) -> float:
    return max(memory.peak for memory in plan.memory)


def accuracy(configs: list[Any] = CONFIGS) -> None:
    print("| config | compiler | estimate | worst stage |\n|---|---|---|---|")
    for where, *bindings in configs:
        exact, rough = (request(where, *bindings, compiled=c).plan() for c in (True, False))
        errors = [r.peak / e.peak - 1 for r, e in zip(rough.memory, exact.memory, strict=True)]
        name = ", ".join([where[0], where[1] or where[2], *bindings[-1:]])
        print(
            f"| {name} | {tables.size(peak(exact))} "
            f"| {peak(rough) / peak(exact) - 1:+.1%} | {max(errors, key=abs):+.1%} |",
            flush=True,
        )


def batch() -> None:
    """In steps of 8 rows a microbatch for the small model, and of one a device for the large."""
    print("| config | policy | largest batch | peak |\n|---|---|---|---|")
    for where, unit in [(SMALL, 8 * 8), (LARGE, 16 * 64)]:
        for policy in ("SAVE_NOTHING", "OFFLOAD_LAYER_INPUT"):
            plan_for = functools.partial(with_batch, where, policy, unit)
            rows, plan = largest(functools.cache(plan_for))
            print(
                f"| {where[0]} | {policy} | {rows * unit:,} | {tables.size(peak(plan))} |",
                flush=True,
            )


def with_batch(where: Where, policy: str, unit: int, count: int, compiled: bool) -> Plan | None:
    rows = f"BATCH_SIZE = {count * unit}", "PERCORE_BATCH_SIZE = None"
    try:
        return request(where, *rows, f"CHECKPOINT_POLICY = {policy}", compiled=compiled).plan()
    except RunError:  # The compiler itself has run out of memory.
        return None


def largest(plan_for: Callable[[int, bool], Plan | None]) -> tuple[int, Plan]:
    """The estimate says where to start. What it puts 30% over the limit is not compiled."""

    def fits(count: int, compiled: bool, slack: float = 0) -> bool:
        plan = plan_for(count, compiled)
        return bool(plan) and peak(plan) <= plan.machine.device_memory * (1 + slack)

    count = 1 + bisect.bisect(range(2, 64), False, key=lambda n: not fits(n, False))
    if plan := plan_for(count, True):
        count = max(count, int(count * plan.machine.device_memory / peak(plan)))
    while not fits(count, True):
        count -= 1
    while fits(count + 1, False, slack=0.3) and fits(count + 1, True):
        count += 1
    return count, plan_for(count, True)


def search() -> None:
    print("| config | searched | one policy, even split | ratio |\n|---|---|---|---|")
    for where, *bindings in [(SMALL,), (SMALL, "PERCORE_BATCH_SIZE = 64"), (LARGE,)]:
        asked = request(where, *bindings)
        found = Search(asked.experiment, asked.machine)
        layers, stages = asked.experiment.model.num_layers, asked.machine.mesh.total.stage
        uniform = [
            Choice(schedule, count, (layers // chunks,) * chunks, (policy,) * stages)
            for schedule, count, policy in itertools.product(
                SCHEDULES, found.counts, CheckpointPolicy
            )
            if layers % (chunks := len(Pipelining(stages, count, schedule).route)) == 0
        ]
        pair = found.best(), min(uniform, key=found.rank)
        ours, plain = (found.plan(choice).seconds for choice in pair)
        name = ", ".join([where[0], *bindings])
        print(f"| {name} | {ours:.3g} s | {plain:.3g} s | {plain / ours:.2f} |")
        print(*pair, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    backend.use_no_accelerator()
    for name in sys.argv[1:] or ["accuracy", "batch", "search"]:
        tables_by_name = {"accuracy": accuracy, "batch": batch, "search": search}
        tables_by_name["gpu_accuracy"] = functools.partial(accuracy, GPU_CONFIGS)
        tables_by_name[name]()
