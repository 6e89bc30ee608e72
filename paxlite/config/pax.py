"""The Paxml dialect: turns a Pax file's statements into native ones. Nothing else knows of it.

A file is in the dialect if it imports from `paxml` or `praxis`. Pax's defaults, `gin/pax.gin`, then
go before it. Later files and the command line may use both Pax's names and the native ones.
"""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from paxlite.config import rules, syntax
from paxlite.config.syntax import (
    Binding,
    GinValue,
    Import,
    Include,
    Key,
    Macro,
    Reference,
    Statement,
)
from paxlite.errors import InputError, suggestion

logger = logging.getLogger(__name__)


class _Converted(NamedTuple):
    """A parameter whose native form depends on its value."""

    key: str
    convert: Callable[[GinValue], GinValue]


class _Only(NamedTuple):
    """A parameter for a feature that we lack, or always have, with the values that mean that."""

    values: tuple[GinValue, ...]


class _Part(NamedTuple):
    """A parameter that only ties Pax's objects together, with the one class that it can hold."""

    of: str


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_MODEL = {
    **_same("NUM_LAYERS", "MODEL_DIMS", "HIDDEN_DIMS", "NUM_HEADS", "DIMS_PER_HEAD", "VOCAB_SIZE"),
    **_same("MAX_SEQ_LEN", "USE_BIAS", "INIT_STD", "FPROP_DTYPE", "USE_REPEATED_LAYER"),
    **_same("NUM_STAGES", "NUM_MICROBATCHES", "ICI_MESH_SHAPE", "DCN_MESH_SHAPE", "PACKED_INPUT"),
    **_same("CHECKPOINT_POLICY", "MAX_STEPS", "SUMMARY_INTERVAL_STEPS", "EVAL_INTERVAL_STEPS"),
    **_same("CHECKPOINT_EVERY_N_STEPS"),
    "CHECKPOINT_MAX_TO_KEEP": "CHECKPOINTS_TO_KEEP",
    "CIRCULAR_REPEAT": "CHUNKS_PER_STAGE",
    "COMBINE_QKV": "FUSED_QKV",
    "DROPOUT_PROB": "DROPOUT_RATE",
    "ACTIVATION_CLS": "paxlite.FeedForward.activation",
    "USE_GATED_ACTIVATION": "paxlite.FeedForward.gated",
    "TRAINABLE_PE_MAX_SEQ_LEN": "paxlite.LearnedPositions.max_length",
    "SEPARATE_EMBEDDING": _Converted("TIE_EMBEDDINGS", lambda separate: not separate),
    "USE_ROTARY_POSITION_EMB": _Converted(
        "paxlite.Attention.rotary", lambda on: Reference("", "paxlite.Rotary", True) if on else None
    ),
    "TRAINABLE_POSITION_EMB": _Only((True,)),
    "NORM_POLICY": _Only(("pre",)),
    "SOFTMAX_CAP_LOGITS": _Converted("LOGITS_SOFT_CAP", lambda cap: cap or None),
    "ATTEN_LOGIT_CAP": _Converted("paxlite.Attention.soft_cap", lambda cap: cap or None),
    **dict.fromkeys(("RELATIVE_BIAS", "ENABLE_DCONV", "STREAM_IO"), _Only((False,))),
}
_CLASSES: dict[str, Mapping[str, object]] = {
    "TransformerLmSpmdPipeline": _MODEL,
    "PileUnsupervisedDataset": _same("MAX_SEQ_LEN", "PERCORE_BATCH_SIZE", "PACKED_INPUT"),
    "Adam": {
        **{
            name: f"paxlite.praxis_adam.{name}"
            for name in ("beta1", "beta2", "epsilon", "epsilon_root", "clip_threshold")
        },
        "learning_rate": "LEARNING_RATE",
        "weight_decay": "WEIGHT_DECAY",
        "clip_gradient_norm_to_value": _Converted("CLIP_NORM", lambda limit: limit or None),
    },
    "LinearRampupCosineDecay": {
        "warmup_steps": "WARMUP_STEPS",
        "decay_start": "paxlite.PraxisCosine.decay_start",
        "decay_end": "DECAY_STEPS",
        "min_ratio": "MIN_LR_RATIO",
        "max": "paxlite.PraxisCosine.max",
    },
    "GELU": {"approximate": "jax.nn.gelu.approximate"},
    "Experiment": {
        "model": _Part("TransformerLmSpmdPipeline"),
        "dataset": _Part("PileUnsupervisedDataset"),
        "optimizer": _Part("Adam"),
        "scheduler": _Part("LinearRampupCosineDecay"),
    },
    "run": {"experiment_config": _Part("Experiment")},
}
_ACTIVATIONS = {"GELU": "gelu", "ReLU": "relu", "SiLU": "silu", "Swish": "silu"}
_USUAL_IMPORTS = (
    *("paxml", "praxis", "train_script", "model_params_with_gin", "datasets_gin"),
    *("optimizers", "schedules", "activations"),
)

