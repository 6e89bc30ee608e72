"""Renders turns as text, by a chat template, with the names that `transformers` gives one.

A template comes with a model, from anyone. So it runs in Jinja's sandbox, with no loader, and is
given only plain values.
"""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from paxlite.data.chat.conversation import ASSISTANT, USER, Turn, text_of
from paxlite.errors import InputError, gist
from paxlite.storage.json_values import Json


class TemplateError(Exception):
    """A template cannot render some turns. The message goes on from the template's name."""


class Template:
    def __init__(self, source: str, name: str, special_tokens: Mapping[str, str]) -> None:
        """`name` is what a message calls it."""
        self.source, self.name = source, name
        try:
            self._compiled = _environment().from_string(source, dict(special_tokens))
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f" in line {error.lineno}" if isinstance(error, jinja2.TemplateError) else ""
            raise InputError(
                f"{name} is not Jinja{line}: {gist(error).rstrip('.')}. Set CHAT_TEMPLATE to a "
                "file that is, or to 'chatml'.",
                "CHAT_TEMPLATE",
            ) from error

    def render(
        self, turns: Sequence[Turn], tools: list[Json] | None = None, prompts: bool = False
    ) -> str:
        """With `prompts`, the text goes on to where the assistant starts its next turn."""
        if not self._takes_parts:
            turns = [turn | {"content": text_of(turn)} for turn in turns]
        return self._render(turns, tools, prompts)

    def _render(self, turns: Sequence[Turn], tools: list[Json] | None, prompts: bool) -> str:
        try:
            return self._compiled.render(
                messages=turns, tools=tools, documents=None, add_generation_prompt=prompts
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateError(f"fails on it: {gist(error).rstrip('.')}") from error

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether it knows content that is a list. Many would print the list, or leave it out."""

        def rendered(content: object) -> str:
            turns = [{"role": role, "content": content} for role in (USER, ASSISTANT)]
            return self._render(turns, None, prompts=False)

        try:
            return rendered([{"type": "text", "text": "a"}]) == rendered("a")
        except TemplateError:
            return False


class _GenerationMarks(ext.Extension):
    """`{% generation %}` changes nothing here: turns are found in the same way without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, source: parser.Parser) -> nodes.Node:
        line = next(source.stream).lineno
        body = source.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, ext.loopcontrols]
    )
    environment.filters["tojson"] = _as_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return environment


def _as_json(
    value: Json,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter is for web pages, and would escape `<` and `&`."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
