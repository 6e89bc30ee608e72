import collections
import dataclasses

import numpy as np
import pytest

from paxlite.jobs import sampling
from tests import plain, user_code
from tests.data.tokenizer_samples import byte_level, folder


@pytest.mark.parametrize(
    ("files", "macros"),
    [
        ([], {}),
        (["llama.gin"], {"NUM_KV_HEADS": 1, "Attention.window": 3}),
        ([], {"BLOCK": "@Mixer()", "CHECKPOINT_POLICY": "save_nothing"}),
    ],
)
def test_a_token_at_a_time_gives_the_logits_of_the_whole_row(files, macros):
    experiment = plain.experiment(*files, **macros)
    model, weights = experiment.model, plain.placed(plain.train_step(experiment).executor)
    ones = np.ones((1, 8), np.int32)
    row = plain.random_batch(0, rows=1)._replace(segment_ids=ones, positions=ones.cumsum(1) - 1)
    decoder = sampling.Decoder(model, weights, 8)
    found = [decoder.logits(row.tokens[0, :length].tolist()) for length in range(3, 9)]
    plain.assert_close(np.array(found), plain.logits(model, plain.init(model), row)[0, 2:], 1e-4)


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
    weights, block = plain.placed(plain.train_step(experiment).executor), experiment.model.block
    block = block.copy(attention=block.attention.copy(kernel=sharper))
    model = dataclasses.replace(experiment.model, block=block)
    ones = np.ones((1, 8), np.int32)
    row = plain.random_batch(0, rows=1)._replace(segment_ids=ones, positions=ones.cumsum(1) - 1)
    found = sampling.Decoder(model, weights, 8).logits(row.tokens[0].tolist())
    plain.assert_close(found, plain.logits(model, plain.init(model), row)[0, -1], 1e-4)


def test_a_prompt_that_has_the_start_token_gets_no_second(paxlite, unbroken):
    path = folder("tokenizer", {"tokenizer.json": byte_level("<s>")})
    for prompt in ("12345678", "<s>12345678"):
        log = paxlite(
            "sample", f"--job_log_dir={unbroken}", f"--vocab_path={path}", f"--prompt={prompt}"
        )[2]
        assert "--prompt has 9 tokens" in log
