"""Keeps what a config does to gin and to Python's modules from the program that reads it."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import gin


@contextlib.contextmanager
def isolated(imports: Sequence[str]) -> Iterator[None]:
    """At the end the program has its own gin bindings again, and `imports`' files are forgotten.

    So the next config sees a file as it is by then, as the next command would.
    """
    # gin has no public way to copy these: `config_str` leaves out what it cannot write as text.
    tables = [gin.config._CONFIG, gin.config._SINGLETONS, gin.config._OPERATIVE_CONFIG]
    tables.append(gin.config._IMPORTS)
    copies = [table.copy() for table in tables]
    was_locked, was_interactive = gin.config_is_locked(), gin.config._INTERACTIVE_MODE
    files = {str(Path(given).expanduser().absolute()) for given in imports if given.endswith(".py")}
    modules, search_path = set(sys.modules), list(sys.path)
    gin.config._set_config_is_locked(False)
    gin.enter_interactive_mode()  # A file that is run again registers its classes again.
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)
        gin.config._set_config_is_locked(was_locked)
        if not was_interactive:
            gin.exit_interactive_mode()
        for name in set(sys.modules) - modules:
            # By `__dict__`, since a lazy module would load itself to answer.
            if getattr(sys.modules.get(name), "__dict__", {}).get("__file__") in files:
                del sys.modules[name]
        sys.path[:] = search_path
