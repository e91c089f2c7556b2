"""List the machines that you can train on through ssh, add one, or remove Whetstone from one."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from studio.cli import machine as adding
from studio.events import Monitor

_ACTIONS = {
    "set-up": "install this version there, or repair it, and check it",
    "address": "say how it is reached now, and check it; its runs stay its own",
    "token": "say whether your Hub token goes along with each job",
    "remove": "delete all that Whetstone has put there",
    "forget": "take it off this list, without connecting",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    add = actions.add_parser("add", help="add a machine, and set it up")
    add.add_argument("host", metavar="HOST", help="a host, or a whole ssh command in quotes")
    add.add_argument("--name", default="", help="what to call it (default: the host)")
    add.add_argument("--folder", default="", help="a new folder there for Whetstone (default: in the home)")
    named = {action: actions.add_parser(action, help=help) for action, help in _ACTIONS.items()}
    for action in named.values():
        action.add_argument("name", metavar="NAME")
    named["token"].add_argument("answer", choices=("yes", "no"))
    named["address"].add_argument("host", metavar="HOST", help="a host, or a whole ssh command in quotes")
    for action in (add, named["set-up"], named["address"]):
        action.add_argument(
            "--accept-key", default="", metavar="SHA256:...", help="its host key's fingerprint"
        )


def run(args: Namespace, monitor: Monitor) -> None:
    from studio.files import format_bytes
    from studio.remote import installation, machines
    from studio.remote.link import runs_on

    match args.action:
        case "add":
            adding.add(args.host, monitor, name=args.name, folder=args.folder, key=args.accept_key)
        case "set-up":
            adding.set_up(machines.named(args.name), monitor, args.accept_key)
        case "address":
            adding.set_up(machines.readdress(machines.named(args.name), args.host), monitor, args.accept_key)
        case "token":
            machines.update(machines.named(args.name), sends_token=args.answer == "yes")
        case "remove":
            installation.remove(machines.named(args.name), monitor)
        case "forget":
            machines.forget(machines.named(args.name))
            for path in runs_on(args.name):
                monitor.warn(f"The run in {path} is still there, and has not been stopped.")
    listed = machines.listed()
    if args.json:
        print(json.dumps([asdict(machine) for machine in listed], indent=2))
        return
    for machine in listed:
        lines = [
            f"{one.id:8}{one.label}, {format_bytes(one.free_bytes)} free {one.note}"
            for one in machine.devices
        ]
        lines = lines or ["Whetstone is not set up there."]
        lines += ["Your Hub token goes along."] if machine.sends_token else []
        lines += [f"It has the run in {path}" for path in runs_on(machine.name)]
        print(f"{machine.name}  ({machine.address})", *map(str.rstrip, lines), sep="\n  ")
    if not listed:
        print("There are no machines. Add one with `whetstone machines add HOST`.")
