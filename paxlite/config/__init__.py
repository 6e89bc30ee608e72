"""From gin files to an `Experiment`. This is the only part of the package that knows gin.

`syntax` parses, `sources` follows includes and looks names up in `names`, and `builder` makes the
objects, holding each value to its annotation with `values`. Then `unread` refuses a binding that
has no effect, and `paxlite.checks` what does not fit together. The result is the same on every
machine.
"""

from paxlite.config.resolved import Config, load

__all__ = ["Config", "load"]
