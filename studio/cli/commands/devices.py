"""List the CPU and the GPUs, with their memory."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from studio.events import Monitor


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace, monitor: Monitor) -> None:
    from studio.devices import list_devices

    devices = list_devices()
    if args.json:
        print(json.dumps([asdict(device) for device in devices], indent=2))
        return
    for device in devices:
        print(f"{device.id:8}{device.label}, {device.free_bytes >> 20} MB free")
        if device.note:
            print(f"{'':8}{device.note}")
