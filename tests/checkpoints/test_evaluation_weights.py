"""The weights that a schedule-free optimizer means, from the devices and from a checkpoint."""

import jax
import numpy as np
import optax
import pytest

from paxlite.checkpoints import evaluation_weights, pieces
from paxlite.stages.train_step import weights_of
from tests import plain

BATCHES = [plain.random_batch(seed) for seed in range(3)]
SCHEDULE_FREE = {"OPTIMIZER": "@optax.contrib.schedule_free_adamw", "WEIGHT_DECAY": 0}


@pytest.fixture(scope="module")
def trained():
    layout = {"NUM_STAGES": 2, "LAYER_SPLIT": [3, 1], "OFFLOAD_OPTIMIZER": [True, False]}
    layout |= {"ICI_MESH_SHAPE": [2, 1, 2, 1], "SHARDING_TOLERANCE": 1}
    step = plain.train_step(plain.experiment(**SCHEDULE_FREE, **layout, **plain.LIGHT))
    state = step.init(plain.placed(step.executor))
    for steps_taken, batch in enumerate(BATCHES):
        state, _ = step(state, batch, steps_taken)
    return step, state


def test_the_devices_give_what_optax_gives_for_the_whole_model(trained):
    step, state = trained
    z = plain.as_list(step.executor, {name: unit.optimizer.z for name, unit in state.items()})
    y = plain.as_list(step.executor, weights_of(state))
    whole = optax.contrib.schedule_free_adamw().init({"w": np.zeros(1, "float32")})._replace(z=z)
    expected = optax.contrib.schedule_free_eval_params(whole, y)
    plain.assert_close(plain.as_list(step.executor, step.evaluation_weights(state)), expected, 1e-6)
    assert np.abs(expected["embedding"]["table"] - y["embedding"]["table"]).max() > 1e-4


def test_stored_arrays_give_the_same_piece_by_piece(trained):
    step, state = trained
    units, stored = step.executor.banks, {}
    for path, share in pieces.copy_to_host(units, state).items():
        stored[pieces.name_of(path)] = whole = np.empty(share.shape, share.dtype)
        for piece in share.pieces:
            whole[piece.where] = piece.data

    def read(wanted, holders):
        for piece in wanted:
            piece.data[...] = stored[pieces.name_of(piece.path)][piece.where]

    arrays = {name: {"shape": list(a.shape), "dtype": a.dtype.name} for name, a in stored.items()}
    shapes = {name: unit._replace(optimizer=None) for name, unit in step.shapes.items()}
    loaded = pieces.copy_to_devices(units, shapes, evaluation_weights.filled_by(read, arrays))
    plain.assert_close(weights_of(loaded), step.evaluation_weights(state), 1e-6)


def test_an_ordinary_optimizers_weights_are_not_copied():
    step = plain.train_step(plain.experiment(**plain.LIGHT))
    given, held = step.evaluation_weights(step.shapes), weights_of(step.shapes)
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, given, held))
