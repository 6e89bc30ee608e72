import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

from paxlite import CheckpointPolicy, trees
from paxlite.layers.traced import TracedBlock
from paxlite.stages.costs import Costs
from tests import plain


class OneOfFour(nn.Module):
    """A token meets one of its matrices, which it has in the products' dtype."""

    used_share = 1 / 4
    product_weights = ("matrices",)

    @nn.compact
    def __call__(self, x):
        self.param("table", nn.with_logical_partitioning(nn.zeros, (None,)), (3,))
        return x @ self.param("matrices", nn.zeros, (4, 16, 16))[0]

    def mixing_flops(self, length, width):
        return length * width


class Whole(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(16)(OneOfFour(name="part")(x))


def test_a_part_states_its_own_costs_and_precision():
    block = TracedBlock(Whole(), 8, 16, np.dtype(jnp.bfloat16))
    weights = trees.by_name(nn.meta.unbox(block.trace.cast(block.dtype)))
    assert [name for name, w in weights.items() if w.dtype == block.dtype] == ["part.matrices"]
    assert Costs(block, frozenset(weights), True).useful_flops == 3 * (2 * 2 * 16 * 16 + 8 * 16)


def test_each_layer_costs_what_its_block_does_for_what_is_trained():
    model = {"BLOCK": "[@Mixer(), @Decorated()]", "NUM_LAYERS": 5}
    frozen = "['^embedding/', '^layers/[013]/']"
    trainee = plain.experiment(FROZEN=frozen, **plain.LIGHT | model).trainee
    wide, narrow = 2 * 2 * 16 * 8, 2 * 2 * 16 * 3
    expected = [(wide, 0, 0), (narrow, 0, 0), (wide,) * 3, (narrow, narrow, 0), (wide,) * 3]
    assert trainee.layer_flops(CheckpointPolicy.SAVE_EVERYTHING) == expected
    assert trainee.flops_per_token == pytest.approx(np.sum(expected) + 2 * 2 * 16 * 256)


def test_a_stage_of_frozen_layers_is_given_more_of_them():
    model = {"BLOCK": "@Mixer()", "Mixer.width": 4096, "NUM_LAYERS": 16, "NUM_STAGES": 2}
    for frozen, count in {"[]": 8, "['^embedding/', '^layers/(.|1[01])/']": 12}.items():
        layout = plain.experiment(FROZEN=frozen, **plain.LIGHT | model).layout
        assert len(layout.layers_on(0)) == count
