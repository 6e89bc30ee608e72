"""Refuses a run that would offload more than its hosts have, before anything is compiled."""

import math
import os

import psutil

from paxlite.errors import InputError
from paxlite.hardware import accelerators, cluster
from paxlite.jobs.job import Job
from paxlite.planner import tables
from paxlite.planner.machine import Machine
from paxlite.planner.request import planned
from paxlite.policy import offloads


def check(job: Job) -> None:
    experiment, stages = job.experiment, _stages_on_this_host(job)
    policies = map(experiment.layout.policy_on, stages)
    if not (experiment.optimizer.offload or any(map(offloads, policies))):
        return
    in_all, for_one = psutil.virtual_memory().total, _pinned_for_a_device(job)
    if _at_most(job) <= min(in_all, for_one):  # That spares a small run the time to trace a plan.
        return
    kind = job.local_device.device_kind
    shape = experiment.mesh_shape(len(job.devices))
    plan = planned(experiment, Machine.of(kind if accelerators.find(kind) else None, shape))
    needs = [plan.memory[stage].host for stage in stages]
    room = min(for_one, in_all * max(needs) / max(1, sum(needs)))
    if max(needs) > room:
        fullest = stages[needs.index(max(needs))]
        fault = tables.too_much_offload(plan, fullest, room)
        raise InputError(fault, "CHECKPOINT_POLICY", "OFFLOAD_OPTIMIZER")


def _stages_on_this_host(job: Job) -> list[int]:
    """Each as often as it has devices here."""
    hosts = cluster.hosts()
    is_here = lambda device: hosts[device.process_index] == hosts[cluster.rank()]
    return [stage for stage, own in enumerate(job.grid) for device in own.flat if is_here(device)]


def _pinned_for_a_device(job: Job) -> float:
    if job.local_device.platform != "gpu":
        return math.inf
    gibibytes = os.environ.get(accelerators.PINNED_LIMIT, "")
    return int(gibibytes) * accelerators.GIB if gibibytes.isdecimal() else accelerators.PINNED


def _at_most(job: Job) -> float:
    """A generous bound: four times all the step's products, and four moments for each weight."""
    model, layers = job.experiment.model, job.experiment.trainee.layers
    values = sum(kind.costs.values for kind in layers) * job.batch_size * model.max_seq_len
    return 4 * values * model.dtype.itemsize + 16 * model.num_parameters * job.grid.shape[1]
