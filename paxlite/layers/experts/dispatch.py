"""Takes tokens to rows, sorted by expert on the experts' devices, and brings the results back.

Each direction is the other's transpose, so both passes only ever gather. Over the `expert` axis:

- Without a capacity, every device is given all the tokens, and takes those for its own experts.
  It has rows for the worst case, in which they all choose those.
- With one, each choice has a slot of its own, and only the slots are sent, each to one device.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxlite.hardware.sharding import on_each_device
from paxlite.layers.derivatives import with_transpose
from paxlite.layers.experts.router import Choices
from paxlite.layers.experts.ways import Ways


class _Places(NamedTuple):
    """Which choice has which row. An index past the end stands for none.

    Values are `[N, C, width]`, or `[N, 1, width]` where a token's serves all its choices.
    """

    row_NC: jax.Array
    choice_R: jax.Array  # Among all the tokens' choices, flattened.

    @classmethod
    def at(cls, row_NC: jax.Array, rows: int) -> "_Places":
        none = jnp.full(rows, row_NC.size)
        return cls(row_NC, none.at[row_NC.ravel()].set(jnp.arange(row_NC.size), mode="drop"))

    @classmethod
    def sorted(cls, expert_NC: jax.Array, experts: int, rows: int) -> tuple["_Places", jax.Array]:
        """The choices of experts from 0 up to `experts`, in their order; and each one's count."""
        expert = expert_NC.ravel()
        expert = jnp.where((expert >= 0) & (expert < experts), expert, experts)
        sizes_E = (expert[:, None] == jnp.arange(experts)).sum(axis=0)
        order = jnp.argsort(expert, stable=True)[:rows]
        choice_R = jnp.where(jnp.arange(rows) < sizes_E.sum(), order, expert.size)
        row = cls.at(choice_R[:, None], expert.size).choice_R
        return cls(row.reshape(expert_NC.shape), choice_R), sizes_E

    def spread(self, values: jax.Array) -> jax.Array:
        served = self.row_NC.shape[1] // values.shape[1]
        return _take(values.reshape(-1, values.shape[-1]), self.choice_R // served)

    def collect(self, rows: jax.Array, per_token: int) -> jax.Array:
        values = _take(rows, self.row_NC)
        return values.sum(axis=1, keepdims=True) if per_token == 1 else values


class _Plan(NamedTuple):
    """One device's."""

    rows: _Places
    slots: _Places | None = None


class Route(NamedTuple):
    """The way of one layer's tokens. Every array is each device's own, one after another."""

    plan: _Plan
    sizes_E: jax.Array  # How many rows each of a device's experts has.
    ways: Ways
    length: int  # Of a device's part of each of the batch's rows.

    def tokens_to_rows(self, x_BTD: jax.Array) -> jax.Array:
        there, back = self._both_ways(per_token=1)
        return with_transpose(there, back)(x_BTD[:, :, None], self.plan)

    def choices_to_rows(self, values_BTC: jax.Array) -> jax.Array:
        there, back = self._both_ways(per_token=values_BTC.shape[-1])
        return with_transpose(there, back)(values_BTC[..., None], self.plan)

    def rows_to_tokens(self, y_RD: jax.Array) -> jax.Array:
        """The sum of each token's rows, over all the devices."""
        there, back = self._both_ways(per_token=1)
        return with_transpose(back, there)(y_RD, self.plan)[:, :, 0]

    def _both_ways(self, per_token: int) -> tuple[Callable[..., jax.Array], ...]:
        ways, length = self.ways, self.length
        there = functools.partial(_there, ways)
        back = functools.partial(_back, ways, length, per_token)
        return (
            on_each_device(there, (ways.by_batch, ways.by_device), ways.by_device),
            on_each_device(back, (ways.by_device, ways.by_device), ways.by_batch),
        )


def route(choices: Choices, experts: int, ways: Ways) -> Route:
    most = choices.most_in_a_row
    if most is not None and ways.expert > 1:
        plan = functools.partial(_plan_with_slots, ways, experts, most)
    else:
        plan = functools.partial(_plan_with_all_tokens, ways, experts, most)
    planned = on_each_device(plan, (ways.by_batch, ways.by_batch), ways.by_device)
    own_plan, sizes_E = planned(choices.expert_BTC, choices.rank_BTC)
    return Route(own_plan, sizes_E, ways, length=choices.expert_BTC.shape[1] // ways.context)


def _plan_with_all_tokens(
    ways: Ways, experts: int, most: int | None, expert_BTC: jax.Array, _: jax.Array | None
) -> tuple[_Plan, jax.Array]:
    own = experts // ways.expert
    if ways.expert > 1:
        expert_BTC = jax.lax.all_gather(expert_BTC, "expert", tiled=True)
        expert_BTC -= jax.lax.axis_index("expert") * own
    B, T, C = expert_BTC.shape
    rows = B * min(T * C, own * (most or T))
    places, sizes_E = _Places.sorted(expert_BTC.reshape(B * T, C), own, rows)
    return _Plan(places), sizes_E


def _plan_with_slots(
    ways: Ways, experts: int, most: int, expert_BTC: jax.Array, rank_BTC: jax.Array
) -> tuple[_Plan, jax.Array]:
    """The slots lie expert by expert, and then row by row."""
    (B, T, C), own = expert_BTC.shape, experts // ways.expert
    slot_BTC = (expert_BTC * B + jnp.arange(B)[:, None, None]) * most + rank_BTC
    slots = _Places.at(slot_BTC.reshape(B * T, C), experts * B * most)
    expert_by_slot = jnp.arange(experts).repeat(B * most) % own
    received = _exchanged(jnp.where(slots.choice_R < B * T * C, expert_by_slot, own))
    places, sizes_E = _Places.sorted(received[:, None], own, len(received))
    return _Plan(places, slots), sizes_E


def _there(ways: Ways, values_BT: jax.Array, plan: _Plan) -> jax.Array:
    values = values_BT.reshape(-1, *values_BT.shape[2:])
    if plan.slots:
        values = _exchanged(plan.slots.spread(values))[:, None]
    elif ways.expert > 1:
        values = jax.lax.all_gather(values, "expert", tiled=True)
    return plan.rows.spread(values)


def _back(ways: Ways, length: int, per_token: int, rows: jax.Array, plan: _Plan) -> jax.Array:
    values = plan.rows.collect(rows, per_token)
    if plan.slots:
        values = plan.slots.collect(_exchanged(values[:, 0]), per_token)
    elif ways.expert > 1:
        values = jax.lax.psum_scatter(values, "expert", tiled=True)
    if ways.model > 1:
        values = jax.lax.psum(values, "model")
    return values.reshape(-1, length, *values.shape[1:])


def _exchanged(slots: jax.Array) -> jax.Array:
    """Each device sends the n-th part to the n-th device. Twice over, it gives `slots` again."""
    return jax.lax.all_to_all(slots, "expert", 0, 0, tiled=True)


def _take(values: jax.Array, indices: jax.Array) -> jax.Array:
    return values.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
