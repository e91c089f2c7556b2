"""Runs one training job on several devices: a process for each, reporting as one job.

The leader sends its events as JSON lines and is sent "pause", "resume" and "cancel" the same way.
"""

import json
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import studio
from studio import events
from studio.config import RunConfig
from studio.errors import Cancelled, StudioError, explain
from studio.events import Monitor, RunStarted
from studio.results.training import RunResult


def run_team(devices: Sequence[str], run: RunConfig | Path, monitor: Monitor) -> RunResult:
    """Trains a new run from its settings, or resumes the one in a folder."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    request = {"resume": str(run)} if isinstance(run, Path) else {"train": run.model_dump(mode="json")}
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(len(devices))}
    inbox: queue.Queue[dict[str, Any]] = queue.Queue()
    with ExitStack() as held:
        log = held.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))
        members = []
        for rank in range(len(devices)):
            member = subprocess.Popen(
                [sys.executable, "-m", __name__, json.dumps(request)],
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                cwd=Path(studio.__file__).parents[1],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Ctrl-C comes through this process.
            )
            members.append(held.enter_context(member))
            held.callback(member.kill)
            threading.Thread(target=_listen, args=(member.stdout, inbox), daemon=True).start()
        result = _follow(members, inbox, monitor)
        if result:
            return result
        log.seek(0)
        reason = (log.read().strip().splitlines() or ["it was killed"])[-1]
        raise StudioError(
            f"One of the training processes failed: {reason}", "Resume the run, or use one GPU."
        )


def _listen(lines: IO[str], inbox: queue.Queue[dict[str, Any]]) -> None:
    ended = False
    with suppress(ValueError):  # The pipe is closed under this thread when the job ends.
        for line in lines:
            message = json.loads(line)
            ended = ended or message["kind"] in ("RunResult", "Done", "StudioError")
            inbox.put(message)
    if not ended:
        inbox.put({"kind": "Died"})


def _follow(
    members: list[subprocess.Popen[str]], inbox: queue.Queue[dict[str, Any]], monitor: Monitor
) -> RunResult | None:
    sent, started = "resume", False
    while True:
        wish = "cancel" if monitor.cancelled else "pause" if monitor.paused else "resume"
        if wish == "cancel" and not started:
            raise Cancelled
        if wish != sent:
            with suppress(OSError):
                print(sent := wish, file=members[0].stdin, flush=True)
        try:
            values = inbox.get(timeout=0.1)
        except queue.Empty:
            continue
        kind = values.pop("kind")
        values |= {key: Path(values[key]) for key in ("run_dir", "path") if key in values}
        values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
        match kind:
            case "RunResult":
                return RunResult(**values)
            case "StudioError":
                raise StudioError(**values)
            case "Died":
                return None
            case "Done":
                continue
        event = getattr(events, kind)(**values)
        started = started or isinstance(event, RunStarted)
        monitor.emit(event)


def _member(request: dict[str, Any]) -> None:
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the pipe.

    def send(kind: str, values: dict[str, Any]) -> None:
        with suppress(OSError):
            print(json.dumps({"kind": kind, **values}, default=str), file=out, flush=True)

    monitor = Monitor(lambda event: send(type(event).__name__, asdict(event)))

    def obey() -> None:
        # Unbuffered, since a thread that is blocked in a buffered read aborts Python's exit.
        for line in open(0, "rb", buffering=0, closefd=False):  # noqa: SIM115
            {b"pause": monitor.pause, b"resume": monitor.resume, b"cancel": monitor.cancel}[line.strip()]()
        monitor.cancel()  # The parent is gone: save and stop.

    from studio.jobs.training import resume, train

    threading.Thread(target=obey, daemon=True).start()
    try:
        result = (
            resume(request["resume"], monitor)
            if "resume" in request
            else train(RunConfig.parse(request["train"]), monitor)
        )
    except Exception as error:
        if not (known := explain(error)):
            raise
        send("StudioError", {"cause": known.cause, "remedy": known.remedy, "field": known.field})
    else:
        send("RunResult" if os.environ["RANK"] == "0" else "Done", asdict(result))


if __name__ == "__main__":
    _member(json.loads(sys.argv[1]))
