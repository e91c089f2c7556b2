"""The other end of a connection. It lives only as long as that, and the jobs that it starts do not need it."""

import glob
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from studio import disk, files
from studio.devices import list_devices, number_gpus_as_listed
from studio.errors import StudioError, explain, summary
from studio.remote import contents, frames, places, release
from studio.remote.transfer import File, Inbox, Outbox, Span
from studio.runs.folder import RunFolder
from studio.runs.metrics import METRICS

# A job's folder, of format version 1. A wish is an empty file, so that it can be made on a full disk.
JOB = "job.json"
JOURNAL = "events.jsonl"
WISHES = ("cancel", "pause")
_FORMAT_VERSION = 1
_LOG = "output.log"
_LOCK = "lock"
_JOURNAL_BYTES = 2**22  # in one answer
_LOG_LINES = 8
_FULL_DISK_BYTES = 2**24
_OFFER_ATTEMPTS = 20
_END_SECONDS = 20
RUN_JOB = "run-"


class Agent:
    """Each public method is a request. `payload` has the bytes that came with it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._outbox = Outbox(root)
        self.payload = b""

    def hello(self) -> dict[str, Any]:
        return {
            "release": release.identity(),
            "busy": any(map(_is_running, self._root.glob("jobs/*/"))),
            "folder": str(self._root),
            "devices": [asdict(device) for device in list_devices()],
        }

    # Files

    def missing(self, slot: str, wanted: list[dict[str, Any]]) -> dict[str, int]:
        inbox = self._inbox(slot)
        run = RunFolder(inbox.folder)
        deadline = time.monotonic() + _END_SECONDS
        while run.exists() and run.in_use():  # A job that has been forgotten is about to end.
            if time.monotonic() > deadline:
                raise StudioError("An earlier copy of this run has not stopped yet.", "Try again.")
            time.sleep(0.1)
        return inbox.missing([File(**values) for values in wanted])

    def append(self, slot: str, spans: list[Span]) -> None:
        self._inbox(slot).append(spans, self.payload)

    def commit(self, slot: str, wanted: list[dict[str, Any]], spared: list[str]) -> None:
        inbox = self._inbox(slot)
        inbox.commit([File(**values) for values in wanted])
        kept = {inbox.folder / name for name in (*spared, *(values["name"] for values in wanted))}
        _prune(inbox.folder, kept, {above for path in kept for above in path.parents})

    def offer(self, slot: str, had: list[str] | None) -> list[dict[str, Any]]:
        for _ in range(_OFFER_ATTEMPTS):
            with suppress(FileNotFoundError):  # A checkpoint was rotated away meanwhile.
                held = self._held(self._inbox(slot).folder, had)
                return [asdict(places.with_text(file, self._outbox)) for file in held]
        raise StudioError("The run's files keep changing.", "Give checkpoint_every a larger value.")

    def read(self, spans: list[Span]) -> bytes:
        return self._outbox.read(spans)

    def checksum(self, span: Span) -> str:
        return File.of(span[0], self._outbox.read([span])).checksum

    def clear(self, slot: str) -> None:
        disk.delete(self._inbox(slot).folder)

    # Jobs

    def start(self, job: str, text: str, token: str | None) -> None:
        """The token goes through a pipe, so that it is on no command line and no disk."""
        import fcntl

        folder = self._job(job)
        if (folder / JOB).exists():  # The answer to this very request was lost.
            return
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _LOCK).open("wb") as lock, (folder / _LOG).open("wb") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The job inherits it, and holds it until it ends.
            (folder / JOURNAL).touch()
            files.write_json(folder / JOB, {"format_version": _FORMAT_VERSION, "job": text})
            process = subprocess.Popen(
                [sys.executable, "-I", "-X", "utf8", "-m", "studio.jobs.detached"],
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        assert process.stdin
        with process.stdin:
            process.stdin.write((token or "").encode())

    def poll(self, job: str, run: str | None, offset: int, wish: str | None) -> dict[str, Any]:
        """Passes a wish on, and gives the journal's lines from `offset`. `run` is the slot of its run, if any."""
        folder = self._job(job)
        trained = RunFolder(self._inbox(run).folder) if run else None
        if trained and not trained.exists():
            self.forget(job)
            return {"state": "gone"}
        step = contents.newest_step(trained) if trained else 0
        if not (folder / JOB).exists():
            return {"state": "ended" if trained else "gone", "step": step}
        files.read_json(folder / JOB, _FORMAT_VERSION)
        if wish in WISHES:
            (folder / wish).touch()
        elif wish:
            disk.delete(folder / "pause")
        is_running = _is_running(folder)  # before the journal, which then lacks nothing if it has ended
        with (folder / JOURNAL).open("rb") as journal:
            journal.seek(offset)
            lines = [line for line in journal.readlines(_JOURNAL_BYTES) if line.endswith(b"\n")]
        news = {
            "state": "running" if is_running else "ended",
            "messages": list(map(json.loads, lines)),
            "offset": offset + sum(map(len, lines)),
            "is_paused": (folder / "pause").exists(),
            "step": step,
        }
        if not is_running:
            output = (folder / _LOG).read_text(encoding="utf-8", errors="replace")
            news["output"] = "\n".join(output.strip().splitlines()[-_LOG_LINES:])
            news["is_full"] = shutil.disk_usage(folder).free < _FULL_DISK_BYTES
        return news

    def forget(self, job: str) -> None:
        """A job that still runs ends when it finds its folder gone."""
        disk.delete(self._job(job))

    def left_job(self, slot: str, history_bytes: int) -> dict[str, Any] | None:
        """A job is forgotten once its run is home, so one that is here may have work that is nowhere else."""
        run = RunFolder(self._inbox(slot).folder)
        for job in self._root.glob(f"jobs/{glob.escape(run_job(slot))}*/"):
            start = File.of(METRICS, contents.history(run)[:history_bytes])
            return {"name": job.name, "step": contents.newest_step(run), "history_start": start.checksum}
        return None

    def _job(self, job: str) -> Path:
        return _inside(self._root / "jobs", job, 1)

    def _inbox(self, slot: str) -> Inbox:
        folder = _inside(self._root / "files", slot, 2)
        return Inbox(folder, folder.with_name(f".{folder.name[:40]}.incoming"))

    def _held(self, folder: Path, had: list[str] | None) -> list[File]:
        self._outbox.close()
        self._outbox = Outbox(folder)
        run = RunFolder(folder)
        if had is None:
            return [self._outbox.describe(name) for name in contents.names_under(folder, [folder])]
        checkpoints = [path for path in contents.needed_checkpoints(run) if path.name not in had]
        held = [self._outbox.hold(name) for name in contents.of_run(run, checkpoints)]
        if not all(path.exists() for path in checkpoints):
            raise FileNotFoundError
        return held


