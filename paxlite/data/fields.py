"""The fields that make a row a document, whatever the format of its file."""

import json
from collections.abc import Container

from paxlite.errors import InputError
from paxlite.storage import text_files
from paxlite.storage.json_values import Json

Shape = tuple[str, ...]  # The fields that a row must have to be read in one way.

EXAMPLE: Shape = ("prompt", "completion")
MESSAGES: Shape = ("messages",)
SHAREGPT: Shape = ("conversations",)
ALPACA: Shape = ("instruction", "output")
CONVERSATIONS = (MESSAGES, SHAREGPT, ALPACA)
BESIDE_A_CONVERSATION = ("input", "history", "system", "tools")
MEND = "Mend or remove the row."


def shapes(text_field: str | None) -> list[Shape]:
    """Of several that a row has, the first is taken."""
    others = [EXAMPLE, *CONVERSATIONS]
    return others if text_field is None else [(text_field,), *others]


def shapes_among(names: Container[str], text_field: str | None) -> list[Shape]:
    return [shape for shape in shapes(text_field) if all(name in names for name in shape)]


def wanted(names: Container[str], text_field: str | None) -> list[str]:
    """Those of a table's columns that need to be read. With none, it has no documents."""
    found = shapes_among(names, text_field)
    needed = [name for shape in found for name in shape]
    if any(shape in CONVERSATIONS for shape in found):
        needed += [name for name in BESIDE_A_CONVERSATION if name in names]
    return list(dict.fromkeys(needed))


def lacks(text_field: str | None) -> str:
    """The end of a sentence that has listed a row's fields, and the way out."""
    return (
        f"and no {text_field or 'messages'!r}. Set TEXT_FIELD to the field that holds the text or "
        "the turns, or give a 'prompt' and a 'completion', or a conversation as 'messages', as "
        "'conversations', or as 'instruction' and 'output'."
    )


def text(value: Json, name: str, place: str) -> str:
    """`value`, which must be text. `name` is what a message calls it."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        advice = MEND
        if isinstance(value, dict) and "0" in value:
            advice = "If pandas wrote this, give to_json orient='records'."
        raise InputError(f"{place}: {name} is {shown(value)}, not a string. {advice}")
    if not value.isascii() and (bad := text_files.SURROGATE.search(value)):
        raise InputError(
            f"{place}: {name} has a byte that is not UTF-8, or half of a surrogate pair, at "
            f"character {bad.start() + 1}. {MEND}"
        )
    return value


def shown(value: Json) -> str:
    """The start of a value, for a message."""
    return json.dumps(value, default=str, skipkeys=True)[:40]
