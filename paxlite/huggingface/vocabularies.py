"""Writes any of our tokenizers as a folder from which `transformers` gets the same ids."""

import shutil
from pathlib import Path

from paxlite.data import tokenizers
from paxlite.data.tokenizer_files import classes, side_files
from paxlite.data.tokenizer_files import tokenizer_json as tj
from paxlite.data.tokenizers import Tokenizer
from paxlite.errors import InputError
from paxlite.huggingface.writing import write_json
from paxlite.storage.json_values import JsonObject

_PROBES = (
    "It's 12:30 in Zürich, isn't it? THE 2024 answer costs $1,234.56.",
    "def f(x):\n\treturn x**2  # Two spaces.\r\n\n    pass\n",
    " a space before, and two after  ",
    "東京, Москва, Αθήνα, 🙂",
    "cafe\u0301, \ufb01n, \uff21, no\u00a0break",
)
# Settings that the written tokenizer.json has taken in, or that lead back to the old folder.
_SPENT = (
    *("added_tokens_decoder", "add_bos_token", "add_eos_token", "extra_special_tokens"),
    *("auto_map", "name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file"),
)
_USUAL = {
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


def write(
    folder: Path,
    vocab_path: str | None,
    tokenizer: Tokenizer,
    length: int = 0,
    chat_template: str | None = None,
) -> None:
    """Writes the tokenizer's files.

    Args:
        length: a limit that the tokenizer has on the length of a text is raised to this.
        chat_template: takes the place of those that the tokenizer has.
    """
    resolved, settings = tokenizers.as_json(tokenizer), dict(_USUAL)
    if vocab_path and isinstance(tokenizer, tokenizers.HuggingFace):
        source = tokenizers.file_of(vocab_path)
        carried = side_files.read(source.parent, with_class=False).settings
        settings |= {name: value for name, value in carried.items() if name not in _SPENT}
        if chat_template is None:
            _copy_chat_templates(source.parent, folder)
    if chat_template is not None:
        settings["chat_template"] = chat_template

    special: JsonObject = resolved.named | {"eos_token": tokenizers.end_name(resolved, tokenizer)}
    special["additional_special_tokens"] = resolved.extra
    settings |= special
    # With any other class, or none, `transformers` would rebuild the tokenizer in its own way.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["split_special_tokens"] = resolved.splits_special_tokens
    limit = settings.get("model_max_length")
    if isinstance(limit, int | float) and limit < length:
        settings["model_max_length"] = length

    write_json(folder / "tokenizer.json", resolved.content)
    write_json(folder / side_files.SETTINGS, settings)
    write_json(folder / side_files.SPECIAL_TOKENS, {k: v for k, v in special.items() if v})


def goes_with(model_type: str, tokenizer: Tokenizer) -> bool:
    """Beside some models, `transformers` rebuilds any tokenizer as their usual one."""
    imposed = classes.IMPOSED.get(model_type)
    if imposed is None:
        return True
    return isinstance(tokenizer, tokenizers.HuggingFace) and tokenizer.resolved.kind is imposed


def check(folder: Path, tokenizer: Tokenizer) -> None:
    """Refuses a folder that, read with all its side files, gives other ids than `tokenizer`."""
    written = tokenizers.load(str(folder))
    if written.fingerprint == tokenizer.fingerprint:
        return
    for text in _probes(tokenizer):
        ours = [*tokenizer.encode(text).tolist(), *tokenizer.closing]
        theirs = [*written.encode(text).tolist(), *written.closing]
        # The two libraries round scores differently, so of equal spellings each may take another.
        if sorted(ours) == sorted(theirs):
            continue
        if isinstance(tokenizer, tokenizers.HuggingFace):
            raise InputError(
                f"`transformers` reads an end token's name as that token wherever it is, and this "
                f"run does not: {text!r} would be {theirs}, not {ours}. To export it all the same, "
                f"name it as eos_token in a {side_files.SETTINGS} beside a copy of the tokenizer.",
                "VOCAB_PATH",
                "END_TOKEN",
            )
        raise tokenizers.not_convertible(f"{text!r} would be {theirs}, not {ours}")


def _probes(tokenizer: Tokenizer) -> list[str]:
    symbols = []
    if isinstance(tokenizer, tokenizers.SentencePiece):
        symbols = [symbol.replace(tj.SPACE, " ") for symbol in tokenizer.model.user_defined]
    elif isinstance(tokenizer, tokenizers.HuggingFace):
        symbols = [tokenizer.decode([tokenizer.end_token])]
    return [*_PROBES, *(f"{s}a{s}b {s} c{s}{s}{s}" for s in symbols)]


def _copy_chat_templates(source: Path, folder: Path) -> None:
    templates = [source / name for name in side_files.CHAT_TEMPLATES]
    templates += (source / side_files.CHAT_TEMPLATE_FOLDER).glob("*.jinja")
    for template in filter(Path.exists, templates):
        copy = folder / template.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(template, copy)
