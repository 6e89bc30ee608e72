"""Conversations: how rows are read, what is counted in them, and how they lie in a batch."""

import csv
import itertools
import json
import logging
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from pyarrow import parquet
from tensorboard.summary.writer.record_writer import RecordWriter

from paxlite.data import fields
from paxlite.data.chat import conversation
from paxlite.data.dataset import Data, Dataset
from paxlite.errors import InputError
from tests.data import conversations
from tests.data.conversations import ECHOES, ENDS, TEMPLATES, WITH_TOOLS, said, write
from tests.data.test_readers import example
from tests.data.tokenizer_samples import folder, pieces

HELLO = {"messages": said(user="Hi", assistant="Hello")}
NAMES_IT = {"messages": [said(assistant="I will add")[0] | {"tool_calls": [conversations.CALL]}]}
CALLS_TWICE = {"messages": [{"role": "assistant", "tool_calls": [conversations.CALL] * 2}]}
CALLS_END_OTHERWISE = (
    "{% for m in messages %}"
    "{{ m.tool_calls | tojson ~ '<s>' if m.tool_calls else m.content ~ '</s>' }}{% endfor %}"
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chat_of(template):
    return Data(vocab_path=conversations.tokenizer_with("tokenizer", template)).tokenizer()


def encoded(chat, row):
    return chat.encode(conversation.read(row, fields.shapes_among(row, None)[0], "here"))


def counted(chat, row):
    """The text of each run of counted tokens."""
    runs = itertools.groupby(zip(*encoded(chat, row), strict=True), key=lambda pair: pair[1])
    return [chat.tokenizer.spelt([t for t, _ in run]) for is_counted, run in runs if is_counted]


def rows_of(file, length=64, **settings):
    data = Data(eval_files=str(file), cache_dir="cache", **{"chat_template": "chatml"} | settings)
    rows = Dataset(data, length, 500).evaluation()
    return rows.batch(0, rows.count)


def targets(batch):
    return bytes(batch.targets[batch.counted].tolist()).replace(b"\xff", b"$").decode()


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_assistant_turn_and_its_end_count_even_where_turns_repeat_one_another(name):
    answers = [turn["content"] for turn in ECHOES["messages"] if turn["role"] == "assistant"]
    assert counted(chat_of(TEMPLATES[name]), ECHOES) == [a + ENDS[name] for a in answers]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama3", '{"name": "add", "parameters": {"a": "<1>", "b": "é"}}'),
        (
            "qwen3",
            '<tool_call>\n{"name": "add", "arguments": {"a": "<1>", "b": "é"}}\n</tool_call>',
        ),
        ("mistral", '[TOOL_CALLS] {"name": "add", "arguments": {"a": "<1>", "b": "é"}}'),
    ],
)
def test_a_tool_call_counts_and_its_result_does_not(name, call):
    chat, expected = (
        chat_of(TEMPLATES[name]),
        [text + ENDS[name] for text in (call, "3", call, "4")],
    )
    assert counted(chat, WITH_TOOLS) == expected
    assert counted(chat, WITH_TOOLS | {"messages": WITH_TOOLS["messages"][:2]}) == expected[:1]

    called = json.dumps(conversations.CALL["function"])
    turns = [("human", "Add them"), ("function_call", called), ("observation", "3"), ("gpt", "3")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    assert counted(chat, row | {"tools": json.dumps(WITH_TOOLS["tools"])}) == expected[:2]


@pytest.mark.parametrize(
    "last",
    [{"content": "<think>\nHm\n</think>\n\nb"}, {"content": "b", "reasoning_content": "Hm"}],
)
def test_reasoning_counts_where_the_template_keeps_it(last):
    turns = [*said(user="1", assistant="<think>Oh</think>a"), *said(user="2", assistant="")]
    turns[-1] |= last
    expected = ["a<|im_end|>", "<think>\nHm\n</think>\n\nb<|im_end|>"]
    assert counted(chat_of(conversations.QWEN3), {"messages": turns}) == expected


def test_a_token_that_a_turn_shares_with_its_header_counts():
    row = {"messages": said(user="a", assistant="about")}
    assert counted(chat_of(conversations.MISTRAL), row) == [" about</s>"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_content_in_parts_is_the_same_as_in_one(name):
    in_parts = [
        turn | {"content": [{"type": "text", "text": t} for t in (text[:1], text[1:])]}
        for turn in ECHOES["messages"]
        for text in [turn["content"]]
    ]
    chat = chat_of(TEMPLATES[name])
    np.testing.assert_array_equal(encoded(chat, {"messages": in_parts}), encoded(chat, ECHOES))


def test_generation_marks_change_nothing():
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}</s>{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    assert counted(chat_of(template), HELLO) == ["Hello</s>"]


def test_chatml_ends_a_turn_with_its_own_token_or_else_with_the_end_token():
    with_its_own = conversations.tokenizer_with("tokenizer", None)
    alone = folder("pieces", {"a.model": pieces("llama")}) + "/a.model"
    for vocab_path, end in ((with_its_own, "<|im_end|>"), (alone, "</s>"), (None, "<0xFF>")):
        chat = Data(vocab_path=vocab_path, chat_template="chatml").tokenizer()
        assert [text.strip() for text in counted(chat, HELLO)] == [f"Hello{end}"]
        assert chat.tokenizer.spelt([chat.end_of_turn]) == end
        assert '"name": "add"' in counted(chat, WITH_TOOLS)[0]
        tokens = encoded(chat, HELLO).tokens.tolist()
        assert tokens[: len(chat.prompt("Hi"))] == chat.prompt("Hi")


def test_a_template_comes_from_a_file_of_its_own_first_and_may_be_one_for_tools():
    named = [{"name": "default", "template": conversations.GEMMA}]
    named.append({"name": "tool_use", "template": conversations.MISTRAL})
    assert counted(chat_of(named), HELLO) == ["Hello<end_of_turn>"]
    assert counted(chat_of(named), WITH_TOOLS)[1] == "3</s>"
    on_windows = conversations.LLAMA3.replace("\n", "\r\n") + "\r\n"
    Path("tokenizer/chat_template.jinja").write_bytes(on_windows.encode("utf-8-sig"))
    from_the_file = encoded(chat_of(named), HELLO)
    Path("tokenizer/chat_template.jinja").unlink()
    np.testing.assert_array_equal(from_the_file, encoded(chat_of(conversations.LLAMA3), HELLO))


def write_as(path, row):
    """A list goes into a table or a record as text, as JSON or as pandas writes it."""
    cells = {name: v if isinstance(v, str) else json.dumps(v) for name, v in row.items()}
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist([row | {"id": 1}]), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            table = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            table.writerows(
                [["id", *row], [1, *(row if path.suffix == ".csv" else cells).values()]]
            )
    elif "record" in path.suffix:
        is_tfrecord = "tf" in path.suffix
        writer = RecordWriter(path.open("wb")) if is_tfrecord else ArrayRecordWriter(str(path))
        writer.write(example(**cells))
        writer.close()
    else:
        path.write_text(json.dumps([row] if path.suffix == ".json" else row))
    return path


@pytest.mark.parametrize(
    "suffix", ["jsonl", "json", "csv", "tsv", "parquet", "tfrecord", "array_record"]
)
def test_the_three_spellings_give_the_same_row_from_every_format(suffix):
    row = {"messages": said(user="a\n\nb", assistant="c")}
    spellings = (
        row,
        conversations.as_sharegpt(row),
        {"instruction": "a", "input": "b", "output": "c"},
    )
    text = b"<|im_start|>user\na\n\nb\xff\n<|im_start|>assistant\nc\xff"
    for number, spelt in enumerate(spellings):
        batch = rows_of(write_as(Path(f"{number}.{suffix}"), spelt), len(text))
        assert (bytes(batch.tokens[0].tolist()), targets(batch)) == (text, "c$")


def test_turns_may_be_a_list_for_each_key_as_in_tfds():
    field = lambda number, data: bytes([number << 3 | 2, len(data)]) + data
    feature = lambda texts: field(1, b"".join(field(1, text) for text in texts))
    lists = {b"messages/role": [b"user", b"assistant"], b"messages/content": [b"a", b"b"]}
    entries = (field(1, field(1, key) + field(2, feature(v))) for key, v in lists.items())
    with Path("a.tfrecord").open("wb") as file:
        RecordWriter(file).write(field(1, b"".join(entries)))
    assert targets(rows_of("a.tfrecord")) == "b$"


def test_calls_from_parquet_keep_their_own_arguments_and_text_is_not_quoted_again():
    def calling(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "assistant", "tool_calls": [call]}, *said(tool="1")]}

    rows = [calling({"a": 1}), calling({"b": "c"})]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    as_text = write(Path("a.jsonl"), [calling('{"a": 1}'), calling('{"b": "c"}')])
    assert targets(rows_of("a.parquet", 128)) == targets(rows_of(as_text, 128))
    assert '{"name": "f", "arguments": {"a": 1}}' in targets(rows_of(as_text, 128))


