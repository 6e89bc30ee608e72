import collections
import dataclasses

import numpy as np
import pytest

from paxlite.jobs import sampling
from tests import plain, user_code
from tests.data.tokenizer_samples import byte_level, folder
from tests.layers.test_latent_attention import BINDINGS as LATENT

GEMMA_LIKE = {
    "NUM_LAYERS": 6,
    "NUM_KV_HEADS": 1,
    "NORM": "@OffsetRMSNorm()",
    "DecoderBlock.post_norm": "%NORM",
    "Attention.qk_norm": True,
    "Attention.soft_cap": 0.5,
    "Attention.query_scale": 0.7,
    "LOGITS_SOFT_CAP": 1.5,
    "LanguageModel.embedding_scale": 4,
    "BLOCK": "[@local/DecoderBlock(), @DecoderBlock()]",
    "local/Attention.window": 3,
    "FIRST_BLOCKS": "[@wide/DecoderBlock()]",
    "wide/Attention.num_kv_heads": 2,
    "FROZEN": "['layers/1/']",
}
USERS_OWN = {
    "NUM_LAYERS": 5,
    "BLOCK": "[@ByDepth(), @DecoderBlock()]",
    "PARAMETER_GROUPS": "[('layers/4/', {'LEARNING_RATE_SCALE': 2})]",
}
SLOW = pytest.mark.slow


def one_document():
    ones = np.ones((1, 8), np.int32)
    return plain.random_batch(0, rows=1)._replace(segment_ids=ones, positions=ones.cumsum(1) - 1)


@pytest.mark.parametrize(
    ("files", "macros", "is_cached"),
    [
        ([], {}, True),
        (["llama.gin"], {"NUM_KV_HEADS": 1, "Attention.window": 3}, True),
        (["llama.gin"], GEMMA_LIKE, True),
        (["llama.gin"], LATENT, True),
        ([], USERS_OWN, False),
        ([], {"BLOCK": "@Mixer()", "CHECKPOINT_POLICY": "save_nothing"}, False),
        *(
            pytest.param([], macros | {"CHECKPOINT_POLICY": "save_nothing"}, False, marks=SLOW)
            for macros in (
                {"DecoderBlock.feed_forward": "@RunningMean()"},
                {"DecoderBlock.feed_forward": "@Attention()"},
                {"BLOCK": "@Attention()"},
            )
        ),
    ],
)
def test_a_token_at_a_time_gives_the_logits_of_the_whole_row(files, macros, is_cached):
    experiment, row = plain.experiment(*files, **macros), one_document()
    model, executor = experiment.model, plain.train_step(experiment).executor
    decoder = sampling.Decoder(model, executor.banks, plain.placed(executor), 8)
    found = [decoder.logits(row.tokens[0, :length].tolist()) for length in (3, 4, 5, 7, 8)]
    expected = plain.logits(model, plain.init(model), row)[0, np.array([2, 3, 4, 6, 7])]
    plain.assert_close(np.array(found), expected, 1e-4)
    assert decoder._can_cache == is_cached


def test_experts_that_were_trained_with_a_capacity_drop_nothing():
    experiment = plain.experiment("moe.gin", USE_BIAS=False, EXPERT_CAPACITY=0.5)
    model, executor, row = experiment.model, plain.train_step(experiment).executor, one_document()
    decoder = sampling.Decoder(model, executor.banks, plain.placed(executor), 8)
    found = [decoder.logits(row.tokens[0, :length].tolist()) for length in (7, 8)]
    dropless = plain.experiment("moe.gin", USE_BIAS=False).model
    expected = plain.logits(dropless, plain.init(dropless), row)[0, 6:]
    plain.assert_close(np.array(found), expected, 1e-4)
    assert decoder._can_cache


def test_temperature_and_top_k_give_the_right_odds():
    logits, random = np.log([1, 16, 4, 2]), np.random.default_rng(0)
    options = sampling.Options("", 1, temperature=2, top_k=2)
    counts = collections.Counter(sampling.choose(logits, options, random) for _ in range(3000))
    assert counts == pytest.approx({1: 2000, 2: 1000}, rel=0.08)


def test_the_command_continues_a_prompt_as_far_as_the_positions_go(paxlite, unbroken):
    greedy = ["sample", f"--job_log_dir={unbroken}", "--temperature=0"]
    status, out, log = paxlite(*greedy, "--prompt=The")
    assert (status, out[:3], len(out), "leave room for 5" in log) == (0, "The", 9, True)
    assert paxlite(*greedy, "--prompt=The", "--max_tokens=2", "--gin.SEED=1")[1] == out[:5] + "\n"
    assert "Give from 1 to 7" in paxlite(*greedy, "--prompt=Far too long")[2]
    assert "needs --prompt" in paxlite(*greedy)[2]


def test_a_kernel_of_the_users_own_is_sampled_from():
    def sharper(q, k, v, segment_ids, window):
        return user_code.plain_kernel(4 * q, k, v, segment_ids, window)

    experiment = plain.experiment()
    executor, block = plain.train_step(experiment).executor, experiment.model.block
    block = block.copy(attention=block.attention.copy(kernel=sharper))
    model, row = dataclasses.replace(experiment.model, block=block), one_document()
    decoder = sampling.Decoder(model, executor.banks, plain.placed(executor), 8)
    found = decoder.logits(row.tokens[0].tolist())
    plain.assert_close(found, plain.logits(model, plain.init(model), row)[0, -1], 1e-4)


def test_a_prompt_that_has_the_start_token_gets_no_second(paxlite, unbroken):
    path = folder("tokenizer", {"tokenizer.json": byte_level("<s>")})
    for prompt in ("12345678", "<s>12345678"):
        log = paxlite(
            "sample", f"--job_log_dir={unbroken}", f"--vocab_path={path}", f"--prompt={prompt}"
        )[2]
        assert "--prompt has 9 tokens" in log
