"""The commands, each a function in a module of the same name, whose docstring is its help.

Each imports the compiler or the debugger inside its function, so that `--help` and the other commands start fast.
"""
