"""Everything that a run is, as frozen values."""

import dataclasses
import functools
from typing import Annotated, Any

import numpy as np

from paxlite.data.dataset import Data
from paxlite.errors import INT32_MAX, Count, InputError, Natural, Positive, Range, Seed
from paxlite.hardware.compiler_options import Options
from paxlite.hardware.mesh import MeshShape, MeshSpec
from paxlite.layers.language_model import LanguageModel
from paxlite.optimizer.rule import Optimizer
from paxlite.policy import CheckpointPolicy
from paxlite.stages.layout import Layout
from paxlite.stages.pipelining import Pipelining
from paxlite.stages.trainee import Trainee


@dataclasses.dataclass(frozen=True)
class LoggerSpec:
    """One of `LOGGERS`, not yet made. Making it may start a session, which only training should."""

    name: str
    make: functools.partial[Any]


LoggerSpecs = tuple[LoggerSpec, ...]


@dataclasses.dataclass(frozen=True)
class Training:
    """The training loop's settings. `gin/base.gin` has each one's default and meaning."""

    max_steps: Count
    seed: Seed
    summary_interval_steps: Count
    eval_interval_steps: Natural
    eval_steps: Count | None
    max_skipped_steps: Count
    peak_flops: Positive | None
    max_run_seconds: Positive | None
    step_timeout_seconds: Positive | None
    peer_timeout_seconds: Annotated[int, Range("from 2 to 86400", 2, 86400)]
    profile_steps: tuple[Count, ...] | None
    keep_freed_memory: bool
    loggers: LoggerSpecs = ()
    num_epochs: Positive | None = None

    @property
    def check_timeout_seconds(self) -> float:
        """For a check of the hardware, which does much less than a step."""
        return min(self.step_timeout_seconds or 600, 600)

    def check_can_finish(self) -> None:
        """Only training needs this, so any run's checkpoints can be evaluated and exported."""
        if self.max_steps > INT32_MAX:
            raise InputError(
                f"MAX_STEPS is {self.max_steps}, but steps are counted in 32 bits. Give "
                f"{INT32_MAX} at most.",
                "MAX_STEPS",
            )

    def __post_init__(self) -> None:
        steps = self.profile_steps
        if steps is not None and (len(steps) != 2 or not steps[0] <= steps[1] <= self.max_steps):
            raise InputError(
                f"PROFILE_STEPS is {list(steps)}. Give the first and the last step to trace, up to "
                f"MAX_STEPS, {self.max_steps}.",
                "PROFILE_STEPS",
            )


@dataclasses.dataclass(frozen=True)
class Checkpointing:
    """When checkpoints are saved, which are kept, and what a run without one starts from."""

    every_n_steps: Natural
    keep: Count | None
    keep_every_n_steps: Count | None
    init_from: str | None
    with_base: bool = False


@dataclasses.dataclass(frozen=True)
class Experiment:
    model: LanguageModel
    pipelining: Pipelining
    mesh: MeshSpec
    data: Data
    optimizer: Optimizer
    training: Training
    checkpointing: Checkpointing
    compiler_options: Options = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def trainee(self) -> Trainee:
        return Trainee.of(self.model, self.optimizer)

    @functools.cached_property
    def layout(self) -> Layout:
        return self.pipelining.layout(self.trainee)

    def with_pipelining(self, pipelining: Pipelining, mesh: MeshSpec | None = None) -> "Experiment":
        other = dataclasses.replace(self, pipelining=pipelining, mesh=mesh or self.mesh)
        object.__setattr__(other, "trainee", self.trainee)  # Which spares matching every path.
        return other

    def on(self, shape: MeshShape) -> "Experiment":
        """On another mesh, with the plainest pipeline for its stages."""
        pipelining = Pipelining(
            num_stages=shape.total.stage,
            checkpoint_policy=CheckpointPolicy.SAVE_EVERYTHING,
            scan_layers=self.pipelining.scan_layers,
            max_live_microbatches=self.pipelining.max_live_microbatches,
            gather_weights_once=self.pipelining.gather_weights_once,
        )
        ici, dcn, count = shape.ici._asdict(), shape.dcn._asdict(), shape.total.size
        mesh = dataclasses.replace(self.mesh, ici_shape=ici, dcn_shape=dcn, num_devices=count)
        return self.with_pipelining(pipelining, mesh)

    def mesh_shape(self, device_count: int | None = None) -> MeshShape:
        return self.mesh.resolve(self.pipelining.num_stages, device_count)

    def on_one_device(self) -> "Experiment":
        return dataclasses.replace(
            self,
            model=dataclasses.replace(self.model, dtype=np.dtype("float32")),
            pipelining=Pipelining(checkpoint_policy=CheckpointPolicy.SAVE_EVERYTHING),
            mesh=MeshSpec(),
            optimizer=dataclasses.replace(self.optimizer, offload=False),
            compiler_options={},
        )