# Members of Praxis's `AutodiffCheckpointType`, by name or value, that do not keep their name here.
_POLICIES = {
    "SAVE_QKV_OUT_PROJ_SEPARATE": "SAVE_QKV_OUT_PROJ",
    "SAVE_ENCODED_AND_OUT_PROJ": "SAVE_CONTEXT_AND_OUT_PROJ",
    "SAVE_TRANSFORMER_LAYER_OUTPUT": "SAVE_NOTHING",
    **dict.fromkeys(("SAVE_DOT_WITH_NO_BATCH_DIM", "SAVE_DOT_WITH_NO_BATCH_DIMS")),
    **dict.fromkeys(("SAVE_DOT_FOR_MLPERF_200B", "SAVE_QUANTIZED")),
    **dict.fromkeys(("SAVE_UNET_CONV", "SAVE_UNET_ALL_CONV")),
}


class Dialect:
    def __init__(self, user_modules: Collection[str], defaults: str) -> None:
        self._user_modules, self._defaults = user_modules, defaults
        self._is_on = False
        self._imports: dict[str, bool] = {}  # Whether each of this file's imports is from Pax.

    def begin(self, statements: list[Statement]) -> list[Statement]:
        """Takes in a file's imports. Gives what is to be read before the file."""
        imports = [each for each in statements if isinstance(each, Import)]
        self._imports = {i.name or i.module.partition(".")[0]: _is_from_pax(i) for i in imports}
        first = next((i for i in imports if _is_from_pax(i) and i.module != "__main__"), None)
        if self._is_on or not first:
            return []
        self._is_on = True
        return [Include(self._defaults, first.place)]

    def parameters(self, target: str) -> Collection[str] | None:
        """The parameters of one of Pax's classes. None if `target` is not Pax's."""
        name = self._class_of(target)
        return None if name is None else _CLASSES.get(name, ())

    def translate(self, statements: list[Statement]) -> list[Statement]:
        """The native statements. Pax's bindings come last, since its macros have our names."""
        native: list[Statement] = []
        theirs: dict[tuple[str, str], Binding] = {}
        for each in statements:
            if not isinstance(each, Binding):
                if not (self._is_on and _is_from_pax(each)):
                    native.append(each)
                continue
            with syntax.at(each.place):
                each = dataclasses.replace(each, value=self._value(each))
                if name := self._class_of(each.key.target):
                    theirs[name, each.key.name] = each
                else:
                    native.append(each)
        return _Translation(native).with_bindings(theirs) if self._is_on else native

    def _class_of(self, target: str) -> str | None:
        first, name = target.partition(".")[0], target.removesuffix(".HParams").rpartition(".")[2]
        is_usual = first in _USUAL_IMPORTS or (first in _CLASSES and first != "Experiment")
        is_pax = self._imports.get(first, is_usual and first not in self._user_modules)
        return name if self._is_on and is_pax else None

    def _value(self, binding: Binding) -> GinValue:
        def native(part: Macro | Reference) -> GinValue:
            if isinstance(part, Macro):
                owner, _, member = part.name.rpartition(".")
                is_policy = owner.endswith("AutodiffCheckpointType")
                return Macro(f"CheckpointPolicy.{_policy(member)}") if is_policy else part
            if (name := self._class_of(part.name)) is None:
                return part
            if name in _ACTIVATIONS:
                return Reference("", f"jax.nn.{_ACTIVATIONS[name]}", called=False)
            return _Part(_known(name, part.name))

        value = syntax.transform(binding.value, native)
        if binding.key.name.upper() != "CHECKPOINT_POLICY":
            return value
        spell = lambda word: _policy(word.rpartition(".")[2]) if isinstance(word, str) else word
        return list(map(spell, value)) if isinstance(value, list) else spell(value)


