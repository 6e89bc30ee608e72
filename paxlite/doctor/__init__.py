"""`paxlite doctor`: tries this hardware with this config, in the first minutes of an allocation.

`examination` runs each check under a time limit, and keeps the report. The checks are in
`software`, `devices` and `small_run`. `speeds` and `probes` measure what
`paxlite plan --machine` goes by.

A check returns what it found, in words, or raises a `RunError` that says what to try. Every process
makes every check.
"""
