"""What every command that runs on devices starts from."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import AbstractDevice

from paxlite.data.chat.tokenizer import ChatTokenizer
from paxlite.data.dataset import Dataset
from paxlite.data.mixture import Mixture
from paxlite.data.rows import Rows
from paxlite.data.tokenizers import Tokenizer
from paxlite.errors import InputError
from paxlite.experiment import Experiment
from paxlite.hardware import cluster, mesh
from paxlite.hardware.compiler_options import Options, for_platform
from paxlite.jobs import backend
from paxlite.layers.language_model import LanguageModel
from paxlite.stages.executor import Executor
from paxlite.stages.pipelining import Pipelining
from paxlite.stages.train_step import TrainStep

R = TypeVar("R", bound=Rows)


@dataclasses.dataclass(frozen=True)
class Job:
    experiment: Experiment
    config: str  # The resolved config's text.
    devices: Sequence[jax.Device]
    folder: str | None = None
    checkpoint_step: int | None = None
    called_at: float | None = None  # When a program called for it. None: it is the whole process.
    lasting: Callable[[int], Experiment] | None = None  # From the steps that `NUM_EPOCHS` makes.

    @functools.cached_property
    def grid(self) -> np.ndarray:
        shape = self.experiment.mesh_shape(len(self.devices))
        return mesh.arrange(shape, self.devices, cluster.hosts())

    @property
    def shape(self) -> mesh.Shape:
        return mesh.Shape(*self.grid.shape)

    @functools.cached_property
    def batch_size(self) -> int:
        return self.experiment.data.rows_per_step(self.grid.size)

    @property
    def local_device(self) -> jax.Device:
        """This process's first."""
        return next(device for device in self.devices if device.process_index == cluster.rank())

    @property
    def abstract_device(self) -> AbstractDevice:
        """What a kernel is chosen by."""
        return mesh.mesh_of(self.grid[:1]).abstract_mesh.abstract_device

    @property
    def compiler_options(self) -> Options:
        return for_platform(self.devices[0].platform, self.experiment.compiler_options)

    @functools.cached_property
    def executor(self) -> Executor:
        trainee, settings = self.experiment.trainee, self.experiment.pipelining
        executor = Executor(trainee, settings, self.grid, self.compiler_options)
        backend.share_program_cache(executor.meshes)
        return executor

    @functools.cached_property
    def train_step(self) -> TrainStep:
        return TrainStep(self.executor, self.experiment.optimizer, self.experiment.training.seed)

    def resized(self, model: LanguageModel, pipelining: Pipelining, rows: int) -> "Job":
        """Another model and batch on the same devices, with the optimizer for every weight."""
        real = self.experiment
        data = dataclasses.replace(real.data, batch_size=rows, percore_batch_size=None)
        optimizer = dataclasses.replace(real.optimizer, frozen=(), groups=())
        other = dataclasses.replace(
            real, model=model, pipelining=pipelining, data=data, optimizer=optimizer
        )
        return dataclasses.replace(self, experiment=other)

    def training_rows(self) -> Mixture:
        seed = self.experiment.training.seed
        return _agreed(cluster.together(lambda: self._dataset.training(seed)), "TRAIN_FILES")

    def held_out_sets(self) -> dict[str | None, Rows]:
        """By name, as in `Data.eval_sets`."""
        names = self.experiment.data.eval_sets
        sets = cluster.together(lambda: {name: self._dataset.evaluation(name) for name in names})
        return {name: _agreed(rows, "EVAL_FILES") for name, rows in sets.items()}

    @functools.cached_property
    def chat(self) -> ChatTokenizer:
        return self.experiment.data.tokenizer(self.takes_tokenizer_as_it_is)

    @functools.cached_property
    def chat_as_trained(self) -> ChatTokenizer:
        """With the template's file as the run's checkpoint has it. It may have changed or gone."""
        from paxlite.jobs import ancestry

        data, text = self.experiment.data, None
        if self.folder and data.chat_template:
            text = ancestry.template_text(self.folder, self.checkpoint_step, data.chat_template)
        return data.tokenizer(self.takes_tokenizer_as_it_is, text)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.chat.plain

    @functools.cached_property
    def takes_tokenizer_as_it_is(self) -> bool:
        """Weights keep the ids that they were trained on, in this run or in `INIT_FROM`."""
        from paxlite.jobs import ancestry  # It brings Orbax, which takes seconds.

        if not self.experiment.data.vocab_path:
            return False
        manifest = ancestry.nearest_manifest(self.folder, self.experiment.checkpointing.init_from)
        return bool(manifest and manifest.tokenizer_as_it_is)

    @functools.cached_property
    def _dataset(self) -> Dataset:
        model = self.experiment.model
        return Dataset(self.experiment.data, model.max_seq_len, model.vocab_size, self.chat)


def _agreed(rows: R, macro: str) -> R:
    fingerprints = cluster.gather(rows.fingerprint)
    if others := [rank for rank, found in fingerprints.items() if found != fingerprints[0]]:
        raise InputError(
            f"{macro} gives other tokens on process {others[0]} than on process 0. "
            "Give every process the same files and tokenizer.",
            macro,
        )
    return rows
