"""Train as a run file describes. Ctrl-C saves a checkpoint and stops."""

from argparse import ArgumentParser, Namespace

from studio import jobs
from studio.cli.console import print_run
from studio.config import RunConfig
from studio.events import Monitor


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_file", metavar="RUN.toml")


def run(args: Namespace, monitor: Monitor) -> None:
    config = RunConfig.load(args.run_file)
    print_run(jobs.train(config, monitor))
