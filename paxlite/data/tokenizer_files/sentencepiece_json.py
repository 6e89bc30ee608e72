"""A SentencePiece model as a `tokenizer.json`, in each of the three ways that are needed."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

from paxlite.data.tokenizer_files import tokenizer_json as tj
from paxlite.data.tokenizer_files.tokenizer_json import SPACE, Added
from paxlite.storage.json_values import JsonObject

_NEVER = -1e4  # A score so low that any other spelling of the piece wins.
_PRIVATE_USE = 0x10F000  # Characters from here on mean nothing, and no normalizer touches them.

Message = Any  # A part of SentencePiece's protocol buffer.


class Model:
    def __init__(self, serialized: bytes) -> None:
        import sentencepiece  # Imported here, so that other runs do without.
        from sentencepiece import sentencepiece_model_pb2

        self._serialized = serialized
        self.processor = sentencepiece.SentencePieceProcessor()
        self.processor.load_from_serialized_proto(serialized)
        proto: Message = sentencepiece_model_pb2.ModelProto.FromString(serialized)
        self._trainer, self._rules = proto.trainer_spec, proto.normalizer_spec
        self._pieces = proto.pieces
        self.kind: str = self._trainer.ModelType.Name(self._trainer.model_type)
        self.adds_space: bool = self._rules.add_dummy_prefix
        self.controls = [Added(p.piece) for p in self._pieces if p.type == p.CONTROL]
        self.user_defined = [p.piece for p in self._pieces if p.type == p.USER_DEFINED]

    @property
    def named(self) -> dict[str, str]:
        """Its tokens by the names that `transformers` has for their roles."""
        trainer = self._trainer
        roles = {
            "bos_token": (trainer.bos_id, trainer.bos_piece),
            "eos_token": (trainer.eos_id, trainer.eos_piece),
            "unk_token": (trainer.unk_id, trainer.unk_piece),
        }
        return {role: piece for role, (index, piece) in roles.items() if index >= 0}

    def faithful(self) -> JsonObject:
        """Gives the ids that SentencePiece gives, if special tokens are not looked for."""
        import sentencepiece

        model = self._model()
        splits = []
        if self.kind == "UNIGRAM":
            model["vocab"] = [[piece.piece, _score(piece)] for piece in self._pieces]
        else:
            splits = self._symbol_splits()
        # SentencePiece does not normalise a user-defined symbol, such as a newline. One that the
        # rules would change hides behind another character while they apply.
        rules = sentencepiece.SentencePieceNormalizer(model_proto=self._serialized)
        typed = [symbol for symbol in self._longest_symbols_first() if SPACE not in symbol]
        fragile = [symbol for symbol in typed if rules.normalize(symbol) != symbol]
        hidden = {symbol: chr(_PRIVATE_USE + index) for index, symbol in enumerate(fragile)}
        steps = [tj.replace(symbol, mask) for symbol, mask in hidden.items()]
        steps += self._character_rules() + self._space_rules()
        steps += [tj.replace(mask, symbol) for symbol, mask in hidden.items()]
        if self.adds_space:
            steps.append({"type": "Prepend", "prepend": SPACE})
        steps.append(tj.replace(" ", SPACE))
        content = self._file(model, steps, splits)
        unknown = Added(self._pieces[self._trainer.unk_id].piece)
        return tj.with_added(content, [unknown, *self.controls])

    def without_class(self, is_legacy: bool) -> JsonObject:
        """As `transformers` converts it for a folder that has no class of tokenizer.

        A legacy tokenizer puts a space after each special token, and not only before the text.
        """
        steps = self._character_rules() + self._space_rules()
        if self._rules.escape_whitespaces:
            steps.append(tj.replace(" ", SPACE))
        splits = self._symbol_splits()
        if self.adds_space:
            splits.insert(0, tj.metaspace("always" if is_legacy else "first", split=False))
            if is_legacy:  # Metaspace adds no space before one that is there.
                steps.append(tj.replace_matches(rf"\A{SPACE}", 2 * SPACE))
        return self._file(self._model(), steps, splits)

    def for_class(self) -> JsonObject:
        """What a class of `transformers` takes from it. Any piece may be merged, by its place."""
        model = self._model()
        if self.kind == "BPE":
            model["merges"] = list(_merges(model["vocab"]))
        return self._file(model, self._character_rules(), [])

    def _model(self) -> JsonObject:
        trainer = self._trainer
        if self.kind == "UNIGRAM":
            vocab = [[p.piece, p.score] for p in self._pieces]
            options = {"unk_id": trainer.unk_id, "byte_fallback": trainer.byte_fallback}
            return {"type": "Unigram", **options, "vocab": vocab}
        ids = {p.piece: index for index, p in enumerate(self._pieces)}
        by_score = sorted(self._pieces, key=lambda p: -p.score)
        normal = {p.piece: ids[p.piece] for p in by_score if p.type == p.NORMAL}
        return tj.bpe(
            ids,
            list(_merges(normal)),
            unk_token=self._pieces[trainer.unk_id].piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=bool(self.user_defined),  # No merge makes one, so it is looked up whole.
        )

    def _character_rules(self) -> list[JsonObject]:
        table = base64.b64encode(self._rules.precompiled_charsmap).decode()
        return [{"type": "Precompiled", "precompiled_charsmap": table}] if table else []

    def _space_rules(self) -> list[JsonObject]:
        if not self._rules.remove_extra_whitespaces:
            return []
        return [tj.replace_matches(r"\A +| +\z", ""), tj.replace_matches(" {2,}", " ")]

    def _longest_symbols_first(self) -> list[str]:
        return sorted(self.user_defined, key=len, reverse=True)

    def _symbol_splits(self) -> list[JsonObject]:
        if not self.user_defined:
            return []
        return [tj.isolate("|".join(map(re.escape, self._longest_symbols_first())))]

    def _file(
        self, model: JsonObject, steps: list[JsonObject], splits: list[JsonObject]
    ) -> JsonObject:
        return tj.file(
            model,
            normalizer=tj.sequence("normalizers", *steps) if steps else None,
            pre_tokenizer=tj.sequence("pretokenizers", *splits) if splits else None,
            decoder=tj.piece_decoder(self.adds_space),
        )


def _score(piece: Message) -> float:
    """In a unigram model. A user-defined symbol beats any other spelling, the longest first."""
    if piece.type == piece.USER_DEFINED:
        return 0.1 * (len(piece.piece) - 1)
    return piece.score if piece.type == piece.NORMAL else _NEVER


def _merges(pieces: Mapping[str, int]) -> Iterator[list[str]]:
    """A piece is the merge of any two that make it up, and the earlier piece is merged first."""
    for piece in pieces:
        for cut in range(1, len(piece)):
            if piece[:cut] in pieces and piece[cut:] in pieces:
                yield [piece[:cut], piece[cut:]]
