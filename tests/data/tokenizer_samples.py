"""Small real tokenizers, and folders of them with side files."""

import functools
import io
import json
from pathlib import Path

import sentencepiece

from paxlite.data import tokenizers as ours
from paxlite.data.tokenizer_files import tokenizer_json as tj

SIZE = 400
SYMBOLS = ["<|im_end|>", "<sep>", "\n", "--"]
_OPTIONS = {
    "llama": {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    },
    "bpe": {"model_type": "bpe"},
    "t5": {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    "char": {"model_type": "char", "hard_vocab_limit": False},
    "suffix": {"treat_whitespace_as_suffix": True},
}


@functools.cache
def pieces(kind):
    """A SentencePiece model with user-defined symbols."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=json.decoder.__file__,
        model_writer=model,
        vocab_size=SIZE,
        user_defined_symbols=SYMBOLS,
        minloglevel=2,
        **_OPTIONS[kind],
    )
    return model.getvalue()


def byte_level(start=None):
    """A tokenizer.json whose id for a byte is the byte. It splits off digits, as SmolLM's does."""
    vocab = dict(ours._of_bytes()["model"]["vocab"])
    vocab["ÿ"] = vocab.pop("<0xFF>")
    merges = [["Ġ", "Ġ"], ["Ġ", "a"], ["1", "2"]]
    vocab |= {"".join(pair): 256 + index for index, pair in enumerate(merges)}
    digits = {"type": "Digits", "individual_digits": True}
    split = tj.sequence("pretokenizers", digits, tj.byte_level())
    content = tj.file(tj.bpe(vocab, merges), pre_tokenizer=split, decoder=tj.byte_level())
    content = tj.with_added(content, [tj.Added(name) for name in SPECIAL])
    return tj.with_frame(content, start, None)


TWO_SPACES, SPACE_A, TWELVE, END_OF_TEXT, START, END, IM_END, NEXT = range(256, 264)
SPECIAL = ["<|endoftext|>", "<s>", "</s>", "<|im_end|>"]


def gemma_files():
    """A folder's files in the manner of Gemma 3's. The token for images has the id `SIZE`."""
    names = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_image>", "<end_of_turn>"]
    merges = [[tj.SPACE, "t"], ["h", "e"], [f"{tj.SPACE}t", "he"], [tj.SPACE, tj.SPACE]]
    tokens = [*names, *(f"<0x{byte:02X}>" for byte in range(256)), tj.SPACE]
    tokens += [*map(chr, range(33, 127)), *map("".join, merges)]
    tokens += [f"<unused{number}>" for number in range(SIZE - len(tokens))]
    vocab = {token: index for index, token in enumerate(tokens)}
    model = tj.bpe(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    content = tj.file(model, normalizer=tj.replace(" ", tj.SPACE), decoder=tj.piece_decoder(False))
    content = tj.with_added(content, [tj.Added(name) for name in [*names, "<image_soft_token>"]])
    of_images = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>"}
    settings = {"tokenizer_class": "GemmaTokenizer", "processor_class": "Gemma3Processor"}
    settings |= {"add_bos_token": True, "add_eos_token": False, "extra_special_tokens": of_images}
    return {
        "tokenizer.json": tj.with_frame(content, "<bos>", None),
        "tokenizer_config.json": settings | of_images,
    }


def folder(path, files):
    """Each file is given as its bytes, its text, or what its JSON holds."""
    for name, content in files.items():
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        file = Path(path, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode() if isinstance(text, str) else text)
    return str(path)
