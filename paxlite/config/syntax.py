"""Gin's syntax: from text to statements that know their place, and from values back to text.

Gin's own parser does the parsing. Nothing here looks up a name or runs anything.
"""

import contextlib
import dataclasses
import re
import tokenize
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

from gin import config_parser

from paxlite.errors import InputError

COMMAND_LINE = "command line"
# A block's first line, where the next line is no further in. `close_flat_blocks` takes it up.
_FLAT_HEADER = re.compile(
    r"^([ \t]*+)([\w./]++):[ \t]*+(?:#.*)?$(?=(?:\n[ \t]*+(?:#.*)?$)*+\n(?!\1[ \t]))", re.MULTILINE
)
_FLAT_BLOCK = "__flat_block__"
_WORDS = {"true": True, "false": False, "none": None}

GinValue = Any  # Literals, lists, tuples and dicts, with macros and references among them.


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%name`"""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/name`, or if it is called, `@scope/name()`"""

    scope: str
    name: str
    called: bool

    def __repr__(self) -> str:
        return f"@{self.scope}{'/' if self.scope else ''}{self.name}{'()' if self.called else ''}"


@dataclasses.dataclass(frozen=True)
class Key:
    """`scope/target.name`: what a binding sets. A macro has no target."""

    scope: str
    target: str
    name: str

    def __str__(self) -> str:
        name = f"{self.target}.{self.name}" if self.target else self.name
        return f"{self.scope}/{name}" if self.scope else name

    @property
    def short(self) -> str:
        """As people write it, for messages."""
        return str(dataclasses.replace(self, target=self.target.removeprefix("paxlite.")))


def macro_key(name: str) -> Key:
    return Key("", "", name)


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    key: Key
    value: GinValue
    place: str
    is_default: bool = False  # Whether it is a line of base.gin, as shipped.
    typed: str | None = None  # The value's text, if it is an argument on the command line.

    def __str__(self) -> str:
        return f"{self.key} = {self.value!r}"


@dataclasses.dataclass(frozen=True)
class Import:
    module: str
    name: str  # What the file calls it. Empty if that is the module's full name.
    place: str


@dataclasses.dataclass(frozen=True)
class Include:
    path: str
    place: str


Statement = Binding | Import | Include


class PlacedError(InputError):
    """An error whose message starts with the file and line."""


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Puts `place` before the message of an error that has no place or macro of its own."""
    try:
        yield
    except InputError as error:
        if isinstance(error, PlacedError) or error.macros:
            raise
        raise PlacedError(f"{place}: {error}") from error


def parse(text: str, source: str) -> list[Statement]:
    """The statements of `text`, which comes from the file `source` or from the command line."""

    def place(line: int | None) -> str:
        return source if source == COMMAND_LINE else f"{source}:{line or 1}"

    statements: list[Statement] = []
    with _syntax_errors(text, place):
        for parsed in _Parser(
            _FLAT_HEADER.sub(rf"\1\2.{_FLAT_BLOCK} = 0", text), bare_words=source == COMMAND_LINE
        ):
            where = place(parsed.location.line_num)
            if isinstance(parsed, config_parser.BindingStatement):
                statements.append(Binding(_key(*parsed[:3]), parsed.value, where))
            elif isinstance(parsed, config_parser.ImportStatement):
                is_renamed = parsed.is_from or parsed.alias
                name = parsed.bound_name() if is_renamed else ""
                statements.append(Import(parsed.module, name, where))
            elif isinstance(parsed, config_parser.IncludeStatement):
                statements.append(Include(parsed.filename, where))
    return statements


def parse_argument(text: str) -> list[Statement]:
    """A command-line binding. A shell strips quotes, so a value that is no gin is a string."""
    statements = _parse_argument(text)
    if len(statements) == 1 and isinstance(statements[0], Binding):
        return [dataclasses.replace(statements[0], typed=text.partition("=")[2].strip())]
    return statements


def _parse_argument(text: str) -> list[Statement]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if re.fullmatch(r"""[^\s'"[({@%]+#\S*""", value):  # A path, not a word and a comment.
        return parse(f"{key} = {value!r}", COMMAND_LINE)
    try:
        return parse(text, COMMAND_LINE)
    except InputError:
        if not equals or not value or "\n" in value or re.match(r"""-?[@%'"({]""", value):
            raise
        if value[0] == "[" and value[-1] == "]":
            items = [parse_argument(f"x={item}")[0] for item in value[1:-1].split(",")]
            values = [item.value for item in items if isinstance(item, Binding)]
            return parse(f"{key} = {values!r}", COMMAND_LINE)
        if value[0] == "[" and "]" not in value:
            raise
        return parse(f"{key} = {value!r}", COMMAND_LINE)


