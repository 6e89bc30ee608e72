"""Builds objects from bindings: each one once, up front, with all its arguments given.

Stock gin injects arguments when a class is called. A Flax module is called again inside `scan`,
`vmap` and `remat`, where it would fall back to its defaults without a word.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import gin

from paxlite.config import parameter_groups, syntax, values
from paxlite.config.bindings import Bindings
from paxlite.config.names import Names, constant
from paxlite.config.syntax import Binding, GinValue, Key, Macro, Reference
from paxlite.config.values import Annotation, Built
from paxlite.errors import InputError, blamed_on_input, suggestion
from paxlite.experiment import LoggerSpec, LoggerSpecs
from paxlite.optimizer.factories import Factory
from paxlite.optimizer.groups import Group, Groups
from paxlite.policy import CheckpointPolicy

_MAX_DEPTH = 64
_MAX_VALUES = 100_000


class Builder:
    def __init__(self, bindings: Bindings, names: Names, given: Mapping[Key, Built]) -> None:
        """`given` holds finished values that take the place of those keys' bindings."""
        self.bindings, self.names, self.given = bindings, names, given
        self._under_way: list[tuple[Binding, str]] = []
        self._count = 0
        self._partials: dict[tuple[str, str], functools.partial[Built]] = {}

    def value(self, binding: Binding, annotation: Annotation, scope: str = "") -> Built:
        """The value of `binding`, checked against `annotation`."""
        if binding.key in self.given:
            return self.given[binding.key]
        with syntax.at(binding.place):
            self._enter(binding, scope)
            written = binding.value
            if isinstance(written, Macro) and not constant(written.name):
                # A fault in the value is then reported where the macro is set.
                value = self._macro(written, annotation)
            elif annotation is Groups:
                value = self._groups(binding, scope)
            elif annotation is LoggerSpecs:
                value = self._loggers(binding, scope)
            else:
                value = syntax.transform(written, lambda p: self._part(p, annotation, scope))
                value = values.convert(value, annotation, binding)
            self._under_way.pop()
        return value

    def call(self, reference: Reference, scope: str = "") -> Built:
        ready = self._ready_to_call(reference, scope)
        with blamed_on_input(repr(reference)):
            return ready()

    def _ready_to_call(self, reference: Reference, scope: str) -> functools.partial[Built]:
        target, arguments = self.names[reference.name], self._arguments(reference, scope)
        for name, parameter in values.parameters(target).items():
            is_required = parameter.default is parameter.empty or parameter.default is gin.REQUIRED
            if is_required and name not in arguments:
                key = Key(reference.scope or scope, reference.name, name)
                raise InputError(f"{reference} lacks its {name}. Add `{key.short} = ...`.")
        return functools.partial(target, **arguments)

    def _enter(self, binding: Binding, scope: str) -> None:
        if (binding, scope) in self._under_way:
            loop = [b for b, _ in self._under_way[self._under_way.index((binding, scope)) :]]
            raise InputError(
                f"{' -> '.join(b.key.short for b in [*loop, binding])} goes round in a circle. "
                "To use a class twice, give each use a scope, as in @inner/Repeat()."
            )
        self._under_way.append((binding, scope))
        self._count += 1
        if len(self._under_way) > _MAX_DEPTH or self._count > _MAX_VALUES:
            raise InputError(
                f"macros and references can nest {_MAX_DEPTH} deep and expand to {_MAX_VALUES:,} "
                "values. Use fewer."
            )

    def _part(self, part: Macro | Reference, annotation: Annotation, scope: str) -> Built:
        if isinstance(part, Macro):
            return self._macro(part, Any)
        if annotation is Factory:
            return self._factory(part, scope)
        target = self.names[part.name]
        wanted = [k for k in values.options(annotation) if inspect.isclass(k) and k is not object]
        wants_instance = inspect.isclass(target) and any(k in target.__mro__ for k in wanted)
        if part.called or wants_instance:
            return self.call(part, scope)
        arguments = self._arguments(part, scope)
        return self._partial(part, scope, arguments) if arguments else target

    def _macro(self, macro: Macro, annotation: Annotation) -> Built:
        if member := constant(macro.name):
            return member
        if binding := self.bindings.macro(macro.name):
            return self.value(binding, annotation)
        known = [key.name for key in self.bindings.latest if not key.target]
        hint = suggestion(macro.name, known)
        if macro.name in CheckpointPolicy.__members__:
            hint = f" Did you mean CheckpointPolicy.{macro.name}?"
        raise InputError(f"{macro} is not defined.{hint}")

    def _groups(self, binding: Binding, scope: str) -> Groups:
        """Each setting is built as the macro of its name is."""
        groups = []
        for expression, settings in parameter_groups.pairs(binding, self._written):
            fields = {}
            for name, written in settings.items():
                field, annotation = parameter_groups.KEYS[name]
                key = syntax.macro_key(f"{name} in the group {expression!r}")
                fields[field] = self.value(Binding(key, written, binding.place), annotation, scope)
            groups.append(Group(expression, **fields))
        return tuple(groups)

    def _loggers(self, binding: Binding, scope: str) -> LoggerSpecs:
        """Each one's arguments are built and checked, but it is not called."""
        is_list = isinstance(binding.value, list | tuple)
        references = [self._written(item) for item in binding.value] if is_list else []
        if not is_list or not all(isinstance(reference, Reference) for reference in references):
            raise InputError(
                f"{binding.key.short} is {binding.value!r}, but it must be a list of loggers, as "
                "in [@WandbLogger()]."
            )
        specs = []
        for reference in references:
            make = self._ready_to_call(reference, scope)
            lacking = [name for name in ("log", "close") if not hasattr(make.func, name)]
            if lacking and inspect.isclass(make.func):
                raise InputError(
                    f"{reference} has no method {lacking[0]}. A logger needs log(step, values) "
                    "and close()."
                )
            specs.append(LoggerSpec(reference.name.rpartition(".")[2], make))
        return tuple(specs)

    def _written(self, value: GinValue) -> GinValue:
        """`value`, or if it is a macro, what that stands for, with nothing built."""
        if not isinstance(value, Macro):
            return value
        binding = self.bindings.macro(value.name)
        if binding is None:
            return self._macro(value, Any)
        self._enter(binding, "")
        written = self._written(binding.value)
        self._under_way.pop()
        return written

    def _factory(self, reference: Reference, scope: str) -> Factory:
        """An optimizer is made anew for each step's rate, whether or not the file wrote `()`."""
        target, arguments = self.names[reference.name], self._arguments(reference, scope)
        if "learning_rate" not in values.parameters(target):
            raise InputError(f"{reference} must take a learning_rate and return an optimizer.")
        if "learning_rate" in arguments:
            bound = self.bindings.arguments(reference.name, reference.scope or scope)
            rate = bound["learning_rate"]
            raise syntax.PlacedError(
                f"{rate.place}: {rate.key.short} comes from LR_SCHEDULE at each step. "
                "Set LEARNING_RATE or LR_SCHEDULE in its place."
            )
        return self._partial(reference, scope, arguments)

    def _partial(
        self, reference: Reference, scope: str, arguments: Mapping[str, Built]
    ) -> functools.partial[Built]:
        """One object for each, so that the blocks or the groups which name it can be equal."""
        new = functools.partial(self.names[reference.name], **arguments)
        return self._partials.setdefault((reference.name, reference.scope or scope), new)

    def _arguments(self, reference: Reference, scope: str) -> dict[str, Built]:
        scope = reference.scope or scope
        target, bound = self.names[reference.name], self.bindings.arguments(reference.name, scope)
        declared = values.parameters(target)
        arguments = {n: self.value(b, declared[n].annotation, scope) for n, b in bound.items()}
        # Code that calls a `@gin.configurable` by itself expects gin to inject its bindings.
        if decorated := gin.config._inverse_lookup(target):
            for name in (name for name in bound if not bound[name].key.scope):
                with blamed_on_input(f"binding {bound[name].key}"):
                    gin.bind_parameter(f"{decorated.selector}.{name}", arguments[name])
        return arguments
