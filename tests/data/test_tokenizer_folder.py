"""A tokenizer's folder gives the ids that `transformers` gives, or is refused."""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from paxlite.data import tokenizers
from paxlite.data.dataset import Data, Dataset
from paxlite.data.tokenizer_files import tokenizer_json
from paxlite.errors import InputError
from paxlite.huggingface import vocabularies
from tests.data.tokenizer_samples import (
    END,
    END_OF_TEXT,
    IM_END,
    NEXT,
    SIZE,
    START,
    TWELVE,
    TWO_SPACES,
    byte_level,
    folder,
    gemma_files,
    pieces,
)

SETTINGS, SPECIAL_MAP, CONFIG = "tokenizer_config.json", "special_tokens_map.json", "config.json"
GPT2, QWEN2 = {"tokenizer_class": "GPT2Tokenizer"}, {"model_type": "qwen2"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
NEW = {"added_tokens_decoder": {str(NEXT): {"content": "<new>", "lstrip": True}}}

# Side files for `byte_level()`, a text, its ids and the end token.
KNOWN = {
    "none": ({}, "12", [49, 50], END_OF_TEXT),
    "a class splits in its own way": ({SETTINGS: GPT2}, "12", [TWELVE], END_OF_TEXT),
    "a model type has a class": ({CONFIG: {"model_type": "gpt2"}}, "12", [TWELVE], END_OF_TEXT),
    "a model type forbids a class": (
        {SETTINGS: GPT2, CONFIG: {"model_type": "mistral"}},
        *("12", [49, 50], END_OF_TEXT),
    ),
    "a model type imposes a class": (
        {SETTINGS: {"tokenizer_class": "PreTrainedTokenizerFast"}, CONFIG: QWEN2},
        *("e\u0301  1", [0xC3, 0xA9, 32, 32, 49], END_OF_TEXT),
    ),
    "byte-level under Llama's name": ({SETTINGS: LLAMA}, "b  ", [98, TWO_SPACES], END_OF_TEXT),
    "a space first": ({SETTINGS: GPT2 | {"add_prefix_space": True}}, "b", [32, 98], END_OF_TEXT),
    "the older file names the end": (
        {SETTINGS: {"eos_token": "</s>"}, SPECIAL_MAP: {"eos_token": {"content": "<|im_end|>"}}},
        *("b", [98], IM_END),
    ),
    "the older file is passed over": (
        {SETTINGS: {"eos_token": "</s>"} | NEW, SPECIAL_MAP: {"eos_token": "<|im_end|>"}},
        *("b <new>", [98, NEXT], END),
    ),
    "added tokens": ({"added_tokens.json": {"<new>": NEXT}}, "<new>", [NEXT], END_OF_TEXT),
    "further special tokens": (
        {SETTINGS: {"additional_special_tokens": ["<new>"], "pad_token": "<pad>"}},
        *("<new><pad>", [NEXT + 1, NEXT], END_OF_TEXT),
    ),
    "an end that the file lacks": ({SETTINGS: {"eos_token": "<new>"}}, "b", [98], NEXT),
    "names as text": ({SETTINGS: {"split_special_tokens": True}}, "<s>", [*b"<s>"], END_OF_TEXT),
    "the file decides the start": (
        {SETTINGS: {"add_bos_token": True, "bos_token": "<s>"}},
        *("b", [98], END_OF_TEXT),
    ),
}
TEXTS = [
    "Hello  World  12345 it's\n\n  2 x",
    "a <|im_end|> b<|im_end|>\n<sep>c -- d<s>e</s> f<unk>",
    "A <new> <NEW>x<pad> <mask> <extra_id_0> <extra_id_99>k <img> <x1><x2> ",
    "cafe\u0301 \ufb01 東京 🙂 É\t\r\n",
    Path(argparse.__file__).read_text()[:3000],
]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def assert_agree(ours, theirs):
    after = tokenizer_json.frame(ours.resolved.content).after
    for text in TEXTS:
        assert [*ours.encode(text).tolist(), *after] == theirs.encode(text)
    assert theirs.eos_token_id in (ours.end_token, None)


@pytest.mark.parametrize("case", KNOWN)
def test_side_files_count(case, tmp_path):
    files, text, ids, end = KNOWN[case]
    tokenizer = tokenizers.load(folder(tmp_path, {"tokenizer.json": byte_level()} | files))
    assert (tokenizer.encode(text).tolist(), tokenizer.end_token) == (ids, end)


@pytest.mark.slow
@pytest.mark.parametrize("case", KNOWN)
def test_those_values_are_the_judges(case, tmp_path, transformers):
    files, text, ids, end = KNOWN[case]
    path = folder(tmp_path, {"tokenizer.json": byte_level()} | files)
    theirs = transformers.AutoTokenizer.from_pretrained(path)
    assert (theirs.encode(text), theirs.eos_token_id in (end, None)) == (ids, True)


def test_other_ids_give_another_fingerprint(tmp_path):
    behaviours = {}
    for number, (files, *_) in enumerate(KNOWN.values()):
        path = folder(tmp_path / str(number), {"tokenizer.json": byte_level()} | files)
        tokenizer = tokenizers.load(path)
        behaviour = [tokenizer.closing, *(tokenizer.encode(text).tolist() for text in TEXTS)]
        assert behaviours.setdefault(tokenizer.fingerprint, behaviour) == behaviour
    assert len(behaviours) > 8


def test_a_file_of_another_name_has_no_class(tmp_path):
    folder(tmp_path, {"mine.json": byte_level(), CONFIG: {"model_type": "gpt2"}})
    assert tokenizers.load(str(tmp_path / "mine.json")).encode("12").tolist() == [49, 50]


def test_a_start_token_that_is_asked_for_in_vain_is_warned_of(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("paxlite"), "propagate", True)
    files = {"tokenizer.json": byte_level("<s>"), SETTINGS: {"add_bos_token": False}}
    assert tokenizers.load(folder(tmp_path, files)).start == (START,)
    assert "add_bos_token = False, but `transformers` passes over it" in caplog.text


def test_t5_has_its_extra_ids_without_a_tokenizer_json(tmp_path):
    files = {"spiece.model": pieces("t5"), CONFIG: {"model_type": "t5"}}
    tokenizer = tokenizers.load(folder(tmp_path, files))
    assert tokenizer.encode("<extra_id_0><extra_id_99>").tolist() == [SIZE + 99, SIZE]
    assert (tokenizer.vocab_size, tokenizer.closing) == (SIZE + 100, (1,))


def test_a_vocabulary_with_merges(tmp_path):
    files = {"vocab.json": byte_level()["model"]["vocab"], SETTINGS: GPT2}
    with pytest.raises(InputError, match=r"no merges\.txt beside it"):
        tokenizers.load(folder(tmp_path, files))
    tokenizer = tokenizers.load(folder(tmp_path, {"merges.txt": "#version: 0.2\r\n1 2\r\n"}))
    assert (tokenizer.encode("12").tolist(), tokenizer.end_token) == ([TWELVE], END_OF_TEXT)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(tmp_path, encoding):
    files = {"tokenizer.json": byte_level(), SPECIAL_MAP: {"eos_token": "<|im_end|>"}}
    marked = {name: json.dumps(content).encode(encoding) for name, content in files.items()}
    assert tokenizers.load(folder(tmp_path, marked)).end_token == IM_END


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({SETTINGS: '{"eos_token": '}, "tokenizer_config.json, but it cannot be read"),
        ({SPECIAL_MAP: "[]"}, "special_tokens_map.json, but it cannot be read"),
        ({SPECIAL_MAP: {"eos_token": 7}}, "7 is no token"),
        ({"added_tokens.json": ""}, "added_tokens.json, but it cannot be read"),
        ({"added_tokens.json": {"<new>": 999}}, f"id 999, and `transformers` would give it {NEXT}"),
        ({SETTINGS: {"split_special_tokens": "no"}}, "split_special_tokens is 'no'"),
        ({SETTINGS: {"tokenizer_class": "CLIPTokenizer"}}, "tokenizer_class, CLIPTokenizer"),
        ({SETTINGS: {"tokenizer_class": "T5Tokenizer"}}, "a BPE model, not a Unigram one"),
        ({SETTINGS: {"auto_map": {"AutoTokenizer": ["a.B", None]}}}, "its auto_map"),
        ({CONFIG: {"model_type": "clip"}}, "its model_type, clip"),
        (
            {CONFIG: QWEN2, "tokenizer.json": tokenizer_json.file(byte_level()["model"])},
            "a Qwen2Tokenizer, and its tokens are not byte-level ones",
        ),
    ],
)
def test_a_folder_that_we_would_misread_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        tokenizers.load(folder(tmp_path, {"tokenizer.json": byte_level()} | files))


