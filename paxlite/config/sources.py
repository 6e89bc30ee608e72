"""Reads gin files and command-line bindings into one list of bindings, with names in full."""

import dataclasses
import itertools
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from paxlite.config import pax, rules, syntax, values
from paxlite.config.names import Names, constant
from paxlite.config.syntax import Binding, Import, Include, Macro, Reference, Statement
from paxlite.errors import InputError, suggestion
from paxlite.storage import paths, text_files

MAX_FILE_BYTES = 1 << 20
MAX_BINDINGS = 20_000
# In a resolved config, what lies between these lines is needed by nothing but the loggers.
LOGGERS_START = "# The loggers. A command that does not train passes over this part."
LOGGERS_END = "# The end of the loggers."

# A wheel has the shipped files inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE / "gin" if (_PACKAGE / "gin").is_dir() else _PACKAGE.parent / "gin"


class Reader:
    """Collects bindings in the order that they apply. `base.gin` always comes first."""

    def __init__(
        self, names: Names, search_paths: Sequence[str] = (), with_loggers: bool = True
    ) -> None:
        self._with_loggers = with_loggers
        self.names, self.search_paths = names, [Path(p).expanduser() for p in search_paths]
        self._bindings: list[Binding] = []
        self._rules: list[rules.Rule] = []
        self._rules_at = 0
        self._pax = pax.Dialect(names.user_modules, defaults=str(SHIPPED / "pax.gin"))
        self._defaults = {
            name: set(map(str, syntax.parse((SHIPPED / name).read_text(encoding="utf-8"), name)))
            for name in ("base.gin", "pax.gin")
        }
        self._read(SHIPPED / "base.gin", ())

    def bindings(self, mesh_selector: str | None) -> list[Binding]:
        """All that has been read, with the chosen mesh rule's at the place of `MESH_RULES`."""
        chosen = rules.choose(self._rules, mesh_selector, self._bindings)
        return [*self._bindings[: self._rules_at], *chosen, *self._bindings[self._rules_at :]]

    def read_file(self, name: str) -> None:
        if name.startswith("gs://"):  # A run folder's config.gin.
            with paths.storage_errors(f"read {name}", "", InputError):
                text = paths.resolve(name).read_text(encoding="utf-8-sig")
            self._add(self._parse(text, name), ())
        else:
            self._read(self._find(name, ()), ())

    def read_argument(self, text: str) -> None:
        self._add(syntax.parse_argument(text), ())

    def _find(self, name: str, including: tuple[Path, ...]) -> Path:
        """A file that includes its own name means the next file of that name, if there is one."""
        given = Path(os.path.expanduser(name))
        beside = [including[-1].parent] if including else []
        folders = [*beside, Path(), *self.search_paths]
        places = [folder / given for folder in (*folders, SHIPPED)]
        if name.startswith("gin/"):
            places.append(SHIPPED.joinpath(*given.parts[1:]))
        found = [path for path in places if os.path.exists(path) and not os.path.isdir(path)]
        namesakes = itertools.takewhile(lambda file: file.name == given.name, reversed(including))
        itself = {file.resolve() for file in (*including[-1:], *namesakes)}
        others = [path for path in found if path.resolve() not in itself]
        if found:
            return others[0] if others else found[0]
        known = sorted(path.name for path in SHIPPED.glob("*.gin"))
        raise InputError(
            f"there is no gin file {name!r} in {', '.join(str(f.absolute()) for f in folders)}."
            f"{suggestion(given.name, known)} The shipped files are {', '.join(known)}."
        )

    def _read(self, path: Path, including: tuple[Path, ...]) -> None:
        if path.resolve() in [earlier.resolve() for earlier in including]:
            cycle = " -> ".join(map(_display, (*including, path)))
            raise InputError(f"these files include one another: {cycle}. Remove one include.")
        if len(including) > 32 or path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: a gin file can have 1 MiB and lie 32 includes deep. Is this one meant?"
            )
        with paths.storage_errors(f"read {path}", "", InputError), path.open("rb") as stream:
            text = "".join(text_files.parts(stream, str(path)))
        self._add(self._parse(text, _display(path)), (*including, path))

    def _parse(self, text: str, name: str) -> list[Statement]:
        return syntax.parse(text if self._with_loggers else _without_loggers(text), name)

    def _add(self, statements: list[Statement], files: tuple[Path, ...]) -> None:
        imports = {each.name: each.module for each in statements if isinstance(each, Import)}

        def parameters(target: str) -> Collection[str]:
            known = self._pax.parameters(target)
            return self._parameters(target, imports, True)[1] if known is None else known

        first = self._pax.begin(statements)
        macros = {binding.key.name for binding in self._bindings if not binding.key.target}
        statements = self._pax.translate(syntax.close_flat_blocks(statements, parameters, macros))
        for statement in first + statements:
            with syntax.at(statement.place):
                if isinstance(statement, Include):
                    self._read(self._find(statement.path, files), files)
                elif isinstance(statement, Import):
                    self.names.check_import(statement.module)
                else:
                    # A copy of base.gin counts too, line by line.
                    defaults = self._defaults.get(files[-1].name, ()) if files else ()
                    self._bind(statement, imports, is_default=str(statement) in defaults)

    def _bind(self, binding: Binding, imports: dict[str, str], is_default: bool) -> None:
        if len(self._bindings) >= MAX_BINDINGS:
            raise InputError(f"there are over {MAX_BINDINGS:,} bindings. Include less.")
        self._bindings.append(self._in_full(binding, imports, is_default))
        if binding.key == syntax.macro_key(rules.MACRO.name):
            self._rules = rules.parse(binding, lambda b: self._in_full(b, imports, False))
            self._rules_at = len(self._bindings)

    def _parameters(
        self, target: str, imports: dict[str, str], with_users: bool
    ) -> tuple[str, Collection[str]]:
        full_name = self.names.full_name(target, imports, with_users)
        return full_name, values.parameters(self.names[full_name])

    def _in_full(self, binding: Binding, imports: dict[str, str], is_default: bool) -> Binding:
        with_users = not is_default  # A user's class with one of our names leaves the defaults be.

        def in_full(part: Macro | Reference) -> Macro | Reference:
            if isinstance(part, Macro):
                member = constant(part.name)
                return Macro(f"CheckpointPolicy.{member}") if member else part
            name = self.names.full_name(part.name, imports, with_users)
            return dataclasses.replace(part, name=name)

        key = binding.key
        if key.target:
            target, known = self._parameters(key.target, imports, with_users)
            if key.name not in known:
                raise InputError(
                    f"{key.target} has no parameter {key.name}.{suggestion(key.name, known)} "
                    f"Its parameters are {', '.join(known) or 'none'}."
                )
            key = dataclasses.replace(key, target=target)
        value = syntax.transform(binding.value, in_full)
        return dataclasses.replace(binding, key=key, value=value, is_default=is_default)


def _without_loggers(text: str) -> str:
    """So a run can be evaluated and exported without their code. Lines keep their numbers."""
    before, _, rest = text.partition(LOGGERS_START)
    loggers, end, after = rest.partition(LOGGERS_END)
    return before + "\n" * loggers.count("\n") + after if end else text


def _display(path: Path) -> str:
    return f"gin/{path.name}" if path.resolve().parent == SHIPPED else str(path)
