"""A tokenizer together with its chat template."""

import bisect
import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paxlite.data import tokenizers
from paxlite.data.chat import spans, template_files
from paxlite.data.chat.conversation import ASSISTANT, USER, Conversation
from paxlite.data.chat.template import Template, TemplateError
from paxlite.data.chat.template_files import CHATML, CHATML_END, DEFAULT, TOOL_USE
from paxlite.data.tokenizers import HuggingFace, Tokenizer
from paxlite.errors import InputError
from paxlite.storage import text_files


class Encoded(NamedTuple):
    tokens: np.ndarray
    is_counted: np.ndarray


class Closing(NamedTuple):
    """What a template writes after the assistant's last word, up to its first special token."""

    text: str
    token: int | None


class ChatTokenizer:
    def __init__(
        self,
        plain: Tokenizer,
        vocab_path: str | None,
        chosen: str | None,
        file_text: str | None = None,
    ) -> None:
        """`chosen` is `CHAT_TEMPLATE`. A tokenizer's own is a fault only once it is needed.

        `file_text` is taken in place of what the chosen file holds now.
        """
        self.plain, self._vocab_path, self.chosen = plain, vocab_path, chosen
        if chosen and chosen.lower() != CHATML and file_text is None:
            file_text = template_files.read(chosen)
        self.file_text = file_text
        self._template = functools.cache(self._compile)
        self._closing = functools.cache(self._find_closing)
        if chosen:
            self._template(DEFAULT)

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """Of what it adds to the plain tokenizer. None without a template that can be read."""
        try:
            content = self.sources and [self.sources, self.tokenizer.special_tokens]
        except InputError:
            return None
        return hashlib.sha256(json.dumps(content).encode()).hexdigest() if content else None

    @functools.cached_property
    def tokenizer(self) -> HuggingFace:
        """The plain one, in a form that knows the special tokens that a template writes."""
        return tokenizers.knowing_names(self.plain)

    def encode(self, conversation: Conversation) -> Encoded:
        has_own = conversation.tools and TOOL_USE in self.sources
        with self._rendering(conversation.place, TOOL_USE if has_own else DEFAULT) as template:
            text = template.render(conversation.turns, conversation.tools)
            closing = self._closing(template)
            found = list(spans.of_assistant(template, conversation, text, closing.text))
        if not text.isascii() and text_files.SURROGATE.search(text):
            raise InputError(
                f"{conversation.place}: this row has half of a surrogate pair. Mend it."
            )
        aligned = _Aligned(self.tokenizer, text, closing.token)
        is_counted = np.zeros(len(aligned.tokens), bool)
        for span in found:
            is_counted[aligned.overlapping(span)] = True
        return Encoded(np.array(aligned.tokens, np.int64), is_counted)

    def prompt(self, question: str) -> list[int]:
        """The tokens of a user's turn, up to where the assistant answers."""
        with self._rendering("--prompt", DEFAULT) as template:
            text = template.render([{"role": USER, "content": question}], prompts=True)
        return self.tokenizer.encode_bare(text)

    @property
    def end_of_turn(self) -> int | None:
        """The special token that ends the assistant's turn, if there is a template that has one."""
        with contextlib.suppress(InputError), self._rendering("", DEFAULT) as template:
            return self._closing(template).token
        return None

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """The text of each template, by its name."""
        if self.file_text is not None:
            return {DEFAULT: self.file_text}
        if self.chosen:
            tokenizer = self.tokenizer
            has_end = CHATML_END in tokenizer.added_tokens.values()
            end = CHATML_END if has_end else tokenizer.special_tokens["eos_token"]
            return {DEFAULT: template_files.chatml(tokenizer.spelt(tokenizer.start), end)}
        if self._vocab_path:
            return template_files.of_tokenizer(tokenizers.file_of(self._vocab_path).parent)
        return {}

    def _compile(self, name: str) -> Template:
        origin = self.chosen or f"of {self._vocab_path}"
        special_tokens = self.tokenizer.special_tokens
        return Template(self.sources[name], f"the chat template {origin}", special_tokens)

    @contextlib.contextmanager
    def _rendering(self, place: str, name: str) -> Iterator[Template]:
        if name not in self.sources:
            raise InputError(
                f"{place}: this is a conversation, but the tokenizer ({self._vocab_path or 'bytes'}"
                f") has no chat template. Set CHAT_TEMPLATE to {CHATML!r}, or to a Jinja file."
            )
        template = self._template(name)
        try:
            yield template
        except TemplateError as error:
            raise InputError(
                f"{place}: {template.name} {error}. Change the conversation, or set "
                f"CHAT_TEMPLATE to another Jinja file or to {CHATML!r}."
            ) from error

    def _find_closing(self, template: Template) -> Closing:
        turns = [{"role": USER, "content": "a"}, {"role": ASSISTANT, "content": spans.MARK}]
        tail = template.render(turns).partition(spans.MARK)[2]
        for token in self.tokenizer.encode_bare(tail):
            name = self.tokenizer.added_tokens.get(token, "")
            if name.strip() and name in tail:
                return Closing(tail[: tail.index(name) + len(name)], token)
        return Closing(tail.rstrip() or tail, None)


class _Aligned:
    """A text and its tokens. Version 1 of `tokenizers` does not say where each token lies.

    So the text up to a place is encoded too. No token depends on what comes before a special one,
    so that need only be done from the last end of a turn.
    """

    def __init__(self, tokenizer: HuggingFace, text: str, end_of_turn: int | None) -> None:
        self._tokenizer, self._text = tokenizer, text
        self.tokens = tokenizer.encode_bare(text)
        self._anchors = [(0, 0)]  # The same places in the text and in the tokens.
        if end_of_turn is not None:
            name = re.escape(tokenizer.added_tokens[end_of_turn])
            in_text = [match.start() for match in re.finditer(name, text)]
            in_tokens = [index for index, token in enumerate(self.tokens) if token == end_of_turn]
            if len(in_text) == len(in_tokens):
                self._anchors += zip(in_text, in_tokens, strict=True)

    def overlapping(self, span: spans.Span) -> slice:
        """The tokens that have any of its characters."""
        first, _ = self._before(span.start)
        count, is_within_next = self._before(span.stop)
        return slice(first, count + is_within_next)

    def _before(self, place: int) -> tuple[int, bool]:
        """How many tokens lie wholly before a place, and whether the next starts before it."""
        spelt, tokens = self._tokenizer.spelt, self.tokens
        start, first = self._anchors[max(0, bisect.bisect_left(self._anchors, (place, 0)) - 1)]
        own = self._tokenizer.encode_bare(self._text[start:place])
        count = first + tokenizers.shared_length(own, tokens[first : first + len(own)])
        if count == first + len(own):
            return count, False
        # The last characters can make other tokens when nothing follows them.
        head = spelt(own)
        while count < len(tokens) and head.startswith(spelt(tokens[first : count + 1])):
            count += 1
        return count, spelt(tokens[first:count]) != head
