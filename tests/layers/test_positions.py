"""Scaled rotary positions, against those of `transformers`."""

import numpy as np
import pytest

from paxlite.errors import InputError
from paxlite.layers import Rotary
from paxlite.layers.positions import LinearScaling, YarnScaling
from tests.plain import assert_close

YARNS = [
    YarnScaling(4.0, 256),
    YarnScaling(4.0, 256, attention_factor=0.8, beta_fast=8.0, beta_slow=2.0),
    YarnScaling(40.0, 256, mscale=0.7, mscale_all_dim=1.3, truncate=False),
    YarnScaling(3.0, 256, mscale=0.7, beta_fast=2.0, beta_slow=2.0, truncate=False),
    YarnScaling(0.5, 10**9),
]


@pytest.mark.slow
@pytest.mark.parametrize("scaling", [LinearScaling(8.0), *YARNS])
def test_a_scaling_turns_as_transformers_does(scaling):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    rope = {name: value for name, value in vars(scaling).items() if value is not None}
    rope |= {"rope_type": "linear", "rope_theta": 500.0}
    if isinstance(scaling, YarnScaling):
        rope["rope_type"] = "yarn"
        rope["original_max_position_embeddings"] = rope.pop("original_length")
    config = llama.LlamaConfig(head_dim=32, rope_parameters=rope)
    x_BTNH = np.random.default_rng(0).normal(size=(1, 40, 2, 32)).astype(np.float32)
    positions_BT, x = np.arange(40)[None], torch.tensor(x_BTNH)
    cos, sin = llama.LlamaRotaryEmbedding(config)(x, torch.tensor(positions_BT))
    expected, _ = llama.apply_rotary_pos_emb(x, x, cos, sin, unsqueeze_dim=2)
    assert_close(Rotary(500.0, scaling)(x_BTNH, positions_BT), expected.numpy())


def test_yarn_refuses_a_base_that_orders_no_pairs():
    with pytest.raises(InputError, match="Give a base above 1"):
        Rotary(1.0, YARNS[0])
