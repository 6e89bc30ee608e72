"""How a model is pipelined: the settings, and the layout and timeline that follow from them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from paxlite.errors import InputError, Natural, SmallCount, blamed_on_input
from paxlite.policy import CheckpointPolicy, Policy, one_for_each_stage
from paxlite.stages import schedules, simulator
from paxlite.stages.actions import Action, Kind, Schedule, Work
from paxlite.stages.balance import Split, balanced_split
from paxlite.stages.layout import Layout, OneProgramLayout, round_and_round, there_and_back

ScheduleName = Literal["1f1b", "gpipe", "interleaved", "zero_bubble", "zbv", "v_half", "spmd"]
Generator = Callable[[Layout, int], Schedule]

_FIXED: dict[object, Generator] = {
    "1f1b": schedules.one_forward_one_backward,
    "gpipe": schedules.gpipe,
    "v_half": schedules.v_half,
    "spmd": schedules.gpipe,
}
_BY_COST: dict[object, Callable[[Layout, int, Sequence[Work], int], Schedule]] = {
    "interleaved": schedules.interleaved,
    "zero_bubble": schedules.zero_bubble,
    "zbv": schedules.zero_bubble,
}
_IN_A_V = ("zbv", "v_half")
_WITH_W = ("zero_bubble", *_IN_A_V)


def has_w(schedule: ScheduleName | Generator) -> bool:
    """Whether it is one of ours that puts the weights' gradients off."""
    return schedule in _WITH_W


def least_microbatches(schedule: ScheduleName | Generator, stages: int) -> int:
    return stages if schedule == "v_half" else 1


class Model(Protocol):
    """What pipelining needs to know of a model. FLOPs are for one token."""

    @property
    def num_layers(self) -> int: ...
    @property
    def head_flops(self) -> float: ...
    def layer_flops(self, policy: Policy) -> Sequence[Work]: ...
    def difference(self, one: int, other: int) -> str | None: ...


def work_of(layout: Layout, model: Model) -> list[Work]:
    """Each chunk's FLOPs for a token. The head goes both ways at once, in the last forward."""
    flops = {policy: model.layer_flops(policy) for policy in {c.policy for c in layout.chunks}}
    work = [Work.total(flops[c.policy][layer] for layer in c.layers) for c in layout.chunks]
    work[-1] = work[-1]._replace(forward=work[-1].forward + model.head_flops)
    return work


def split_by_cost(model: Model, route: Sequence[int], policies: Sequence[Policy]) -> Split:
    """For stages with these policies."""
    costs = [[sum(work) for work in model.layer_flops(policy)] for policy in policies]
    return balanced_split(route, costs, model.head_flops)


