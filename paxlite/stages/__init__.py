"""Runs a model as a pipeline of stages, each with programs of its own.

What to run, in plain Python: `layout` says where each layer lives, `schedules` puts the `actions`
in order, and `simulator` checks and times them. `pipelining` has the settings that choose these.

What is laid out: a `trainee` is the model with how each weight is trained. Its layers' `costs` give
the `balance` of the split.

Running it: `units` cuts the model along the layout into `runs`, `programs` has each unit's
programs, and `executor` calls them in the schedule's order, on a `runtime`, or on shapes in a
`rehearsal`.
"""