def drawn_special_tokens(draw, kind):
    """`kind` is what marks a token that is spelled out with its flags."""
    choices = {
        "eos_token": ["</s>", "<|im_end|>", "<new>"],
        "bos_token": ["<s>", None],
        "pad_token": ["<pad>", "</s>", None],
        "image_token": ["<img>"],
        "additional_special_tokens": [[], ["<x1>"], ["<x2>", "<sep>"]],
        "extra_special_tokens": [{}, ["<x2>"], {"boi_token": "<x1>"}],
    }
    drawn = {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.3}
    for key, value in drawn.items():
        if isinstance(value, str) and draw.random() < 0.4:
            flags = {flag: draw.random() < 0.4 for flag in ("lstrip", "rstrip", "normalized")}
            drawn[key] = {"content": value} | flags | kind
    return drawn


def drawn_files(draw):
    bytes_classes = ["GPT2Tokenizer", "Qwen2TokenizerFast", "GPTNeoXTokenizer", "RobertaTokenizer"]
    bytes_classes.append("CodeGenTokenizer")
    pair = {"vocab.json": byte_level()["model"]["vocab"], "merges.txt": "Ġ Ġ\n1 2\n"}
    files, classes = draw.choice(
        [
            ({"tokenizer.json": byte_level("<s>")}, [None, "LlamaTokenizer", *bytes_classes]),
            (pair, bytes_classes),
            ({"tokenizer.model": pieces("llama")}, [None, "LlamaTokenizer", "GemmaTokenizer"]),
            ({"tokenizer.model": pieces("bpe")}, [None, "LlamaTokenizerFast"]),
            ({"tokenizer.model": pieces("t5")}, [None, "T5Tokenizer"]),
        ]
    )
    settings = drawn_special_tokens(draw, {"__type": "AddedToken"})
    settings["tokenizer_class"] = draw.choice(classes)
    flags = ["add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "do_lower_case"]
    for flag in [*flags, "split_special_tokens"]:
        if draw.random() < 0.3:
            settings[flag] = draw.random() < 0.6
    if draw.random() < 0.3:
        settings["added_tokens_decoder"] = {}
    if draw.random() < 0.4:
        files[SPECIAL_MAP] = drawn_special_tokens(draw, {})
    if draw.random() < 0.5 and files is not pair:
        files[CONFIG] = {"model_type": draw.choice(["llama", "mistral"])}
    return files | {SETTINGS: settings}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 100))))
