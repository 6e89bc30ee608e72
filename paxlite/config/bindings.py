"""The bindings in force, and which of them a run reads."""

from collections.abc import Collection, Iterable, Iterator

from paxlite.config import rules
from paxlite.config.syntax import Binding, Key, Macro, Reference, macro_key, parts_of

EXPERIMENT = Reference("", "paxlite.Experiment", called=True)
STACK, EPOCHS = Macro("STACK"), Macro("NUM_EPOCHS")


class Bindings:
    """Of several bindings of one key, the last wins."""

    def __init__(self, history: Iterable[Binding]) -> None:
        self.latest = {binding.key: binding for binding in history}
        self._by_target: dict[tuple[str, str], dict[str, Binding]] = {}
        for key, binding in self.latest.items():
            self._by_target.setdefault((key.scope, key.target), {})[key.name] = binding

    def macro(self, name: str) -> Binding | None:
        return self.latest.get(macro_key(name))

    def is_set(self, macro: Macro) -> bool:
        binding = self.macro(macro.name)
        return binding is not None and binding.value is not None

    def arguments(self, target: str, scope: str) -> dict[str, Binding]:
        """What is bound for `target` in `scope`. As in gin, `a/b` beats `a`, and `a` beats none."""
        parts = scope.split("/") if scope else []
        found: dict[str, Binding] = {}
        for length in range(len(parts) + 1):
            found |= self._by_target.get(("/".join(parts[:length]), target), {})
        return found

    def read(self, replaced: Collection[Key] = ()) -> set[Binding]:
        """The bindings that the run is built from. Something else gives those `replaced`."""
        return self._reachable(STACK, ()) | self._reachable(EXPERIMENT, replaced)

    def read_by_rules(self) -> set[Binding]:
        """The bindings that some mesh rule would bring into use."""
        return self._reachable(rules.MACRO, ())

    def _reachable(self, root: Macro | Reference, replaced: Collection[Key]) -> set[Binding]:
        seen: set[tuple[Binding, str]] = set()
        pending = list(self._inputs(root, ""))
        while pending:
            binding, scope = item = pending.pop()
            if item not in seen and binding.key not in replaced:
                seen.add(item)
                for part in parts_of(binding):
                    pending += self._inputs(part, scope)
        return {binding for binding, _ in seen}

    def _inputs(self, part: Macro | Reference, scope: str) -> Iterator[tuple[Binding, str]]:
        """A reference without a scope stays in its user's. A macro is the same in every scope."""
        if isinstance(part, Reference):
            scope = part.scope or scope
            yield from ((binding, scope) for binding in self.arguments(part.name, scope).values())
        elif binding := self.macro(part.name):
            yield binding, ""
