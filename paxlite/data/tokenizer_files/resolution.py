"""A tokenizer's file and its side files, as the one `tokenizer.json` that `transformers` runs."""

import dataclasses
import json
import logging
from pathlib import Path

from paxlite.data.tokenizer_files import classes, sentencepiece_json, side_files
from paxlite.data.tokenizer_files import tokenizer_json as tj
from paxlite.data.tokenizer_files.classes import AS_IT_IS, QWEN2, T5, TokenizerClass
from paxlite.data.tokenizer_files.side_files import SideFiles, refusal
from paxlite.data.tokenizer_files.tokenizer_json import Added
from paxlite.errors import InputError
from paxlite.storage.json_values import JsonObject

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Resolved:
    content: JsonObject
    named: dict[str, str | None]  # The special tokens, by role.
    extra: list[str]  # Those without a role.
    kind: TokenizerClass | None = None
    splits_special_tokens: bool = False  # Whether their names in a text are plain text.


@dataclasses.dataclass(frozen=True)
class _Base:
    """A tokenizer before the side files' tokens are added, with those that it proposes itself."""

    content: JsonObject
    kind: TokenizerClass | None
    named: dict[str, str | None]
    extra: list[Added]
    numbered: dict[int, Added]
    has_frame: bool  # A tokenizer.json has its own, and then `add_bos_token` counts for nothing.


def resolve(file: Path, side: SideFiles, end_token: str | None) -> Resolved:
    if file.name == "vocab.json":
        base = _of_vocab_and_merges(file, side)
    elif file.suffix.lower() == ".json":
        base = _of_tokenizer_json(file, side)
    else:
        base = _of_sentencepiece(file, side, end_token)

    named: dict[str, Added | None] = {r: Added(t) if t else None for r, t in base.named.items()}
    named |= side.named | side.own_roles
    in_order = [named[role] for role in dict.fromkeys([*side_files.ROLES, *named]) if role in named]
    with_role = [token for token in in_order if token]
    extra = base.extra if side.extra is None else side.extra

    content = _with_numbered(base.content, base.numbered, with_role, file)
    present = {entry["content"] for entry in content["added_tokens"]}
    missing = [token for token in [*with_role, *extra] if token.content not in present]
    content = tj.with_added(content, missing)
    if base.kind is QWEN2:  # It alone resets how each special token is matched.
        content = tj.with_added(content, [Added(t.content) for t in [*with_role, *extra]])

    names = {role: token.content if token else None for role, token in named.items()}
    return Resolved(
        _framed(content, base, side, names),
        names,
        [token.content for token in extra],
        base.kind,
        side.flag("split_special_tokens", False),
    )


def _of_tokenizer_json(file: Path, side: SideFiles) -> _Base:
    source = json.loads(file.read_bytes())
    if not isinstance(source, dict) or "model" not in source:
        raise ValueError("it has no model")
    own = {entry["id"]: Added.read(entry) for entry in source.get("added_tokens", [])}
    is_byte_level = '"ByteLevel"' in json.dumps(source | {"model": None})
    kind = classes.chosen(side, is_byte_level)
    named: dict[str, str | None] = {}
    if source.get("padding"):
        named["pad_token"] = source["padding"]["pad_token"]
    if kind:
        content = _rebuilt(source, kind, side, file)
        if "ByteLevel" in _splitting(content) and not is_byte_level:
            raise _misfit(file, kind, "its tokens are not byte-level ones")
        content["post_processor"] = source.get("post_processor")
        named |= kind.named
        _say_what_the_class_changes(file, kind, source, content)
    else:
        # The settings that a file was saved with would pad or cut each document.
        content = source | {"padding": None, "truncation": None, "added_tokens": []}
        content = _with_numbered(content, own, [], file)
    numbered = side.numbered if side.lists_added_tokens else side.numbered | own
    extra = side.additional or []
    if kind is T5:
        extra = _with_sentinels(extra, side)
    return _Base(content, kind, named, extra, numbered, has_frame=True)


def _of_vocab_and_merges(file: Path, side: SideFiles) -> _Base:
    kind = classes.chosen(side, is_byte_level=False)
    if not kind:
        raise refusal(
            file,
            "nothing says how it splits text. Give the whole folder, with a "
            f"{side_files.SETTINGS} that has its tokenizer_class, such as GPT2Tokenizer",
        )
    merges = file.with_name(side_files.MERGES)
    if not merges.exists():
        raise refusal(file, f"no {merges.name} beside it. Fetch that too")
    lines = merges.read_text(encoding="utf-8-sig").split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    source = tj.file(tj.bpe(json.loads(file.read_bytes()), pairs))
    content = _rebuilt(source, kind, side, file)
    extra = side.additional or []
    return _Base(content, kind, dict(kind.named), extra, side.numbered, has_frame=False)


