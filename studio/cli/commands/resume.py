"""Continue a stopped or interrupted run from its newest checkpoint."""

from argparse import ArgumentParser, Namespace

from studio import jobs
from studio.cli.console import print_run
from studio.events import Monitor


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")


def run(args: Namespace, monitor: Monitor) -> None:
    print_run(jobs.resume(args.run_dir, monitor))
