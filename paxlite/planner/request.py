"""`paxlite plan`: from an experiment and the flags to a plan."""

import dataclasses
import functools
import logging
from collections.abc import Mapping

import jax

from paxlite.errors import InputError
from paxlite.experiment import Experiment
from paxlite.hardware import accelerators, compiler_options
from paxlite.hardware.mesh import MeshShape, Shape
from paxlite.planner import compiler, tables
from paxlite.planner.footprints import Key, Rehearsed
from paxlite.planner.machine import Machine
from paxlite.planner.measurements import Measurements
from paxlite.planner.mesh_search import Entry, MeshSearch
from paxlite.planner.meshes import divisors
from paxlite.planner.one_program import OneProgramPlan
from paxlite.planner.plan import Plan
from paxlite.planner.search import Search
from paxlite.planner.topologies import Topology
from paxlite.stages.layout import Layout, OneProgramLayout

logger = logging.getLogger(__name__)

_PLANS: dict[type[Layout], type[Plan]] = {Layout: Plan, OneProgramLayout: OneProgramPlan}


@dataclasses.dataclass(frozen=True)
class Request:
    experiment: Experiment
    topology: str | None = None
    device_memory: float | None = None
    host_memory: float | None = None
    measurements: str | None = None  # The file.

    @functools.cached_property
    def _topology(self) -> Topology | None:
        return None if self.topology is None else Topology.parse(self.topology)

    @functools.cached_property
    def devices(self) -> list[jax.Device]:
        """Those of the topology. There are none without one."""
        if not self._topology:
            return []
        spec, count = self.experiment.mesh, self.experiment.mesh_shape().dcn.size
        if self._topology.gpus and not spec.dcn_shape and spec.num_devices:
            count = -(-spec.num_devices // self._topology.gpus)
        devices = self._topology.devices(count)
        spec.check_hardware(devices)
        return devices

    @functools.cached_property
    def machine(self) -> Machine:
        kind = self.devices[0].device_kind if self.devices else self.experiment.mesh.device_kind
        measured = self._measured_on(kind or "cpu")
        if kind is None:
            logger.info("Planning for this machine's CPU. For another, set DEVICE_KIND.")
        shape = self.experiment.mesh_shape(len(self.devices) or None)
        count = len(self.devices) or self.experiment.mesh.num_devices or shape.total.size
        if count < shape.total.size:
            raise InputError(
                f"the mesh {shape.total} takes {shape.total.size} devices, but there are {count}. "
                "A plan gives each stage devices of its own: plan for that many, and add up the "
                "stages that will share.",
                "SHARE_DEVICES",
                "NUM_DEVICES",
            )
        return Machine.of(kind, shape, self.device_memory, self.host_memory, measured)

    @property
    def source(self) -> str:
        if self._topology:
            return f"from {self._topology.compiler}"
        return "estimated from the traced programs"

    def check_compiler_options(self) -> None:
        if self.devices:
            compiler_options.check(self.experiment.compiler_options, self.devices[0])
        else:
            compiler_options.check_ahead(self.experiment.compiler_options)

    def plan(self, experiment: Experiment | None = None) -> Plan:
        experiment = experiment or self.experiment
        if not self._topology:
            return planned(experiment, self.machine)
        logger.info("Compiling for %s.", self._topology.name)
        figures = compiler.measure(experiment, self.machine, self._topology, self.devices)
        return planned(experiment, self.machine, figures)

    def _measured_on(self, kind: str) -> Measurements | None:
        if self.measurements is None:
            return None
        measured = Measurements.read(self.measurements)
        if not accelerators.same_kind(kind, measured.device_kind):
            raise InputError(
                f"--machine={self.measurements} was measured on {measured.device_kind!r}, but this "
                f"plan is for {kind!r}. Set DEVICE_KIND to {measured.device_kind!r}, or run "
                "`paxlite doctor` on the hardware that the plan is for.",
                "DEVICE_KIND",
            )
        if measured.dtype != self.experiment.model.dtype.name:
            logger.warning(
                "%s was measured in %s, but FPROP_DTYPE is %s, so the time may be far off.",
                self.measurements,
                measured.dtype,
                self.experiment.model.dtype.name,
            )
        return measured

    def searched(self, margin: float = 0) -> Plan:
        logger.info("Searching.")
        plan = self._settled(Search(self.experiment, self._leaving(margin)))
        return self._fitting(plan, margin, _other_meshes(plan))

    def searched_with_mesh(self, margin: float) -> tuple[Plan, list[Entry]]:
        """The plan, and the meshes that were weighed, with its own first."""
        if isinstance(self.experiment.optimizer.offload, tuple):
            raise InputError(
                "OFFLOAD_OPTIMIZER has a value for each stage, but --search_mesh chooses how many "
                "there are. Give True or False.",
                "OFFLOAD_OPTIMIZER",
            )
        pooled = self._on(self._all_devices())
        search = MeshSearch(pooled.experiment, pooled._leaving(margin))
        plan, entries = search.run(lambda own: self._on(own.machine.mesh)._settled(own))
        return self._on(plan.machine.mesh)._fitting(plan, margin, ["raise NUM_DEVICES"]), entries

    def _on(self, shape: MeshShape) -> "Request":
        return dataclasses.replace(self, experiment=self.experiment.on(shape))

    def _all_devices(self) -> MeshShape:
        """As replicas. A host or a slice has as many as the topology or the config gives it."""
        spec = self.experiment.mesh
        if not (count := len(self.devices) or spec.num_devices):
            raise InputError(
                "--search_mesh needs to know the devices. Set NUM_DEVICES, and DEVICE_KIND unless "
                "they are CPUs, as in --gin.NUM_DEVICES=256 --gin.DEVICE_KIND=H100."
            )
        if self._topology and self._topology.gpus:
            most = self._topology.gpus
        elif self._topology or spec.dcn_shape:
            most = self.experiment.mesh_shape(count).ici.size
        else:
            one = Machine.of(spec.device_kind, MeshShape(Shape(), Shape()))
            most = one.accelerator.most_together
        together = max(n for n in divisors(count) if n <= most)
        logger.info("Searching for %d devices, with %d in each host or slice.", count, together)
        return MeshShape(Shape(replica=together), Shape(replica=count // together))

    def _leaving(self, margin: float) -> Machine:
        allowed = self.machine.device_memory * (1 - margin)
        return dataclasses.replace(self.machine, device_memory=allowed)

    def _settled(self, search: Search) -> Plan:
        """The search's choice, planned in full. If that finds it too large, the search tightens."""
        machine = search.machine
        for _ in range(4):
            choice = search.best()
            plan = self.plan(choice.applied_to(self.experiment))
            plan = dataclasses.replace(plan, machine=machine)
            if not plan.excess or search.plan(choice).excess:
                break
            pairs = zip(plan.memory, search.plan(choice).memory, strict=True)
            search.allow(machine.device_memory - max(a.peak - b.peak for a, b in pairs))
        return plan

    def _fitting(self, plan: Plan, margin: float, ways: list[str]) -> Plan:
        """`plan` with the devices' whole memory, if it fits in what the search was allowed."""
        if not plan.excess:
            return dataclasses.replace(plan, machine=self.machine)
        logger.info("%s", tables.as_text(plan, self.source).rpartition("\n")[0])
        advice = _advice(plan, margin * self.machine.device_memory, ways)
        with_margin = f" with --margin={margin:g} of a device left free" if margin else ""
        raise InputError(f"nothing fits{with_margin}. The nearest is above: {advice}")


def planned(
    experiment: Experiment,
    machine: Machine,
    compiled: Mapping[Key, Mapping[str, float]] | None = None,
) -> Plan:
    """From a rehearsal, and from a compiler's figures where there are any."""
    rows = experiment.data.rows_per_step(machine.mesh.total.size)
    step = Rehearsed(experiment.trainee, experiment.pipelining, experiment.optimizer, machine, rows)
    step.replace(compiled or {})
    return _PLANS[type(experiment.layout)].of(experiment, machine, step)


def _other_meshes(plan: Plan) -> list[str]:
    ways = ["add stages, or devices on another axis (--search_mesh chooses)"]
    if plan.machine.mesh.total.expert > 1:
        ways.append("move devices from the expert axis to data")
    return ways


def _advice(plan: Plan, left_free: float, first_ways: list[str]) -> str:
    over = lambda stage: plan.machine.excess(plan.memory[stage].peak, plan.memory[stage].host)
    stage = max(plan.stages, key=over)
    memory, ways = plan.memory[stage], list(first_ways)
    if left_free > over(stage):
        ways.insert(0, "lower --margin")
    if memory.optimizer > over(stage) and plan.machine.accelerator.platform != "cpu":
        ways.append("set OFFLOAD_OPTIMIZER")
    if plan.experiment.pipelining.gather_weights_once:
        ways.append("turn GATHER_WEIGHTS_ONCE off")
    if memory.activations + memory.scratch > over(stage):
        ways.append("shorten MAX_SEQ_LEN")
    return (
        f"stage {stage} is over by {tables.size(over(stage))}. To make room, {'; or '.join(ways)}."
    )
