"""Tokenises a stream of documents on all cores, in memory that does not grow with them.

A long document is cut into pieces. Each is encoded after a little of the text before it, whose
tokens are then dropped, and a cut is made only where the tokens on its left do not depend on the
text on its right. So the pieces give the tokens of the whole.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import NamedTuple

import numpy as np

from paxlite.data.chat.conversation import Conversation, text_of
from paxlite.data.chat.tokenizer import ChatTokenizer
from paxlite.data.readers import Document, Example
from paxlite.data.shards import CONVERSATION, NO_PROMPT, Stretch
from paxlite.data.tokenizers import Tokenizer, shared_length

_PIECE = 1 << 17  # Characters in a piece, and in a batch of short documents.
_CONTEXT = 512
_END_OF_WORD = re.compile(r"\S(?=\s)")


class _Piece(NamedTuple):
    context: str
    text: str
    is_last: bool
    prompt: str | None = None  # Of an example, which is one piece.
    conversation: Conversation | None = None  # So is that. Its `text` only gives its size.


def encode(
    documents: Iterable[Document], chat: ChatTokenizer, pool: Executor, ahead: int
) -> Iterator[Stretch]:
    """The tokens in batches, in order."""
    pieces = (piece for document in documents for piece in _pieces(document, chat.plain))
    pending: collections.deque[Future[Stretch]] = collections.deque()
    for batch in _batches(pieces):
        pending.append(pool.submit(_encode, batch, chat))
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def _encode(batch: list[_Piece], chat: ChatTokenizer) -> Stretch:
    encoded, prompts, uncounted = zip(*(_encode_piece(piece, chat) for piece in batch), strict=True)
    ends, lasts = np.cumsum([len(t) for t in encoded]), [piece.is_last for piece in batch]
    return Stretch(
        np.concatenate(encoded), ends[lasts], np.array(prompts)[lasts], np.concatenate(uncounted)
    )


def _encode_piece(piece: _Piece, chat: ChatTokenizer) -> tuple[np.ndarray, int, np.ndarray]:
    """Its tokens, and its entries in a stretch's `prompts` and `uncounted`."""
    context, text, is_last, prompt, conversation = piece
    if conversation:
        tokens, is_counted = chat.encode(conversation)
        return tokens, CONVERSATION, ~is_counted
    tokenizer = chat.plain
    skipped = len(tokenizer.encode(context)) if context else 0
    tokens = tokenizer.encode(context + text)[skipped:]
    # A token that runs on into the completion is the completion's.
    length = NO_PROMPT if prompt is None else shared_length(tokenizer.encode(prompt), tokens)
    if is_last:
        tokens = _closed(tokens, text, tokenizer)
    return tokens, length, np.zeros(len(tokens), bool)


def _closed(tokens: np.ndarray, text: str, tokenizer: Tokenizer) -> np.ndarray:
    """With the tokens that close a document, but for those that its text has written."""
    if not len(tokens):
        return np.array(tokenizer.closing)
    # A template may put a newline after the end token, and so does a text file.
    if text[-1].isspace() and tokenizer.end_token in tokens[-_CONTEXT:]:
        stripped = tokenizer.encode(text.rstrip()[-_CONTEXT:])
        if tokenizer.end_token in stripped[-1:]:
            return tokens
    last, missing = int(tokens[-1]), tokenizer.closing
    if last in missing:
        missing = missing[missing.index(last) + 1 :]
    return np.concatenate([tokens, missing]) if missing else tokens


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= _PIECE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(document: Document, tokenizer: Tokenizer) -> Iterator[_Piece]:
    """An empty document has no token to predict, and gives none."""
    if isinstance(document, Conversation):
        text = "".join(str(text_of(turn)) for turn in document.turns)
        yield _Piece("", text, True, conversation=document)
        return
    if isinstance(document, Example):
        if any(document):
            yield _Piece("", "".join(document), True, document.prompt)
        return
    context = text = ""
    for part in document:
        text, start = text + part, 0
        while len(text) - start > 2 * _PIECE:
            cut = _cut_after(start + _PIECE, text, tokenizer)
            yield _Piece(context, text[start:cut], is_last=False)
            context, start = text[cut - _CONTEXT : cut], cut
        text = text[start:]
    if text:
        yield _Piece(context, text, is_last=True)


def _cut_after(start: int, text: str, tokenizer: Tokenizer) -> int:
    """The end of a word if one will do, or else of a character. Failing both, `start` itself."""
    word_ends = (match.end() for match in _END_OF_WORD.finditer(text, start, start + _PIECE // 2))
    for cut in itertools.chain(itertools.islice(word_ends, 64), range(start, start + 256)):
        left = tokenizer.encode(text[cut - _CONTEXT : cut])
        both = tokenizer.encode(text[cut - _CONTEXT : cut + _CONTEXT])
        if np.array_equal(both[: len(left)], left):
            return cut
    return start
