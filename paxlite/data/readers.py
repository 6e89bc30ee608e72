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
_MAY_BE_TEXT = (".txt", ".text")  # But people keep rows in them too.
_JSON_LINE = re.compile(r'\{\s*"[^"\n]*"\s*:.*(\}[^\S\n]*\n|\Z)')
_JSON_ARRAY = re.compile(r'\[\s*\{\s*"[^"\n]*"\s*:')


def documents(
    path: Path, stream: BinaryIO, field: str, data_format: kinds.Format | None = None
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


def _apparent_format(path: Path, stream: BinaryIO, field: str) -> kinds.Format | None:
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
        advice = "Mend or remove the row."
        if isinstance(text, dict) and "0" in text:
            advice = "If pandas wrote this, give to_json orient='records'."
        raise InputError(f"{place}: {field!r} is {shown}, not a string. {advice}")
    if not text.isascii() and (bad := text_files.SURROGATE.search(text)):
        raise InputError(
            f"{place}: {field!r} has a byte that is not UTF-8, or half of a surrogate pair, at "
            f"character {bad.start() + 1}. Mend or remove the row."
        )
    return text
