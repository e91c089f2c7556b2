"""Offer models through the OpenAI API, at http://127.0.0.1:8000/v1, until Ctrl-C.

Any other address needs a key: the one in WHETSTONE_API_KEY or, in a terminal, a new one that is shown once.
"""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from studio import jobs
from studio.config import ServeConfig
from studio.config.serve import KEY_VARIABLE
from studio.errors import Cancelled
from studio.events import Event, Listening, Monitor, Text
from studio.serving import keys


def add_arguments(parser: ArgumentParser) -> None:
    fields = ServeConfig.model_fields
    helps = {name: info.description for name, info in fields.items()}
    helps |= {
        name: f"{helps[name]} Default: {fields[name].default:g}."
        for name in ("port", "parallel", "wait_seconds")
    }
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help=helps["sources"])
    add("--port", metavar="N", help=helps["port"])
    add("--host", metavar="ADDRESS", help=helps["host"])
    add(
        "--name",
        dest="names",
        action="append",
        metavar="NAME",
        help="What clients call a model: once for each SOURCE.",
    )
    add("--parallel", metavar="N", help=f"Answers that are written at once. {helps['parallel']}")
    add("--wait-seconds", metavar="N", help=helps["wait_seconds"])
    add("--device", help=helps["device"])
    add("--base-bits", type=int, choices=(4, 8, 16), help=helps["base_bits"])
    add("--trust-remote-code", action="store_true", help=helps["trust_remote_code"])


def run(args: Namespace, monitor: Monitor) -> None:
    given = {name: getattr(args, name) for name in ServeConfig.model_fields}
    config = ServeConfig.parse({name: value for name, value in given.items() if value is not None})
    # Output that is no terminal may be a log, which must not hold a key.
    new_key = keys.generate() if config.needs_key and not keys.given() and sys.stdout.isatty() else None
    keys.check(new_key or keys.given(), config)

    def show(event: Event) -> None:
        if not isinstance(event, Listening):
            monitor.emit(event)
            return
        monitor.emit(Text(""))  # clears the progress line
        lines = [f"Serving at {event.url}", *(f"Model: {name}" for name in event.models)]
        if new_key:
            lines.append(f"Key, until the server stops: {new_key}")
        elif keys.given():
            lines.append(f"Key: the one in {KEY_VARIABLE}")
        print(*lines, "Ctrl-C stops it.", sep="\n", flush=True)

    with suppress(Cancelled):  # It is how a server ends.
        jobs.serve(config, monitor.relay(show), key=new_key)
