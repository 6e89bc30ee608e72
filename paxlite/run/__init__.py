"""What goes on round the training loop.

`monitor` reads each step's figures, for `metrics`, the `loggers` and the `display`. `run_folder`
keeps the `lock`. `stopping` ends a run early, on one of the `signals` for one, and
the `clock` and the `profiler` say where its time went.
"""
