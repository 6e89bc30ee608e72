"""CSV and TSV. The header is the row that names the text's column, and it shows the separator."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from paxlite.data import fields
from paxlite.data.json_rows import Rows
from paxlite.errors import InputError
from paxlite.storage import text_files

_SEPARATORS = (",", "\t", ";", "|")
_MAX_LINES_ABOVE = 20


class _Dialect(NamedTuple):
    separator: str
    is_quoted: bool
    is_spaced: bool = False  # A space follows each separator.

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )

    def cells(self, line: str) -> list[str]:
        """Those of a header, or none if the line is no row of this dialect."""
        try:
            return [cell.strip() for cell in next(self.reader([line]), [])]
        except csv.Error:
            return []


def commas(path: Path, stream: BinaryIO, field: str | None) -> Rows:
    return _rows(path, stream, field, _Dialect(",", is_quoted=True))


def tabs(path: Path, stream: BinaryIO, field: str | None) -> Rows:
    return _rows(path, stream, field, _Dialect("\t", is_quoted=True))


def plain_tabs(path: Path, stream: BinaryIO, field: str | None) -> Rows:
    """A quotation mark is a character like any other."""
    return _rows(path, stream, field, _Dialect("\t", is_quoted=False))


def is_header(line: str, field: str | None) -> bool:
    """Whether a line is such a header. One with a space after each comma may as well be prose."""
    dialects = (_dialect_of(line, separator, is_quoted=True) for separator in _SEPARATORS)
    headers = (each.cells(line) for each in dialects if not each.is_spaced)
    # So may the one word "messages".
    return any(_columns(h, field) for h in headers if h[1:] or line.strip() != "messages")


def _dialect_of(header: str, separator: str, is_quoted: bool) -> _Dialect:
    is_spaced = 0 < header.count(separator) == header.count(f"{separator} ")
    return _Dialect(separator, is_quoted, is_spaced)


def _rows(path: Path, stream: BinaryIO, field: str | None, usual: _Dialect) -> Rows:
    csv.field_size_limit(text_files.MAX_LINE_CHARACTERS)
    last_line = 0

    def lines() -> Iterator[str]:
        nonlocal last_line
        for last_line, line in text_files.lines(stream, str(path)):  # noqa: B007
            yield line.removeprefix("\ufeff")  # Where files were joined with `cat`.

    remaining = lines()
    if not (found := _header(path, remaining, field, usual)):
        return
    dialect, header = found
    columns = _columns(header, field)
    taken = fields.shapes_among(columns, field)[0]
    used = columns if taken in fields.CONVERSATIONS else taken
    if repeated := [name for name in used if header.count(header[columns[name]]) > 1]:
        raise InputError(f"{path}:{last_line}: two columns are named {repeated[0]!r}. Rename one.")

    place, names = f"{path}:{last_line + 1}", [name.lower() for name in header]
    try:
        for cells in dialect.reader(remaining):
            bare = [cell.strip().lower() for cell in cells]
            if any(bare) and bare != names:
                _check_width(cells, header, place, dialect)
                yield place, {name: cells[at] for name, at in columns.items()}
            place = f"{path}:{last_line + 1}"
    except csv.Error as error:
        raise InputError(
            f"{place}: this row is cut short, or its quotation marks do not pair up ({error}). "
            f"{_advice(dialect)}"
        ) from error


def _header(
    path: Path, lines: Iterator[str], field: str | None, usual: _Dialect
) -> tuple[_Dialect, list[str]] | None:
    """Reads up to the header, or to the end of a file that is blank. A title may come before it."""
    separators = dict.fromkeys([usual.separator, *_SEPARATORS])
    above: list[str] = []
    for line in itertools.islice(filter(str.strip, lines), _MAX_LINES_ABOVE):
        for separator in separators:
            dialect = _dialect_of(line, separator, usual.is_quoted)
            header = dialect.cells(line)
            titles = [[cell for cell in dialect.cells(each) if cell] for each in above]
            # In a single column, a title cannot be told from a row.
            may_follow = all(len(title) < min(2, len(header)) for title in titles)
            if may_follow and _columns(header, field):
                return dialect, header
        above.append(line)
    if not above:
        return None
    raise InputError(
        f"{path}: its first row has the fields {usual.cells(above[0][:300])}, "
        f"{fields.lacks(field)} See that the file has a header, with commas, tabs, semicolons or "
        "bars as the separator. To read it as one document, set DATA_FORMAT = 'text'."
    )


def _columns(header: list[str], field: str | None) -> dict[str, int]:
    """Where the wanted fields are. Spreadsheets' users often capitalise them."""
    lowercase = [name.lower() for name in header]
    places = {}
    for name in itertools.chain(*fields.shapes(field), fields.BESIDE_A_CONVERSATION):
        if name in header:
            places[name] = header.index(name)
        # Alone on its line, "Messages" is more likely a title.
        elif lowercase.count(name.lower()) == 1 and (name == field or any(header[1:])):
            places[name] = lowercase.index(name.lower())
    return {name: places[name] for name in fields.wanted(places, field)}


def _check_width(cells: list[str], header: list[str], place: str, dialect: _Dialect) -> None:
    named = max(at + 1 for at, name in enumerate(header) if name)
    # Spreadsheets pad a table with empty columns.
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise InputError(
            f"{place}: this row has {len(cells)} fields, but the header names {named}, "
            f"separated by {dialect.separator!r}. Name every column, R's row names too. "
            f"{_advice(dialect)}"
        )


def _advice(dialect: _Dialect) -> str:
    if not dialect.is_quoted:
        return fields.MEND
    quoting = 'Put text that has a separator, a line end or a " in quotes, and write each " twice.'
    plain = " If the file never quotes its fields, set DATA_FORMAT = 'plain_tsv'."
    return quoting + plain if dialect.separator == "\t" else quoting
