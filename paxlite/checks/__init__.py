"""Refuses an `Experiment` whose parts do not fit one another. Nothing is compiled.

`model` has what holds on any hardware, with `groups`, `adapters` and `optimizer`. `mesh` has what
depends on the devices, with `sharding`. An error names the macros at fault.
"""