class _Translation:
    """One file's Pax bindings, worked out against that file's macros."""

    def __init__(self, native: list[Statement]) -> None:
        self.native = native
        bindings = (each for each in native if isinstance(each, Binding))
        self.macros = {each.key.name: each.value for each in bindings if not each.key.target}
        self.used_up = {name for name, value in self.macros.items() if isinstance(value, _Part)}

    def with_bindings(self, theirs: dict[tuple[str, str], Binding]) -> list[Statement]:
        made: dict[Key, Binding] = {}
        for (name, _), binding in theirs.items():
            with syntax.at(binding.place):
                for key, value in self._native(name, binding):
                    if key in made and self._literal(made[key].value) != self._literal(value):
                        raise InputError(
                            f"{key} is {self._literal(value)!r} here, but "
                            f"{self._literal(made[key].value)!r} at {made[key].place}. "
                            "Make them equal."
                        )
                    made[key] = Binding(key, value, binding.place)
        added = [b for key, b in made.items() if key.target or b.value != Macro(key.name)]
        return self._without_clashes(added)

    def _native(self, name: str, binding: Binding) -> Iterator[tuple[Key, GinValue]]:
        key, known = binding.key, _CLASSES.get(_known(name, binding.key.target), {})
        rule = None if key.scope else known.get(key.name)
        if rule is None:
            hint = suggestion(key.name, set(known) - {key.name})
            raise InputError(
                f"paxlite has no equal of Pax's {key}.{hint} Remove it; docs/pax.md lists the rest."
            )
        if isinstance(rule, str):
            yield syntax.parse_key(rule), binding.value
            return
        value = self._literal(binding.value)
        if isinstance(rule, _Converted):
            if isinstance(value, str | Macro):
                raise InputError(f"{key} is {value!r}. Give a number, True or False.")
            converted = rule.convert(value)
            yield syntax.parse_key(rule.key), binding.value if converted is value else converted
            if converted is value:
                return
        elif isinstance(rule, _Only) and value not in rule.values:
            raise InputError(
                f"paxlite has no equal of Pax's {key} = {value!r}. It has only {rule.values[0]!r}."
            )
        elif isinstance(rule, _Part) and value != rule:
            raise InputError(f"{key} must be a {rule.of}, from this file, but it is {value!r}.")
        self.used_up |= {part.name for part in syntax.parts_of(binding) if isinstance(part, Macro)}

    def _literal(self, value: GinValue) -> GinValue:
        for _ in self.macros:  # At most this many steps, even in a circle.
            value = self.macros.get(value.name, value) if isinstance(value, Macro) else value
        return value

    def _without_clashes(self, added: list[Binding]) -> list[Statement]:
        """In Pax, `Model.X = 1` leaves `%X` alone. So a macro of that name in use is renamed."""
        own = [each for each in self.native if isinstance(each, Binding)]
        in_use = {part.name for binding in own + added for part in syntax.parts_of(binding)}
        overridden = {binding.key.name for binding in added if not binding.key.target}
        new_names = {name: f"pax/{name}" for name in overridden & in_use & self.macros.keys()}

        def renamed(part: Macro | Reference) -> Macro | Reference:
            return Macro(new_names.get(part.name, part.name)) if isinstance(part, Macro) else part

        for binding in own:
            if not binding.key.target and binding.key.name in overridden - in_use:
                logger.warning(
                    "%s: the file's Pax bindings override %s.", binding.place, binding.key
                )
        # Pax's bindings come after the file's other lines, but a mesh rule must come after them.
        is_rules = lambda each: isinstance(each, Binding) and each.key.name == rules.MACRO.name
        result: list[Statement] = []
        for each in sorted([*self.native, *added], key=is_rules):
            if isinstance(each, Binding):
                key = each.key
                if not key.target and each not in added:
                    if key.name in self.used_up - in_use:
                        continue
                    key = syntax.macro_key(new_names.get(key.name, key.name))
                each = Binding(key, syntax.transform(each.value, renamed), each.place)
            result.append(each)
        return result


def _is_from_pax(statement: Statement) -> bool:
    package = statement.module.partition(".")[0] if isinstance(statement, Import) else None
    return package in ("paxml", "praxis", "__main__")


def _known(name: str, written: str) -> str:
    if name not in _CLASSES:
        classes = ", ".join({**_CLASSES, **_ACTIVATIONS})
        raise InputError(f"paxlite has no equal of Pax's {written}. It has {classes}.")
    return name


def _policy(member: str) -> str:
    if (native := _POLICIES.get(member.upper(), member)) is None:
        raise InputError(
            f"paxlite has no equal of Praxis's checkpoint policy {member.upper()}. "
            "Choose one from docs/policies.md, or bind a PolicySpec."
        )
    return native
