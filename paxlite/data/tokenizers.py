"""Tokenizers: bytes, a SentencePiece model alone, or whatever `transformers` makes of a folder."""

import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from paxlite.data.tokenizer_files import resolution, sentencepiece_json, side_files, tokenizer_json
from paxlite.errors import InputError, gist
from paxlite.storage import hub
from paxlite.storage.json_values import JsonObject

# In a folder, the first is taken.
FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
SIDE_FILES = (
    side_files.SETTINGS,
    side_files.SPECIAL_TOKENS,
    side_files.ADDED_TOKENS,
    side_files.MERGES,
    side_files.MODEL_CONFIG,
    *side_files.CHAT_TEMPLATES,
)
# What published tokenizers call the token that ends a document, for those that name none.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(Protocol):
    vocab_size: int
    needed_size: int  # The same without special tokens at its end, which a model may lack.
    start: tuple[int, ...]  # What it puts before a document.
    closing: tuple[int, ...]  # What follows a document. The last is the end token.
    end_token: int
    fingerprint: str  # Differs between any two tokenizers that give different tokens.

    def encode(self, text: str) -> np.ndarray:
        """The tokens, after `start` unless the text has written that, and without `closing`."""

    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    """UTF-8 bytes. The end token is 255, which UTF-8 never uses."""

    vocab_size = needed_size = 256
    start: tuple[int, ...] = ()
    closing: tuple[int, ...] = (255,)
    end_token = 255
    fingerprint = "bytes"

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class SentencePiece:
    def __init__(self, serialized: bytes, end_token: str | None, adds_start: bool = False) -> None:
        self.model = sentencepiece_json.Model(serialized)
        self._processor = self.model.processor
        self.vocab_size: int = self._processor.vocab_size()
        self.needed_size = self.vocab_size
        self.end_token: int = self._processor.eos_id()
        if end_token:
            self.end_token = self._processor.piece_to_id(end_token)
            if self._processor.id_to_piece(self.end_token) != end_token:
                raise _no_end_token(end_token)
        elif self.end_token < 0:
            raise _no_end_token(None)
        start = self._processor.bos_id()
        self.start: tuple[int, ...] = (start,) if adds_start and start >= 0 else ()
        self.closing: tuple[int, ...] = (self.end_token,)
        self.fingerprint = f"{hashlib.sha256(serialized).hexdigest()} {self.start} {self.closing}"

    def encode(self, text: str) -> np.ndarray:
        return np.array([*self.start, *self._processor.encode(text)], np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._processor.decode(list(tokens))


class HuggingFace:
    def __init__(self, resolved: resolution.Resolved, end_token: str | None) -> None:
        import tokenizers  # Imported here, so that other runs do without.

        self.resolved = resolved
        serialized, splits = json.dumps(resolved.content), resolved.splits_special_tokens
        self._model: Any = tokenizers.Tokenizer.from_str(serialized)
        self._options = {"add_special_tokens": False}
        # Version 1 encodes with a compiled tokenizer; version 0 has no such step.
        if hasattr(self._model, "compile"):
            self._model = self._model.compile()
            self._options["encode_special_tokens"] = splits
        else:
            self._model.encode_special_tokens = splits

        ids = tokenizer_json.ids(resolved.content)
        self.vocab_size = 1 + max(ids.values())
        wanted = end_token or resolved.named.get("eos_token")
        found = [name for name in ([wanted] if wanted else _END_TOKENS) if name in ids]
        if not found:
            raise _no_end_token(wanted)
        self.end_token = ids[found[0]]
        # By role, as a chat template is given them.
        self.special_tokens = {role: name for role, name in resolved.named.items() if name}
        self.special_tokens["eos_token"] = found[0]
        added = resolved.content["added_tokens"]
        self.added_tokens: dict[int, str] = {ids[t["content"]]: t["content"] for t in added}
        self.start, self.closing = tokenizer_json.frame(resolved.content)
        if self.closing[-1:] != (self.end_token,):
            self.closing += (self.end_token,)
        special = {token["id"] for token in added if token["special"]}
        self.needed_size = 1 + max(*(set(ids.values()) - special), *self.start, *self.closing, 0)
        digest = hashlib.sha256(serialized.encode()).hexdigest()
        version = tokenizers.__version__.partition(".")[0]  # The two differ on a few texts.
        self.fingerprint = f"{digest} {self.closing} {splits} {version}"

    def encode(self, text: str) -> np.ndarray:
        tokens = self.encode_bare(text)
        if self.start and self.start[0] not in tokens[:1]:
            tokens = [*self.start, *tokens]
        return np.array(tokens, np.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.decode(list(tokens))

    def encode_bare(self, text: str) -> list[int]:
        """With no token that the text has not written."""
        return self._model.encode(text, **self._options).ids

    def spelt(self, tokens: Sequence[int]) -> str:
        """As `decode`, but with the names of the special tokens."""
        return self._model.decode(list(tokens), skip_special_tokens=False)


def shared_length(one: Sequence[int] | np.ndarray, other: Sequence[int] | np.ndarray) -> int:
    """How many tokens both start with."""
    length = min(len(one), len(other))
    return int(np.argmin(np.append(np.equal(one[:length], other[:length]), False)))


def as_json(tokenizer: Tokenizer) -> resolution.Resolved:
    """Bytes and SentencePiece read a special token's name as plain text, so their files must."""
    if isinstance(tokenizer, HuggingFace):
        return tokenizer.resolved
    if not isinstance(tokenizer, SentencePiece):
        return resolution.Resolved(_of_bytes(), {}, [], splits_special_tokens=True)
    model = tokenizer.model
    if model.kind not in ("UNIGRAM", "BPE"):
        raise not_convertible(f"it is a {model.kind.lower()} model")
    content = model.faithful()
    if tokenizer.start:
        content = tokenizer_json.with_frame(content, model.named["bos_token"], None)
    return resolution.Resolved(content, dict(model.named), [], splits_special_tokens=True)


def knowing_names(tokenizer: Tokenizer) -> HuggingFace:
    """The same tokens, where a text can name the special ones, as a chat template does."""
    if isinstance(tokenizer, HuggingFace):
        return tokenizer
    resolved = dataclasses.replace(as_json(tokenizer), splits_special_tokens=False)
    return HuggingFace(resolved, end_name(resolved, tokenizer))


def end_name(resolved: resolution.Resolved, tokenizer: Tokenizer) -> str:
    names = {index: name for name, index in tokenizer_json.ids(resolved.content).items()}
    return names[tokenizer.end_token]


def _of_bytes() -> JsonObject:
    """GPT-2's way to name each byte by a printable character, with no merges."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = map(chr, itertools.count(256))
    names = [chr(byte) if byte in printable else next(spare) for byte in range(256)]
    end = Bytes.end_token
    names[end] = "<0xFF>"
    model = tokenizer_json.bpe({name: byte for byte, name in enumerate(names)}, [])
    level = tokenizer_json.byte_level(use_regex=False)
    return tokenizer_json.with_added(
        tokenizer_json.file(model, pre_tokenizer=level, decoder=level),
        [tokenizer_json.Added(names[end])],
    )


def not_convertible(reason: str) -> InputError:
    return InputError(
        f"no tokenizer.json gives the ids of this SentencePiece model: {reason}. Conversations and "
        "exports need one. To get the weights, export with --gin.VOCAB_PATH=None "
        "--gin.END_TOKEN=None, then delete the tokenizer's files and set eos_token_id yourself.",
        "VOCAB_PATH",
    )


def file_of(vocab_path: str) -> Path:
    """The tokenizer's file, given as itself, as its folder, or as a model's name on the Hub."""
    wanted = [*FILES, *SIDE_FILES, f"{side_files.CHAT_TEMPLATE_FOLDER}/"]
    path = hub.folder(vocab_path, wanted, "VOCAB_PATH")
    found = (path / name for name in FILES if os.path.lexists(path / name))
    return next(found, path / FILES[0]) if os.path.isdir(path) else path


def load(vocab_path: str | None, end_token: str | None = None, as_it_is: bool = False) -> Tokenizer:
    """None gives bytes. `as_it_is` gives the ids that a version 1 checkpoint was trained on."""
    if vocab_path is None:
        if end_token:
            raise InputError(
                "END_TOKEN is set, but not VOCAB_PATH. Set both or neither.", "END_TOKEN"
            )
        return Bytes()
    file = file_of(vocab_path)
    if not os.path.exists(file):
        raise _not_loaded(file, _why_missing(vocab_path))
    try:
        if as_it_is:
            return _as_it_is(file, end_token)
        # `transformers` looks only for `FILES`, so the class that a folder names is no other's.
        side = side_files.read(file.parent, with_class=file.name in FILES)
        if file.suffix.lower() != ".json" and not side.are_present:
            return SentencePiece(file.read_bytes(), end_token)
        return HuggingFace(resolution.resolve(file, side, end_token), end_token)
    except (InputError, ImportError):
        raise
    except Exception as error:  # The two libraries raise plain `Exception`s and `RuntimeError`s.
        raise _not_loaded(file, f"{gist(error)}.") from error


def _as_it_is(file: Path, end_token: str | None) -> Tokenizer:
    """The file decides all but the start token of SentencePiece, and the end token of the rest."""
    side = side_files.read(file.parent, with_class=False)
    if file.suffix.lower() != ".json":
        return SentencePiece(file.read_bytes(), end_token, side.flag("add_bos_token", False))
    content = json.loads(file.read_bytes()) | {"padding": None, "truncation": None}
    end = side.settings.get("eos_token")
    named = {"eos_token": end["content"] if isinstance(end, dict) else end}
    return HuggingFace(resolution.Resolved(content, named, []), end_token)


def _why_missing(vocab_path: str) -> str:
    if hub.is_name(vocab_path) or os.path.isdir(os.path.expanduser(vocab_path)):
        return f"its folder has none of {', '.join(FILES)}."
    return hub.absence(vocab_path)


def _not_loaded(file: Path, reason: str) -> InputError:
    return InputError(
        f"VOCAB_PATH names {file}, which cannot be loaded: {reason} "
        "Give a SentencePiece model, a tokenizer.json, or None for bytes.",
        "VOCAB_PATH",
    )


def _no_end_token(given: str | None) -> InputError:
    lacks = f"the token {given!r}" if given else "a known token for the end of a document"
    return InputError(
        f"the tokenizer lacks {lacks}. Set END_TOKEN to one of its tokens.",
        "VOCAB_PATH",
        "END_TOKEN",
    )
