"""What makes a model the same model, and how two runs' settings differ."""

import ast
import dataclasses
import enum
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from paxlite.layers import Attention, Rotary
from paxlite.layers.language_model import LanguageModel

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PART = re.compile(rf"{_STRING}|%(?P<macro>[\w./]+)|(?P<reference>@[\w./]+(\(\))?)")

_NOT_THE_MODEL = {
    # How it is initialised, trained or computed.
    *("init_std", "dropout_rate", "max_seq_len", "dtype"),
    *("fused_qkv", "kernel", "loss_slice_tokens", "scan", "checkpoint_policy"),
    # Any of these may be None, so they are described as they work out.
    *("num_heads", "num_kv_heads", "dims_per_head"),
    # Flax's own.
    *("parent", "name"),
}


def describe(model: LanguageModel) -> dict[str, str]:
    """Every setting that gives the weights their meaning, by its path, as text."""
    settings = {path.removeprefix("."): text for path, text in _settings("", model) if path}
    attention = [part.head_shape(x[-1]) for part, x in model.parts if isinstance(part, Attention)]
    return settings | {"(heads, key/value heads, width)": str(attention)}


def _settings(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield path, type(value).__name__
        for field in dataclasses.fields(value):
            if field.init and field.name not in _NOT_THE_MODEL:
                yield from _settings(f"{path}.{field.name}", getattr(value, field.name))
    elif isinstance(value, functools.partial):
        yield from _settings(path, value.func)
        for name, argument in value.keywords.items():
            yield from _settings(f"{path}.{name}", argument)
    elif isinstance(value, tuple | list):
        yield path, f"{len(value)} items"
        for index, item in enumerate(value):
            yield from _settings(f"{path}.{index}", item)
    elif value is None or isinstance(value, int | float | str | enum.Enum):
        yield path, str(value)
    else:  # A function or an object, whose `repr` would change with its address.
        yield path, getattr(value, "__name__", type(value).__name__)


def changes(old: Mapping[str, str], new: Mapping[str, str], absent: str | None = None) -> list[str]:
    """The settings that differ. One that only one side has counts only if `absent` words it."""
    pairs = ((name, old.get(name, absent), new.get(name, absent)) for name in {**old, **new})
    return [f"{name}: {a} -> {b}" for name, a, b in pairs if a != b and None not in (a, b)]


def model_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """What makes two models, as `describe` gives them, different ones.

    The settings of rotary positions do not: changing them is how a model's context is extended.
    """
    rotary = _rotary_settings(old)
    return changes({path: text for path, text in old.items() if path not in rotary}, new)


def rotary_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """What `model_changes` passes over."""
    return changes(_rotary_settings(old), _rotary_settings(new))


def _rotary_settings(settings: Mapping[str, str]) -> dict[str, str]:
    owners = tuple(f"{path}." for path, text in settings.items() if text == Rotary.__name__)
    return {path: text for path, text in settings.items() if path.startswith(owners)}


def config_changes(old: str, new: str) -> list[str]:
    """The bindings that differ between two resolved configs."""
    return changes(bindings(old), bindings(new), absent="not set")


def bindings(config: str) -> dict[str, str]:
    """Each value of a resolved config, as it is written there."""
    lines = (line for line in config.split("\n") if not line.startswith("import "))
    return dict(line.partition(" = ")[::2] for line in lines if " = " in line)


def setting(config: str, name: str) -> object:
    """A binding's value, through its macros. A reference, which only running gives, is `...`."""
    values = bindings(config)

    def in_full(part: re.Match[str]) -> str:
        if part["macro"]:
            return _PART.sub(in_full, values.get(part["macro"], "..."))
        return "..." if part["reference"] else part[0]

    return ast.literal_eval(_PART.sub(in_full, values.get(name, "...")))
