"""A config that has been read, built and checked."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gin

from paxlite.checks import mesh as mesh_checks
from paxlite.checks import model as model_checks
from paxlite.config import stack, syntax, unread
from paxlite.config.bindings import EPOCHS, EXPERIMENT, STACK, Bindings
from paxlite.config.builder import Builder
from paxlite.config.names import Names
from paxlite.config.sources import LOGGERS_END, LOGGERS_START, Reader
from paxlite.config.syntax import Binding, Key, Macro, macro_key, parts_of
from paxlite.config.values import Built
from paxlite.errors import INT32_MAX, InputError
from paxlite.experiment import Experiment, Training
from paxlite.layers.stack import Stack
from paxlite.optimizer.rule import Optimizer

logger = logging.getLogger(__name__)

_LOGGERS = Key("", "paxlite.Training", "loggers")
_EPOCHS = Key("", "paxlite.Training", "num_epochs")


def load(
    files: Sequence[str] = (),
    bindings: Sequence[str] = (),
    search_paths: Sequence[str] = (),
    imports: Sequence[str] = (),
    mesh_selector: str | None = None,
    with_loggers: bool = True,
) -> "Config":
    """Reads `base.gin`, then `files`, then `bindings`. `imports` are the user's own modules."""
    reader = Reader(Names(imports), search_paths, with_loggers)
    for file in files:
        reader.read_file(file)
    for binding in bindings:
        reader.read_argument(binding)
    return Config(reader.bindings(mesh_selector), reader.names)