@dataclasses.dataclass(frozen=True)
class Pipelining:
    """The pipeline's settings.

    Attributes:
        schedule: a name, or a function from a layout and a count of microbatches to the actions.
        checkpoint_policy: one policy, or one for each stage.
        chunks_per_stage: None takes it from `layer_split`, or else from the schedule.
        layer_split: each chunk's layer count, in model order. None balances them by cost.
        scan_layers: scan over a chunk's layers, or else unroll them. With offload, 'spmd'
            keeps only one of its scans: see `Stack.may_scan`.
        max_live_microbatches: the most that a stage may hold activations for. A microbatch counts
            as one when all of the stage's chunks hold it. None: what the schedule needs, and for
            those that go by cost, as many as under 1F1B.
        gather_weights_once: under FSDP, gather a stage's weights once a step, not for each action.
    """

    num_stages: SmallCount = 1
    num_microbatches: SmallCount = 1
    schedule: ScheduleName | Generator = "1f1b"
    checkpoint_policy: Policy | tuple[Policy, ...] = CheckpointPolicy.SAVE_DOT_EXCEPT_LOGITS
    chunks_per_stage: SmallCount | None = None
    layer_split: tuple[Natural, ...] | None = None
    scan_layers: bool = True
    max_live_microbatches: SmallCount | None = None
    gather_weights_once: bool = False

    @property
    def goes_by_cost(self) -> bool:
        return self.schedule in _BY_COST

    @property
    def route(self) -> list[int]:
        """Each chunk's stage."""
        usual = 2 if self.schedule in ("interleaved", *_IN_A_V) else 1
        passes = self.chunks_per_stage or max(len(self.layer_split or ()) // self.num_stages, usual)
        way = there_and_back if self.schedule in _IN_A_V else round_and_round
        return way(self.num_stages, passes)

    def layout(self, model: Model) -> Layout:
        split, macros = self.layer_split, ("CHECKPOINT_POLICY", "NUM_STAGES")
        policies = one_for_each_stage(self.checkpoint_policy, self.num_stages, macros)
        if split is not None:
            self._check_split(split, model.num_layers)
        elif model.num_layers < self.num_stages:
            raise InputError(
                f"NUM_LAYERS is {model.num_layers}, which is too few for NUM_STAGES, "
                f"{self.num_stages}. Use fewer stages, or give LAYER_SPLIT a 0 for each stage that "
                "is to have none.",
                "NUM_LAYERS",
                "NUM_STAGES",
            )
        if self.schedule == "v_half":
            self._check_v_half()
        if self.schedule != "spmd":
            split = split or split_by_cost(model, self.route, policies)
            return Layout.of(split, self.route, policies)
        split = split or balanced_split(self.route, [[1] * model.num_layers] * self.num_stages, 0)
        self._check_uniform(split, policies, model)
        return OneProgramLayout.of(split, self.route, policies)

    def actions(self, layout: Layout, work: Sequence[Work]) -> Schedule:
        """The schedule for chunks that cost `work`, checked."""
        microbatches, passes = self.num_microbatches, len(layout.chunks_on(0))
        limit = self.max_live_microbatches
        if self.goes_by_cost:
            room = limit * passes if limit else schedules.room_for_1f1b(layout, microbatches)
            return _BY_COST[self.schedule](layout, microbatches, work, room)

        generate = self.schedule if callable(self.schedule) else _FIXED[self.schedule]
        with blamed_on_input("PIPELINE_SCHEDULE", "PIPELINE_SCHEDULE"):
            given = generate(layout, microbatches)
            schedule = [[Action(Kind(kind), c, m) for kind, c, m in stage] for stage in given]
        simulator.validate(schedule, layout, microbatches)
        if limit:
            self._check_live(simulator.simulate(schedule, work), limit, passes)
        return schedule

    @staticmethod
    def _check_live(timeline: simulator.Timeline, limit: int, passes: int) -> None:
        for stage in range(timeline.num_stages):
            if (live := timeline.peak_live(stage) / passes) > limit:
                raise InputError(
                    f"MAX_LIVE_MICROBATCHES is {limit}, but under this PIPELINE_SCHEDULE stage "
                    f"{stage} holds {live:g}. Raise it, or use 'interleaved', 'zero_bubble' or "
                    "'zbv', which keep to any limit.",
                    "MAX_LIVE_MICROBATCHES",
                    "PIPELINE_SCHEDULE",
                )

    def _check_v_half(self) -> None:
        if (passes := len(self.route) // self.num_stages) != 2:
            raise InputError(
                f"PIPELINE_SCHEDULE 'v_half' has 2 chunks on each stage, but CHUNKS_PER_STAGE or "
                f"LAYER_SPLIT gives {passes}. Set them to None, or use 'zbv', which takes any.",
                "PIPELINE_SCHEDULE",
                "CHUNKS_PER_STAGE",
                "LAYER_SPLIT",
            )
        if self.num_microbatches < least_microbatches(self.schedule, self.num_stages):
            raise InputError(
                f"NUM_MICROBATCHES is {self.num_microbatches}, which is too few for "
                f"PIPELINE_SCHEDULE 'v_half' to fill {self.num_stages} stages. Give at least "
                f"{self.num_stages}, or use 'zbv', which takes any count.",
                "NUM_MICROBATCHES",
                "PIPELINE_SCHEDULE",
                "NUM_STAGES",
            )

    def _check_split(self, split: tuple[int, ...], num_layers: int) -> None:
        passes = len(self.route) // self.num_stages
        if len(split) != self.num_stages * passes:
            raise InputError(
                f"LAYER_SPLIT {list(split)} has {len(split)} chunks, but NUM_STAGES is "
                f"{self.num_stages} with {passes} on each. Give {self.num_stages * passes} layer "
                "counts, or None to balance them.",
                "LAYER_SPLIT",
                "NUM_STAGES",
                "CHUNKS_PER_STAGE",
                "PIPELINE_SCHEDULE",
            )
        if sum(split) != num_layers:
            raise InputError(
                f"LAYER_SPLIT {list(split)} adds up to {sum(split)}, but NUM_LAYERS is "
                f"{num_layers}. Make them equal, or give None to balance the layers.",
                "LAYER_SPLIT",
                "NUM_LAYERS",
            )

    @staticmethod
    def _check_uniform(split: Split, policies: tuple[Policy, ...], model: Model) -> None:
        why = "PIPELINE_SCHEDULE 'spmd' runs one function on every stage, so it needs"
        if len(set(split)) > 1:
            raise InputError(
                f"{why} equal chunks, but {sum(split)} layers split as {list(split)}. "
                f"Use '1f1b', or an even split of a multiple of {len(split)} layers.",
                "PIPELINE_SCHEDULE",
                "LAYER_SPLIT",
                "NUM_LAYERS",
                "NUM_STAGES",
            )
        if len(set(policies)) > 1:
            raise InputError(
                f"{why} one policy, but CHECKPOINT_POLICY is [{', '.join(map(str, policies))}]. "
                "Use '1f1b', or give one policy.",
                "PIPELINE_SCHEDULE",
                "CHECKPOINT_POLICY",
            )
        for layer in range(split[0], model.num_layers):
            if difference := model.difference(layer % split[0], layer):
                raise InputError(
                    f"{why} chunks that are alike. With {split[0]} layers in each, layers "
                    f"{layer % split[0]} and {layer} stand in the same place, but {difference}. "
                    "Use '1f1b', or chunks that each hold whole turns of the pattern.",
                    "PIPELINE_SCHEDULE",
                    "BLOCK",
                    "FIRST_BLOCKS",
                    "FROZEN",
                    "PARAMETER_GROUPS",
                )
