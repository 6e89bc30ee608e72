"""AdamW's weight decay, for an optimizer that cannot be told to spare norms and biases itself."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from paxlite import trees
from paxlite.optimizer import shadows
from paxlite.trees import Tree, Weights


def is_decayed(weights: Weights) -> Tree:
    """Matrices are. The name matters too, since the biases of Flax's attention have two axes."""

    def is_matrix(path: KeyPath, weight: jax.Array) -> bool:
        return weight.ndim >= 2 and trees.name_of(path[-1:]) not in ("bias", "scale")

    return jax.tree.map_with_path(is_matrix, weights)


def matrices(weights: Weights) -> dict[str, jax.Array]:
    """The weights that are decayed, by name."""
    decayed = trees.by_name(is_decayed(weights))
    return {name: weight for name, weight in trees.by_name(weights).items() if decayed[name]}


@dataclasses.dataclass(frozen=True)
class Update:
    """What an optimizer has done for one layer."""

    changes: Weights
    old_state: optax.OptState
    state: optax.OptState

    def steps(self) -> dict[str, jax.Array]:
        """By each weight's name, the step of descent. A schedule-free optimizer takes it in `z`."""
        old, new = trees.by_name(self.old_state), trees.by_name(self.state)
        steps = trees.by_name(self.changes)
        for name, shadow in schedule_free(self.state).items():
            steps[name] = new[shadow.copy] - old[shadow.copy]
        return steps

    def decayed(self, shrinkage: dict[str, jax.Array]) -> "Update":
        """This update, had the step of each of these weights been lower by that much."""
        old, new = trees.by_name(self.old_state), trees.by_name(self.state)
        changes, averaged = trees.by_name(self.changes), schedule_free(self.state)
        for name, amount in shrinkage.items():
            if shadow := averaged.get(name):
                new[shadow.copy] = (new[shadow.copy] - amount).astype(new[shadow.copy].dtype)
                changes[name] = changes[name] - _share_of_z(shadow, old, new) * amount
            else:
                changes[name] = changes[name] - amount
        return self._replaced(changes, new)

    def with_matrices_of(self, other: "Update") -> "Update":
        """This update for norms and biases, and `other` for the matrices and their state."""
        changes = matrices(other.changes)
        endings = tuple(f".{name}" for name in changes)
        state = {n: leaf for n, leaf in trees.by_name(other.state).items() if n.endswith(endings)}
        return self._replaced(changes, state)

    def _replaced(self, changes: dict[str, jax.Array], state: dict[str, jax.Array]) -> "Update":
        return dataclasses.replace(
            self,
            changes=trees.replaced(self.changes, changes),
            state=trees.replaced(self.state, state),
        )


def schedule_free(state: optax.OptState) -> dict[str, shadows.Shadow]:
    """By name, the weights that a schedule-free optimizer trains."""
    found = shadows.find(trees.by_name(state))
    return {name: shadow for name, shadow in found.items() if shadow.kind is shadows.SCHEDULE_FREE}


def _share_of_z(
    shadow: shadows.Shadow, old: dict[str, jax.Array], new: dict[str, jax.Array]
) -> jax.Array:
    """How much of a step in `z` reaches the weight: directly, and through the running average."""
    b1, weight_sum = new[shadow.field("b1")], shadow.field("weight_sum")
    in_average = jnp.where(new[weight_sum] > 0, 1 - old[weight_sum] / new[weight_sum], 0)
    return 1 - b1 + b1 * in_average
