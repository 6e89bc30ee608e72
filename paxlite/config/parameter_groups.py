"""The form in which a gin file writes `PARAMETER_GROUPS`."""

from collections.abc import Callable, Iterator

from paxlite.config.syntax import Binding, GinValue
from paxlite.config.values import Annotation
from paxlite.errors import InputError, NonNegative, suggestion
from paxlite.optimizer.factories import Factory

# By the key, the field of a `Group` that it sets and the annotation that it is held to.
KEYS: dict[str, tuple[str, Annotation]] = {
    "LEARNING_RATE_SCALE": ("learning_rate_scale", NonNegative),
    "WEIGHT_DECAY": ("weight_decay", NonNegative),
    "OPTIMIZER": ("factory", Factory),
}

_EXAMPLE = "[('embedding/', {'LEARNING_RATE_SCALE': 0.1})]"


def pairs(
    binding: Binding, expand: Callable[[GinValue], GinValue]
) -> Iterator[tuple[str, dict[str, GinValue]]]:
    """Each group's expression and settings, as written. `expand` looks a macro up."""
    name, groups = binding.key.short, binding.value
    if not isinstance(groups, list | tuple):
        raise InputError(f"{name} is {groups!r}, but it must be a list, such as {_EXAMPLE}.")
    if groups and isinstance(expand(groups[0]), str):  # One pair, with no list around it.
        groups = [groups]
    for group in map(expand, groups):
        match list(map(expand, group)) if isinstance(group, list | tuple) else group:
            case [str(expression), dict(settings)]:
                _check_keys(name, expression, settings)
                yield expression, settings
            case _:
                raise InputError(
                    f"{name} has {group!r}, but each group must be a regular expression and a dict "
                    f"of settings, as in {_EXAMPLE}."
                )


def _check_keys(name: str, expression: str, settings: dict[GinValue, GinValue]) -> None:
    for key in settings:
        if key not in KEYS:
            raise InputError(
                f"the group {expression!r} of {name} has the key {key!r}."
                f"{suggestion(str(key), KEYS)} A group's keys are {', '.join(KEYS)}."
            )
