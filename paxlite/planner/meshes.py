"""The meshes that a search tries for some devices."""

import itertools
import math
from collections.abc import Iterator

from paxlite.hardware.mesh import MeshShape, Shape


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def every_mesh(devices: int, together: int, most_stages: int) -> Iterator[MeshShape]:
    """Each way to share out the devices, of which `together` lie in one host or slice.

    `model`, `context` and `expert` hold every layer up, so they stay within it. What room is left
    there goes to the axis that sends the most: `data`, then `replica`, and last `stage`.
    """
    for model, context, expert in itertools.product(divisors(together), repeat=3):
        room, odd = divmod(together, model * context * expert)
        if odd:
            continue
        rest = devices // together * room
        for stage in (n for n in divisors(rest) if n <= most_stages):
            for data in divisors(rest // stage):
                replica = rest // stage // data
                near_data = math.gcd(room, data)
                near_replica = math.gcd(room // near_data, replica)
                near = room // near_data // near_replica, near_replica, near_data
                far = (total // n for total, n in zip((stage, replica, data), near, strict=True))
                yield MeshShape(Shape(*near, expert, context, model), Shape(*far))
