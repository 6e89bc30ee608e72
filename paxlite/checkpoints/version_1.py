"""What a version 1 checkpoint lacks: each source's position, which follows from its config."""

import ast
import re
from collections.abc import Mapping

from paxlite.checkpoints import identity
from paxlite.checkpoints.manifest import Manifest
from paxlite.data.mixture import Interleaving, Mixture
from paxlite.data.positions import Position
from paxlite.data.sources import name_of

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PART = re.compile(rf"{_STRING}|%(?P<macro>[\w./]+)|(?P<reference>@[\w./]+(\(\))?)")


def positions(manifest: Manifest, present: Mixture) -> list[Position]:
    """Where the sources stood. A setting that a function gave is taken to be as at `present`."""
    bindings, fingerprints = identity.bindings(manifest.config), manifest.data_fingerprint.split()
    length = _value("paxlite.LanguageModel.max_seq_len", bindings)
    packed = _value("paxlite.Data.packed", bindings)
    length = int(length) if isinstance(length, int | float) else present.length
    packed = packed if isinstance(packed, bool) else present.sources[0].packed

    files = _value("paxlite.Data.train_files", bindings)
    written = list(files.items()) if isinstance(files, dict) else [(files, None)]
    names, weights = [], []
    for order in range(len(fingerprints)):
        patterns, weight = written[min(order, len(written) - 1)]
        now = min(order, len(present.sources) - 1)
        name = name_of(patterns)
        names.append(present.sources[now].name if name.startswith("@") else name)
        weights.append(weight if isinstance(weight, int | float) else present.weights[now])

    counts = Interleaving(weights).counts(manifest.examples)
    return [
        Position(names[order], order, rows, rows * length, fingerprints[order], length, packed, [])
        for order, rows in enumerate(counts)
    ]


def _value(name: str, bindings: Mapping[str, str]) -> object:
    """The binding's value, with each reference left as its text."""

    def in_full(part: re.Match[str]) -> str:
        if part["macro"]:
            return _PART.sub(in_full, bindings[part["macro"]])
        return repr(part[0]) if part["reference"] else part[0]

    return ast.literal_eval(_PART.sub(in_full, bindings.get(name, "@scoped")))