def test_an_instructions_history_comes_first_and_a_result_may_be_an_object():
    rows = [{"instruction": "c", "output": "d", "history": [["a", "b"]]}]
    rows.append({"messages": said(tool={"n": 1}, assistant="e")})
    batch = rows_of(write(Path("a.jsonl"), rows), 256)
    assert (targets(batch), b'{"n": 1}' in bytes(batch.tokens[0].tolist())) == ("b$d$e$", True)


@pytest.mark.parametrize("result", [[{"text": "a", "score": 1}], [{"n": 1}], ["a", "b"], [], 2.5])
def test_a_tools_result_may_be_any_json(result):
    chat = Data(chat_template="chatml").tokenizer()
    given, as_text = (
        encoded(chat, {"messages": said(tool=content, assistant="e")})
        for content in (result, json.dumps(result))
    )
    np.testing.assert_array_equal(given, as_text)


def test_a_call_may_be_in_openais_older_form():
    call = {"role": "assistant", "content": "Wait"}
    older = [call | {"function_call": conversations.CALL["function"]}, *said(function="3")]
    newer = [call | {"tool_calls": [conversations.CALL]}, *said(tool="3")]
    chat = chat_of(conversations.QWEN3)
    np.testing.assert_array_equal(*(encoded(chat, {"messages": m}) for m in (older, newer)))


