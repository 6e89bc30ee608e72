import json
from pathlib import Path

import pytest

from tests import plain, runs

SETS = {"web": "web.txt", "code": ["a.py", "b.py"]}


@pytest.fixture(autouse=True)
def _files(tmp_path):
    texts = {"web.txt": "the lazy dog\n" * 9, "a.py": "x = 1\n", "b.py": "y = [x]\n", "none": ""}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)


def test_each_set_scores_as_it_does_alone_and_the_whole_is_over_all_tokens(paxlite, copy):
    def scored(files):
        status, out, log = paxlite("eval", *runs.flags(copy, EVAL_FILES=files))
        assert status == 0, log
        return json.loads(out)

    assert paxlite(*runs.flags(copy, EVAL_FILES=SETS, MAX_STEPS=11))[0] == 0
    web, code, both = scored(SETS["web"]), scored(SETS["code"]), scored(SETS)
    assert list(web) == ["step", "loss", "perplexity", "tokens"]
    assert (web["tokens"], code["tokens"], both["tokens"]) == (117, 14, 131)
    row = plain.metrics(copy, "eval_loss")[-1]
    assert row == {
        "step": 11,
        "eval_loss": pytest.approx((117 * web["loss"] + 14 * code["loss"]) / 131),
        "eval_loss/web": web["loss"],
        "eval_loss/code": code["loss"],
    }
    assert both.items() >= (row | {"loss": row["eval_loss"]}).items()
    assert b"eval_loss/code" in b"".join(map(Path.read_bytes, (copy / "tensorboard").iterdir()))


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({}, "EVAL_FILES is an empty dict"),
        ({"": "web.txt"}, "a set named ''"),
        ({"a/b": "web.txt"}, "a set named 'a/b'"),
        ({"a\n": "web.txt"}, "a set named 'a\\n'"),
        ({1: "web.txt"}, "each key a string"),
        ({"web.txt": 0.5}, "each value a string"),
        ({"web": []}, "EVAL_FILES['web'] is empty"),
        ({"web": "web.txt", "code": "none"}, "EVAL_FILES['code'] has no text"),
        ({"web": "missing"}, "'missing', which matches no file"),
    ],
)
def test_a_bad_set_gets_one_message(paxlite, sets, message):
    status, _, log = paxlite(*runs.light("run", EVAL_FILES=sets))
    assert (status, log.count("paxlite: command line: "), message in log) == (2, 1, True), log
    assert not Path("run").exists()
