"""The data's settings, and the rows that follow from them."""

import dataclasses
import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from paxlite import terminal
from paxlite.data import cache, files, kinds, sources, tokenizers
from paxlite.data.chat.tokenizer import ChatTokenizer
from paxlite.data.mixture import Mixture
from paxlite.data.row_index import TooLong
from paxlite.data.rows import OnceInOrder
from paxlite.data.windows import Corpus, PackedRows, WholeRows
from paxlite.errors import Count, InputError, Positive

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RandomTokens:
    """Stands in for the training files in a benchmark: full rows of uniform tokens."""


Files = str | tuple[str, ...]
Weighted = Mapping[Files, Positive]  # Each source's weight, which is in proportion to its rows.
Named = Mapping[str, Files]  # Held-out sets, which are scored apart.


class _Setting(NamedTuple):
    """Where some files are named, for messages."""

    macro: str
    key: str | None = None

    def __str__(self) -> str:
        return self.macro if self.key is None else f"{self.macro}[{self.key!r}]"


@dataclasses.dataclass(frozen=True)
class Data:
    """The data's settings.

    Attributes:
        vocab_path: a SentencePiece model or a `tokenizer.json`. None gives bytes.
        end_token: the token that ends a document. None gives the tokenizer's own.
        text_field: the field of a row that holds its text. None: rows are read by their others.
        packed: fill rows with several documents, or else pad them.
        batch_size: the rows of a step, on all devices together.
        percore_batch_size: that, for each device. Give one of the two.
        data_format: that of the files whose names do not say.
        chat_template: a Jinja file, or 'chatml'. None gives the tokenizer's own.
    """

    train_files: Files | Weighted | RandomTokens | None = None
    eval_files: Files | Named | None = None
    vocab_path: str | None = None
    end_token: str | None = None
    text_field: str | None = "text"
    packed: bool = True
    batch_size: Count | None = None
    percore_batch_size: Positive | None = None
    cache_dir: str | None = None
    data_format: kinds.Format | None = None
    chat_template: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.eval_files, Mapping):
            _check_sets(self.eval_files)

    @property
    def eval_sets(self) -> dict[str | None, Files | None]:
        """The held-out files, by name. Those that are not given as a dict are under None."""
        if isinstance(self.eval_files, Mapping):
            return dict(self.eval_files.items())
        return {None: self.eval_files}

    @property
    def cache_folder(self) -> Path:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paxlite")
        return Path(self.cache_dir or usual).expanduser().absolute()

    def tokenizer(self, as_it_is: bool = False, template_text: str | None = None) -> ChatTokenizer:
        plain = tokenizers.load(self.vocab_path, self.end_token, as_it_is)
        return ChatTokenizer(plain, self.vocab_path, self.chat_template, template_text)

    def rows_per_step(self, device_count: int) -> int:
        if self.batch_size is not None and self.percore_batch_size is None:
            return self.batch_size
        if self.batch_size is not None or self.percore_batch_size is None:
            raise InputError(
                f"BATCH_SIZE is {self.batch_size} and PERCORE_BATCH_SIZE is "
                f"{self.percore_batch_size and f'{self.percore_batch_size:g}'}. "
                "Give one of them, and set the other to None.",
                "BATCH_SIZE",
                "PERCORE_BATCH_SIZE",
            )
        rows = self.percore_batch_size * device_count
        if abs(rows - round(rows)) > 1e-6 * rows:
            raise InputError(
                f"PERCORE_BATCH_SIZE is {self.percore_batch_size:g}, which on {device_count} "
                f"devices makes {rows:g} rows. Make that a whole number.",
                "PERCORE_BATCH_SIZE",
            )
        return round(rows)


def _check_sets(sets: Named) -> None:
    if not sets:
        raise InputError(
            "EVAL_FILES is an empty dict. Name a set, as in {'web': 'web/valid'}, or give None.",
            "EVAL_FILES",
        )
    for name, patterns in sets.items():
        if not name or name != name.strip() or "/" in name or not name.isprintable():
            raise InputError(
                f"EVAL_FILES has a set named {name!r}, which cannot be logged as eval_loss/NAME. "
                "Give a word such as 'web', with no slash, and the files as its value.",
                "EVAL_FILES",
            )
        if not patterns:
            raise InputError(
                f"EVAL_FILES[{name!r}] is empty. Give it a file, a folder or a glob, or remove it.",
                "EVAL_FILES",
            )


def _losses(too_long: TooLong, examples: int, conversations: int, length: int) -> list[str]:
    """What rows of this length lose, in words."""
    losses = []
    if too_long.examples:
        losses.append(
            f"{too_long.examples:,} of {examples:,} examples are longer than MAX_SEQ_LEN, "
            f"{length}, and are left out. With {too_long.longest_example:,} all would fit."
        )
    if too_long.conversations:
        losses.append(
            f"{too_long.conversations:,} of {conversations:,} conversations are cut at "
            f"MAX_SEQ_LEN, {length}. Of those, {too_long.with_nothing_to_count:,} then have "
            f"nothing to count, and are left out. With {too_long.longest_conversation:,} all "
            "would fit."
        )
    return losses


