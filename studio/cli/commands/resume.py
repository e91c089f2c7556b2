"""Continue a stopped or interrupted run from its newest checkpoint, or train a finished one further."""

from argparse import ArgumentParser, Namespace

from studio import jobs
from studio.cli.console import report_run
from studio.config import ResumeConfig
from studio.events import Monitor


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("--epochs", metavar="N", help="train until this many epochs are done in all")
    parser.add_argument("--max-steps", metavar="N", help="train until this many steps are done in all")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


def run(args: Namespace, monitor: Monitor) -> int:
    config = ResumeConfig.parse({name: getattr(args, name) for name in ResumeConfig.model_fields})
    return report_run(jobs.resume(config, monitor))
