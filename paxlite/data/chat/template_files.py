"""Where a chat template comes from: `CHAT_TEMPLATE`, or the files beside the tokenizer."""

import json
import os
from pathlib import Path

from paxlite.data.tokenizer_files import side_files
from paxlite.errors import InputError, gist
from paxlite.storage import hub, text_files
from paxlite.storage.json_values import Json

CHATML = "chatml"
DEFAULT, TOOL_USE = "default", "tool_use"  # The second, if there is one, is for rows with tools.
FILE, OLDER_FILE = side_files.CHAT_TEMPLATES
CHATML_END = "<|im_end|>"

_CHATML = r"""
{%- if tools %}
{{- '<|im_start|>system\nThese tools can be called:\n' ~ tools | tojson ~ '<|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
{{- '<|im_start|>' ~ turn.role ~ '\n' }}
{{- turn.content if turn.content is string else turn.content | tojson }}
{%- for call in turn.tool_calls or [] %}
{%- set called = call.function or call %}
{{- '<tool_call>{"name": ' ~ called.name | tojson ~ ', "arguments": ' }}
{{- called.arguments if called.arguments is string else (called.arguments or {}) | tojson }}
{{- '}</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' }}
{%- endif %}"""


def chatml(start: str, end: str) -> str:
    """For a tokenizer that starts a document with `start`, and can end a turn with `end`."""
    body = _CHATML.replace(f"'{CHATML_END}\\n'", json.dumps(f"{end}\n", ensure_ascii=False))
    return f"{{{{- {json.dumps(start, ensure_ascii=False)} }}}}{body}" if start else body.lstrip()


def read(given: str) -> str:
    path = Path(os.path.expanduser(given))
    if not os.path.exists(path):
        raise InputError(
            f"CHAT_TEMPLATE must be a Jinja file or {CHATML!r}, but {hub.absence(given[:200])}",
            "CHAT_TEMPLATE",
        )
    if path.suffix.lower() == ".json":
        raise InputError(
            f"CHAT_TEMPLATE is {given}, but it must be a Jinja file. Save the template by itself.",
            "CHAT_TEMPLATE",
        )
    return _text_of(path, "CHAT_TEMPLATE")


def of_tokenizer(folder: Path) -> dict[str, str]:
    """By name. As in `transformers`, files of their own come before the settings."""
    files = {file.stem: file for file in (folder / side_files.CHAT_TEMPLATE_FOLDER).glob("*.jinja")}
    if (folder / FILE).exists():
        files[DEFAULT] = folder / FILE
    if files:
        return {name: _text_of(file, "VOCAB_PATH") for name, file in sorted(files.items())}
    for file in (folder / side_files.SETTINGS, folder / OLDER_FILE):
        with side_files.opened(file) as settings:
            if found := settings.get("chat_template"):
                return _by_name(found)
    return {}


def _by_name(found: Json) -> dict[str, str]:
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found}
    named = found if isinstance(found, dict) else {DEFAULT: found}
    if not all(isinstance(source, str) for source in named.values()):
        raise ValueError("its chat_template is not text")
    return named


def _text_of(file: Path, macro: str) -> str:
    try:
        with file.open("rb") as stream:
            return "".join(text_files.parts(stream, str(file)))
    except OSError as error:
        raise InputError(f"cannot read the chat template {file}: {gist(error)}.", macro) from error
