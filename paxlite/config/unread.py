"""Refuses a binding that has no effect, which stock gin takes in silence."""

from collections.abc import Mapping, Sequence

from paxlite.config.bindings import EPOCHS, STACK, Bindings
from paxlite.config.names import constant
from paxlite.config.syntax import Binding, Key, Macro, Reference, macro_key, parts_of
from paxlite.errors import InputError, suggestion

Replaced = Mapping[Key, Macro]  # The keys whose place a macro takes, such as `STACK`.


def check(history: Sequence[Binding], replaced: Replaced) -> None:
    """A binding must be read, or have been until a later line took its place.

    So a file that sets `WARMUP_STEPS` can be followed by one that binds another `LR_SCHEDULE`.
    """
    final = Bindings(history)
    read = final.read(replaced)
    unread = {b for b in final.latest.values() if b not in read and not b.is_default}
    unread -= final.read_by_rules()
    for position in reversed(_rewirings(history)):
        if not unread:
            break
        earlier = Bindings(history[:position])
        unread -= earlier.read_by_rules()
        unread -= earlier.read([key for key, macro in replaced.items() if earlier.is_set(macro)])
    for binding in history:
        if binding in unread:
            reason = _reason(binding.key, history, read | final.read_by_rules(), replaced)
            raise InputError(f"{binding.place}: nothing uses {binding.key.short}.{reason}")


def _rewirings(history: Sequence[Binding]) -> list[int]:
    """Where a binding overrides the use of a macro or a class, and so may leave another unread."""
    found: list[int] = []
    seen: dict[Key, Binding] = {}
    for position, binding in enumerate(history):
        unscoped = Key("", binding.key.target, binding.key.name)
        old = seen.get(binding.key) or seen.get(unscoped)
        replaces_others = binding.key in (macro_key(STACK.name), macro_key(EPOCHS.name))
        if replaces_others or (old and parts_of(old)):
            found.append(position)
        seen[binding.key] = binding
    return found[-200:]  # Each costs a walk over the config, and a real one has a few dozen.


def _reason(key: Key, history: Sequence[Binding], read: set[Binding], replaced: Replaced) -> str:
    if replaced.get(key) == STACK:
        return " STACK gives it: change the stack, or set STACK to None."
    if key in replaced:
        return " NUM_EPOCHS gives it: change that, or set it to None."
    if not key.target:
        if users := dict.fromkeys(b.key.short for b in history if Macro(key.name) in parts_of(b)):
            has_experts = any(b.key.short.startswith("Experts.") for b in read)
            if all(user.startswith("Experts.") for user in users) and not has_experts:
                return " It is for experts. Remove it, or put moe.gin after the model's file."
            return (
                f" It is for {', '.join(users)}, which this run binds directly or does not have. "
                "Remove it."
            )
        hint = suggestion(key.name, _macros_in_use(read))
        return hint or " Remove it, or see the macros in gin/base.gin."
    references = [part for b in read for part in parts_of(b) if isinstance(part, Reference)]
    scopes = {reference.scope for reference in references}
    if key.scope and key.scope not in scopes:
        return f" No reference has the scope {key.scope}.{suggestion(key.scope, scopes)}"
    return f" This run has no such {key.target}. Remove the binding, or bind one with @."


def _macros_in_use(read: set[Binding]) -> list[str]:
    """The macros that it would have an effect to set, whether or not they are set yet."""
    defined = {binding.key.name for binding in read if not binding.key.target}
    used = {part.name for binding in read for part in parts_of(binding) if isinstance(part, Macro)}
    return sorted(name for name in defined | used if not constant(name))