def test_rows_may_have_been_through_pandas_and_numpy():
    long = {"messages": said(user="a}\n {" * 9, assistant="b}\n {")}
    as_array = {"messages": str(np.array(long["messages"])), "system": float("nan")}
    empty_cell = {"instruction": "c", "input": float("nan"), "output": "d"}
    assert targets(rows_of(write(Path("a.jsonl"), [as_array, empty_cell]), 256)) == "b}\n {$d$"


def test_text_beside_a_conversation_is_warned_of_once_in_whichever_row(caplog):
    rows_of(write(Path("a.jsonl"), [HELLO, {"text": "a"}, *[HELLO | {"text": "title"}] * 2]))
    assert caplog.text.count("To read their conversations") == 1


def test_a_bare_list_of_turns_is_told_how_to_be_a_row():
    with pytest.raises(InputError, match=r'a.jsonl:1: this row is a list.*"messages"'):
        rows_of(write(Path("a.jsonl"), [HELLO["messages"]]))


def test_a_row_that_has_text_too_is_text_until_text_field_says_otherwise(caplog):
    file = write(Path("a.jsonl"), [HELLO | {"text": "plain", "chosen": said(assistant="mine")}])
    assert targets(rows_of(file)) == "lain$"
    assert "To read their conversations, set TEXT_FIELD = None" in caplog.text
    assert targets(rows_of(file, text_field=None)) == "Hello$"
    assert targets(rows_of(file, text_field="chosen")) == "mine$"


def test_packed_conversations_are_whole_and_apart_among_other_documents():
    others = [{"text": "abc"}, {"prompt": "q", "completion": "r"}]
    file = write(Path("a.jsonl"), [others[0], HELLO, HELLO, others[1], HELLO])
    packed, padded = rows_of(file, 128), rows_of(file, 128, packed=False)
    assert targets(packed) == targets(padded) == "bc$Hello$Hello$r$Hello$"
    assert (packed.segment_ids.max(axis=1).tolist(), len(padded.tokens)) == ([4, 1], 5)
    for number in (2, 3):
        own, alone = packed.segment_ids[0] == number, padded.segment_ids[1] == 1
        for field in ("tokens", "positions", "counted"):
            expected = getattr(padded, field)[1, alone].tolist()
            assert getattr(packed, field)[0, own].tolist()[:-1] == expected


