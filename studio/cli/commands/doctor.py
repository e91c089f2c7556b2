"""Check the installation with a real training step on each device. Exits 1 if a check fails."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from studio.events import Monitor


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="check only this one: cpu, cuda:0, mps, auto, or gpu for the best GPU"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace, monitor: Monitor) -> int:
    from studio.jobs.doctor import diagnose

    found = diagnose(monitor, device=args.device)
    print(json.dumps({"passed": found.passed, **asdict(found)}, indent=2) if args.json else found.text())
    return 0 if found.passed else 1
