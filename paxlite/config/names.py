"""The names that a gin file can use. It can reach nothing else, so it cannot run code."""

import importlib
import importlib.util
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from gin.selector_map import SelectorMap

from paxlite import layers
from paxlite.config.values import Target
from paxlite.data.dataset import Data, RandomTokens
from paxlite.data.files import folder_split, python_library
from paxlite.errors import InputError, blamed_on_input, suggestion
from paxlite.experiment import Checkpointing, Experiment, Training
from paxlite.hardware.mesh import MeshSpec
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.experts.kernels import MosaicGpuExperts, PlatformExperts, RaggedDot, TileLoop
from paxlite.layers.kernels import (
    CudnnAttention,
    MosaicGpuAttention,
    PlatformAttention,
    SplashAttention,
)
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.norms import OffsetRMSNorm
from paxlite.layers.positions import LearnedPositions, LinearScaling, RotaryScaling, YarnScaling
from paxlite.optimizer.praxis import PraxisCosine, praxis_adam
from paxlite.optimizer.rule import Optimizer
from paxlite.optimizer.schedules import WarmupCosine, WarmupStableDecay
from paxlite.policy import CheckpointPolicy, PolicySpec
from paxlite.run.wandb_logger import WandbLogger
from paxlite.stages.pipelining import Pipelining

_OURS: tuple[Target, ...] = (
    *(Experiment, LanguageModel, Pipelining, MeshSpec, Data, Optimizer, Training, Checkpointing),
    *(getattr(layers, name) for name in layers.__all__),
    *(BlockwiseAttention, CudnnAttention, MosaicGpuAttention, PlatformAttention, SplashAttention),
    *(MosaicGpuExperts, PlatformExperts, RaggedDot, TileLoop),
    *(LinearScaling, OffsetRMSNorm, YarnScaling),
    *(LearnedPositions, PolicySpec, RandomTokens, RotaryScaling, WarmupCosine),
    *(WarmupStableDecay, PraxisCosine, praxis_adam, folder_split, python_library, WandbLogger),
)

# What a file may import, each with the module that holds its names in the table.
_MODULES = {
    **{name: name for name in ("paxlite", "optax", "optax.contrib", "jax", "flax")},
    **{name: name for name in ("jax.numpy", "jax.nn", "flax.linen")},
    "paxlite.layers": "paxlite",
    "optax.schedules": "optax",
}
_USUAL_IMPORTS = {"jnp": "jax.numpy", "nn": "flax.linen"}


def _built_in() -> Iterator[tuple[str, Target]]:
    yield from ((f"paxlite.{target.__name__}", target) for target in _OURS)
    yield from ((f"flax.linen.{name}", getattr(nn, name)) for name in ("LayerNorm", "RMSNorm"))
    yield from ((f"jax.numpy.{name}", getattr(jnp, name)) for name in ("float32", "bfloat16"))
    yield from ((f"jax.nn.{name}", getattr(jax.nn, name)) for name in ("gelu", "relu", "silu"))
    for module in (optax, optax.contrib):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if "learning_rate" in inspect.signature(function).parameters:
                yield f"{module.__name__}.{name}", function
    for name, function in inspect.getmembers(optax.schedules, inspect.isfunction):
        if name.endswith(("_schedule", "_schedules")):
            yield f"optax.{name}", function


class Names:
    """The table. As in gin, any unambiguous ending of a full name will do."""

    def __init__(self, gin_imports: Sequence[str] = ()) -> None:
        modules = {given: _import(given) for given in gin_imports}
        self.user_modules = {module.__name__: given for given, module in modules.items()}
        self._built_in, self._users = SelectorMap(), SelectorMap()
        for name, target in _built_in():
            self._built_in[name] = target
        for module in modules.values():
            for name, target in _defined_in(module):
                self._users[f"{module.__name__}.{name}"] = target

    def __getitem__(self, full_name: str) -> Target:
        return self._users.get(full_name) or self._built_in[full_name]

    def check_import(self, module: str) -> None:
        is_ours = module in _MODULES or module == "__gin__.dynamic_registration"
        if not (is_ours or module in self.user_modules or self._matches(module, True)):
            raise InputError(
                f"a gin file cannot run code, so it cannot import {module} by itself. If that is "
                f"your own module, pass --gin_import={module}, or --gin_import=FILE.py."
            )

    def full_name(self, name: str, imports: Mapping[str, str], with_users: bool) -> str:
        """The table's name for `name`, as a file with these `imports` means it."""
        first, dot, rest = name.partition(".")
        expanded = (_USUAL_IMPORTS | dict(imports)).get(first, first) + dot + rest
        matches = self._matches(expanded, with_users)
        if len(matches) > 1:
            raise InputError(f"{name} could be {' or '.join(sorted(matches))}. Write it in full.")
        if not matches:
            known = [full for full, _ in (*self._built_in.items(), *self._users.items())]
            short = [full.rpartition(".")[2] for full in known]
            # `optax.muon` is a slip for `optax.contrib.muon`, though it is nearer to `optax.lion`.
            known = [full for full in known if full.endswith(f".{rest}")] or known
            raise InputError(
                f"there is no class or function {name}.{suggestion(name, known if dot else short)} "
                "To use one of your own, pass its module with --gin_import."
            )
        return matches[0]

    def _matches(self, name: str, with_users: bool) -> list[str]:
        # The user's names come first, so that no name that we add changes what their files mean.
        module, dot, last = name.rpartition(".")
        users = self._users.matching_selectors(name) if with_users else []
        return users or self._built_in.matching_selectors(_MODULES.get(module, module) + dot + last)


def constant(macro: str) -> CheckpointPolicy | None:
    """The member that `%CheckpointPolicy.NAME` stands for; None for any other macro."""
    owner, _, member = macro.rpartition(".")
    if owner.rpartition(".")[2] != CheckpointPolicy.__name__:
        return None
    if member.upper() not in CheckpointPolicy.__members__:
        raise InputError(
            f"CheckpointPolicy has no {member}.{suggestion(member, CheckpointPolicy.__members__)} "
            f"Its members are {', '.join(CheckpointPolicy.__members__)}."
        )
    return CheckpointPolicy[member.upper()]


def _defined_in(module: types.ModuleType) -> Iterator[tuple[str, Target]]:
    """A module's own classes and functions. What it imports from elsewhere stays out of reach."""
    for name, target in vars(module).items():
        home = f"{getattr(target, '__module__', '')}."
        if callable(target) and not name.startswith("_") and home.startswith(f"{module.__name__}."):
            yield name, target


def _import(given: str) -> types.ModuleType:
    """Imports a module by name, as Python would from the working folder, or by its file."""
    path = Path(given).expanduser().absolute()
    is_file = path.suffix == ".py"
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    with blamed_on_input(f"--gin_import={given}"):
        if not is_file:
            return importlib.import_module(given)
        name = re.sub(r"\W|^(?=\d)", "_", path.stem, flags=re.ASCII)
        if name in sys.modules:
            if getattr(sys.modules[name], "__file__", None) == str(path):
                return sys.modules[name]
            raise InputError(f"--gin_import={given}: Python has a module {name}. Rename the file.")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
