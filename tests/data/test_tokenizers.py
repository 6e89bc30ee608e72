"""Real tokenizers, trained here on real text."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import sentencepiece

from paxlite.data import encoding, tokenizers
from paxlite.data.chat.tokenizer import ChatTokenizer
from paxlite.data.readers import Example
from paxlite.data.tokenizer_files import tokenizer_json
from paxlite.errors import InputError
from tests.data.tokenizer_samples import END, IM_END, START, byte_level, folder, pieces


def encoded(tokenizer, *parts):
    """One document's tokens, as they reach the cache."""
    with ThreadPoolExecutor(2) as pool:
        stretches = encoding.encode([parts], ChatTokenizer(tokenizer, None, None), pool, 2)
        return [int(token) for stretch in stretches for token in stretch.tokens]


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("spm") / "spm"
    sentencepiece.SentencePieceTrainer.train(
        input=json.__file__, model_prefix=prefix, vocab_size=300, minloglevel=2
    )
    return f"{prefix}.model"


def write_tokenizer_json(path, special, template=None, **settings):
    """A word-level tokenizer in the `tokenizer.json` format."""
    vocab = {token: i for i, token in enumerate(["?", "a", "b", *special])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    piece = lambda kind, name: {kind: {"id": name, "type_id": 0}}
    pieces = [piece("Sequence" if t == "A" else "SpecialToken", t) for t in template or ()]
    processor = {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": [*pieces, piece("Sequence", "B")],
        "special_tokens": {t: {"id": t, "ids": [vocab[t]], "tokens": [t]} for t in special},
    }
    content = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[t], "content": t, "special": True} | flags for t in special],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": processor if template else None,
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"},
    }
    path.write_text(json.dumps(content | settings))
    return str(path)


def test_bytes_end_with_a_token_that_no_text_has():
    assert encoded(tokenizers.load(None), "aÿ") == [97, 0xC3, 0xBF, 255]


def test_sentencepiece(spm):
    tokenizer, stock = tokenizers.load(spm), sentencepiece.SentencePieceProcessor(spm)
    assert tokenizer.vocab_size == 300
    assert encoded(tokenizer, "import json") == [*stock.encode("import json"), stock.eos_id()]


@pytest.mark.parametrize(
    ("template", "expected"),
    [(None, [1, 2, 4]), (["<s>", "A"], [3, 1, 2, 4]), (["A", "</s>"], [1, 2, 4])],
)
def test_a_tokenizer_json_starts_as_it_likes_and_ends_once(tmp_path, template, expected):
    path = write_tokenizer_json(tmp_path / "tokenizer.json", ["<s>", "</s>"], template)
    assert encoded(tokenizers.load(path), "a b") == expected


def test_a_saved_truncation_cuts_no_document(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    path = write_tokenizer_json(tmp_path / "t.json", ["</s>"], truncation=truncation)
    assert len(encoded(tokenizers.load(path), "a b a b")) == 5


def test_the_end_token_comes_from_the_macro_or_the_config_beside_it(tmp_path):
    path = write_tokenizer_json(tmp_path / "tokenizer.json", ["<one>", "<two>"])
    with pytest.raises(InputError, match="Set END_TOKEN"):
        tokenizers.load(path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<one>"}')
    assert tokenizers.load(str(tmp_path)).end_token == 3
    assert tokenizers.load(path, "<two>").end_token == 4


@pytest.mark.parametrize("name", ["spm.model", "tokenizer.json"])
@pytest.mark.parametrize("content", [None, "", "{}", "not a tokenizer"])
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, name, content):
    if content is not None:
        Path(tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}, which cannot be loaded"):
        tokenizers.load(str(tmp_path / name))


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "start and end"])
@pytest.mark.parametrize("spaces", [True, False])
def test_a_long_document_in_pieces_gives_the_tokens_of_the_whole(
    tmp_path, monkeypatch, spm, kind, spaces
):
    monkeypatch.setattr(encoding, "_PIECE", 2000)
    words = write_tokenizer_json(tmp_path / "t.json", ["<s>", "</s>"], ["<s>", "A", "</s>"])
    tokenizer = tokenizers.load({"bytes": None, "sentencepiece": spm}.get(kind, words))
    text = Path(argparse.__file__).read_text()
    text = text if spaces else "".join(text.split())
    parts = [text[start : start + 7001] for start in range(0, len(text), 7001)]
    assert encoded(tokenizer, *parts) == list(
        np.append(tokenizer.encode(text), tokenizer.end_token)
    )


@pytest.fixture(params=["tokenizer.json", "tokenizer.model", "Llama's tokenizer.model"])
def starting(request, tmp_path):
    """A tokenizer that puts `<s>` before a text, and whose end token is `</s>`."""
    settings = {"add_bos_token": True, "eos_token": "</s>"}
    if request.param.startswith("Llama"):
        settings["tokenizer_class"] = "LlamaTokenizer"
    files = {"tokenizer.model": pieces("llama"), "tokenizer_config.json": settings}
    if request.param == "tokenizer.json":
        files["tokenizer.json"] = byte_level("<s>")
    return tokenizers.load(folder(tmp_path, files))


@pytest.mark.parametrize("words", [2, 5000])
@pytest.mark.parametrize("template", ["{}", "<s>{}", "{}</s>", "<s>{}</s>", "<s>{}</s>\n"])
def test_a_document_has_one_start_and_one_end(starting, template, words, monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE", 2000)
    tokens = encoded(starting, template.format("a b" * words))
    assert (tokens[0], tokens.count(tokens[0])) == (*starting.start, 1)
    assert (starting.end_token in tokens[-3:], tokens.count(starting.end_token)) == (True, 1)


def test_an_example_has_one_start_and_one_end(starting):
    with ThreadPoolExecutor(1) as pool:
        (stretch,) = encoding.encode(
            [Example("<s>a:", " b</s>")], ChatTokenizer(starting, None, None), pool, 1
        )
    tokens = stretch.tokens.tolist()
    assert (tokens.count(*starting.start), tokens.count(starting.end_token)) == (1, 1)
    assert starting.decode(tokens[stretch.prompts[0] :]).strip() == "b"


def test_an_end_token_within_a_document_does_not_close_it(tmp_path):
    tokenizer = tokenizers.load(folder(tmp_path, {"tokenizer.json": byte_level("<s>")}), "</s>")
    assert encoded(tokenizer, "b</s><s>b\n") == [START, 98, END, START, 98, 10, END]


def test_a_user_defined_end_token_comes_once(tmp_path):
    tokenizer = tokenizers.load(folder(tmp_path, {"tokenizer.model": pieces("bpe")}), "<|im_end|>")
    assert encoded(tokenizer, "a<|im_end|>") == encoded(tokenizer, "a")


def test_a_tokenizers_own_end_comes_once_before_another_end_token(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE", 2000)
    content = tokenizer_json.with_frame(byte_level(), None, "</s>")
    tokenizer = tokenizers.load(folder(tmp_path, {"tokenizer.json": content}), "<|im_end|>")
    assert encoded(tokenizer, "b." * 5000) == [*b"b." * 5000, END, IM_END]
    assert encoded(tokenizer, "b</s>") == [98, END, IM_END]