class Config:
    def __init__(self, history: Sequence[Binding], names: Names) -> None:
        self._history, self._names, self._bindings = history, names, Bindings(history)
        self._from_stack: dict[Key, Built] = {}
        gin.clear_config()
        with self.placing_errors():
            self._from_stack = self._reduce_stack()
            # The steps in some epochs are known only with the data. Until then there is no end.
            endless = self._from_epochs(INT32_MAX)
            self._replaced = dict.fromkeys(self._from_stack, STACK) | dict.fromkeys(endless, EPOCHS)
            unread.check(history, self._replaced)
            builder = Builder(self._bindings, names, self._from_stack | endless)
            self.experiment: Experiment = builder.call(EXPERIMENT)
            model_checks.check(self.experiment)

    def lasting(self, steps: int) -> Experiment:
        """The experiment of a run whose `NUM_EPOCHS` has come to this many steps."""
        given = self._from_stack | self._from_epochs(steps)
        warmup = self._bindings.latest[macro_key("WARMUP_STEPS")]
        is_used = warmup in self._bindings.read(self._replaced)
        if is_used and isinstance(warmup.value, int | float) and warmup.value >= steps:
            given[warmup.key] = steps // 10
            logger.warning(
                "WARMUP_STEPS is %d, but NUM_EPOCHS gives only %d steps. The warm-up takes a tenth "
                "of those.",
                warmup.value,
                steps,
            )
        builder = Builder(self._bindings, self._names, given)
        bound = self._bindings.arguments(EXPERIMENT.name, "")
        optimizer = builder.value(bound["optimizer"], Optimizer)
        training = builder.value(bound["training"], Training)
        return dataclasses.replace(self.experiment, optimizer=optimizer, training=training)

    def check(self, device_count: int | None = None) -> None:
        """Checks what depends on the number of devices. Without one, a -1 in the mesh is 1."""
        with self.placing_errors():
            mesh_checks.check(self.experiment, device_count)

    def check_can_be_set(self, macros: Sequence[str]) -> None:
        """Refuses a config in which a file added after the others could not set these macros."""
        for macro in macros:
            setter = self._setter(macro)
            if setter.key != macro_key(macro) or setter.place == syntax.COMMAND_LINE:
                raise InputError(
                    f"{setter.place}: {setter.key.short} would override the {macro} that is "
                    f"found. Remove it, and let a gin file set {macro}."
                )

    @property
    def text(self) -> str:
        """The bindings that the run reads, as a gin file that stands alone."""
        read = self._bindings.read(self._replaced)
        if not self.experiment.training.loggers:
            return self._text_of(read, self._names.user_modules)
        model = self._bindings.read([*self._replaced, _LOGGERS])
        loggers, modules = read - model, self._names.user_modules
        theirs = {m for m in modules if _refers_to(m, loggers) and not _refers_to(m, model)}
        first = self._text_of(model, [module for module in modules if module not in theirs])
        return f"{first}\n{LOGGERS_START}\n{self._text_of(loggers, sorted(theirs))}{LOGGERS_END}\n"

    def _text_of(self, bindings: set[Binding], modules: Iterable[str]) -> str:
        given = self._names.user_modules
        lines = [f"import {m}  # Pass {f'--gin_import={given[m]}'!r}." for m in modules]
        sections: dict[tuple[str, str], list[str]] = {("imports", ""): lines, ("", ""): []}
        ordered = [binding for binding in self._bindings.latest.values() if binding in bindings]
        for binding in ordered:
            sections.setdefault((binding.key.scope, binding.key.target), []).append(str(binding))
        return "\n\n".join("\n".join(lines) for lines in sections.values() if lines) + "\n"

    @contextlib.contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Adds to an error the places where its macros were set, the latest first."""
        try:
            yield
        except InputError as error:
            setters = {binding for name in error.macros if (binding := self._blamed(name))}
            if not setters:
                raise
            blamed = sorted(setters, key=self._history.index)
            *others, latest = [b for b in blamed if not b.is_default] or blamed[:1]
            named = [b for b in others if b.place != latest.place]
            if {latest.key.name, latest.key.short}.isdisjoint(error.macros):
                named.append(latest)
            note = "; ".join(f"{b.key.short} is set at {b.place}" for b in named)
            note = note.replace(f"at {syntax.COMMAND_LINE}", "on the command line")
            raise InputError(f"{latest.place}: {error}{f' ({note}.)' if note else ''}") from error

    def _blamed(self, name: str) -> Binding | None:
        """For a parameter that has no macro, `Class.name`, it is the latest in any scope."""
        if "." not in name:
            return self._setter(name)
        latest_first = reversed(self._history)
        return next((b for b in latest_first if b.key.short.rpartition("/")[2] == name), None)

    def _setter(self, macro: str) -> Binding:
        """The binding that decides what `macro` is for: its own, or one that takes its place."""
        if macro_key(macro) in self._from_stack and macro != "CHECKPOINT_POLICY":
            macro = STACK.name
        direct = [self._bindings.latest[key] for key in self._wired_to(macro)]
        own = self._bindings.latest[macro_key(macro)]
        return next((binding for binding in direct if binding.value != Macro(macro)), own)

    def _wired_to(self, macro: str) -> list[Key]:
        return [b.key for b in self._history if b.is_default and b.value == Macro(macro)]

    def _from_epochs(self, steps: int) -> dict[Key, Built]:
        binding = self._bindings.latest[_EPOCHS]
        if Builder(self._bindings, self._names, {}).value(binding, Any) is None:
            return {}
        keys = macro_key("MAX_STEPS"), *self._wired_to("MAX_STEPS"), macro_key("DECAY_STEPS")
        return dict.fromkeys(keys, steps)

    def _reduce_stack(self) -> dict[Key, Built]:
        binding = self._bindings.latest[macro_key(STACK.name)]
        tree = Builder(self._bindings, self._names, {}).value(binding, Stack | None)
        with syntax.at(binding.place):
            macros = stack.as_macros(tree) if tree else {}
        return {
            key: value
            for macro, value in macros.items()
            for key in (macro_key(macro), *self._wired_to(macro))
        }


def _refers_to(module: str, bindings: Iterable[Binding]) -> bool:
    parts = (part for binding in bindings for part in parts_of(binding))
    return any(part.name.startswith(f"{module}.") for part in parts)
