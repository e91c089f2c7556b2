"""One module for each command, named after it.

Its docstring is the help. It defines `add_arguments(parser)` and `run(args, monitor)`, which may return an
exit status. All are imported to build the parser, so they import nothing heavy at the top.
"""
