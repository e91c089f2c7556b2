"""The `whetstone` command."""

import argparse
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from studio import __version__
from studio.cli import commands
from studio.errors import Cancelled, StudioError, explain
from studio.events import Monitor

BAD_INPUT, INTERRUPTED = 2, 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="whetstone", description="Fine-tune language models. Without a command, opens the window."
    )
    parser.add_argument("--version", action="version", version=f"Whetstone {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        text = module.__doc__ or ""
        command = subparsers.add_parser(
            found.name, help=text.partition("\n")[0], description=text, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


@contextmanager
def _interruptible(monitor: Monitor) -> Iterator[None]:
    """The first Ctrl-C, or a request to terminate, stops the job cleanly; a second one stops it at once."""

    def interrupt(*_: object) -> None:
        if monitor.cancelled:
            raise KeyboardInterrupt
        monitor.cancel()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _open_window() -> int:
    try:
        from studio.gui.app import run
    except ImportError as error:
        raise StudioError(
            f"The window cannot open: {error}.", "Run `whetstone doctor` for the cure."
        ) from None
    return run()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else list(argv)
    try:
        if not arguments:
            return _open_window()
        from studio.cli.console import Console  # after that branch, so that the window opens sooner

        args = _parser().parse_args(arguments)
        with Console() as console, _interruptible(monitor := Monitor(console.show)):
            return args.run(args, monitor) or 0
    except (Cancelled, KeyboardInterrupt):
        print("Stopped.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if not (explained := explain(error)):
            raise
        print(f"whetstone: {explained}", file=sys.stderr)
        return BAD_INPUT