def transform(value: GinValue, function: Callable[[Macro | Reference], GinValue]) -> GinValue:
    """`value` with `function` applied to each macro and reference in it."""
    if isinstance(value, list | tuple):
        return type(value)(transform(item, function) for item in value)
    if isinstance(value, dict):
        return {transform(k, function): transform(v, function) for k, v in value.items()}
    return function(value) if isinstance(value, Macro | Reference) else value


def parts_of(binding: Binding) -> list[Macro | Reference]:
    """The macros and references in a binding's value."""
    parts: list[Macro | Reference] = []
    transform(binding.value, parts.append)
    return parts


def parse_key(text: str) -> Key:
    if not re.fullmatch(r"([A-Za-z_]\w*[./])*[A-Za-z_]\w*", text):
        raise InputError(f"{text!r} is not a macro or a parameter. Write NAME or Class.parameter.")
    return _key(*config_parser.parse_binding_key(text))


def close_flat_blocks(
    statements: list[Statement], parameters: Callable[[str], Collection[str]], macros: set[str]
) -> list[Statement]:
    """Gives a block whose indentation was lost in copying its lines back.

    It runs until a line that is no `name = value`, or that sets a macro: a name that is not among
    the block's `parameters`, and is in `macros`, is used as a macro, or is given a reference.
    """
    bindings = (each for each in statements if isinstance(each, Binding))
    macros = macros | {part.name for binding in bindings for part in parts_of(binding)}
    closed: list[Statement] = []
    block: Key | None = None
    known: Collection[str] = ()
    for each in statements:
        if isinstance(each, Binding) and each.key.name == _FLAT_BLOCK:
            with at(each.place):
                block, known = each.key, parameters(each.key.target)
            continue
        if isinstance(each, Binding) and block and not each.key.target:
            is_macro = each.key.name in macros or isinstance(each.value, Reference)
            if each.key.name in known or not is_macro:
                each = Binding(
                    dataclasses.replace(block, name=each.key.name), each.value, each.place
                )
            else:
                block = None
        else:
            block = None
        closed.append(each)
    return closed


def _key(scope: str, selector: str, parameter: str) -> Key:
    if parameter:
        return Key(scope, selector, parameter)
    return macro_key(f"{scope}/{selector}" if scope else selector)


@contextlib.contextmanager
def _syntax_errors(text: str, place: Callable[[int | None], str]) -> Iterator[None]:
    line: int | None
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's own, about odd literals.
            yield
        return
    except SyntaxError as error:
        line, reason = error.lineno, error.msg.partition("  Got")[0]
    except tokenize.TokenError as error:
        line, reason = error.args[1][0], "A bracket or a quote is not closed."
    except RecursionError:
        line, reason = None, "A value is nested too deeply."
    lines = text.strip("\n").split("\n") if place(1) == COMMAND_LINE else text.split("\n")
    line = min(line or 1, len(text.rstrip().split("\n")), len(lines))
    raise PlacedError(f"{place(line)}: cannot read `{lines[line - 1].strip()[:200]}`. {reason}")


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Reference:
        scope, _, name = scoped_name.rpartition("/")
        return Reference(scope, name, evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)


class _Parser(config_parser.ConfigParser):
    """Gin's parser, with `true`, and with a clear word where gin's is obscure or missing."""

    def __init__(self, text: str, bare_words: bool) -> None:
        self.bare_words = bare_words
        super().__init__(text + "\n", _Delegate())

    def _maybe_parse_basic_type(self) -> tuple[bool, GinValue]:
        token = self.current_token
        if token.type == tokenize.NAME:
            if not self.bare_words and token.string.lower() not in _WORDS:
                self._raise_syntax_error(
                    f"Put a string in quotes, or write %{token.string} for a macro, or "
                    f"@{token.string} for a class or function."
                )
            self._advance()
            return True, _WORDS.get(token.string.lower(), token.string)
        location = self._current_location()
        try:
            found, value = super()._maybe_parse_basic_type()
        except SyntaxError:
            self._raise_syntax_error("That is not a number or a string.", location)
        if token.string == "-" and not found:  # Gin would drop the sign of `-%A`.
            self._raise_syntax_error("Only a number can have a minus sign.", location)
        return found, value

    def _maybe_parse_container(self) -> tuple[bool, GinValue]:
        location = self._current_location()
        try:
            return super()._maybe_parse_container()
        except TypeError:
            self._raise_syntax_error("A list or a dict cannot be a dict's key.", location)
            raise

    def _raise_syntax_error(self, msg: str, location: object = None) -> None:
        if msg.startswith("Expected newline"):
            msg = "A line holds one binding of one value. Gin has no arithmetic or arguments."
        elif msg.startswith("Expected indentation"):
            msg = "The lines of a block, after a name and a colon, must be indented."
        elif msg.startswith(("Couldn't parse statement", "Unable to parse", "Unexpected token")):
            msg = "Write `NAME = value` or `Class.parameter = value`."
        super()._raise_syntax_error(msg, location)
