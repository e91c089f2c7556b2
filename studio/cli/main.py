"""The `whetstone` command."""

import argparse
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

from studio import __version__, awake, garbage, signals
from studio.cli import BAD_INPUT, INTERRUPTED, commands, streams
from studio.errors import Cancelled, StudioError, explain
from studio.events import Monitor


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
        command.set_defaults(run=module.run, waits_for_user=found.name == "chat")
    return parser


def _interruptible(monitor: Monitor) -> AbstractContextManager[None]:
    """Ctrl-C, a request to terminate or a closed terminal stops the job cleanly. Asking again stops it at once.

    Only Ctrl-C stops a run on another machine: the others also come when this computer shuts down.
    """

    def once(stop: Callable[[], None]) -> None:
        if monitor.cancelled:
            raise KeyboardInterrupt
        stop()

    # A hang-up comes twice: from the terminal, and from the shell.
    return signals.handled(lambda: once(monitor.cancel), lambda: once(monitor.detach), hang_up=monitor.detach)


def _open_window() -> int:
    try:
        from studio.gui.app import run
    except ImportError as error:
        raise StudioError(
            f"The window cannot open: {error}.", "Run `whetstone doctor` for the cure."
        ) from None
    return run()


def _run_command(arguments: list[str]) -> int:
    from studio.cli.console import Console  # here, so that the window opens sooner

    garbage.owns_process = True
    args = _parser().parse_args(arguments)
    with Console() as console:
        monitor = Monitor(console.show)
        with _interruptible(monitor), nullcontext() if args.waits_for_user else awake.during(monitor):
            try:
                return args.run(args, monitor) or 0
            except StudioError as error:
                from studio.cli.mistaken import mistaken_run

                raise mistaken_run(args, arguments) or error from None


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else list(argv)
    with streams.lasting() if arguments else nullcontext():
        try:
            return _run_command(arguments) if arguments else _open_window()
        except (Cancelled, KeyboardInterrupt) as stop:
            print(str(stop) or "Stopped.", file=sys.stderr)
            return INTERRUPTED
        except Exception as error:
            explained = explain(error)
            if not explained:
                raise
            print(f"whetstone: {explained}", file=sys.stderr)
            return BAD_INPUT
