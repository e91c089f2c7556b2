"""The command line: arguments in, a job run, its events printed."""
