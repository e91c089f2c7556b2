"""The command line: arguments in, a job run, its events printed."""

BAD_INPUT, INTERRUPTED = 2, 130  # exit codes