def run_job(slot: str) -> str:
    """How the name of a job that trains the run in `slot` begins."""
    return f"{RUN_JOB}{slot.partition('/')[0]}-"


def _inside(folder: Path, name: str, depth: int) -> Path:
    """The name comes from a run's folder, which may have been a stranger's."""
    parts = name.split("/")
    if len(parts) != depth or any(part in ("", ".", "..") for part in parts):
        raise StudioError(f"{name!r:.80} is no name of a job or a copy.")
    return folder / name


def _prune(folder: Path, kept: set[Path], above_kept: set[Path]) -> None:
    for entry in list(folder.iterdir()) if folder.is_dir() else ():
        if entry in kept:
            continue
        if entry in above_kept:
            _prune(entry, kept, above_kept)
        else:
            disk.delete(entry)


def _is_running(job: Path) -> bool:
    import fcntl

    try:
        with (job / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def serve(agent: Agent, requests: IO[bytes], answers: IO[bytes]) -> None:
    frames.write(answers, agent.hello())
    while True:
        values, agent.payload = frames.read(requests)
        try:
            answer = getattr(agent, values["request"])(**values["arguments"])
        except Exception as error:
            known = explain(error) or StudioError(f"{summary(error)}.")
            frames.write(answers, {"error": {"cause": known.cause, "remedy": known.remedy}})
        else:
            is_content = isinstance(answer, bytes)
            frames.write(answers, {} if is_content else {"answer": answer}, answer if is_content else b"")


if __name__ == "__main__":
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the conversation.
    number_gpus_as_listed()
    with suppress(EOFError, BrokenPipeError):
        serve(Agent(Path.cwd()), sys.stdin.buffer, out)
