"""Reads a file as documents, by its kind."""

import bz2
import functools
import gzip
import io
import logging
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from paxlite.data import fields, json_rows, kinds, records, tables, tfds
from paxlite.data.chat import conversation
from paxlite.data.chat.conversation import Conversation
from paxlite.errors import InputError
from paxlite.storage import text_files
from paxlite.storage.json_values import Json
from paxlite.storage.text_files import Stream

logger = logging.getLogger(__name__)


class Example(NamedTuple):
    """A document whose loss is counted on its completion alone."""

    prompt: str
    completion: str


# Text comes in parts, so that a long one is never in memory at once.
Document = Iterable[str] | Example | Conversation

# Each is given a file's path, its unpacked bytes, and `TEXT_FIELD`.
_READERS: dict[str, Callable[[Path, BinaryIO, str | None], json_rows.Rows]] = {
    "jsonl": json_rows.lines,
    "json": json_rows.array_or_lines,
    "csv": tables.commas,
    "tsv": tables.tabs,
    "plain_tsv": tables.plain_tabs,
    "parquet": records.parquet,
    "tfrecord": records.tfrecord,
    "array_record": records.array_record,
}
_MAY_BE_TEXT = (".txt", ".text")  # But people keep rows in them too.
_JSON_LINE = re.compile(r'\{\s*"[^"\n]*"\s*:.*(\}[^\S\n]*\n|\Z)')
_TURNS = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")
_JSON_ARRAY = re.compile(r'\[\s*\{\s*"[^"\n]*"\s*:')
# A file's rows mostly have the same names.
_shapes_among = functools.lru_cache(fields.shapes_among)


def documents(
    path: Path, stream: BinaryIO, field: str | None, data_format: kinds.Format | None = None
) -> Iterator[Document]:
    """The documents of the file `path`, which is open as `stream`. `field` holds a row's text."""
    kind = kinds.of(path, data_format)
    if kind.packing:
        stream = _unpacked(path, kind.packing, stream)
    is_text = kind.is_text
    if kind.suffix in _MAY_BE_TEXT:
        is_text = is_text or not _apparent_format(path, stream, field)
    elif not kind.format and (apparent := _apparent_format(path, stream, field)):
        raise InputError(
            f"{path} looks like rows, but its name does not say what it is. Set DATA_FORMAT = "
            f"{apparent!r} to read it as rows, or 'text' to read it as one document."
        )
    if is_text:
        yield text_files.parts(stream, str(path))
        return
    count, has_warned = 0, False
    for place, row in _READERS[str(kind.format)](path, stream, field):
        count += 1
        shapes = _shapes_of(row, field, place)
        document = _document(row, shapes[0], place, is_text_field=shapes[0] == (field,))
        if not has_warned and not isinstance(document, Conversation):
            has_warned = _warn_of_conversations(path, row, shapes)
        yield document
    if (listed := tfds.listed_records(path)) not in (None, count):
        raise InputError(
            f"{path} has {count:,} records, but the {tfds.INFO} beside it says {listed:,}. "
            "Fetch both again."
        )


def _unpacked(path: Path, packing: str, stream: Stream) -> Stream:
    if not stream.peek(1):  # Python's `gzip` would take it.
        raise InputError(f"{path} has no bytes, so it is cut short. Fetch it again.")
    if packing == ".gz":
        return gzip.GzipFile(fileobj=stream)
    if packing == ".xz":
        return lzma.LZMAFile(stream)
    if packing == ".bz2":
        return bz2.BZ2File(stream)
    from backports import zstd  # Unlike `zstandard`, it notices an archive that is cut short.

    any_window: Any = {zstd.DecompressionParameter.window_log_max: 31}  # For `zstd --long`.
    return io.BufferedReader(zstd.ZstdFile(stream, options=any_window))


def _apparent_format(path: Path, stream: BinaryIO, field: str | None) -> kinds.Format | None:
    """Rows that are taken for text would be learnt with their braces and quotes."""
    start = text_files.start(stream, str(path))
    first_line = start.partition("\n")[0]
    is_indented = first_line == "{" and f'"{field}":' in start  # As `jq` prints rows.
    if _JSON_LINE.match(start) or is_indented:
        return "jsonl"
    if _JSON_ARRAY.match(start):
        return "json"
    if tables.is_header(first_line, field):
        return "tsv" if "\t" in first_line else "csv"
    return None


def _shapes_of(row: Json, field: str | None, place: str) -> list[fields.Shape]:
    if isinstance(row, list) and row and all(isinstance(turn, dict) for turn in row):
        raise InputError(
            f'{place}: this row is a list. If it holds turns, write it as {{"messages": [...]}}.'
        )
    shapes = _shapes_among(tuple(row) if isinstance(row, dict) else (), field)
    if not shapes:
        has = f"the fields {list(row)}" if isinstance(row, dict) else "no object"
        raise InputError(f"{place}: this row has {has}, {fields.lacks(field)}")
    if len(shapes) == 1:
        return shapes
    # A table whose rows are of several kinds gives each row every field.
    return [shape for shape in shapes if all(row[name] is not None for name in shape)] or shapes


def _document(row: Json, shape: fields.Shape, place: str, is_text_field: bool) -> Document:
    if shape == fields.EXAMPLE:
        if isinstance(row["prompt"], list):
            raise InputError(
                f"{place}: 'prompt' is a list, not a string. If it holds turns, join them and the "
                "completion's as 'messages'."
            )
        return Example(*(fields.text(row[name], repr(name), place) for name in shape))
    value = row[shape[0]]
    has_turns = isinstance(value, list) and any(isinstance(turn, dict) for turn in value)
    if is_text_field and not has_turns:
        return (fields.text(value, repr(shape[0]), place),)
    return conversation.read(row, shape, place)


def _warn_of_conversations(path: Path, row: Json, shapes: list[fields.Shape]) -> bool:
    """Returns whether the row has a conversation that is not read as one."""
    text = row[shapes[0][0]]
    if isinstance(text, str) and _TURNS.match(text):
        logger.warning(
            "In %s, %r is read as text, though it looks like turns. To read it as a conversation, "
            "name it 'messages', and set TEXT_FIELD = None.",
            path,
            shapes[0][0],
        )
        return True
    if any(shape in fields.CONVERSATIONS for shape in shapes[1:]):
        names = " and ".join(map(repr, shapes[0]))
        way_out = "remove them" if shapes[0] == fields.EXAMPLE else "set TEXT_FIELD = None"
        logger.warning(
            "The rows of %s are read by their %s. To read their conversations, %s.",
            path,
            names,
            way_out,
        )
        return True
    return False
