"""The commands that take a run file: their arguments, and the question that a file cannot answer for the user."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from studio.config import RunConfig
from studio.config.run import NEW_MODEL
from studio.errors import StudioError
from studio.events import Monitor


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_file", metavar="RUN.toml")
    add_trust_flag(parser)


def add_trust_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


def load(path: str, args: Namespace, monitor: Monitor, other_models: Iterable[str] = ()) -> RunConfig:
    """`other_models` are those that the command uses with the file's settings, besides the file's own."""
    config = RunConfig.load(path)
    if args.trust_remote_code:
        return config.changed({"trust_remote_code": True})
    if config.trust_remote_code and not _may_run_code(config, other_models, path, monitor):
        return config.changed({"trust_remote_code": False})
    return config


def _may_run_code(config: RunConfig, other_models: Iterable[str], path: str, monitor: Monitor) -> bool:
    """A run file may have come with its model, so the user hears of code that only the file allows."""
    from studio.models.trust import Trust

    new = _new_code(config, other_models, monitor)
    if not new:
        return True
    places = " and ".join(dict.fromkeys(new))
    places = "".join(letter if letter.isprintable() else "?" for letter in places)
    if (
        not (sys.stdin and sys.stdin.isatty()) or "RANK" in os.environ
    ):  # torchrun's processes share a terminal.
        monitor.warn(f"Running the Python code of {places}, because {path} sets trust_remote_code.")
        return True
    question = (
        f"{path} sets trust_remote_code, which would run the Python code of {places}.\n"
        "That code can do anything that you can on this computer. Run it? [y/N] "
    )
    if not agrees(question):
        return False
    for folder in filter(None, new.values()):
        Trust.YES.allows(folder)
    return True


def _new_code(config: RunConfig, other_models: Iterable[str], monitor: Monitor) -> dict[str, Path | None]:
    """The folders with code that the user has not allowed before, each under the words that name it."""
    from studio.models import trust
    from studio.models.lookup import resolve

    found: dict[str, Path | None] = {}
    folders: dict[Path, str] = {}
    for name in filter(None, [config.model, config.teacher, *other_models]):
        if name.startswith(NEW_MODEL):
            continue
        try:
            model = resolve(name, monitor, weights=False)
        except StudioError:  # It may be there by the time that it is loaded.
            found[f"{name}, if it has any"] = None
            continue
        folders |= {
            model.tokenizer_folder: str(model.tokenizer_folder),
            model.source.folder: model.source.name,
        }
    if config.tokenizer:
        file = Path(config.tokenizer)
        folder = file if file.is_dir() else file.parent
        folders.setdefault(folder, str(folder))
    for folder, name in folders.items():
        if trust.is_new_code(folder):
            found[" and ".join([name, *trust.repositories(folder)])] = folder
    return found


def agrees(question: str) -> bool:
    print(question, end="", file=sys.stderr, flush=True)
    previous = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # There is no job yet to stop cleanly.
    try:
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    finally:
        signal.signal(signal.SIGINT, previous)