def test_a_long_conversation_is_cut_and_the_log_counts_what_is_lost(caplog):
    long = [said(user="Hi", assistant="x" * 50), said(user="y" * 50, assistant="Unseen")]
    file = write(Path("a.jsonl"), [{"messages": long[0]}, {"messages": long[1]}, HELLO])
    assert targets(rows_of(file, 50)) == "x" * 8 + "Hello$"
    assert (
        "2 of 3 conversations are cut at MAX_SEQ_LEN, 50. Of those, 1 then have nothing to count, "
        "and are left out. With 98 all would fit."
    ) in caplog.text
    with caplog.at_level(logging.INFO, "paxlite"):
        rows_of(file, 98)
    assert "3 conversations in 3 rows. None is cut" in caplog.text
    with pytest.raises(InputError, match="Of those, 3 then have nothing to count"):
        rows_of(file, 8)


def test_another_template_gives_other_tokens_from_the_same_cache():
    file, template = write(Path("a.jsonl"), [HELLO]), Path("a.jinja")
    for end in "!?":
        template.write_text("{% for m in messages %}{{ m.content }}" + end + "{% endfor %}")
        assert targets(rows_of(file, chat_template="a.jinja")) == f"Hello{end}"


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        (said(usr="a", assistant="b"), "turn 1 has the unknown role 'usr'. Did you mean user?"),
        ([{"content": "a"}], "turn 1: its role is null"),
        ([*said(user="a"), {"role": "assistant"}], "turn 2, the assistant's, has no content"),
        (said(user=None, assistant="b"), "turn 1, the user's, has no content"),
        (said(user="a", assistant=" "), "turn 2, the assistant's, has no content"),
        (said(user="a", assistant=4), "turn 2: its content is 4, not a string"),
        (said(user="\ud800", assistant="b"), "turn 1: its content has a byte that is not UTF-8"),
        (said(user=[{"type": "image"}], assistant="b"), 'turn 1 has a part of the type "image"'),
        (said(tool=[{"type": "image", "image": "a"}]), 'turn 1 has a part of the type "image"'),
        (said(user="a", assistant=[]), "turn 2, the assistant's, has no content"),
        ([{"role": "assistant", "tool_calls": [{}]}], "turn 1 calls {}"),
        (said(system="a", user="b"), "this conversation has no assistant turn"),
        ([], "this conversation has no assistant turn"),
        (["Hi"], 'turn 1 is "Hi", but it must be an object'),
        ("Hi", "'messages' is \"Hi\", but it must be a list"),
        (HELLO["messages"] * 1001, "this conversation has 2,002 turns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(turns, message):
    with pytest.raises(InputError) as error:
        rows_of(write(Path("a.jsonl"), [HELLO, {"messages": turns}]))
    assert f"a.jsonl:2: {message}" in str(error.value)


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (None, HELLO, r"the tokenizer \(tokenizer\) has no chat template. Set CHAT_TEMPLATE"),
        (conversations.GEMMA, WITH_TOOLS, "fails on it: The user and the model must take turns"),
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", WITH_TOOLS, "the tool calls"),
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", NAMES_IT, "the tool calls"),
        (conversations.LLAMA3, CALLS_TWICE, "the tool calls"),
        (CALLS_END_OTHERWISE, WITH_TOOLS, "does not end turn 2 with '</s>'"),
        ("{{ messages[0].content }}", HELLO, "writes turn 2, the assistant's, 0 times"),
        ("{% include 'a.jsonl' %}", HELLO, "fails on it: no loader"),
        ("{{ raise_exception.__globals__['json'] }}", HELLO, "fails on it: .* is unsafe"),
        ("{{ messages.clear() }}", HELLO, "fails on it: .* is unsafe"),
    ],
    ids=range(10),
)
def test_a_template_that_will_not_do_is_named_with_the_row(template, row, message):
    vocab_path = conversations.tokenizer_with("tokenizer", template)
    with pytest.raises(InputError, match=f"a.jsonl:1: .*{message}"):
        rows_of(write(Path("a.jsonl"), [row]), vocab_path=vocab_path, chat_template=None)


@pytest.mark.parametrize("template", ["{% if %}", 7])
def test_a_broken_template_does_not_stop_a_run_on_text(template):
    given = {"vocab_path": conversations.tokenizer_with("t", template), "chat_template": None}
    assert rows_of(write(Path("a.jsonl"), [{"text": "abc"}]), **given).counted.sum() == 3
    with pytest.raises(InputError, match=r"is not Jinja in line 1|chat_template is not text"):
        rows_of(write(Path("b.jsonl"), [HELLO]), **given)
