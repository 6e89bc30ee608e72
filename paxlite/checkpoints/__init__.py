"""Checkpoints that have no layout. `docs/checkpoints.md` gives the format.

`pieces` maps the state on the devices to arrays stored layer by layer, which `arrays` writes and
reads through Orbax. `manifest` holds the rest, with a `checksum` for each array and the model's
`identity`. `store` keeps a folder of checkpoints, and `restore` finds the one to start from, with
`carry_over` for an optimizer whose groups have changed.
"""