class Dataset:
    """The data, tokenised and checked, for a model with this length and vocabulary."""

    def __init__(
        self, data: Data, length: int, vocab_size: int, chat: ChatTokenizer | None = None
    ) -> None:
        self.data, self.length, self.vocab_size = data, length, vocab_size
        chat = chat or data.tokenizer()
        self.cache = cache.Cache(
            data.cache_folder, chat, data.text_field, data.data_format, vocab_size
        )

    def training(self, seed: int) -> Mixture:
        """The training rows, shuffled anew for each epoch, without end."""
        given = self.data.train_files
        if isinstance(given, RandomTokens):
            return Mixture([sources.RandomRows(self.length, self.vocab_size)], [1], seed)
        weighted = given if isinstance(given, Mapping) else {given or "": 1}
        shuffled = []
        for patterns in weighted or [""]:
            rows = self._rows(patterns, _Setting("TRAIN_FILES"))
            shuffled.append(sources.ShuffledRows(sources.name_of(patterns), rows, self.data.packed))
        return Mixture(shuffled, list(weighted.values()), seed)

    def evaluation(self, name: str | None = None) -> OnceInOrder:
        """The rows of one of `Data.eval_sets`."""
        return OnceInOrder(self._rows(self.data.eval_sets[name], _Setting("EVAL_FILES", name)))

    def _rows(self, patterns: Files | None, setting: _Setting) -> PackedRows | WholeRows:
        corpus = self._corpus(patterns, setting)
        examples = sum(shard.num_examples for shard in corpus.shards)
        conversations = sum(shard.num_conversations for shard in corpus.shards)
        if self.data.packed and not (examples or conversations):
            return PackedRows(corpus, self.length)
        index = self.cache.row_index(corpus, self.length, self.data.packed)
        rows = WholeRows(corpus, self.length, index.bounds)
        losses = _losses(index.too_long, examples, conversations, self.length)
        if not len(rows):
            raise InputError(f"{setting}: {' '.join(losses)}", "MAX_SEQ_LEN", setting.macro)
        for loss in losses:
            logger.warning("%s: %s", setting, loss)
        if conversations and self.cache.chat.end_of_turn is None:
            logger.warning(
                "%s: the chat template ends no turn with a special token, so generation will not "
                "know where to stop. CHAT_TEMPLATE = 'chatml' does.",
                setting,
            )
        if conversations and not index.too_long.conversations:
            logger.info(
                "%s: %s in %s. None is cut, and each has tokens that count.",
                setting,
                terminal.counted(conversations, "conversation"),
                terminal.counted(len(rows), "row"),
            )
        return rows

    def _corpus(self, patterns: Files | None, setting: _Setting) -> Corpus:
        macro = setting.macro
        if not patterns:
            raise InputError(f"{macro} is not set. Give a file, a folder or a glob.", macro)
        found = self._files(patterns, macro)
        if missing := [file for file in found if not self.cache.find(file)]:
            self._tokenise(missing, setting)
        shards = [self.cache.find(file) for file in found]
        if None in shards:
            changed = found[shards.index(None)]
            raise InputError(f"{changed} changed while it was read. Wait until it is written.")
        corpus = Corpus(list(filter(None, shards)))
        if not corpus.num_targets:
            others = f", like the other {len(found) - 1} files" if len(found) > 1 else ""
            raise InputError(
                f"{setting} has no text: {found[0]} is empty{others}. "
                "Give files with text in them.",
                macro,
            )
        in_files = terminal.counted(len(found), "file")
        logger.info("%s: %s tokens in %s.", setting, f"{corpus.num_tokens:,}", in_files)
        return corpus

    def _tokenise(self, missing: list[Path], setting: _Setting) -> None:
        total, done, lock = sum(file.stat().st_size for file in missing), 0, threading.Lock()

        def advance(size: int) -> None:
            nonlocal done
            with lock:
                done += size
                share = f"{done / 1e6:.1f} of {total / 1e6:.1f} MB"
                progress.show(done, f"Tokenising {setting}: {share}")

        with terminal.Progress(total) as progress:
            self.cache.build(missing, advance)

    def _files(self, patterns: Files, macro: str) -> list[Path]:
        vocab_path, size = self.data.vocab_path, self.cache.tokenizer.vocab_size
        found = files.find(patterns, macro, self.data.data_format)
        if vocab_path:  # People keep it in the data's folder.
            found = [f for f in found if f != Path(vocab_path).expanduser().absolute()] or found
        has_text = not all(kinds.of(file, self.data.data_format).is_tokens for file in found)
        if self.cache.tokenizer.needed_size > self.vocab_size and has_text:
            raise InputError(
                f"the tokenizer ({vocab_path or 'bytes'}) has {size} tokens, but VOCAB_SIZE is "
                f"{self.vocab_size}. Raise it to at least that.",
                "VOCAB_PATH",
                "VOCAB_SIZE",
            )
        return found
