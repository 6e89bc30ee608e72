"""JSON Lines, and a JSON array of rows. Neither is ever in memory at once."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from paxlite.errors import InputError
from paxlite.storage import text_files

Rows = Iterator[tuple[str, object]]  # Each with its place.

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def lines(path: Path, stream: BinaryIO, field: str | None) -> Rows:
    for number, line in text_files.lines(stream, str(path)):
        # Files that were joined with `cat` have a byte-order mark at each joint.
        if line := line.removeprefix("\ufeff").strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                detail = str(error).replace("line 1 ", "").partition(" (char")[0]
                raise InputError(
                    f"{path}:{number}: this line is not JSON: {detail}. Each line must be an "
                    'object such as {"text": "..."}, or a .json file one array of them.'
                ) from error
            yield f"{path}:{number}", row


def array_or_lines(path: Path, stream: BinaryIO, field: str | None) -> Rows:
    """People name both `.json`. No row is an array, so the first character tells them apart."""
    if text_files.start(stream, str(path)).startswith("["):
        return _array(_Cursor(path, stream))
    return lines(path, stream, field)


class _Cursor:
    """Moves through a text, of which it holds only what the next value needs."""

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path, self._parts = path, text_files.parts(stream, str(path))
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}:{self._line}"

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while True:
            spaces = _SPACE.match(self._text, self._at)
            self._move_to(spaces.end() if spaces else self._at)
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        """Whether it came next."""
        if is_next := self.peek() == character:
            self._move_to(self._at + 1)
        return is_next

    def value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                # It may only be cut off where the text that is held ends.
                if len(self._text) - self._at > text_files.MAX_LINE_CHARACTERS:
                    raise self.error(
                        f"the row here is not JSON ({_reason(error)}), or has over "
                        f"{text_files.MAX_LINE_CHARACTERS:,} characters"
                    ) from error
                if not self._read_on():
                    raise self.error(f"the row here is not JSON: {_reason(error)}") from error
            else:
                self._move_to(end)
                return value

    def error(self, what: str) -> InputError:
        return InputError(
            f"{self.place}: {what}. The file must be one whole array, of objects such as "
            '{"text": "..."}.'
        )

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_on(self) -> bool:
        """Doubles what is held at least, so that a long value is parsed only a few times."""
        held = [self._text[self._at :]]
        for part in self._parts:
            held.append(part)
            if sum(map(len, held)) > 2 * len(held[0]):
                break
        self._text, self._at = "".join(held), 0
        return len(held) > 1


def _array(cursor: _Cursor) -> Rows:
    cursor.skip("[")
    number = 0
    while not cursor.skip("]"):
        if not cursor.peek():
            raise cursor.error("the array is cut short")
        number += 1
        yield f"{cursor.place}: row {number}", cursor.value()
        if not cursor.skip(",") and cursor.peek() not in ("]", ""):
            raise cursor.error(f"a comma is missing after row {number}")
    if cursor.peek():
        raise cursor.error("there is more after the array")


def _reason(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else str(error)
