"""Conversations and adapters against `transformers` and `peft`."""

import json
import types
import zlib
from pathlib import Path

import numpy as np
import pytest

from paxlite.checkpoints import adapters
from paxlite.layers import lora
from tests import runs
from tests.data import conversations
from tests.data.conversations import ECHOES, TEMPLATES, WITH_TOOLS, said, write
from tests.data.test_chat import chat_of, encoded
from tests.huggingface.test_transformers import (
    TINY,
    TOKENS,
    job_of,
    our_logits,
    their_logits,
    tiny_multimodal_gemma,
    tiny_random_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("paxlite")]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_has_the_ids_that_transformers_gives(name, transformers):
    chat = chat_of(TEMPLATES[name])
    theirs = transformers.AutoTokenizer.from_pretrained("tokenizer")
    thinking = {"messages": [*said(user="a"), said(assistant="b")[0] | {"thinking": "c"}]}
    for row in (ECHOES, thinking, *[WITH_TOOLS] * (name != "gemma")):
        expected = theirs.apply_chat_template(row["messages"], tools=row.get("tools"))
        assert encoded(chat, row).tokens.tolist() == expected["input_ids"]
    expected = theirs.apply_chat_template(said(user="a"), add_generation_prompt=True)
    assert chat.prompt("a") == expected["input_ids"]


@pytest.fixture
def trained(monkeypatch):
    """New adapters are as if they had been trained. That spares compiling a step."""

    def first_value(key, layer, path, shape):
        return np.random.default_rng([layer, zlib.crc32(str(path).encode())]).normal(0, 0.1, shape)

    with_noise = types.SimpleNamespace(**vars(lora) | {"first_value": first_value})
    monkeypatch.setattr(adapters, "lora", with_noise)


SOME = "['layers/1/.*(query|value)', 'layers/[02]/feed_forward/down']"
FAMILIES = [(name, None) for name in TINY if "," not in name and name != "llama 2"]


@pytest.mark.filterwarnings("error::UserWarning:peft")
@pytest.mark.parametrize(("name", "targets"), [*FAMILIES, ("gpt2", SOME), ("multimodal", None)])
def test_peft_and_the_merged_export_agree(name, targets, transformers, paxlite, trained):
    peft = pytest.importorskip("peft")
    if name == "multimodal":
        tiny_multimodal_gemma(transformers).save_pretrained("model")
    else:
        tiny_random_model(transformers, name).save_pretrained("model")
    settings = f"\nLORA_RANK = 3\nLORA_ALPHA = 5\nLORA_TARGETS = {targets}\nNUM_MICROBATCHES = 1"
    Path("model.gin").write_text(paxlite("import", "model")[1] + settings)
    for more in (["--output_dir=merged"], ["--output_dir=adapter", "--adapter"]):
        status, _, log = paxlite("export", "--gin_file=model.gin", *more)
        assert status == 0, log

    load = transformers.AutoModelForCausalLM.from_pretrained
    base, merged = load("model"), their_logits(load("merged"), TOKENS)
    assert np.abs(their_logits(base, TOKENS) - merged).max() > 0.05
    adapted = peft.PeftModel.from_pretrained(base, "adapter")
    np.testing.assert_allclose(their_logits(adapted, TOKENS), merged, atol=2e-4)
    if name in ("gpt2", "deepseek"):  # Between them, they have every kind of projection.
        np.testing.assert_allclose(our_logits(job_of("model.gin"), TOKENS), merged, atol=2e-4)


def test_an_adapter_given_as_a_model_is_refused_as_one(transformers, paxlite):
    tiny_random_model(transformers, "gpt2").save_pretrained("model")
    Path("model.gin").write_text(paxlite("import", "model")[1] + "\nLORA_RANK = 3")
    export = "export", "--gin_file=model.gin"
    assert paxlite(*export, "--output_dir=adapter", "--adapter")[0] == 0

    for command in [
        ("import", "adapter"),
        (*export, "--output_dir=out", "--gin.INIT_FROM=adapter"),
    ]:
        status, _, log = paxlite(*command)
        assert status == 2
        assert "adapter holds a `peft` adapter, not a whole model" in log


def test_generation_in_transformers_stops_at_the_end_of_a_turn(transformers, paxlite):
    file = write(Path("chat.jsonl"), [{"messages": said(user="Hi", assistant="Yes")}])
    macros = {"VOCAB_PATH": conversations.tokenizer_with("base", None), "CHAT_TEMPLATE": "chatml"}
    macros |= {"VOCAB_SIZE": conversations.VOCAB_SIZE, "MAX_SEQ_LEN": 32, "LEARNING_RATE": 0.03}
    macros |= {"TRAIN_FILES": file, "EVAL_FILES": None, "NUM_STAGES": 1, "NUM_LAYERS": 1}
    macros |= {"MAX_STEPS": 30, "CHECKPOINT_EVERY_N_STEPS": 30}
    assert paxlite(*runs.flags("run", **macros))[0] == 0
    assert paxlite("export", "--job_log_dir=run", "--output_dir=out")[0] == 0
    chat = transformers.pipeline("text-generation", "out")
    (answer,) = chat(said(user="Hi"), max_new_tokens=9, do_sample=False, return_tensors=True)
    assert chat.tokenizer.decode(answer["generated_token_ids"]).endswith("assistant\nYes<|im_end|>")
    ends = json.loads(Path("out/generation_config.json").read_text())["eos_token_id"]
    assert chat.tokenizer.convert_ids_to_tokens(ends) == ["</s>", "<|im_end|>"]
