"""Finds the assistant's turns in a rendered conversation.

Few templates mark them. A search for a turn's words would find them in any turn that repeats them.
Nor does a conversation's text always start with that of its first turns: Qwen3 and Mistral write a
turn differently when it is the last. So the whole is rendered again with a mark in the turn's
place, and the turn lies where the two texts differ.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from paxlite.data.chat.conversation import (
    ASSISTANT,
    RESULTS,
    USER,
    Conversation,
    Turn,
    tools_called,
    with_tools_named,
)
from paxlite.data.chat.template import Template, TemplateError

MARK = "q7z0markofaturn0z7q"  # Nothing that a template would trim, escape or split at.


class Span(NamedTuple):
    start: int
    stop: int


def of_assistant(
    template: Template, conversation: Conversation, text: str, closing: str
) -> Iterator[Span]:
    """Each turn in `text`, with as much of `closing`, the template's end of a turn, as follows."""
    turns, tools, _ = conversation
    mark = MARK
    while mark in text:
        mark += MARK
    for index, turn in enumerate(turns):
        if turn["role"] != ASSISTANT:
            continue
        later = _after_an_answer(turns[index + 1 :])
        marked = [*turns[:index], {"role": ASSISTANT, "content": mark}, *later]
        before, *rest = template.render(marked, tools).split(mark)
        if len(rest) != 1:
            raise TemplateError(f"writes turn {index + 1}, the assistant's, {len(rest)} times")
        start = _start(template, conversation, index, text, before)
        if len(marked) == len(turns) and text.endswith(rest[0], start):
            stop = len(text) - len(rest[0])
        else:
            stop = text.find(
                closing, start, _next_content(template, conversation, index, text, mark)
            )
        if stop < start:
            raise TemplateError(
                f"does not end turn {index + 1} with {closing!r}, as it does others"
            )
        if not _writes_calls(template, conversation, index, text[start:stop], mark):
            raise TemplateError(f"leaves out the tool calls of turn {index + 1}")
        yield Span(start, stop + _shared(closing, text[stop : stop + len(closing)]))


def _after_an_answer(later: list[Turn]) -> list[Turn]:
    """The turns that can follow the mark. A template may refuse results that no call asked for."""
    if not later or later[0]["role"] not in RESULTS:
        return later
    next_question = next((i for i, turn in enumerate(later) if turn["role"] == USER), len(later))
    return later[next_question:]


def _start(
    template: Template, conversation: Conversation, index: int, text: str, before: str
) -> int:
    if text.startswith(before):
        return len(before)
    # The template opens the mark in another way, as with Qwen3's empty reasoning. The turn then
    # starts where the model would be asked to go on.
    shared = _shared(before, text)
    prompt = template.render(conversation.turns[:index], conversation.tools, prompts=True)
    return len(prompt) if before[:shared].startswith(prompt) else shared


def _next_content(
    template: Template, conversation: Conversation, index: int, text: str, mark: str
) -> int:
    """Where that of the turn after `index` starts. The turn must have ended by then."""
    turns = list(conversation.turns)
    if index + 1 < len(turns):
        turns[index + 1] = turns[index + 1] | {"content": mark}
    return _shared(text, template.render(turns, conversation.tools))


def _writes_calls(
    template: Template, conversation: Conversation, index: int, written: str, mark: str
) -> bool:
    """Whether `written`, the turn at `index`, has each of its calls. Its words may name a tool."""
    turns = list(conversation.turns)
    names = tools_called(turns[index])
    if not names:
        return True
    marks = [f"{mark}{number}q" for number in range(len(names))]
    turns[index] = with_tools_named(turns[index], marks)
    marked = template.render(turns, conversation.tools)
    return all(name in written for name in names) and all(each in marked for each in marks)


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
