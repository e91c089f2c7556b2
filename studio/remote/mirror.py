"""Keeps a run's folder here up to date with the one there. At every moment it is a whole run, which can resume."""

import json
import tomllib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from studio import disk, files
from studio.config import RunConfig
from studio.errors import StudioError
from studio.models.lineage import folder_of
from studio.remote import contents, places, transfer
from studio.remote.connection import Slot
from studio.remote.places import Places
from studio.remote.transfer import File, Inbox
from studio.results.evaluation import VERDICT_FILE
from studio.results.scores import SCORE_FILE
from studio.runs import ownership
from studio.runs.folder import ARTIFACT, CONFIG, MIRRORED, STATUS, RunFolder, Status
from studio.runs.metrics import EVENTS, METRICS

_OWN_STATUS = ("name", "created", "model", "config_checksum")
# The history comes before the checkpoint that counts on it, and the result before what says that there is one.
_FIRST = (METRICS, EVENTS)
_LAST = (ARTIFACT, VERDICT_FILE, SCORE_FILE)


class Gone(Exception):
    """The machine answers, and no longer has the run."""


def pull(folder: RunFolder, slot: Slot, copies: Places, report: Callable[[int, int], None]) -> list[Path]:
    """Returns the checkpoints that have come."""
    had = folder.checkpoints()
    offered = slot.offer([path.name for path in had])
    if any(file.name.partition("/")[0] not in MIRRORED for file in offered):
        raise slot.connection.nonsense()
    texts = {file.name: file.text for file in offered}
    if not (texts.get(CONFIG) and texts.get(STATUS)):
        raise Gone
    try:
        config = _settings(folder, str(texts[CONFIG]))
        status = slot.connection.checked(json.loads(str(texts[STATUS])), Status)
    except (StudioError, ValueError, RecursionError):
        raise slot.connection.nonsense() from None
    others = [file for file in offered if file.name not in (CONFIG, STATUS)]
    wanted = sorted(places.translated(others, copies.here), key=_turn)
    inbox = Inbox(folder.path, folder.spool, [*had[-1:], folder_of(config.model)])
    inbox.reuse_starts(wanted, slot.checksum)
    transfer.copy(wanted, slot, inbox, report)
    if config.as_given() != _own_settings(folder).as_given():
        folder.save_config(config)
    inbox.commit(wanted)
    folder.update(**{name: value for name, value in asdict(status).items() if name not in _OWN_STATUS})
    _rotate(folder, config.training.keep_checkpoints)
    return [path for path in folder.checkpoints() if path not in had]


def set_machine(folder: RunFolder, machine: str | None) -> None:
    """Notes where the run trains from now on."""
    config = _own_settings(folder)
    if config.machine != machine:
        folder.save_config(config.changed({"machine": machine}))


def _own_settings(folder: RunFolder) -> RunConfig:
    return folder.config().changed({"trust_remote_code": folder.asks_for_trust()})


def _settings(folder: RunFolder, text: str) -> RunConfig:
    """With what "auto" came to there. Which files to read, where to run and what to trust are never taken from it."""
    own = _own_settings(folder)
    kept = {key: value for key, value, _ in own.with_hint("path")}
    kept |= {"machine": own.machine, "trust_remote_code": own.trust_remote_code}
    return RunConfig.from_table(tomllib.loads(text), folder.path / CONFIG).changed(kept)


def _turn(file: File) -> tuple[bool, bool, bool]:
    return file.name not in _FIRST, file.name in _LAST, file.name.startswith(("checkpoints/", "final/"))


def _rotate(folder: RunFolder, keep: int) -> None:
    needed = contents.needed_checkpoints(folder)
    for old in folder.checkpoints()[:-keep]:
        if old not in needed and not ownership.holds_users_work(old):
            with disk.if_possible():
                files.remove_folder(old)
