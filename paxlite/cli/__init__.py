"""The command line. `main` is the entry point, `flags` parses, and `commands` acts on the result.

`startup` takes a command from its flags to a config, and on to a job with devices.
`library` is the train command as a function.
"""
