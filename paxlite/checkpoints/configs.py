"""Reads the resolved config that a checkpoint holds, and tells how two runs' configs differ."""

import ast
import re
from collections.abc import Mapping

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PART = re.compile(rf"{_STRING}|%(?P<macro>[\w./]+)|(?P<reference>@[\w./]+(\(\))?)")
_NEW_BLANK = re.compile(r": not set -> (None|False|\[\]|\{\}|0\.0|%\w+|@paxlite\.\w+\(\))$")


def changes(old: Mapping[str, str], new: Mapping[str, str], absent: str | None = None) -> list[str]:
    """The settings that differ. One that only one side has counts only if `absent` words it."""
    pairs = ((name, old.get(name, absent), new.get(name, absent)) for name in {**old, **new})
    return [f"{name}: {a} -> {b}" for name, a, b in pairs if a != b and None not in (a, b)]


def config_changes(old: str, new: str) -> list[str]:
    """The bindings that differ between two resolved configs. A later release's blanks come last."""
    lines = changes(bindings(old), bindings(new), absent="not set")
    return sorted(lines, key=lambda line: bool(_NEW_BLANK.search(line)))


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
