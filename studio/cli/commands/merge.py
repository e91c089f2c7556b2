"""Merge models or adapters that share a base into one model."""

from argparse import ArgumentParser, Namespace

from studio import jobs
from studio.config.compress import MergeConfig
from studio.events import Monitor
from studio.files import format_bytes

_OPTIONS = ("method", "base", "weights", "t", "density", "drop", "scale", "seed", "precision")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    for name in _OPTIONS:
        info = MergeConfig.model_fields[name]
        text = f"{info.description} Default: {info.default}." if info.default else str(info.description)
        metavar = {"method": "linear|slerp|ties|dare", "weights": "W,W", "precision": "auto|fp32|bf16|fp16"}
        parser.add_argument(f"--{name}", metavar=metavar.get(name), help=text)
    parser.add_argument("--trust-remote-code", action="store_true", help="run the models' own code")


def run(args: Namespace, monitor: Monitor) -> None:
    names = ("sources", "out", "trust_remote_code", *_OPTIONS)
    values = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.weights is not None:
        values["weights"] = args.weights.replace(",", " ").split()
    result = jobs.merge(MergeConfig.parse(values), monitor)
    print(f"Merged {len(args.sources)} models: {result.tensors} tensors, {result.parameters:,} parameters.")
    print(f"Saved {result.path} ({format_bytes(result.size_bytes)}).")
