"""CSV, TSV and JSON arrays, as people save them."""

import bz2
import csv
import json
import lzma

import pytest

from paxlite.data import readers
from paxlite.errors import InputError
from paxlite.storage import text_files

TEXTS = ['naïve, "café"\n\n\t; |😀', " second ", "x" * 200_000]


def read(path, content=None, data_format=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    with path.open("rb") as stream:
        return ["".join(each) for each in readers.documents(path, stream, "text", data_format)]


@pytest.mark.parametrize("name", ["a.csv", "A.TSV"])
@pytest.mark.parametrize("separator", ",\t;|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_is_read_with_any_usual_separator(tmp_path, name, separator, encoding):
    with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "text"], *enumerate(TEXTS)])
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        'text\n"a, b"\n\nc',
        'id, text\n1, "a, b"\n2, c\n',
        "sep=;\nId;Text\n1;a, b\n;\n2;c\n",
        'Our corpus,,\n,,\nid,text,\n1,"a, b",\n2,c\n',
        'id,text\n1,"a, b"\n\ufeffid,text\n2,c,,\n',
        'id,text\n1,"a, b"\nID,Text\n2,c\n',
        'prompt,completion\n"a,"," b"\nc,\n',
    ],
)
def test_titles_blank_rows_and_spaces_change_nothing(tmp_path, content):
    assert read(tmp_path / "a.csv", content) == ["a, b", "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,body\n1,text\n", r"a\.csv: .*\['id', 'body'\], and no 'text'.*TEXT_FIELD"),
        ("id:text\n1:a\n", "as the separator"),
        ("first\ntext\nlast\n", "has a header"),
        ("text\nfine\na, b\n", "a.csv:3: this row has 2 fields, but the header names 1"),
        ('text,id\n"a\nb",1\nc\n', "a.csv:4: this row has 1 fields"),
        ('id,text\n1,"a\nb', "a.csv:2: this row is cut short"),
        ("id,text,\n1,hello, world\n", "has 3 fields, but the header names 2"),
        ("text,text\na,b\n", "two columns are named 'text'"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", content)


def test_a_tsv_that_never_quotes_must_say_so(tmp_path):
    with pytest.raises(InputError, match=r"a\.tsv:2: .*DATA_FORMAT = 'plain_tsv'"):
        read(tmp_path / "a.tsv", 'id\ttext\n1\t"No," he said.\n')
    assert read(tmp_path / "a.tsv", data_format="plain_tsv") == ['"No," he said.']


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["a.json", "a.json.xz", "a.json.bz2"])
def test_a_json_array_gives_its_rows(tmp_path, indent, name):
    texts = [*TEXTS, "]" * 700_000, *map(str, range(30_000))]
    content = json.dumps([{"text": text, "n": 1.5} for text in texts], indent=indent)
    pack = {"json": bytes, "xz": lzma.compress, "bz2": bz2.compress}[name.rpartition(".")[2]]
    assert read(tmp_path / name, pack(f"\n {content}\n".encode("utf-8-sig"))) == texts
    assert read(tmp_path / name, pack(b"[]")) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"},\n{"text": "b"}', ":2: the array is cut short"),
        ('[{"text": "a"},\n{"text": "b', ":2: the row here is not JSON"),
        ('[{"text": "a"}\n{"text": "b"}]', "a comma is missing after row 1"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "more after the array"),
        ('[{"text": "a"},\n\n"b"]', ":3: row 2: this row has no object"),
        ('[{"text": "' + "a" * 600_000, "or has over 1,000 characters"),
    ],
    ids=range(6),
)
def test_a_bad_array_is_named_with_its_line(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.json", content)


@pytest.mark.parametrize(("name", "pack"), [("a.txt.xz", lzma), ("a.txt.bz2", bz2)])
def test_a_packing_may_have_several_parts_but_not_be_cut(tmp_path, name, pack):
    packed = pack.compress(b"one ") + pack.compress(b"two")
    assert read(tmp_path / name, packed) == ["one two"]
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path / name, packed[:-5])


@pytest.mark.parametrize(
    ("content", "data_format"),
    [('{"text": "a"}\n{"text": "b"}', "jsonl"), ('[{"text": "a"}, {"text": "b"}]', "json")]
    + [(f"id{mark}text\n1{mark}a\n2{mark}b", kind) for mark, kind in ((",", "csv"), ("\t", "tsv"))],
)
@pytest.mark.parametrize("name", ["part-00000", "a.dat", "shard.xz"])
def test_rows_under_a_name_that_does_not_say_need_the_macro(tmp_path, name, content, data_format):
    stored = lzma.compress(content.encode()) if name.endswith("xz") else content
    with pytest.raises(InputError, match=f"{name} looks like .*DATA_FORMAT = '{data_format}'"):
        read(tmp_path / name, stored)
    assert read(tmp_path / name, data_format=data_format) == ["a", "b"]
    assert read(tmp_path / name, data_format="text") == [content]
    assert read(tmp_path / "a.txt", content) == [content]
    assert read(tmp_path / "a.txt", data_format=data_format) == ["a", "b"]


@pytest.mark.parametrize(
    "content", ["Unnamed: 0\tText\n", "prompt,completion\n", "text\na", '{\n "text": "a"\n}']
)
def test_any_header_that_would_be_read_is_noticed(tmp_path, content):
    with pytest.raises(InputError, match="looks like rows"):
        read(tmp_path / "part-0", content)


@pytest.mark.parametrize("name", ["a.txt", "a.py", "README.md"])
def test_text_that_is_named_so_can_stand_beside_rows_that_need_the_macro(tmp_path, name):
    assert read(tmp_path / name, "import os\n", "jsonl") == ["import os\n"]


def test_a_comma_and_a_space_in_a_columns_name_cost_no_text_its_indent(tmp_path):
    assert read(tmp_path / "a.csv", 'id,"Name, full",text\n1,a,    code\n') == ["    code"]


@pytest.mark.parametrize("name", ["a.jl", "a.jsonlines"])
def test_a_suffix_decides_unless_all_is_to_be_text(tmp_path, name):
    assert read(tmp_path / name, '{"text": "a"}', data_format="csv") == ["a"]
    assert read(tmp_path / name, data_format="text") == ['{"text": "a"}']


@pytest.mark.parametrize("content", ["{braces} open it\n", "[1] A note\n", "some, text, here\n"])
def test_prose_needs_no_suffix(tmp_path, content):
    assert read(tmp_path / "wiki_00", content) == [content]


def test_16_bit_numbers_are_not_taken_for_utf_16(tmp_path):
    with pytest.raises(InputError, match="zero byte"):
        read(tmp_path / "tokens.dat", b"H\0i\0\x11\x4e")
