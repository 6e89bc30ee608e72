"""What the files beside a tokenizer say about it, by the precedence that `transformers` has."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from paxlite.data.tokenizer_files.tokenizer_json import Added
from paxlite.errors import InputError, gist
from paxlite.storage.json_values import Json, JsonObject

SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
MODEL_CONFIG = "config.json"
MERGES = "merges.txt"
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
CHAT_TEMPLATE_FOLDER = "additional_chat_templates"

# In the order in which those that the vocabulary lacks are given ids.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_NOT_IMPLEMENTED = ("auto_map", "fast_tokenizer_files", "fix_mistral_regex", "init_inputs")


@dataclasses.dataclass
class SideFiles:
    folder: Path
    settings: JsonObject
    class_name: str | None = None
    model_type: str | None = None
    # By role. None takes away the token that the class would have.
    named: dict[str, Added | None] = dataclasses.field(default_factory=dict)
    # A model's own roles, such as `image_token`, which come after those and override them.
    own_roles: dict[str, Added] = dataclasses.field(default_factory=dict)
    # Special tokens without a role. The second count only if there is no list of the first.
    extra: list[Added] | None = None
    additional: list[Added] | None = None
    numbered: dict[int, Added] = dataclasses.field(default_factory=dict)

    @property
    def lists_added_tokens(self) -> bool:
        """Then the two older side files are not read."""
        return "added_tokens_decoder" in self.settings

    @property
    def are_present(self) -> bool:
        files = (self.folder / name for name in (SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS))
        return bool(self.class_name or self.model_type) or any(map(Path.exists, files))

    def flag(self, name: str, default: Json) -> Json:
        value = self.settings.get(name)
        if value is not None and not isinstance(value, bool):
            raise refusal(self.folder / SETTINGS, f"its {name} is {value!r}. Make it true or false")
        return default if value is None else value


def read(folder: Path, with_class: bool) -> SideFiles:
    with opened(folder / SETTINGS) as settings:
        side = SideFiles(folder, settings)
        for key, value in settings.items():
            if key.endswith("_token") and key not in ROLES and isinstance(value, str):
                side.own_roles[key] = Added(value)
        _take_special_tokens(side, {k: v for k, v in settings.items() if k not in side.own_roles})
        if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
            side.extra, side.additional = side.additional, None
        for index, entry in settings.get("added_tokens_decoder", {}).items():
            side.numbered[int(index)] = Added.read(entry)
    if not side.lists_added_tokens:
        _read_older_files(side)
    if with_class:
        _read_class(side)
    return side


def refusal(file: Path, reason: str) -> InputError:
    return InputError(f"the tokenizer has {file}, but {reason}.", "VOCAB_PATH")


def _read_older_files(side: SideFiles) -> None:
    with opened(side.folder / SPECIAL_TOKENS) as special_tokens:
        _take_special_tokens(side, special_tokens)
    # `transformers` does not recognise a token here that the settings spell out with its flags.
    spelled_out = {role for role in ROLES if isinstance(side.settings.get(role), dict)}
    named = [side.named.get(role) for role in set(ROLES) - (spelled_out - special_tokens.keys())]
    special = {token.content for token in [*named, *(side.extra or [])] if token}
    with opened(side.folder / ADDED_TOKENS) as added_tokens:
        for name, index in added_tokens.items():
            is_special = name in special
            side.numbered[int(index)] = Added(name, is_special, normalized=not is_special)


def _read_class(side: SideFiles) -> None:
    asked = dict(side.settings)
    if isinstance(asked.get("auto_map"), dict):  # Its other entries are for the model's code.
        asked["auto_map"] = asked["auto_map"].get("AutoTokenizer")
    if unknown := [name for name in _NOT_IMPLEMENTED if asked.get(name)]:
        raise refusal(
            side.folder / SETTINGS,
            f"paxlite does not implement its {' or '.join(unknown)}. If you know that the ids are "
            "the same without, remove that from a copy of the folder",
        )
    with opened(side.folder / MODEL_CONFIG) as config:
        if class_name := side.settings.get("tokenizer_class") or config.get("tokenizer_class"):
            side.class_name = str(class_name).removesuffix("Fast")
        if model_type := config.get("model_type"):
            side.model_type = str(model_type)


def _take_special_tokens(side: SideFiles, content: JsonObject) -> None:
    for key, value in content.items():
        if key in ROLES:
            side.named[key] = None if value is None else _special(value)
        elif key.endswith("_token") and isinstance(value, str | dict):
            side.named[key] = _special(value)
    if (additional := content.get("additional_special_tokens")) is not None:
        side.additional = _special_list(additional)
    extra = content.get("extra_special_tokens")
    if isinstance(extra, dict):
        side.own_roles |= {role: _special(token) for role, token in extra.items()}
        side.extra = None
    elif extra is not None:
        side.extra = [*(side.extra or []), *_special_list(extra)]


def _special(entry: str | JsonObject) -> Added:
    return Added.read(entry | {"special": True} if isinstance(entry, dict) else entry)


def _special_list(entries: list[str | JsonObject]) -> list[Added]:
    if not isinstance(entries, list):
        raise ValueError(f"{entries!r} is no list of tokens")
    return [_special(entry) for entry in entries]


@contextlib.contextmanager
def opened(file: Path) -> Iterator[JsonObject]:
    """Its content, or nothing if it is absent. What goes wrong with that is blamed on it."""
    try:
        is_there = file.exists() or file.is_symlink()
        content = json.loads(file.read_bytes()) if is_there else {}
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        yield content
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise refusal(file, f"it cannot be read: {gist(error)}. Fetch it again") from error
