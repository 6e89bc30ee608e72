"""Prints what each policy keeps for one layer and one row of gin/gpt3_126m.gin, by the planner.

That is what one more microbatch adds to the first of two stages under GPipe, which holds them all.
"""

from paxlite import CheckpointPolicy, config
from paxlite.planner.request import Request

LAYERS = 3


def held(policy: CheckpointPolicy, rows: int) -> tuple[float, float]:
    macros = {"NUM_STAGES": 2, "NUM_LAYERS": 2 * LAYERS, "LAYER_SPLIT": [LAYERS, LAYERS]}
    macros |= {"ICI_MESH_SHAPE": None, "PIPELINE_SCHEDULE": "gpipe", "CHECKPOINT_POLICY": policy}
    macros |= {"NUM_MICROBATCHES": rows, "BATCH_SIZE": rows, "PERCORE_BATCH_SIZE": None}
    bindings = [f"{name} = {value}" for name, value in macros.items()]
    first, _ = Request(config.load(["gpt3_126m.gin"], bindings).experiment).plan().memory
    return first.activations, first.host


if __name__ == "__main__":
    print("| policy | MiB on the device | MiB on the host |\n|---|---|---|")
    for policy in CheckpointPolicy:
        pairs = zip(held(policy, 4), held(policy, 5), strict=True)
        device, host = ((more - less) / LAYERS / 2**20 for less, more in pairs)
        print(f"| `{policy}` | {device:.0f} | {host:.0f} |")
