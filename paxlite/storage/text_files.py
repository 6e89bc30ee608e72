"""Reads text as people really save it. Data and gin files both come through here.

The result is the same whatever the byte-order mark and the line ends.
"""

import contextlib
import io
import json
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any

from paxlite.errors import InputError, blamed_on_file

Stream = Any  # A binary one that can `peek`: a file's own, or one that unpacks it.

MAX_LINE_CHARACTERS = 1 << 26
SURROGATE = re.compile("[\ud800-\udfff]")


def parts(stream: Stream, name: str) -> Generator[str, None, None]:
    """The text of a buffered binary stream, a part at a time."""
    for _, text in _read(stream, name, lambda text: text.read(1 << 18)):
        yield text


def start(stream: Stream, name: str) -> str:
    """Some of the text from its first character that is no space. The stream is then rewound."""
    with contextlib.closing(parts(stream, name)) as remaining:
        text = next(filter(None, map(str.lstrip, remaining)), "")
    stream.seek(0)
    return text


def lines(stream: Stream, name: str) -> Iterator[tuple[int, str]]:
    """The lines of a buffered binary stream, with their numbers."""
    for number, line in _read(stream, name, lambda text: text.readline(MAX_LINE_CHARACTERS + 1)):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name}:{number}: this line has over {MAX_LINE_CHARACTERS:,} characters. "
                "Put each document on a line of its own, or a long one in a text file."
            )
        yield number, line


def _read(
    stream: Stream, name: str, take: Callable[[io.TextIOWrapper], str]
) -> Iterator[tuple[int, str]]:
    """What `take` gives until the end, each with the number of the line that it starts on."""
    with blamed_on_file(name):
        encoding = json.detect_encoding(stream.peek(4)[:4])
    # Without a mark it goes by the zero bytes, which a file of 16-bit tokens has too.
    encoding = encoding if encoding in ("utf-16", "utf-32") else "utf-8-sig"
    # Bad bytes come through as surrogates, so that they are found on their own line.
    errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
    decoded, number = io.TextIOWrapper(stream, encoding, errors), 1
    try:
        while True:
            with blamed_on_file(f"{name}:{number}"):
                if not (text := take(decoded)):
                    break
            _check_is_text(text, name, number, encoding.removesuffix("-sig").upper())
            yield number, text
            number += text.count("\n")
    finally:
        if not decoded.closed:
            decoded.detach()  # Or it would close a stream that is not ours.


def _check_is_text(text: str, name: str, first_line: int, encoding: str) -> None:
    def place(offset: int) -> str:
        return f"{name}:{first_line + text.count(chr(10), 0, offset)}"

    if (zero := text.find("\0")) >= 0:
        raise InputError(
            f"{place(zero)}: there is a zero byte, so this is a binary file, or UTF-16 without "
            "its byte-order mark. Convert it to UTF-8, give it the suffix of its format or "
            "packing, or leave it out."
        )
    if not text.isascii() and (bad := SURROGATE.search(text)):
        column = bad.start() - text.rfind("\n", 0, bad.start())
        raise InputError(
            f"{place(bad.start())}: the byte 0x{ord(bad[0]) & 0xFF:02x} in column {column} is not "
            f"{encoding}. Convert the file to UTF-8, or leave it out."
        )
