"""The classes of `transformers` 5, and which of them it picks for a folder.

A class takes only the vocabulary and the merges from the tokenizer's file. It brings its own way to
normalise and split text, whatever the file says, and its own special tokens.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from paxlite.data.tokenizer_files import tokenizer_json as tj
from paxlite.data.tokenizer_files.side_files import MODEL_CONFIG, SETTINGS, SideFiles, refusal
from paxlite.storage.json_values import JsonObject

AS_IT_IS = (
    "To take the tokenizer's file as it is, put it in a folder without a config.json, beside a "
    f"{SETTINGS} whose tokenizer_class is PreTrainedTokenizerFast"
)


class TokenizerClass(NamedTuple):
    name: str
    model: str  # The kind that it runs.
    rebuild: Callable[[JsonObject, SideFiles], JsonObject]
    named: Mapping[str, str | None]  # Its special tokens, unless a side file names others.
    files: tuple[str, ...] = ()  # Those that it can start from, besides a tokenizer.json.
    frame: tuple[str | None, str | None] | None = None  # The roles that it always puts round text.


def _gpt2(source: JsonObject, side: SideFiles) -> JsonObject:
    model = tj.bpe(source["model"]["vocab"], source["model"]["merges"])
    split = tj.byte_level(side.flag("add_prefix_space", False))
    return tj.file(model, pre_tokenizer=split, decoder=tj.byte_level())


def _gpt_neox(source: JsonObject, side: SideFiles) -> JsonObject:
    return _gpt2(source, side) | {"normalizer": {"type": "NFC"}}


def _qwen2(source: JsonObject, side: SideFiles) -> JsonObject:
    words = [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    to_bytes = tj.byte_level(side.flag("add_prefix_space", False), use_regex=False)
    split = tj.sequence("pretokenizers", tj.isolate("|".join(words)), to_bytes)
    return _gpt_neox(source, side) | {"pre_tokenizer": split}


def _llama(source: JsonObject, side: SideFiles) -> JsonObject:
    adds_space = side.flag("add_prefix_space", True)
    scheme = "always" if side.flag("legacy", False) else "first"
    given = source["model"]
    return tj.file(
        tj.bpe(given["vocab"], given["merges"], fuse_unk=True, byte_fallback=True),
        pre_tokenizer=tj.metaspace(scheme if adds_space else "never", split=False),
        decoder=tj.piece_decoder(adds_space),
    )


def _gemma(source: JsonObject, side: SideFiles) -> JsonObject:
    given, unknown = source["model"], _unknown(side, "<unk>")
    model = tj.bpe(
        given["vocab"], given["merges"], unk_token=unknown, fuse_unk=True, byte_fallback=True
    )
    return tj.file(model, normalizer=tj.replace(" ", tj.SPACE), decoder=tj.piece_decoder(False))


def _unigram(source: JsonObject, unknown_id: int, adds_space: bool) -> JsonObject:
    model = {"type": "Unigram", "unk_id": unknown_id, "vocab": source["model"]["vocab"]}
    rules = (step for step in tj.steps(source.get("normalizer")) if step["type"] == "Precompiled")
    marks = tj.metaspace("always" if adds_space else "never", split=True)
    split = tj.sequence("pretokenizers", {"type": "WhitespaceSplit"}, marks)
    return tj.file(model, normalizer=next(rules, None), pre_tokenizer=split, decoder=marks)


def _t5(source: JsonObject, side: SideFiles) -> JsonObject:
    return _unigram(source, unknown_id=2, adds_space=True)


def _xlm_roberta(source: JsonObject, side: SideFiles) -> JsonObject:
    return _unigram(source, unknown_id=3, adds_space=side.flag("add_prefix_space", True))


def _bert(source: JsonObject, side: SideFiles) -> JsonObject:
    model = {
        "type": "WordPiece",
        "unk_token": _unknown(side, "[UNK]"),
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": source["model"]["vocab"],
    }
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": side.flag("tokenize_chinese_chars", True),
        "strip_accents": side.flag("strip_accents", None),
        "lowercase": side.flag("do_lower_case", True),
    }
    return tj.file(
        model,
        normalizer=normalizer,
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )


def _unknown(side: SideFiles, default: str) -> str:
    token = side.named.get("unk_token")
    return token.content if token else default


def _named(**tokens: str | None) -> dict[str, str | None]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END = "<|endoftext|>"
_OF_GPT2 = _named(bos=_END, eos=_END, unk=_END, pad=None)
_OF_LLAMA = _named(bos="<s>", eos="</s>", unk="<unk>")
_OF_GEMMA = _named(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_OF_T5 = _named(eos="</s>", unk="<unk>", pad="<pad>")
_OF_BERT = _named(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_OF_ROBERTA = _OF_LLAMA | _named(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_PAIR, _PIECES = ("vocab.json",), ("tokenizer.model",)

GPT2 = TokenizerClass("GPT2Tokenizer", "BPE", _gpt2, _OF_GPT2, _PAIR)
GPT_NEOX = TokenizerClass(
    "GPTNeoXTokenizer", "BPE", _gpt_neox, _OF_GPT2 | _named(pad="<|padding|>"), _PAIR
)
QWEN2 = TokenizerClass(
    "Qwen2Tokenizer", "BPE", _qwen2, _OF_GPT2 | _named(bos=None, pad=_END), _PAIR
)
ROBERTA = TokenizerClass(
    "RobertaTokenizer", "BPE", _gpt2, _OF_ROBERTA, _PAIR, frame=("cls_token", "sep_token")
)
LLAMA = TokenizerClass("LlamaTokenizer", "BPE", _llama, _OF_LLAMA, _PIECES)
GEMMA = TokenizerClass("GemmaTokenizer", "BPE", _gemma, _OF_GEMMA, _PIECES)
T5 = TokenizerClass(
    "T5Tokenizer", "Unigram", _t5, _OF_T5, (*_PIECES, "spiece.model"), frame=(None, "eos_token")
)
XLM_ROBERTA = TokenizerClass(
    "XLMRobertaTokenizer", "Unigram", _xlm_roberta, _OF_ROBERTA, frame=("bos_token", "eos_token")
)
BERT = TokenizerClass(
    "BertTokenizer", "WordPiece", _bert, _OF_BERT, frame=("cls_token", "sep_token")
)
_CLASSES = (GPT2, GPT_NEOX, QWEN2, ROBERTA, LLAMA, GEMMA, T5, XLM_ROBERTA, BERT)


def _each(names: str, kind: TokenizerClass | None) -> dict[str, TokenizerClass | None]:
    return dict.fromkeys(names.split(), kind)


# In these tables, None is no class: the file is run as it is.
BY_NAME = {
    **{kind.name: kind for kind in _CLASSES},
    **_each("PreTrainedTokenizer TokenizersBackend BloomTokenizer", None),
    "BartTokenizer": ROBERTA,
    "CodeGenTokenizer": GPT2,
    "DistilBertTokenizer": BERT,
}
# For a folder that names no class, by its `model_type`.
USUAL = {
    **_each("llama bloom falcon", None),
    **_each("gpt2 codegen dbrx gpt_neo gptj opt phi starcoder2", GPT2),
    **_each("gpt_neox falcon_mamba mamba mamba2 mpt olmo olmoe rwkv", GPT_NEOX),
    **_each("qwen2_moe qwen3 qwen3_moe qwen3_next", QWEN2),
    **_each("gemma gemma2 gemma3 gemma3_text recurrent_gemma", GEMMA),
    **_each("t5 mt5", T5),
    **_each("bert distilbert electra", BERT),
    **_each("roberta bart", ROBERTA),
    "xlm-roberta": XLM_ROBERTA,
}
# Whatever class the folder names.
IMPOSED = {
    "qwen2": QWEN2,
    **_each(
        "arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe flex_olmo "
        "fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2 "
        "gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax "
        "hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear kosmos-2 llava "
        "llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 "
        "ministral ministral3 mistral mistral3 mistral_large4 mixtral modernbert "
        "modernbert-decoder molmo molmo2 nemotron nystromformer olmo2 olmo3 olmo_hybrid opencua "
        "openvla paddleocr_vl pegasus_x persimmon phi3 phi3_v phimoe pix2struct pixtral smolvlm "
        "stablelm step3_vl umt5 vipllava voxtral xlm-roberta-xl",
        None,
    ),
}
# These impose a class that is not above.
_IMPOSING_ANOTHER = ("qwen3_5", "qwen4_exp", "siglip2", "hyperclovax_vision_v2")


def chosen(side: SideFiles, is_byte_level: bool) -> TokenizerClass | None:
    model_type = side.model_type or ""
    if model_type in IMPOSED:
        return IMPOSED[model_type]
    if side.class_name and not model_type.startswith(_IMPOSING_ANOTHER):
        if side.class_name not in BY_NAME:
            raise refusal(
                side.folder / (SETTINGS if side.settings.get("tokenizer_class") else MODEL_CONFIG),
                f"paxlite does not know the ids of its tokenizer_class, {side.class_name}. It "
                f"knows {', '.join(kind.name for kind in _CLASSES)}. {AS_IT_IS}",
            )
        kind = BY_NAME[side.class_name]
        # Many byte-level tokenizers are published under Llama's name, and `transformers` knows it.
        return None if kind is LLAMA and is_byte_level else kind
    if model_type and model_type not in USUAL:
        raise refusal(
            side.folder / MODEL_CONFIG,
            f"paxlite does not know the tokenizer of its model_type, {model_type}. {AS_IT_IS}",
        )
    return USUAL.get(model_type)
