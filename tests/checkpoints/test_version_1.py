"""A run from version 1 keeps the ids that its weights were trained on."""

import json
from pathlib import Path

import pytest
import sentencepiece

from paxlite.checkpoints import manifest
from paxlite.data import tokenizers
from tests import runs
from tests.data.tokenizer_samples import byte_level, pieces

TEXT = "  12 spaces,\n    and <s> a name"


def as_version_1(checkpoint):
    file = checkpoint / manifest.FILE_NAME
    content = json.loads(file.read_text()) | {"version": 1}
    for name in ("sha256", "sources", "tokenizer_as_it_is", "total_tokens", "expressions"):
        del content[name]
    file.write_text(json.dumps(content | {"sha256": manifest._digest(content)}))


def test_sentencepiece_itself_gives_the_ids_whatever_class_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(pieces("bpe"))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    stock = sentencepiece.SentencePieceProcessor(model_proto=pieces("bpe"))
    expected = stock.encode(TEXT, add_bos=True)
    assert tokenizers.load(str(tmp_path), as_it_is=True).encode(TEXT).tolist() == expected
    assert tokenizers.load(str(tmp_path)).encode(TEXT).tolist() != expected


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json"])
def test_it_resumes_and_is_exported_with_a_class_that_is_not_known(paxlite, name):
    Path("t").mkdir()
    is_json = name.endswith("json")
    Path("t", name).write_bytes(json.dumps(byte_level()).encode() if is_json else pieces("bpe"))
    given = runs.flags("run", VOCAB_PATH="t", VOCAB_SIZE=1000, EVAL_FILES=None)
    assert paxlite(*given, "--gin.MAX_STEPS=1")[0] == 0
    as_version_1(Path("run/checkpoints/1"))
    settings = {"tokenizer_class": "CohereTokenizer", "add_bos_token": True}
    Path("t/tokenizer_config.json").write_text(json.dumps(settings))

    assert paxlite(*given, "--gin.MAX_STEPS=2")[0] == 0
    assert paxlite("export", *given[:-1], "--gin.INIT_FROM=run", "--output_dir=out")[0] == 0
    trained_on = tokenizers.load("t", as_it_is=True).encode(TEXT).tolist()
    assert tokenizers.load("out").encode(TEXT).tolist() == trained_on
    assert "CohereTokenizer" in paxlite(*given[:-1], "--job_log_dir=new")[2]
