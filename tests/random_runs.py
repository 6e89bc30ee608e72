"""Whole runs, drawn at random: a model, how it is trained, and its layout."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from paxlite import CheckpointPolicy
from tests import plain

SCHEDULES = ["zbv", "spmd", "v_half", "1f1b", "gpipe", "interleaved", "zero_bubble"]
FOR_ANY_BLOCK = ["save_everything", "save_dot_only", "save_nothing", "save_iteration_input"]
FOR_ANY_BLOCK += ["offload_layer_input"]

DENSE, SPARSE = "@DecoderBlock()", "@sparse/DecoderBlock()"
USERS = ["@Mixer()", "@Sower()", "@ByDepth()"]  # The last two sow losses.
PATTERNS = [[DENSE]] * 3 + [[SPARSE]] * 3 + [[block] for block in USERS[:2]]
PATTERNS += [[DENSE, SPARSE], [SPARSE, "@Sower()"], ["@ByDepth()", DENSE, DENSE]]
LATENT = {f"LatentAttention.{size}_dims": 4 for size in ("plain", "rotary", "value")}
LATENT |= {"DecoderBlock.attention": "@LatentAttention()", "LatentAttention.key_value_rank": 8}


class Run(NamedTuple):
    files: list[str]
    macros: dict
    must_refuse: list[str]  # The macros that the docs say rule it out.
    may_refuse: list[str]  # Those that do only if a limit is reached, or a pattern falls badly.


def draw_ends(pick):
    return {
        "VOCAB_SIZE": pick([256, 256, 257]),
        "TIE_EMBEDDINGS": pick([True, False]),
        "FPROP_DTYPE": pick(["float32", "float32", "bfloat16"]),
        "LanguageModel.loss_slice_tokens": pick([3, 8, 1024]),
        "Z_LOSS": pick([0, 0.01]),
        "LOGITS_SOFT_CAP": pick([None, None, 2]),
    }


def draw_attention(pick):
    return {
        "NUM_HEADS": 4,
        "NUM_KV_HEADS": pick([None, None, 2, 2, 1]),
        "USE_BIAS": pick([True, False]),
        "FUSED_QKV": pick([True, False]),
        "DROPOUT_RATE": pick([0, 0.2]),
        "Attention.window": pick([None, None, 3]),
        "BlockwiseAttention.block_size": pick([3, 4, 8]),
    }


def draw_experts(pick):
    return {
        "sparse/DecoderBlock.feed_forward": "@Experts()",
        "NUM_EXPERTS": 4,
        "EXPERTS_PER_TOKEN": pick([1, 2, 2, 3]),
        "EXPERT_CAPACITY": pick([None, None, 1.0]),
        "BALANCE_LOSS": pick([0, 0.1]),
        "ROUTER_BIAS_RATE": pick([None, 0.05]),
        "Experts.scoring": pick(["softmax", "sigmoid"]),
        "Experts.renormalise": pick([True, False]),
        "Experts.shared_experts": pick([0, 1]),
        "TileLoop.tile_sizes": pick([(8,), (4, 8)]),
        "USE_BIAS": False,
        "FPROP_DTYPE": "float32",  # In bfloat16, a near tie can go to another expert.
    }


def draw_layout(pick, schedule, policies, period=1, has_experts=False):
    """Mostly one that can run. Now and then the batch or the split is one that cannot."""
    stages, microbatches = pick([1, 2, 2, 2, 3, 4]), pick([1, 2, 3, 5])
    axes = ["replica", "data", "context", "model", *["expert"] * has_experts]
    sizes = itertools.product((1, 2), repeat=len(axes))
    mesh = dict(zip(axes, pick([s for s in sizes if stages * math.prod(s) <= 8]), strict=True))
    passes = pick({"interleaved": [1, 2, 2, 3], "zbv": [1, 2, 2, 3]}.get(schedule, [1, 1, 2]))
    if schedule == "v_half":
        passes = 2
    is_uniform = schedule == "spmd" and pick(range(8))
    split = [period if is_uniform else pick([0, 1, 1, 2, 3]) for _ in range(stages * passes)]
    split[0] += not sum(split)
    rows = microbatches * _batch_ways(mesh) * pick([1, 2])
    return {
        "NUM_LAYERS": sum(split),
        "NUM_STAGES": stages,
        "NUM_MICROBATCHES": microbatches,
        "PIPELINE_SCHEDULE": schedule,
        "CHUNKS_PER_STAGE": passes,
        "LAYER_SPLIT": pick([split, split, None]),
        "CHECKPOINT_POLICY": [pick(policies) for _ in range(1 if is_uniform else stages)],
        "ICI_MESH_SHAPE": {"stage": stages, **mesh},
        "BATCH_SIZE": rows + (not pick(range(20))),
        "USE_REPEATED_LAYER": pick([True, False]),
        "GATHER_WEIGHTS_ONCE": pick([True, False]),
        "OFFLOAD_OPTIMIZER": pick([False, False, True]),
        "MAX_LIVE_MICROBATCHES": pick([None] * 5 + [1, 2]),
        "SHARDING_TOLERANCE": 1,
    }


def draw_training(pick, layers, has_projections):
    """Everything, or adapters, or all but some weights."""
    kind = pick(["all", "all", "frozen", "frozen", *["adapters"] * 2 * has_projections])
    layer = pick(range(layers))
    if kind == "adapters":
        targets = pick([None, None, "'attention'", f"'^layers/{layer}/'"])
        return {"LORA_RANK": pick([2, 3]), "LORA_ALPHA": pick([None, 5]), "LORA_TARGETS": targets}
    if kind == "frozen":
        lower = ["^embedding/", f"^layers/({'|'.join(map(str, range(layer + 1)))})/"]
        some = ["^embedding/"], ["^layers/"], ["^head/"], [f"^layers/{layer}/"], ["kernel$"]
        return {"FROZEN": pick([lower, lower, *some])}
    return {}


def schedule_of(seed):
    return SCHEDULES[seed % len(SCHEDULES)]


def draw(seed):
    """Runs without end, all under the seed's schedule."""
    pick, schedule = random.Random(seed).choice, schedule_of(seed)
    while True:
        pattern, first = pick(PATTERNS), [pick([DENSE, *USERS])] * (not pick(range(6)))
        blocks = {*pattern, *first}
        has_decoder = bool(blocks & {DENSE, SPARSE})
        macros = draw_ends(pick) | {"BLOCK": _listed(pattern), "FIRST_BLOCKS": _listed(first)}
        if has_decoder:
            macros |= draw_attention(pick) if pick(range(5)) else LATENT | {"NUM_HEADS": 4}
        if SPARSE in blocks:
            macros |= draw_experts(pick)
        policies = list(map(str, CheckpointPolicy)) if has_decoder else FOR_ANY_BLOCK
        macros |= draw_layout(pick, schedule, policies, len(pattern), SPARSE in blocks)
        if macros["NUM_LAYERS"] < len(first) + len(pattern):  # A block would be left out.
            continue
        macros |= draw_training(pick, macros["NUM_LAYERS"], has_decoder)
        yield Run(["llama.gin"] * pick([0, 1]), macros, *_grounds_for_refusal(macros))


