"""Reads a row as a conversation, in the form that chat templates take."""

import ast
import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paxlite.data import fields
from paxlite.data.fields import MEND
from paxlite.errors import InputError, suggestion
from paxlite.storage.json_values import Json, JsonObject

Turn = JsonObject  # Its `role`, its `content`, and whatever else the row has given it.

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
RESULTS = ("tool", "ipython")  # The roles in which a tool answers.
MAX_TURNS = 2000  # A conversation is rendered once more for each of the assistant's.

# ShareGPT's role for a turn that only calls tools, and OpenAI's older key for a call.
_CALL = "function_call"
_ROLES = {role: role for role in (SYSTEM, "developer", USER, ASSISTANT, *RESULTS)} | {
    "human": USER,
    **dict.fromkeys(["gpt", "model", _CALL], ASSISTANT),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: list[Json] | None  # Those that the assistant may call.
    place: str  # Its file and row.


def read(row: Mapping[str, Json], shape: fields.Shape, place: str) -> Conversation:
    row = {name: None if _is_nan(value) else value for name, value in row.items()}
    if shape == fields.ALPACA:
        given = _of_instruction(row, place)
    else:
        given = _listed(row[shape[0]], repr(shape[0]), place)
    if len(given) > MAX_TURNS:
        raise InputError(
            f"{place}: this conversation has {len(given):,} turns. Cut it into ones of "
            f"{MAX_TURNS:,} at most."
        )
    turns = [_turn(each, f"{place}: turn {number}") for number, each in enumerate(given, 1)]
    roles = [turn["role"] for turn in turns]
    if ASSISTANT not in roles:
        raise InputError(
            f"{place}: this conversation has no assistant turn, so it has nothing to learn from. "
            f"Its roles are {list(dict.fromkeys(roles))}. {MEND}"
        )
    if row.get(SYSTEM) and roles[0] != SYSTEM:
        turns.insert(0, {"role": SYSTEM, "content": fields.text(row[SYSTEM], repr(SYSTEM), place)})
    tools = _listed(row["tools"], "'tools'", place) if row.get("tools") else None
    return Conversation(turns, tools or None, place)


def text_of(turn: Turn) -> Json:
    """Its content, with the parts of a list joined. A tool's result may be any JSON value."""
    content = turn["content"]
    return "".join(part["text"] for part in content) if _has_parts(content) else content


def tools_called(turn: Turn) -> list[str]:
    return [call.get("function", call)["name"] for call in turn.get("tool_calls", ())]


def with_tools_named(turn: Turn, names: Sequence[str]) -> Turn:
    def renamed(call: JsonObject, name: str) -> JsonObject:
        if "function" in call:
            return call | {"function": call["function"] | {"name": name}}
        return call | {"name": name}

    return turn | {"tool_calls": list(map(renamed, turn["tool_calls"], names))}


def _of_instruction(row: Mapping[str, Json], place: str) -> list[Turn]:
    request, answer = (fields.text(row[name], repr(name), place) for name in fields.ALPACA)
    if row.get("input") not in (None, "", b""):
        request += "\n\n" + fields.text(row["input"], "'input'", place)
    earlier = _listed(row["history"], "'history'", place) if row.get("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise InputError(f"{place}: 'history' must list pairs of a question and an answer. {MEND}")
    return [
        {"role": role, "content": content}
        for pair in (*earlier, (request, answer))
        for role, content in zip((USER, ASSISTANT), pair, strict=True)
    ]


def _is_nan(value: Json) -> bool:
    """As pandas has for an empty cell."""
    return isinstance(value, float) and math.isnan(value)


def _has_parts(content: Json) -> bool:
    """Whether it is a list of parts. A tool may answer with a list of any other things."""

    def is_part(item: Json) -> bool:
        if not isinstance(item, dict):
            return False
        if item.get("type") == "text":
            return "text" in item
        return set(item) - {"type"} == {str(item.get("type", "text"))}  # Such as an image.

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def _listed(value: Json, name: str, place: str) -> list[Json]:
    """A list, which a table holds as text, and a record as one list for each of its keys."""
    if isinstance(value, str | bytes):
        value = _parsed(fields.text(value, name, place))
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        with contextlib.suppress(ValueError):
            rows = zip(*value.values(), strict=True)
            value = [dict(zip(value, cells, strict=True)) for cells in rows]
    if not isinstance(value, list):
        raise InputError(
            f"{place}: {name} is {fields.shown(value)}, but it must be a list, or one written as "
            f"JSON. {MEND}"
        )
    return value


def _parsed(text: str) -> Json:
    """As JSON, or as pandas writes a list into a table. Text that is neither stays as it is."""

    def as_python(text: str) -> Json:
        return ast.literal_eval(text.replace("}\n {", "}, {"))  # NumPy prints a line for each.

    for parse in (json.loads, as_python):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def _turn(given: Json, place: str) -> Turn:
    if not isinstance(given, dict):
        raise InputError(
            f"{place} is {fields.shown(given)}, but it must be an object such as "
            f'{{"role": "user", "content": "..."}}. {MEND}'
        )
    # Parquet gives each turn every key that any has, and templates would print the empty ones.
    turn: Turn = {_SHAREGPT_KEYS.get(k, str(k)): v for k, v in given.items() if v is not None}
    named = fields.text(turn.get("role"), "its role", place).strip().lower()
    if named not in _ROLES:
        raise InputError(
            f"{place} has the unknown role {named[:40]!r}.{suggestion(named, _ROLES)} The roles "
            f"are {', '.join(_ROLES)}. {MEND}"
        )
    turn["role"] = _ROLES[named]
    if named == _CALL and "content" in turn:
        turn["tool_calls"] = _calls_written_in(fields.text(turn.pop("content"), "its value", place))
    elif older := turn.pop(_CALL, None):
        turn.setdefault("tool_calls", [{"type": "function", "function": older}])
    if calls := turn.pop("tool_calls", None):  # Some templates take even an empty list for a call.
        turn["tool_calls"] = _checked_calls(_listed(calls, "its tool_calls", place), place)
        turn.setdefault("content", "")

    is_words = isinstance(turn.get("content"), str | bytes) or _has_parts(turn.get("content"))
    if "content" in turn and (is_words or turn["role"] not in RESULTS):
        turn["content"] = _content(turn["content"], place)
    may_be_blank = calls or turn["role"] not in (USER, ASSISTANT)
    if "content" not in turn or not (may_be_blank or text_of(turn).strip()):
        raise InputError(f"{place}, the {turn['role']}'s, has no content. {MEND}")
    if reasoning := [turn[key] for key in _REASONING if key in turn]:
        turn = {"thinking": reasoning[0]} | turn | {"reasoning_content": reasoning[0]}
    return turn


def _content(given: Json, place: str) -> str | list[dict[str, str]]:
    if not isinstance(given, list):
        return fields.text(given, "its content", place)
    parts = []
    for part in given:
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise InputError(
                f"{place} has a part of the type {fields.shown(part['type'])}, but only text is "
                f"read. {MEND}"
            )
        text = part.get("text") if isinstance(part, dict) else part
        parts.append({"type": "text", "text": fields.text(text, "the text of a part", place)})
    return parts or ""


def _calls_written_in(value: str) -> list[Json]:
    functions = _parsed(value)
    listed = functions if isinstance(functions, list) else [functions]
    return [{"type": "function", "function": function} for function in listed]


def _checked_calls(calls: list[Json], place: str) -> list[Json]:
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else call
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InputError(
                f"{place} calls {fields.shown(function)}, but a call must be an object such as "
                f'{{"function": {{"name": "...", "arguments": {{}}}}}}. {MEND}'
            )
    return calls
