"""A verdict or an export, computed on another machine from this computer's files, and brought back."""

import math
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from studio import files
from studio.config.evaluation import VerdictConfig
from studio.config.export import ExportConfig
from studio.errors import Cancelled, StudioError
from studio.events import Event, Log, Monitor, Progress
from studio.jobs.job import Job
from studio.jobs.outputs import absolute
from studio.jobs.remote_job import RemoteJob
from studio.remote import machines, places, transfer
from studio.remote.connection import Connection, Slot
from studio.remote.inputs import Inputs
from studio.remote.link import working_on
from studio.remote.places import Places
from studio.remote.transfer import Inbox
from studio.results.evaluation import Verdict
from studio.results.export import ExportResult
from studio.runs.folder import RunFolder

_CANCEL_SECONDS = 3


def judge(config: VerdictConfig, folder: RunFolder, monitor: Monitor) -> Verdict:
    own = folder.config().evaluation
    weights = folder.weight_folders()
    judge = absolute(config.judge or own.judge or "") if config.judge or own.judge else None
    documents = [absolute(name) for name in config.documents or ()]
    inputs = Inputs(monitor)
    inputs.add_model(str(folder.path), with_parent=True)
    inputs.add_model(judge or "")
    inputs.add_documents([*documents, *own.documents])
    with _connection(config.machine, monitor) as connection:
        copies = inputs.send(connection)
        slot = inputs.slot(connection, folder.path)
        changes = {
            "run_dir": slot.path,
            "machine": None,
            "judge": judge and copies.there(judge),
            "documents": None if config.documents is None else list(map(copies.there, documents)),
        }
        values = _run(Job("judge", config.changed(changes)), connection, monitor)
        verdict = connection.checked(places.renamed(values, copies.here), Verdict)
    if folder.weight_folders() == weights:  # Otherwise the run has trained on meanwhile.
        verdict.save(folder.path)
    return verdict


def export(config: ExportConfig, out: Path, make_room: Callable[[], None], monitor: Monitor) -> ExportResult:
    """`make_room` is called once the files are here, just before they appear in `out`."""
    source = absolute(config.source)
    data = config.data and absolute(config.data)
    inputs = Inputs(monitor)
    inputs.add_model(source, with_parent=True)
    if data:
        inputs.add_data(data)
    with _connection(config.machine, monitor) as connection:
        copies = inputs.send(connection)
        slot = inputs.slot(connection, out)
        slot.clear()
        changes = {"source": copies.there(source), "data": data and copies.there(data), "out": slot.path}
        values = _run(Job("export", config.changed(changes | {"machine": None})), connection, monitor)
        home = Places({**copies.copies, str(out): slot.path})
        result = connection.checked(places.renamed(values, home.here), ExportResult)
        named = [result.folder, *(model.path for model in result.models)]
        if result.folder != out or not all(
            path.is_relative_to(out) and ".." not in path.parts for path in named
        ):
            raise connection.nonsense()
        with files.new_folder(out) as staged, files.scratch_beside(out) as spool:
            connection.persist(lambda: _fetch(slot, Inbox(staged, spool), home, monitor))
            with suppress(StudioError):  # The next export there clears it.
                slot.clear()
            make_room()
    return result


@contextmanager
def _connection(name: str | None, monitor: Monitor) -> Iterator[Connection]:
    machine = machines.named(str(name))
    monitor.progress(f"Connecting to {machine.name}")
    with working_on(machine), Connection(machine, monitor) as connection:
        yield connection


def _run(job: Job, connection: Connection, monitor: Monitor) -> dict[str, Any]:
    """Unlike a run, it is cancelled when the user leaves."""
    deadline = math.inf

    def relay(event: Event) -> None:
        if isinstance(event, (Progress, Log)):
            monitor.emit(event)

    def check() -> None:
        """The wish to cancel gets a moment to go out."""
        nonlocal deadline
        if monitor.cancelled:
            deadline = min(deadline, time.monotonic() + _CANCEL_SECONDS)
        if time.monotonic() > deadline:
            raise Cancelled

    def until_ended() -> None:
        while not remote.has_ended:
            remote.wait()
            remote.poll()
            monitor.check()

    remote = RemoteJob(connection, uuid.uuid4().hex, monitor, relay)
    connection.check = check
    connection.persist(lambda: remote.start(job))
    try:
        connection.persist(until_ended)
    except Cancelled:
        remote.poll()  # It carries the wish.
        raise
    with suppress(StudioError):
        remote.forget()
    connection.check = monitor.check
    return remote.result()


def _fetch(slot: Slot, inbox: Inbox, copies: Places, monitor: Monitor) -> None:
    label = f"Copying the export from {slot.connection.machine.name}"
    wanted = places.translated(slot.offer(), copies.here)
    transfer.copy(wanted, slot, inbox, lambda done, total: monitor.progress(label, done, total, "bytes"))
    inbox.commit(wanted)