def _of_sentencepiece(file: Path, side: SideFiles, end_token: str | None) -> _Base:
    model = sentencepiece_json.Model(file.read_bytes())
    if model.kind not in ("UNIGRAM", "BPE"):
        raise refusal(
            file,
            f"`transformers` cannot run a {model.kind.lower()} model. To have SentencePiece run "
            "it, put it in a folder of its own",
        )
    kind = classes.chosen(side, is_byte_level=False)
    extra, numbered = model.controls, side.numbered
    named: dict[str, str | None]
    if kind:
        content, named = _rebuilt(model.for_class(), kind, side, file), dict(kind.named)
    else:
        content, named = model.without_class(side.flag("legacy", True)), dict(model.named)
        if model.adds_space:
            numbered = {i: dataclasses.replace(t, normalized=False) for i, t in numbered.items()}
    if kind is T5:
        content["model"]["vocab"] += [[token.content, 0.0] for token in _sentinels(side)[::-1]]
        extra = _with_sentinels(extra, side)
    elif kind:
        extra = extra + [Added(symbol, special=False) for symbol in model.user_defined]
    if end_token and end_token in model.user_defined:
        # `transformers` makes it special in an export, which may put a space after it.
        content = tj.with_added(content, [Added(end_token)])
    return _Base(content, kind, named, extra, numbered, has_frame=False)


def _rebuilt(source: JsonObject, kind: TokenizerClass, side: SideFiles, file: Path) -> JsonObject:
    if file.name not in ("tokenizer.json", *kind.files):
        raise _misfit(file, kind, f"that class is not made from a {file.name}")
    if (model := tj.model_type(source["model"])) != kind.model:
        raise _misfit(file, kind, f"it holds a {model} model, not a {kind.model} one")
    return kind.rebuild(source, side)


def _misfit(file: Path, kind: TokenizerClass, reason: str) -> InputError:
    return refusal(file, f"its side files make it a {kind.name}, and {reason}. {AS_IT_IS}")


def _splitting(content: JsonObject) -> list[str]:
    parts = content.get("normalizer"), content.get("pre_tokenizer")
    return [step["type"] for part in parts for step in tj.steps(part)]


def _say_what_the_class_changes(
    file: Path, kind: TokenizerClass, old: JsonObject, new: JsonObject
) -> None:
    if _splitting(old) != _splitting(new):
        logger.info(
            "As in `transformers`, text is split as %s does (%s), not as %s says (%s).",
            kind.name,
            ", ".join(_splitting(new)),
            file.name,
            ", ".join(_splitting(old)),
        )


def _sentinels(side: SideFiles) -> list[Added]:
    return [Added(f"<extra_id_{index}>") for index in range(side.settings.get("extra_ids", 100))]


def _with_sentinels(extra: list[Added], side: SideFiles) -> list[Added]:
    if any("<extra_id_" in token.content for token in extra):
        return extra
    return extra + _sentinels(side)


def _with_numbered(
    content: JsonObject, numbered: dict[int, Added], with_role: list[Added], file: Path
) -> JsonObject:
    """`transformers` gives these the next free ids, whichever ones the files promise."""
    names = {token.content for token in with_role}
    tokens = [
        dataclasses.replace(token, special=token.special or token.content in names)
        for _, token in sorted(numbered.items())
    ]
    content = tj.with_added(content, tokens)
    ids = tj.ids(content)
    for promised, token in sorted(numbered.items()):
        if ids.get(token.content, promised) != promised:
            raise refusal(
                file,
                f"its added token {token.content!r} is listed with the id {promised}, and "
                f"`transformers` would give it {ids[token.content]}. Make its folder's files "
                "agree, with no gap between ids",
            )
    return content


def _framed(
    content: JsonObject, base: _Base, side: SideFiles, names: dict[str, str | None]
) -> JsonObject:
    """With the tokens that go before and after each text."""
    if base.kind and base.kind.frame:
        before, after = (names[role] if role else None for role in base.kind.frame)
        content = tj.with_frame(content, before, after)
    elif not base.has_frame:
        before = names.get("bos_token") if side.flag("add_bos_token", False) else None
        after = names.get("eos_token") if side.flag("add_eos_token", False) else None
        content = tj.with_frame(content, before, after)
    elif base.kind is classes.GPT_NEOX:  # It drops the file's.
        content = tj.with_frame(content, None, None)

    starts = bool(tj.frame(content).before)
    if side.flag("add_bos_token", starts) != starts:
        logger.warning(
            "%s has add_bos_token = %s, but `transformers` passes over it there, so a text gets "
            "%s start token.",
            side.folder / side_files.SETTINGS,
            not starts,
            "a" if starts else "no",
        )
    return content
