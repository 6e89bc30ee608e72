"""A resume with another frozen set or other groups keeps the state that it can, or refuses."""

import numpy as np
import optax
import pytest
from etils import epath

from paxlite.checkpoints import identity, pieces
from paxlite.checkpoints.manifest import Manifest
from paxlite.checkpoints.restore import Restorer
from paxlite.checkpoints.store import Store
from paxlite.errors import InputError
from tests import plain, runs
from tests.checkpoints.test_resume import stored

SHARDED = {"NUM_STAGES": 2, "ICI_MESH_SHAPE": [2, 1, 2, 1], "OFFLOAD_OPTIMIZER": [True, False]}


def step_for(**macros):
    return plain.train_step(plain.experiment(SHARDING_TOLERANCE=1, **plain.LIGHT | macros))


def whole(step, state):
    """Each stored array of `state`, by name."""
    arrays = {}
    for path, share in pieces.copy_to_host(step.executor.banks, state).items():
        arrays[pieces.name_of(path)] = array = np.empty(share.shape, share.dtype)
        for piece in share.pieces:
            array[piece.where] = piece.data
    return arrays


@pytest.fixture
def resume(tmp_path):
    """Saves a state in which every number is its own, and loads it under other settings."""

    def resume(before, after, counts=lambda name: 7):
        old, new, random = step_for(**before), step_for(**after), np.random.default_rng(0)

        def invent(wanted, holders):
            for piece in wanted:
                if piece.shape:
                    piece.data[...] = random.random(piece.data.shape)
                else:
                    is_count = piece.data.dtype.kind == "i"
                    piece.data[...] = counts(pieces.name_of(piece.path)) if is_count else 0.5

        state = pieces.copy_to_devices(old.executor.banks, old.shapes, invent)
        store = Store(epath.Path(tmp_path), plain.experiment().checkpointing, lambda: None)
        manifest = Manifest(7, "", identity.describe(old.executor.model))
        store.save(old.executor.banks, state, manifest)
        store.wait()
        restored = Restorer(new, "").load(epath.Path(tmp_path) / "7")
        return whole(old, state), whole(new, restored.state)

    return resume


def test_moments_follow_their_weights_from_group_to_group(resume):
    before = {"PARAMETER_GROUPS": "[('bias', {}), ('Dense_0', {})]"}
    after = {"PARAMETER_GROUPS": "[('Dense_1', {'LEARNING_RATE_SCALE': 2})]"} | SHARDED
    old, new = resume(before, after)
    moves = {"Dense_0.bias": (0, 1), "Dense_0.kernel": (1, 1), "Dense_1.kernel": (2, 0)}
    for layer in range(4):
        for weight, groups in moves.items():
            for slot in ("count", f"mu.{weight}", f"nu.{weight}"):
                was, now = (f"optimizer.layers.{layer}.groups.{group}.0.{slot}" for group in groups)
                np.testing.assert_array_equal(new[now], old[was])
    for name in old.keys() & new.keys():
        if not name.startswith("optimizer.layers"):
            np.testing.assert_array_equal(new[name], old[name])


def test_an_average_is_taken_up_where_it_ends_and_a_new_one_starts_at_the_weights(resume):
    free = "{'OPTIMIZER': @optax.contrib.schedule_free_adamw}"
    old, new = resume(
        {"PARAMETER_GROUPS": f"[('head|embedding', {free})]"},
        {"PARAMETER_GROUPS": f"[('head|Dense_1', {free})]", "FROZEN": "'embedding'"} | SHARDED,
    )
    y, z = old["weights.embedding.table"], old["optimizer.embedding.z.table"]
    state = optax.contrib.schedule_free_adamw(b1=0.5).init(z)
    plain.assert_close(
        new["weights.embedding.table"], optax.contrib.schedule_free_eval_params(state, y)
    )
    for name in ("weights.head.norm.scale", "optimizer.head.z.norm.scale"):
        np.testing.assert_array_equal(new[name], old[name])
    for layer in range(4):
        copy = new[f"optimizer.layers.{layer}.groups.0.z.Dense_1.kernel"]
        np.testing.assert_array_equal(copy, old[f"weights.layers.{layer}.Dense_1.kernel"])


def test_weights_with_different_counts_do_not_join_one_group(resume):
    counts = lambda name: 3 if name.startswith("optimizer.layers.1.groups.0") else 7
    with pytest.raises(InputError, match="share a count of steps") as refusal:
        resume({"PARAMETER_GROUPS": "[('Dense_1', {})]"}, {}, counts)
    assert "layers/1/" in str(refusal.value)
    assert "layers/0/" not in str(refusal.value)


def test_a_weight_is_not_taken_for_a_part_of_the_state_that_has_its_name(resume):
    block = {"BLOCK": "@Stating()"}
    old, new = resume(block, block | {"FROZEN": "'/count'"})
    assert new["optimizer.layers.0.0.count"] == old["optimizer.layers.0.0.count"] == 7


@pytest.mark.slow
def test_a_state_that_joins_its_weights_is_not_given_to_others_of_their_size(paxlite):
    flat = {"OPTIMIZER": "@flat_adam", "WEIGHT_DECAY": 0, "MAX_STEPS": 1, "EVAL_FILES": None}
    first, second = (flat | {"FROZEN": "@kernel_of()", "kernel_of.dense": n} for n in (0, 1))
    assert paxlite(*runs.light("run", **first))[0] == 0
    assert paxlite(*runs.light("run", **first | {"MAX_STEPS": 2}))[0] == 0
    status, _, log = paxlite(*runs.light("run", **second))
    assert (status, "cannot be told apart weight by weight" in log) == (2, True), log


def test_a_group_with_the_same_settings_goes_on_as_if_unbroken(paxlite, light_copy, light_unbroken):
    groups = {"PARAMETER_GROUPS": "('Dense_0/kernel', {})"}
    status, _, log = paxlite(*runs.light(light_copy, **groups), "--checkpoint_step=6")
    assert (status, "is carried over for 15 weights" in log, "afresh" in log) == (0, True, False)
    plain.assert_close(runs.history(light_copy), runs.history(light_unbroken), 1e-6)
    plain.assert_close(stored(light_copy, 10)["weights"], stored(light_unbroken, 10)["weights"])