def batch(seed, rows):
    """Its last row ends in padding."""
    drawn = plain.random_batch(seed, rows)
    is_real = np.ones_like(drawn.counted)
    is_real[-1, 6:] = False
    counted = drawn.counted & is_real
    counted[0, 0] = True
    return drawn._replace(counted=counted, segment_ids=drawn.segment_ids * is_real)


def _listed(blocks):
    return f"[{', '.join(blocks)}]"


def _batch_ways(mesh):
    return mesh["replica"] * mesh["data"] * mesh.get("expert", 1)


def _grounds_for_refusal(macros):
    mesh, schedule, split = (
        macros[m] for m in ("ICI_MESH_SHAPE", "PIPELINE_SCHEDULE", "LAYER_SPLIT")
    )
    stages, microbatches = mesh["stage"], macros["NUM_MICROBATCHES"]
    is_mixed = len(set(macros["CHECKPOINT_POLICY"])) > 1
    if split:
        is_even = len(set(split)) == 1
    else:
        is_even = macros["NUM_LAYERS"] % (stages * macros["CHUNKS_PER_STAGE"]) == 0
    must = {
        "BATCH_SIZE": macros["BATCH_SIZE"] % (microbatches * _batch_ways(mesh)),
        "NUM_KV_HEADS": macros.get("NUM_KV_HEADS") == 1 and mesh["model"] > 1,
        "NUM_LAYERS": not split and macros["NUM_LAYERS"] < stages,
        "NUM_MICROBATCHES": schedule == "v_half" and microbatches < stages,
        "PIPELINE_SCHEDULE": schedule == "spmd" and (is_mixed or not is_even),
    }
    has_one_kind = "," not in macros["BLOCK"] and macros["FIRST_BLOCKS"] == "[]"
    names_a_layer = "^layers/" in f"{macros.get('FROZEN')} {macros.get('LORA_TARGETS')}"
    may = {
        "MAX_LIVE_MICROBATCHES": macros["MAX_LIVE_MICROBATCHES"]
        and schedule in ("1f1b", "gpipe", "v_half", "spmd"),
        "chunks that are alike": schedule == "spmd" and (names_a_layer or not has_one_kind),
        "LORA_TARGETS": names_a_layer and not has_one_kind,  # That layer may be a user's block.
    }
    return ([macro for macro, applies in grounds.items() if applies] for grounds in (must, may))
