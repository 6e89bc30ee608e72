"""What makes a model the same model: its description in a checkpoint, and how two differ."""

import dataclasses
import enum
import functools
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from paxlite import layers
from paxlite.checkpoints.configs import changes
from paxlite.errors import InputError
from paxlite.layers import Rotary
from paxlite.layers.attention import SelfAttention
from paxlite.layers.language_model import LanguageModel

Settings = Mapping[str, str]  # As text, by a path such as `block.attention.window`.

_HEADS = "(heads, key/value heads, width)"
_FLAX_FIELDS = ("parent", "name")
_UNMARKED = ("dropout_rate", "init_std", "dtype")  # For a class with no `not_the_model` of its own.


def describe(model: LanguageModel) -> dict[str, str]:
    """Every setting that gives the weights their meaning."""
    settings = {path: text for path, text in _settings("", model) if path}
    blocks = {path: model.traced_at(index) for index, path in enumerate(_block_paths(settings))}
    for path, block in blocks.items():
        parts = block.trace.parts
        heads = [part.head_shape(x[-1]) for part, x in parts if isinstance(part, SelfAttention)]
        settings[f"{path}.{_HEADS}"] = str(heads)
    return settings


def model_changes(old: Settings, new: Settings) -> list[str]:
    """What makes two models, as `describe` gives them, different ones.

    The settings of rotary positions do not: changing them is how a model's context is extended.
    """
    return _changes(old, new, rotary=False)


def rotary_changes(old: Settings, new: Settings) -> list[str]:
    """What `model_changes` passes over."""
    return _changes(old, new, rotary=True)


def _settings(path: str, value: object) -> Iterator[tuple[str, str]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield path, type(value).__name__
        for field in _fields_of_the_model(type(value)):
            yield from _settings(_joined(path, field.name), getattr(value, field.name))
    elif isinstance(value, functools.partial):
        yield from _settings(path, value.func)
        for name, argument in value.keywords.items():
            yield from _settings(f"{path}.{name}", argument)
    elif isinstance(value, tuple | list):
        yield path, f"{len(value)} items"
        for index, item in enumerate(value):
            yield from _settings(f"{path}.{index}", item)
    elif isinstance(value, Mapping):
        yield path, type(value).__name__
        yield f"{path}.(keys)", str(sorted(map(str, value)))
        for key, item in value.items():
            yield from _settings(f"{path}.{key}", item)
    elif value is None or isinstance(value, int | float | str | enum.Enum):
        yield path, str(value)
    elif isinstance(value, np.generic):
        yield path, type(value).__name__  # Version 1 has only this.
        yield f"{path}.(value)", str(value)
    else:  # A function or an object, whose `repr` would change with its address.
        yield path, getattr(value, "__name__", type(value).__name__)


def _fields_of_the_model(cls: type) -> list[dataclasses.Field[object]]:
    inherited = (name for base in cls.__mro__[1:] for name in _marked(base) or ())
    own = _marked(cls)
    left_out = {*_FLAX_FIELDS, *inherited, *(_UNMARKED if own is None else own)}
    return [field for field in dataclasses.fields(cls) if field.init and field.name not in left_out]


def _marked(cls: type) -> Collection[str] | None:
    names = vars(cls).get("not_the_model")
    if names is not None and not isinstance(names, tuple | list | set | frozenset):
        raise InputError(
            f"{cls.__name__}.not_the_model must be a class attribute that lists names of fields, "
            "as in `not_the_model = ('init_std',)`."
        )
    return names


def _changes(old: Settings, new: Settings, rotary: bool) -> list[str]:
    lines = []
    for theirs, ours in _side_by_side(_up_to_date(old), _up_to_date(new)):
        owners = tuple(f"{path}." for path, text in theirs.items() if text == Rotary.__name__)
        compared = {p: text for p, text in theirs.items() if p.startswith(owners) == rotary}
        lines += changes(compared, ours)
    return list(dict.fromkeys(lines))


def _up_to_date(settings: Settings) -> Settings:
    """An earlier release lacked some fields of our classes, and worked as their defaults do."""
    owners = {path: getattr(layers, text, None) for path, text in settings.items()}
    defaults = {
        path: text
        for owner, cls in ({"": LanguageModel} | owners).items()
        if isinstance(cls, type) and dataclasses.is_dataclass(cls)
        for field in _fields_of_the_model(cls)
        if field.default is not dataclasses.MISSING
        for path, text in _settings(_joined(owner, field.name), field.default)
    }
    # With one block for all layers, it gave the heads for the whole model.
    return defaults | {f"block.{p}" if p == _HEADS else p: text for p, text in settings.items()}


def _side_by_side(old: Settings, new: Settings) -> Iterator[tuple[Settings, Settings]]:
    """What lies outside the blocks, and then layer by layer, however the patterns are written."""
    is_outside = lambda path: path.partition(".")[0] not in ("block", "first_blocks")
    yield {path: text for path, text in old.items() if is_outside(path)}, new
    for theirs, ours in dict.fromkeys(zip(_block_paths(old), _block_paths(new), strict=False)):
        under = (path for path in old if f"{path}.".startswith(f"{theirs}."))
        yield {ours + path.removeprefix(theirs): old[path] for path in under}, new


def _block_paths(settings: Settings) -> list[str]:
    """Where each layer's block is described."""

    def listed(name: str) -> list[str]:
        count, _, word = settings.get(name, "").partition(" ")
        return [f"{name}.{index}" for index in range(int(count))] if word == "items" else [name]

    first, pattern = listed("first_blocks"), listed("block")
    after_first = range(int(settings.get("num_layers", 0)) - len(first))
    return first + [pattern[index % len(pattern)] for index in after_first]


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
