"""Draws planned step time against memory for Llama 2 70B on 256 H100s.

    python benchmarks/trade_off.py docs/pictures/trade_off.png

A point is one policy on every stage of the shipped rule's mesh, with an even split, under one
schedule. The lines are what `--search` and `--search_mesh` find within each amount of memory.
"""

import itertools
import math
import sys

from paxlite import config
from paxlite.errors import InputError
from paxlite.jobs import backend
from paxlite.planner.plan import Plan
from paxlite.planner.request import Request
from paxlite.planner.search import SCHEDULES, Choice, Search
from paxlite.stages.pipelining import Pipelining
from paxlite.storage import pictures

GIB = 2**30
LIMITS = [24, 32, 40, 44, 48, 54, 60]  # In GiB.
MARKERS = dict(zip(SCHEDULES, "os^vD", strict=True))


def point(plan: Plan) -> tuple[float, float]:
    return max(memory.peak for memory in plan.memory) / GIB, plan.seconds


def uniform_plans(search: Search) -> dict[Choice, tuple[float, float]]:
    """With microbatches of one, two and four rows. The host must have room."""
    stages, layers = search.machine.mesh.total.stage, search.trainee.num_layers
    found = {}
    for schedule, policy, count in itertools.product(
        SCHEDULES, search.policies, search.counts[-3:]
    ):
        chunks = len(Pipelining(stages, count, schedule).route)
        choice = Choice(schedule, count, (layers // chunks,) * chunks, (policy,) * stages)
        plan = search.plan(choice)
        if all(memory.host <= search.machine.host_memory for memory in plan.memory):
            found[choice] = point(plan)
    return found


def searched(request: Request, with_mesh: bool) -> tuple[float, float] | None:
    try:
        if with_mesh:
            return point(request.searched_with_mesh(0)[0])
        return point(request.searched())
    except InputError:
        return None


def draw(path: str, uniform: dict, lines: dict) -> None:
    with pictures.figure(path, 10, 5.5) as figure:
        axes = figure.subplots()
        policies = list(dict.fromkeys(choice.policies[0] for choice in uniform))
        colours = dict(zip(policies, figure_colours(), strict=False))
        for choice, (size, seconds) in uniform.items():
            style = {"color": colours[choice.policies[0]], "marker": MARKERS[choice.schedule]}
            axes.plot(size, seconds, ms=4, **style)
        for policy in policies:
            axes.plot([], [], lw=5, color=colours[policy], label=policy.name)
        for schedule, marker in MARKERS.items():
            axes.plot([], [], marker, color="grey", label=schedule)
        for (label, points), style in zip(lines.items(), ("k--x", "k-*"), strict=True):
            axes.plot(*zip(*sorted(filter(None, points)), strict=True), style, label=label)
        axes.axvline(LIMITS[-1], color="#c0392b", lw=1, ls=":", label="what JAX takes")
        axes.set(xlabel="GiB on the fullest device", ylabel="seconds a step (an estimate)")
        axes.set(xlim=(10, 80), ylim=(12, 34), title="Llama 2 70B on 256 H100s")
        figure.legend(loc="outside right center", fontsize=8, frameon=False)


def figure_colours() -> tuple:
    import matplotlib

    return matplotlib.colormaps["tab20"].colors


def main(path: str) -> None:
    backend.use_no_accelerator()
    experiment = config.load(["llama2_70b.gin"], mesh_selector="gpu-h100-256").experiment
    uniform = uniform_plans(Search(experiment, Request(experiment).machine))
    lines = {"--search": [], "--search_mesh": []}
    print("| GiB | best uniform | `--search` | `--search_mesh` | gain |\n|---|---|---|---|---|")
    for limit in LIMITS:
        request = Request(experiment, device_memory=limit * GIB)
        pair = [searched(request, with_mesh) for with_mesh in (False, True)]
        for points, found in zip(lines.values(), pair, strict=True):
            points.append(found)
        best = min(
            (seconds for size, seconds in uniform.values() if size <= limit), default=math.nan
        )
        own, whole = (found[1] if found else math.nan for found in pair)
        print(
            f"| {limit} | {best:.1f} | {own:.1f} | {whole:.1f} | {best / whole:.2f} |", flush=True
        )
    draw(path, uniform, lines)


if __name__ == "__main__":
    main(sys.argv[1])
