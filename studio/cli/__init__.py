"""The command line: arguments in, a job run, its events printed."""

BAD_INPUT = 2
INTERRUPTED = 130  # exit codes
