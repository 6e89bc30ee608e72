import pytest

from paxlite import config
from tests import plain


def test_flops_count_causal_attention_at_half_and_no_recomputation():
    shape = {"NUM_LAYERS": 2, "MODEL_DIMS": 64, "HIDDEN_DIMS": 128, "MAX_SEQ_LEN": 128}
    heads = {"NUM_HEADS": 4, "NUM_KV_HEADS": 2, "DIMS_PER_HEAD": 16}
    for policy in ("save_everything", "save_nothing"):
        experiment = plain.experiment("llama.gin", CHECKPOINT_POLICY=policy, **shape, **heads)
        assert experiment.trainee.flops_per_token == 638_976


@pytest.mark.parametrize(
    ("files", "norm", "feed_forward"),
    [([], "LayerNorm", {"up", "down"}), (["llama.gin"], "RMSNorm", {"gate", "up", "down"})],
)
def test_gpt_and_llama_are_one_block_with_other_parts(files, norm, feed_forward):
    model = config.load(files).experiment.model
    assert type(model.block.norm).__name__ == type(model.norm).__name__ == norm
    assert set(model.traced_at(0).shapes["feed_forward"]) == feed_forward
    assert (model.positions is None) == (model.block.attention.rotary is not None)
