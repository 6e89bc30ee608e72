"""A converted tokenizer gives the tokens of the one that it came from."""

import json
from pathlib import Path

import pytest
import sentencepiece

from paxlite.data import tokenizers
from paxlite.errors import InputError
from paxlite.huggingface import vocabularies
from tests.data.tokenizer_samples import byte_level, folder, pieces

PARAGRAPHS = [*Path(json.__file__).read_text().split("\n\n"), "ça va, ÿ?", "a<|endoftext|>b"]
PIECES = {
    "unigram": {},
    "bpe": {"byte_fallback": True, "remove_extra_whitespaces": False},
}


@pytest.fixture(params=["bytes", *PIECES])
def original(request, tmp_path):
    """A tokenizer, whose conversion lies in `tmp_path`."""
    kind, path = request.param, None
    if kind in PIECES:
        options = {"model_type": kind, "vocab_size": 400, "minloglevel": 2} | PIECES[kind]
        sentencepiece.SentencePieceTrainer.train(
            input=json.decoder.__file__, model_prefix=tmp_path / kind, **options
        )
        starts = {"add_bos_token": kind == "bpe"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(starts))
        path = str(tmp_path / f"{kind}.model")
    tokenizer = tokenizers.load(path)
    assert (tokenizer.encode("a")[0] == 1) == (kind == "bpe")
    vocabularies.write(tmp_path, path, tokenizer)
    return tokenizer


def test_in_tokenizers(original, tmp_path):
    converted = tokenizers.load(str(tmp_path))
    assert converted.end_token == original.end_token
    for text in PARAGRAPHS:
        assert converted.encode(text).tolist() == original.encode(text).tolist()


def test_a_character_that_is_cut_short_spoils_no_other(tmp_path):
    vocabularies.write(tmp_path, None, tokenizers.Bytes())
    assert tokenizers.load(str(tmp_path)).decode("ça va é".encode()[:-1]) == "ça va \ufffd"


@pytest.mark.slow
def test_in_transformers(original, tmp_path):
    converted = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert converted.eos_token_id == original.end_token
    for text in PARAGRAPHS:
        assert converted.encode(text) == original.encode(text).tolist()
    ended = converted.decode([*original.encode("the end"), original.end_token])
    assert ended.endswith("the end" + converted.eos_token)


WITH_SYMBOLS = [*PARAGRAPHS, "<sep>a -- b---c <sep> d<|im_end|>\n", "a<s>b <0xFF>"]


def exported(tmp_path, files, end_token=None):
    """The tokenizer of `files`, which is written to `tmp_path`."""
    source = folder(tmp_path / "source", files)
    tokenizer = tokenizers.load(source, end_token)
    vocabularies.write(tmp_path, source, tokenizer)
    vocabularies.check(tmp_path, tokenizer)
    return tokenizer


@pytest.mark.parametrize(
    "judge", ["tokenizers", pytest.param("transformers", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("end_token", [None, "<|im_end|>"])
@pytest.mark.parametrize("kind", ["llama", "bpe", "t5"])
def test_user_defined_symbols_stay_whole(tmp_path, kind, end_token, judge):
    ours = exported(tmp_path, {"tokenizer.model": pieces(kind)}, end_token)
    stock = sentencepiece.SentencePieceProcessor(model_proto=pieces(kind))
    if judge == "transformers":
        theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
        assert theirs.eos_token_id == ours.end_token
    else:
        theirs = tokenizers.load(str(tmp_path))
        assert theirs.end_token == ours.end_token
    for text in WITH_SYMBOLS:
        assert list(theirs.encode(text)) == ours.encode(text).tolist() == stock.encode(text)


@pytest.mark.parametrize(("kind", "reason"), [("char", "a char model"), ("suffix", "would be")])
def test_a_model_whose_conversion_differs_is_refused(tmp_path, kind, reason):
    with pytest.raises(InputError, match=f"no tokenizer.json gives the ids .*{reason}"):
        exported(tmp_path, {"tokenizer.model": pieces(kind)})


@pytest.mark.parametrize("name", [None, "T5Tokenizer"])
def test_a_symbol_as_the_end_token_is_read_as_its_export_reads_it(tmp_path, name):
    files = {"tokenizer.model": pieces("t5"), "tokenizer_config.json": {"tokenizer_class": name}}
    ours, text = exported(tmp_path, files, "<|im_end|>"), "a<|im_end|>b"
    assert tokenizers.load(str(tmp_path)).encode(text).tolist() == ours.encode(text).tolist()


def test_an_end_token_that_would_change_other_tokens_is_refused(tmp_path):
    assert exported(tmp_path, {"tokenizer.json": byte_level()}, "Ċ").end_token == ord("\n")
    with pytest.raises(InputError, match="reads an end token's name as that token"):
        exported(tmp_path, {"tokenizer.json": byte_level()}, "a")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_chat_templates_are_carried(tmp_path, name):
    templates = {"chat_template.jinja": "one", "additional_chat_templates/tools.jinja": "two"}
    model = byte_level() if name == "tokenizer.json" else pieces("llama")
    exported(tmp_path, {name: model, "tokenizer_config.json": {"chat_template": "3"}} | templates)
    assert {name: (tmp_path / name).read_text() for name in templates} == templates
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"] == "3"
