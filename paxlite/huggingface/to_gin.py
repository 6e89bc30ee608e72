"""The gin bindings that build an `Architecture`."""

from collections.abc import Sequence

from paxlite.huggingface.architecture import Architecture, Block

Bindings = dict[str, object]  # Each value prints as gin has it.

_NORMS = {"LayerNorm": "nn.LayerNorm", "RMSNorm": "nn.RMSNorm", "OffsetRMSNorm": "OffsetRMSNorm"}
# A macro is the same in every scope, so a block that differs binds the parameter behind it.
_PARAMETERS = {
    "HIDDEN_DIMS": "FeedForward.hidden_dims",
    "NUM_HEADS": "Attention.num_heads",
    "NUM_KV_HEADS": "Attention.num_kv_heads",
    "DIMS_PER_HEAD": "Attention.dims_per_head",
    "USE_BIAS": "Attention.use_bias",
}


def lines(a: Architecture) -> list[str]:
    """Those that make `architecture_of` give `a`, after base.gin."""
    # The block with experts has no scope. Nor has the one that sees the whole row, so that a plain
    # `Rotary.scaling` reaches it.
    main = min(a.blocks, key=lambda block: (not block.mixture, bool(block.window)))
    norm = _NORMS[a.norm]
    bindings: Bindings = {
        "NUM_LAYERS": a.layers,
        "MODEL_DIMS": a.width,
        "VOCAB_SIZE": a.vocab,
        "TIE_EMBEDDINGS": a.tied,
        "NORM": f"@{norm}()",
        f"{norm}.epsilon": a.epsilon,
        "LanguageModel.embedding_scale": a.embedding_scale,
        "LOGITS_SOFT_CAP": a.logits_soft_cap,
    }
    if not a.rotaries:
        bindings["LearnedPositions.max_length"] = a.context
    bindings |= _of_block(main)
    if main.mixture:
        bindings["BALANCE_LOSS"] = a.balance_loss
    usual = _usual(main)
    bindings = {name: v for name, v in bindings.items() if name not in usual or v != usual[name]}
    text = [f"{name} = {value}" for name, value in (bindings | _pattern(a.blocks, main)).items()]
    # With `gin/`, since the user may have saved an earlier import as llama.gin.
    included = {"gin/llama.gin": main.gated, "gin/moe.gin": main.mixture}
    return [f"include '{file}'" for file, is_needed in included.items() if is_needed] + text


def _of_block(block: Block) -> Bindings:
    bindings: Bindings = {"HIDDEN_DIMS": block.hidden, "NUM_HEADS": block.heads}
    bindings |= _of_attention(block) | _of_feed_forward(block)
    bindings["DecoderBlock.post_norm"] = "%NORM" if block.post_norm else None
    if block.rotary:
        bindings |= {"Rotary.base": block.rotary.base, "Rotary.scaling": None}
        if scaling := block.rotary.scaling:
            kind = type(scaling).__name__
            bindings["Rotary.scaling"] = f"@{kind}()"
            bindings |= {f"{kind}.{name}": value for name, value in vars(scaling).items()}
    return bindings


def _of_attention(block: Block) -> Bindings:
    if block.latents:
        fields = {f"LatentAttention.{name}": value for name, value in vars(block.latents).items()}
        return {"DecoderBlock.attention": "@LatentAttention()"} | fields
    return {
        "NUM_KV_HEADS": block.kv_heads,
        "DIMS_PER_HEAD": block.head_width,
        "USE_BIAS": block.out_bias,
        "Attention.qk_norm": "%NORM" if block.qk_norm else False,
        "Attention.qkv_bias": block.qkv_bias,
        "Attention.query_scale": block.query_scale,
        "Attention.soft_cap": block.soft_cap,
        "Attention.window": block.window,
    }


