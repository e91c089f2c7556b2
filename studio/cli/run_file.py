"""The arguments of the commands that take a run file."""

from argparse import ArgumentParser, Namespace

from studio.config import RunConfig


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_file", metavar="RUN.toml")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


def load(args: Namespace) -> RunConfig:
    config = RunConfig.load(args.run_file)
    return config.changed({"trust_remote_code": True}) if args.trust_remote_code else config
