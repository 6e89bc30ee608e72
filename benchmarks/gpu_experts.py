"""What the GPU compiler makes of Mixtral's layers, with more experts. It needs the `cuda` extra.

    python benchmarks/gpu_experts.py [8] [16] ... [NAME=VALUE ...]

For two layers and one row on an H100, it gives each pass's calls of the experts' kernel, its loops
and its scratch.
"""

import re
import sys

from paxlite import config
from paxlite.jobs import backend
from paxlite.planner import compiler
from paxlite.planner.request import Request
from paxlite.planner.topologies import Topology

FILES = ["mixtral_8x7b.gin"]
SETTINGS = ["NUM_LAYERS = 2", "BATCH_SIZE = 1"]
TOPOLOGY = "h100:1"
CALL = re.compile(r'custom_call_target="mosaic_gpu.*op_name="[^"]*/ragged_\w*dot_sm90/')


def main(counts: list[str], bindings: list[str]) -> None:
    print("| experts | pass | kernel calls | loops | scratch, MiB |")
    print("|---|---|---|---|---|")
    for count in counts:
        experiment = config.load(FILES, [*SETTINGS, f"NUM_EXPERTS = {count}", *bindings]).experiment
        request = Request(experiment, TOPOLOGY)
        compilation = compiler.compiled(
            experiment, request.machine, Topology.parse(TOPOLOGY), request.devices
        )
        for program, executable in compilation.executables().items():
            if program.owner.startswith("layers") and program.name in ("forward", "backward"):
                text, memory = executable.as_text(), executable.memory_analysis()
                print(
                    f"| {count} | {program.name} | {len(CALL.findall(text))} "
                    f"| {text.count(' while(')} | {memory.temp_size_in_bytes / 2**20:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    backend.use_no_accelerator()
    given = sys.argv[1:]
    main([a for a in given if "=" not in a] or ["8", "16", "64"], [a for a in given if "=" in a])
