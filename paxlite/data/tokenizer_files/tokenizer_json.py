"""The format of `tokenizer.json`, as plain data.

Versions 0 and 1 of `tokenizers` build a tokenizer through different calls, but read the same file.
So a tokenizer is put together here, and the library only runs it.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paxlite.storage.json_values import Json, JsonObject

SPACE = "\u2581"  # SentencePiece's mark for one.


@dataclasses.dataclass(frozen=True)
class Added:
    """A token that is looked for in the text before the model sees it."""

    content: str
    special: bool = True
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False

    @classmethod
    def read(cls, entry: str | JsonObject) -> "Added":
        if isinstance(entry, str):
            return cls(entry)
        if not isinstance(entry, dict) or not isinstance(entry.get("content"), str):
            raise ValueError(f"{entry!r} is no token")
        flags = {name: bool(entry.get(name)) for name in ("single_word", "lstrip", "rstrip")}
        special = bool(entry.get("special"))
        return cls(entry["content"], special, bool(entry.get("normalized", not special)), **flags)


class Frame(NamedTuple):
    """The ids that a tokenizer puts round a text."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


def file(model: JsonObject, **parts: JsonObject | None) -> JsonObject:
    absent = ["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"]
    return {"version": "1.0", "added_tokens": [], **dict.fromkeys(absent), **parts, "model": model}


def model_type(model: JsonObject) -> str:
    """Early files leave it to be told from the fields."""
    if "type" in model:
        return model["type"]
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"


def ids(content: JsonObject) -> dict[str, int]:
    """Of the model's tokens and the added ones."""
    vocab = content["model"]["vocab"]
    if isinstance(vocab, list):
        vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in content["added_tokens"]}


def with_added(content: JsonObject, tokens: Sequence[Added]) -> JsonObject:
    """A token keeps the id that it has, or takes the next.

    A later entry for it replaces an earlier one, except that a special token stays special.
    """
    known = ids(content)
    entries = {entry["content"]: entry for entry in content["added_tokens"]}
    next_id = max([len(content["model"]["vocab"]), *(e["id"] + 1 for e in entries.values())])
    for token in tokens:
        if not token.content:
            continue
        if token.content not in known:
            known[token.content] = next_id
        next_id = max(next_id, known[token.content] + 1)
        entry = {"id": known[token.content]} | dataclasses.asdict(token)
        if entries.get(token.content, entry)["special"]:
            entry["special"] = True
        entries[token.content] = entry
    return content | {"added_tokens": sorted(entries.values(), key=lambda entry: entry["id"])}


def steps(part: JsonObject | None) -> Iterator[JsonObject]:
    """Those of a normalizer, a pre-tokenizer or a post-processor, with sequences opened."""
    if part is None:
        return
    if part["type"] != "Sequence":
        yield part
        return
    for key in ("normalizers", "pretokenizers", "processors"):
        for inner in part.get(key, ()):
            yield from steps(inner)


def frame(content: JsonObject) -> Frame:
    before: list[int] = []
    after: list[int] = []
    for step in steps(content.get("post_processor")):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            before, after = [step["cls"][1], *before], [*after, step["sep"][1]]
        elif step["type"] == "TemplateProcessing":
            (text,) = (place for place, item in enumerate(step["single"]) if "Sequence" in item)
            before = _template_ids(step, slice(text)) + before
            after = after + _template_ids(step, slice(text + 1, None))
    return Frame(tuple(before), tuple(after))


def _template_ids(step: JsonObject, where: slice) -> list[int]:
    names = [item["SpecialToken"]["id"] for item in step["single"][where]]
    return [token for name in names for token in step["special_tokens"][name]["ids"]]


def with_frame(content: JsonObject, before: str | None, after: str | None) -> JsonObject:
    """Each text gets these tokens round it, in place of any others."""
    if not before and not after:
        return content | {"post_processor": None}

    def framed(text: str) -> list[JsonObject]:
        items = [("SpecialToken", before), ("Sequence", text), ("SpecialToken", after)]
        return [{kind: {"id": name, "type_id": 0}} for kind, name in items if name]

    known = ids(content)
    names = [name for name in (before, after) if name]
    template = {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": {n: {"id": n, "ids": [known[n]], "tokens": [n]} for n in names},
    }
    return content | {"post_processor": template}


def bpe(vocab: dict[str, int], merges: list[Json], **options: Json) -> JsonObject:
    return {"type": "BPE", **options, "vocab": vocab, "merges": merges}


def sequence(kind: str, *parts: JsonObject) -> JsonObject:
    return {"type": "Sequence", kind: list(parts)}


def replace(text: str, by: str) -> JsonObject:
    return {"type": "Replace", "pattern": {"String": text}, "content": by}


def replace_matches(expression: str, by: str) -> JsonObject:
    return {"type": "Replace", "pattern": {"Regex": expression}, "content": by}


def isolate(expression: str) -> JsonObject:
    pattern = {"Regex": expression}
    return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}


def byte_level(add_prefix_space: bool = False, use_regex: bool = True) -> JsonObject:
    options = {"add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel"} | options


def metaspace(prepend_scheme: str, split: bool) -> JsonObject:
    options = {"replacement": SPACE, "prepend_scheme": prepend_scheme, "split": split}
    return {"type": "Metaspace"} | options


def piece_decoder(drops_first_space: bool) -> JsonObject:
    parts: list[JsonObject] = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if drops_first_space:
        parts.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return sequence("decoders", *parts)
