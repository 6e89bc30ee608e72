"""Holds each value to its parameter's annotation, and converts what people really type."""

import collections.abc
import dataclasses
import enum
import functools
import inspect
import math
import sys
import types
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from paxlite.config.syntax import Binding
from paxlite.errors import InputError, Range, suggestion

Annotation = Any  # Of a parameter: a class, a union, an `Annotated` and so on.
Target = Any  # A class or a function that a gin file can name.
Built = Any  # A value with its macros looked up and its references called.

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}
_SEQUENCES = (tuple, list, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_WORDS = {int: "a whole number", float: "a number", bool: "True or False", str: "a string"}


class _MismatchError(Exception):
    pass


@dataclasses.dataclass
class _TooLargeError(Exception):
    limit: float


@functools.cache
def parameters(target: Target) -> Mapping[str, inspect.Parameter]:
    """What a gin file can bind on a class or function, with annotations evaluated."""
    is_module = inspect.isclass(target) and issubclass(target, nn.Module)
    try:
        declared = inspect.signature(target).parameters
    except ValueError:
        return {}
    return {
        name: parameter.replace(annotation=_evaluated(parameter.annotation, target))
        for name, parameter in declared.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and not (is_module and name in ("parent", "name"))
    }


def _evaluated(annotation: Annotation, target: Target) -> Annotation:
    if not isinstance(annotation, str):
        return Any if annotation is inspect.Parameter.empty else annotation
    try:
        return eval(annotation, vars(sys.modules[target.__module__]))  # From Python source.
    except Exception:  # It names something that only a type checker imports.
        return Any


def options(annotation: Annotation) -> tuple[Annotation, ...]:
    is_union = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation) if is_union else (annotation,)


def convert(value: Built, annotation: Annotation, binding: Binding) -> Built:
    """`value`, which `binding` gives, as `annotation` wants it."""
    fact = f"{binding.key.short} is {repr(binding.value)[:200]}"
    try:
        converted = _convert(value, annotation)
        _check_fits_float32(converted)
        return converted
    except _TooLargeError as error:
        raise InputError(
            f"{fact}, which is too large to compute with. Give {error.limit:.3g} at most."
        ) from None
    except _MismatchError:
        words = value if isinstance(value, list) else [value]
        known = _known_words(annotation)
        wrong = [w for w in words if isinstance(w, str) and w.lower() not in map(str.lower, known)]
        hint = suggestion(wrong[0], known) if wrong else ""
        if not hint and str in options(annotation):
            hint = _how_to_quote(binding)
        raise InputError(f"{fact}, but it must be {_describe(annotation)}.{hint}") from None


def _how_to_quote(binding: Binding) -> str:
    advice = " If it is meant as a string, put it in quotes"
    if binding.typed and isinstance(binding.value, int | float | None):
        flag = f"--gin.{binding.key.short}=\"'{binding.typed}'\""
        return f"{advice}, and those in quotes for the shell: {flag}"
    return f"{advice}."


def _check_fits_float32(value: Built) -> None:
    """A larger number would become infinite on the devices, with no more than NumPy's warning."""
    if isinstance(value, list | tuple):
        for item in value:
            _check_fits_float32(item)
    elif isinstance(value, int | float) and _FLOAT32_MAX < abs(value) < math.inf:
        raise _TooLargeError(_FLOAT32_MAX)


def _convert(value: Built, annotation: Annotation) -> Built:
    origin, args = _origin_and_args(annotation)
    if len(options(annotation)) > 1:
        for option in sorted(args, key=lambda option: option is not type(value)):
            try:
                return _convert(value, option)
            except _MismatchError:
                continue
    elif origin is Annotated:
        value = _convert(value, args[0])
        ranges = [r for r in args[1:] if isinstance(r, Range)]
        if all(r.low <= value <= r.high for r in ranges):
            return value
        if all(r.high == Range.high < value for r in ranges):  # Their words give no upper limit.
            raise _TooLargeError(Range.high)
    elif choices := _choices(annotation):
        for word, choice in choices.items():
            spellings = (word.lower(), f"{annotation.__name__}.{word}".lower())
            if value is choice or (isinstance(value, str) and value.lower() in spellings):
                return np.dtype(choice) if annotation is np.dtype else choice
    elif (origin or annotation) in _SEQUENCES:
        if isinstance(value, list | tuple):
            item = args[0] if len(args) == 1 or args[-1:] == (...,) else Any
            items = [_convert(each, item) for each in value]
            return items if list in (origin, annotation) else tuple(items)
    elif (origin or annotation) in _MAPPINGS:
        if isinstance(value, dict):
            key, item = args or (Any, Any)
            return {_convert(k, key): _convert(v, item) for k, v in value.items()}
    else:
        return _convert_single(value, origin or annotation)
    raise _MismatchError


def _convert_single(value: Built, kind: Annotation) -> Built:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is int and is_number and value % 1 == 0:
        return int(value)
    if kind is float and is_number and abs(value) <= sys.float_info.max:
        return float(value)
    if kind in (int, float):
        raise _MismatchError
    if kind is Any or not inspect.isclass(kind):
        # A field of a Flax module must be hashable.
        return tuple(_convert_single(v, Any) for v in value) if isinstance(value, list) else value
    fits = callable(value) if _is_protocol(kind) else isinstance(value, kind)
    if fits:
        return value
    raise _MismatchError


def _origin_and_args(annotation: Annotation) -> tuple[Annotation, tuple[Annotation, ...]]:
    return get_origin(annotation), get_args(annotation)


def _is_protocol(kind: Annotation) -> bool:
    return getattr(kind, "_is_protocol", False)


def _choices(annotation: Annotation) -> Mapping[str, Built]:
    if annotation is np.dtype:
        return _DTYPES
    if get_origin(annotation) is Literal and all(isinstance(a, str) for a in get_args(annotation)):
        return {word: word for word in get_args(annotation)}
    is_enum = inspect.isclass(annotation) and issubclass(annotation, enum.Enum)
    return annotation.__members__ if is_enum else {}


def _known_words(annotation: Annotation) -> list[str]:
    inner = (word for arg in get_args(annotation) for word in _known_words(arg))
    return [*_choices(annotation), *inner]


def _describe(annotation: Annotation) -> str:
    origin, args = _origin_and_args(annotation)
    if len(options(annotation)) > 1:
        return ", or ".join(dict.fromkeys(map(_describe, args)))
    if origin is Annotated:
        ranges = (r.words for r in args[1:] if isinstance(r, Range))
        return ", ".join([_describe(args[0]), *ranges])
    if choices := _choices(annotation):
        if len(choices) > 8 and origin is not Literal:
            return f"a {annotation.__name__}, such as {next(iter(choices))}"
        return f"one of {', '.join(map(repr, choices))}"
    kind = origin or annotation
    if kind in _SEQUENCES:
        return f"a list (each {_describe(args[0])})" if args else "a list"
    if kind in _MAPPINGS:
        keys = "each key a string, " if args[:1] == (str,) else ""
        return f"a dict ({keys}each value {_describe(args[1])})" if args else "a dict"
    if kind is collections.abc.Callable or _is_protocol(kind):
        return "a function, written with @"
    return "None" if kind is types.NoneType else _WORDS.get(kind, f"a {kind.__name__}")
