"""What the GPU compiler makes of Llama 3 8B's layers on packed rows. It needs the `cuda` extra.

    python benchmarks/gpu_attention.py [h100:mosaic_gpu] [a100:cudnn] ... [NAME=VALUE ...]

For two layers and one row, it gives each pass's kernel calls, its loops and its scratch.
"""

import re
import sys
from typing import NamedTuple

from jax.stages import Compiled

from paxlite import config
from paxlite.jobs import backend
from paxlite.planner import compiler
from paxlite.planner.request import Request
from paxlite.planner.topologies import Topology

KERNELS = {"mosaic_gpu": "MosaicGpu", "cudnn": "Cudnn", "blockwise": "Blockwise"}
CASES = ["h100:mosaic_gpu", "h100:cudnn", "h100:blockwise", "a100:cudnn", "a100:blockwise"]
LENGTHS = 8192, 32768


class Pass(NamedTuple):
    kernel_calls: int
    loops: int  # The scan over the layers is one.
    scratch: int

    @classmethod
    def of(cls, executable: Compiled) -> "Pass":
        text = executable.as_text()
        calls = re.findall(r'custom_call_target="(?:mosaic_gpu|__cudnn\$fmha)', text)
        scratch = executable.memory_analysis().temp_size_in_bytes
        return cls(len(calls), text.count(" while("), scratch)


def passes(gpu: str, kernel: str, length: int, more: list[str]) -> dict[str, Pass]:
    bindings = ["NUM_LAYERS = 2", "BATCH_SIZE = 1", f"MAX_SEQ_LEN = {length}", *more]
    bindings.append(f"ATTENTION_KERNEL = @{KERNELS[kernel]}Attention()")
    experiment, topology = config.load(["llama3_8b.gin"], bindings).experiment, f"{gpu}:1"
    request = Request(experiment, topology)
    found = compiler.compiled(
        experiment, request.machine, Topology.parse(topology), request.devices
    ).executables()
    return {
        program.name: Pass.of(executable)
        for program, executable in found.items()
        if program.owner.startswith("layers") and program.name in ("forward", "backward")
    }


def main(cases: list[str], bindings: list[str]) -> None:
    print("| GPU | kernel | pass | kernel calls | loops | scratch, MiB | ratio |")
    print("|---|---|---|---|---|---|---|")
    for gpu, kernel in (case.split(":") for case in cases):
        short, long = (passes(gpu, kernel, length, bindings) for length in LENGTHS)
        for kind, a, b in zip(short, short.values(), long.values(), strict=True):
            print(
                f"| {gpu} | {kernel} | {kind} | {a.kernel_calls}, {b.kernel_calls} "
                f"| {a.loops}, {b.loops} | {a.scratch / 2**20:,.0f}, {b.scratch / 2**20:,.0f} "
                f"| {b.scratch / a.scratch:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    backend.use_no_accelerator()
    given = sys.argv[1:]
    main([a for a in given if "=" not in a] or CASES, [a for a in given if "=" in a])
