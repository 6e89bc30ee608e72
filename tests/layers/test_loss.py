import jax
import numpy as np
import optax
import pytest

from paxlite.layers import loss
from tests.plain import assert_close, largest_array

RANDOM = np.random.default_rng(0)
TABLE, X = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((50, 4), (3, 20, 4)))
TARGETS, COUNTED = RANDOM.integers(50, size=(3, 20)), RANDOM.random((3, 20)) < 0.7


def logits(table, x):
    return x @ table.T


def sliced(length, z_loss=0):
    inputs = X, TARGETS, COUNTED
    return loss.Objective(z_loss).sums_and_gradients(logits, TABLE, inputs, length, TABLE * 0 + 1)


@pytest.mark.parametrize(("length", "z_loss"), [(1, 0), (7, 0), (20, 0), (64, 0), (7, 0.3)])
def test_the_sliced_loss_is_that_of_optax(length, z_loss):
    def whole(table, x):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits(table, x), TARGETS)
        sums = {"loss": (losses * COUNTED).sum(), "tokens": COUNTED.sum()}
        z = z_loss * (jax.nn.logsumexp(logits(table, x), axis=-1) ** 2 * COUNTED).sum()
        return sums["loss"] + z, sums | {"losses/z": z} if z_loss else sums

    (d_table, dx), sums = jax.grad(whole, (0, 1), has_aux=True)(TABLE, X)
    assert_close(sliced(length, z_loss), (sums, dx, d_table + 1))
    assert_close(loss.Objective(z_loss).sums(logits, TABLE, (X, TARGETS, COUNTED), length), sums)


def test_no_array_holds_more_than_a_slice_of_the_logits():
    assert largest_array(lambda: sliced(5)) == 3 * 5 * 50