def test_a_folder_drawn_at_random_in_both_directions(seed, tmp_path, transformers):
    path = folder(tmp_path / "in", drawn_files(random.Random(seed)))
    ours = tokenizers.load(path)
    assert_agree(ours, transformers.AutoTokenizer.from_pretrained(path))
    (tmp_path / "out").mkdir()
    vocabularies.write(tmp_path / "out", path, ours)
    vocabularies.check(tmp_path / "out", ours)
    assert_agree(ours, transformers.AutoTokenizer.from_pretrained(tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
    ],
)
def test_a_published_tokenizer(name, transformers):
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    fetch = f"from paxlite.data import tokenizers; print(tokenizers.file_of({name!r}).parent)"
    done = subprocess.run([sys.executable, "-c", fetch], env=online, capture_output=True, text=True)
    if "the Hugging Face Hub does not give it" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    theirs = transformers.AutoTokenizer.from_pretrained(done.stdout.strip())
    assert_agree(tokenizers.load(name), theirs)


def test_a_model_may_lack_a_special_token_until_a_text_holds_it(tmp_path):
    vocab_path = folder(tmp_path / "gemma", gemma_files())
    folder(tmp_path, {"plain.txt": "the end", "image.txt": "a<image_soft_token>"})

    def row(file, vocab_size):
        files, cache = str(tmp_path / file), str(tmp_path / "cache")
        data = Data(eval_files=files, vocab_path=vocab_path, cache_dir=cache)
        return Dataset(data, 8, vocab_size).evaluation().batch(0, 1).tokens[0].tolist()

    assert row("plain.txt", SIZE)[0] == tokenizers.load(vocab_path).start[0] == 2
    assert SIZE in row("image.txt", SIZE + 1)
    with pytest.raises(InputError, match=f"image.txt holds the name of the special token {SIZE}"):
        row("image.txt", SIZE)
    with pytest.raises(InputError, match=f"has {SIZE + 1} tokens, but VOCAB_SIZE is {SIZE - 1}"):
        row("plain.txt", SIZE - 1)
