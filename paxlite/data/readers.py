"""Reads a file as documents, by its kind."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from paxlite.data import json_rows, kinds, records, tables, tfds
from paxlite.errors import InputError
from paxlite.storage import text_files


class Example(NamedTuple):
    """A document whose loss is counted on its completion alone."""

    prompt: str
    completion: str


Document = Iterable[str] | Example  # Text in parts, so that a long one is never in memory at once.

# Each is given a file's path, its unpacked bytes, and the field that is wanted.
_READERS: dict[str, Callable[[Path, BinaryIO, str], json_rows.Rows]] = {
    "jsonl": json_rows.lines,
    "json": json_rows.array_or_lines,
    "csv": tables.commas,
    "tsv": tables.tabs,
    "plain_tsv": tables.plain_tabs,
    "parquet": records.parquet,
    "tfrecord": records.tfrecord,
    "array_record": records.array_record,
}
_SAYS_TEXT = (".txt", ".text", ".md", ".rst")
_JSON_LINE = re.compile(r'\{\s*"[^"\n]*"\s*:.*(\}[^\S\n]*\n|\Z)')
_JSON_ARRAY = re.compile(r'\[\s*\{\s*"[^"\n]*"\s*:')


def documents(
    path: Path, stream: BinaryIO, field: str, data_format: kinds.Format | None = None
) -> Iterator[Document]:
    """The documents of the file `path`, which is open as `stream`. `field` holds a row's text."""
    kind = kinds.of(path, data_format)
    if kind.packing:
        stream = _unpacked(path, kind.packing, stream)
    if kind.is_text:
        if not kind.format and kind.suffix not in _SAYS_TEXT:
            _check_is_not_rows(path, stream, field)
        yield text_files.parts(stream, str(path))
        return
    count = 0
    for place, row in _READERS[str(kind.format)](path, stream, field):
        count += 1
        if isinstance(row, dict) and field not in row and row.keys() >= set(Example._fields):
            yield Example(*(_text(row, part, place) for part in Example._fields))
        else:
            yield (_text(row, field, place),)
    if (listed := tfds.listed_records(path)) not in (None, count):
        raise InputError(
            f"{path} has {count:,} records, but the {tfds.INFO} beside it says {listed:,}. "
            "Fetch both again."
        )


def _unpacked(path: Path, packing: str, stream: Any) -> Any:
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


def _check_is_not_rows(path: Path, stream: BinaryIO, field: str) -> None:
    """Rows that are taken for text would be learnt with their braces and quotes."""
    start = text_files.start(stream, str(path))
    first_line = start.partition("\n")[0]
    if _JSON_LINE.match(start):
        looks_like, data_format = "JSON Lines", "jsonl"
    elif _JSON_ARRAY.match(start):
        looks_like, data_format = "a JSON array", "json"
    elif tables.is_header(first_line, field):
        looks_like, data_format = "a table", "tsv" if "\t" in first_line else "csv"
    else:
        return
    raise InputError(
        f"{path} looks like {looks_like}, but its name does not say what it is. Set DATA_FORMAT = "
        f"{data_format!r} to read it as rows, or 'text' to read it as one document."
    )


def _text(row: Any, field: str, place: str) -> str:
    if not isinstance(row, dict) or field not in row:
        has = f"the fields {list(row)}" if isinstance(row, dict) else "no object"
        raise InputError(
            f"{place}: this row has {has}, and no {field!r}. Set TEXT_FIELD to the field that "
            "holds the text, or give the row a 'prompt' and a 'completion'."
        )
    text = row[field]
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        shown = json.dumps(text, default=str)[:40]
        raise InputError(f"{place}: {field!r} is {shown}, not a string. Mend or remove the row.")
    if not text.isascii() and (bad := text_files.SURROGATE.search(text)):
        raise InputError(
            f"{place}: {field!r} has a byte that is not UTF-8, or half of a surrogate pair, at "
            f"character {bad.start() + 1}. Mend or remove the row."
        )
    return text