def _of_feed_forward(block: Block) -> Bindings:
    mixture = block.mixture
    bindings: Bindings = {
        "DecoderBlock.feed_forward": "@Experts()" if mixture else "@FeedForward()",
        "FeedForward.activation": f"@jax.nn.{block.activation[0]}",
        "jax.nn.gelu.approximate": block.activation[1],
        "FeedForward.use_bias": block.feed_forward_bias,
    }
    if not mixture:
        return bindings
    return bindings | {
        "NUM_EXPERTS": mixture.num_experts,
        "EXPERTS_PER_TOKEN": mixture.experts_per_token,
        "Experts.scoring": repr(mixture.scoring),
        "Experts.renormalise": mixture.renormalise,
        "Experts.routed_scale": mixture.routed_scale,
        "Experts.num_groups": mixture.num_groups,
        "Experts.groups_per_token": mixture.groups_per_token,
        "Experts.shared_experts": mixture.shared_experts,
        "ROUTER_BIAS_RATE": 0.0 if mixture.router_bias else None,  # The published bias stays.
    }


def _usual(block: Block) -> Bindings:
    """What goes without saying."""
    return {
        "NORM": "@nn.RMSNorm()" if block.gated else "@nn.LayerNorm()",
        "LanguageModel.embedding_scale": 1,
        "LOGITS_SOFT_CAP": None,
        "jax.nn.gelu.approximate": True,
        "FeedForward.use_bias": block.out_bias,
        "DecoderBlock.post_norm": None,
        "Attention.qk_norm": False,
        "Attention.qkv_bias": block.out_bias,
        "Attention.query_scale": block.head_width**-0.5,
        "Attention.soft_cap": None,
        "Attention.window": None,
        "LatentAttention.epsilon": 1e-6,
        "Rotary.scaling": None,
        "DecoderBlock.feed_forward": "@Experts()" if block.mixture else "@FeedForward()",
        "Experts.routed_scale": 1,
        "Experts.num_groups": 1,
        "Experts.groups_per_token": None,
        "Experts.shared_experts": 0,
        "ROUTER_BIAS_RATE": None,
    }


def _pattern(blocks: Sequence[Block], main: Block) -> Bindings:
    """Each block that differs from `main` gets a scope, in which its differences are bound."""
    others = [block for block in dict.fromkeys(blocks) if block != main]
    if not others:
        return {}
    bindings: Bindings = {}
    references, inherited = {main: "@DecoderBlock()"}, _of_block(main)
    for number, block in enumerate(others, 1):
        scope = _scope(block, main) + (str(number) if others[1:] else "")
        references[block] = f"@{scope}/DecoderBlock()"
        for name, value in _of_block(block).items():
            # Rotary settings of its own are all said, so that a change to the others' leaves them.
            is_own_rotary = block.rotary != main.rotary and name.startswith("Rotary.")
            if is_own_rotary or name not in inherited or value != inherited[name]:
                bindings[f"{scope}/{_PARAMETERS.get(name, name)}"] = value
    first, repeated = _first_and_repeated([references[block] for block in blocks])
    if first:
        bindings["FIRST_BLOCKS"] = _listed(first)
    return bindings | {"BLOCK": _listed(repeated)}


def _scope(block: Block, main: Block) -> str:
    if main.mixture and not block.mixture:
        return "dense"
    return "local" if block.window else "other"


def _first_and_repeated(layers: list[str]) -> tuple[list[str], list[str]]:
    """The shortest way to write `layers` as some first ones and a pattern."""
    best: tuple[int, int] = (0, len(layers))
    for period in range(1, len(layers)):
        breaks = (i + 1 for i in range(len(layers) - period) if layers[i] != layers[i + period])
        start = max(breaks, default=0)
        if (start + period, start) < (sum(best), best[0]):
            best = (start, period)
    return layers[: best[0]], layers[best[0] : sum(best)]


def _listed(references: list[str]) -> str:
    rows = (", ".join(references[start : start + 3]) for start in range(0, len(references), 3))
    return "[" + ",\n  ".join(rows) + "]"
