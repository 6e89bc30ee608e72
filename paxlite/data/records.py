"""The binary formats that hold rows: Parquet, TFRecord and ArrayRecord.

Each reader imports its library only when it is used.
"""

import itertools
import struct
from pathlib import Path

from paxlite.data import fields, tfds
from paxlite.data.json_rows import Rows
from paxlite.errors import InputError, blamed_on_file
from paxlite.storage.json_values import Json, JsonObject
from paxlite.storage.text_files import Stream


def parquet(path: Path, stream: Stream, field: str | None) -> Rows:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError as error:
        raise InputError(
            f'{path}: Parquet needs pyarrow. In paxlite\'s folder, run pip install ".[parquet]".'
        ) from error
    with blamed_on_file(path):
        file = ParquetFile(stream, buffer_size=1 << 20, page_checksum_verification=True)
    columns = file.schema_arrow.names
    holds_examples = columns == ["data"] and tfds.shard(path)  # Each as TFRecord would hold it.
    wanted = columns if holds_examples else fields.wanted(columns, field)
    if not wanted:
        yield f"{path}: row 1", dict.fromkeys(columns)
    number = 0
    with blamed_on_file(path):
        for batch in file.iter_batches(256, columns=wanted, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                row = {name: _without_nulls(value) for name, value in row.items()}
                yield f"{path}: row {number}", _example(row["data"]) if holds_examples else row
        if number != file.metadata.num_rows:
            raise EOFError(f"it gives {number} of its {file.metadata.num_rows} rows")


def _without_nulls(value: Json) -> Json:
    """Parquet gives each object every key that any in its place has, as among tools' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def tfrecord(path: Path, stream: Stream, field: str | None) -> Rows:
    """A record is its length and its bytes, each followed by a checksum."""
    from google_crc32c import value as crc32c

    def checked(size: int) -> bytes:
        data, tail = stream.read(size), stream.read(4)
        if len(tail) < 4:
            raise EOFError("it ends in the middle of a record")
        crc, (stored,) = crc32c(data), struct.unpack("<I", tail)
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != stored:
            raise ValueError("a checksum does not match")
        return data

    for number in itertools.count(1):
        with blamed_on_file(place := f"{path}: record {number}"):
            if not stream.peek(1):
                return
            row = _example(checked(*struct.unpack("<Q", checked(8))))
        yield place, row


def array_record(path: Path, stream: Stream, field: str | None) -> Rows:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path))
    with blamed_on_file(path):
        if not reader.ok():
            reader.close()  # This raises the reason.
    for number in range(1, reader.num_records() + 1):
        with blamed_on_file(place := f"{path}: record {number}"):
            row = _example(reader.read())
        yield place, row


def _example(record: bytes) -> JsonObject:
    """The features of a `tf.train.Example`. One that is not a single string is None.

    TFDS writes a list of objects as a feature for each key, such as `messages/role`.
    """
    from google.protobuf import empty_pb2, unknown_fields

    def children(messages: list[bytes], number: int) -> list[bytes]:
        parsed = map(empty_pb2.Empty.FromString, messages)
        found = (field for each in parsed for field in unknown_fields.UnknownFieldSet(each))
        return [field.data for field in found if field.field_number == number]

    row: JsonObject = {}
    lists: dict[str, dict[str, list[bytes]]] = {}
    for entry in children(children([record], 1), 1):  # Example.features, then Features.feature.
        (name,) = children([entry], 1)
        strings = children(children(children([entry], 2), 1), 1)  # Feature.bytes_list.value.
        row[name.decode()] = strings[0] if len(strings) == 1 else None
        owner, _, key = name.decode().partition("/")
        if key and strings:
            lists.setdefault(owner, {})[key] = strings
    return lists | row
