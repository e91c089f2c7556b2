"""This end of the conversation with a machine's agent. All that comes back is checked, as data from a stranger."""

import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

from studio.devices import Device
from studio.errors import StudioError
from studio.events import Monitor, Progress
from studio.files import type_adapter
from studio.remote import frames, machines, release, ssh
from studio.remote.machines import Machine
from studio.remote.transfer import File, Span

Answer = TypeVar("Answer")

MARK = ".whetstone-remote"  # Only a folder that has it is ever written in or emptied.
# Whatever Whetstone or its libraries write goes into its folder, so that removing that leaves nothing.
IN_FOLDER = """
cd -P "$root" || exit
export WHETSTONE_HOME="$PWD/home" HF_HUB_CACHE="$PWD/cache/hub" HF_XET_CACHE="$PWD/cache/xet"
export TRITON_CACHE_DIR="$PWD/cache/triton" TORCHINDUCTOR_CACHE_DIR="$PWD/cache/inductor"
export CUDA_CACHE_PATH="$PWD/cache/cuda" HF_MODULES_CACHE="$PWD/cache/modules" PYTHONUTF8=1
"""
# By its real path, which is how a later set-up sees that the environment is in use.
_AGENT = f"""
[ -e "$root/{MARK}" ] || {{ echo '{{"bytes": 0, "absent": true}}'; exit 0; }}
[ -x "$root/environment/bin/python" ] || {{ echo '{{"bytes": 0}}'; exit 0; }}
{IN_FOLDER}
exec "$(cd -P environment && pwd)/bin/python" -I -X utf8 -m studio.remote.agent
"""
RETRY_SECONDS = (1, 2, 5, 10)


class NotSetUp(ssh.Unavailable):
    """The machine answers, and has no folder of Whetstone's."""


class Connection:
    """`check` is called while it waits. Unless it is replaced, cancelling the monitor ends the wait."""

    def __init__(self, machine: Machine, monitor: Monitor, *, any_version: bool = False) -> None:
        self.machine = machine
        self.check = monitor.check
        self.folder = ""  # Whetstone's, there
        self.is_busy = False
        self._monitor = monitor
        self._any_version = any_version
        self._shell: ssh.Shell | None = None

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> None:
        self.close()
        self._shell = ssh.Shell(self.machine, _AGENT, lambda: self.check())
        try:
            self._meet(self._exchange(None)[0])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._shell:
            self._shell.close()
        self._shell = None

    def call(self, request: str, payload: bytes = b"", **arguments: Any) -> tuple[Any, bytes]:
        """Has the agent run its method `request`."""
        values, content = self._exchange({"request": request, "arguments": arguments}, payload)
        if "error" in values:
            raise self.error(self.checked(values["error"], dict[str, str | None]))
        return values.get("answer"), content

    def checked(self, value: object, kind: type[Answer]) -> Answer:
        try:
            return type_adapter(kind).validate_python(value)
        except ValueError:
            raise self.nonsense() from None

    def error(self, values: dict[str, Any]) -> StudioError:
        """One that was raised there."""
        cause = f"On {self.machine.name}: {values.get('cause')}"
        remedy = str(values.get("remedy") or "")
        if "hf auth login" in remedy and not self.machine.sends_token:
            remedy += " Your token goes there only if you allow it, in the machine's menu or with `whetstone machines token`."
        return StudioError(cause, remedy, field=str(values.get("field") or "") or None)

    def nonsense(self) -> StudioError:
        cause = f"{self.machine.name} sent something that Whetstone does not accept."
        return StudioError(cause, _set_up_again(self.machine), field="machine")

    def persist(self, work: Callable[[], Answer]) -> Answer:
        """Does `work`, and again whenever the connection is lost under it, until the user gives up."""
        failures = 0
        while True:
            try:
                if failures:
                    self.open()
                    self._monitor.log(f"Connected to {self.machine.name} again.")
                    self._monitor.emit(Progress(f"Connected to {self.machine.name} again"))
                    failures = 0
                return work()
            except ssh.Unreachable:
                if failures and self._monitor.cancelled:
                    raise
                if not failures:
                    self._monitor.log(f"The connection to {self.machine.name} was lost.")
                self._monitor.emit(Progress(f"Trying to reach {self.machine.name} again"))
                self._wait(RETRY_SECONDS[min(failures, len(RETRY_SECONDS) - 1)])
                failures += 1

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._monitor.cancelled:
            time.sleep(0.1)
        self.check()

    def _exchange(self, values: dict[str, Any] | None, payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        shell = self._shell
        assert shell

        def exchange() -> tuple[dict[str, Any], bytes]:
            if values:
                frames.write(shell.input, values, payload)
            return frames.read(shell.output)

        try:
            return shell.wait_for(exchange)
        except (ValueError, RecursionError):
            raise self.nonsense() from None

    def _meet(self, hello: dict[str, Any]) -> None:
        """`release` and `busy` mean the same in every version."""
        machine = self.machine
        if not hello:
            cause = f"Whetstone's installation on {machine.name} is not whole."
            raise ssh.Unavailable(cause, _set_up_again(machine), field="machine")
        if hello.get("absent"):
            machines.update(machine, devices=())
            raise not_set_up(machine)
        self.is_busy = bool(hello.get("busy"))
        if self._any_version:
            return
        if hello.get("release") != release.identity():
            cause = f"{machine.name} has Whetstone {hello.get('release')!s:.40}, and this is {release.identity()}."
            raise ssh.Unavailable(cause, _set_up_again(machine), field="machine")
        self.folder = self.checked(hello.get("folder"), str)
        devices = self.checked(hello.get("devices"), list[Device])
        self.machine = machines.update(
            machine,
            was_reached=True,
            devices=tuple(replace(device, machine=machine.name) for device in devices),
        )


def not_set_up(machine: Machine) -> NotSetUp:
    remedy = f"Set it up in the Device step, or with `whetstone machines set-up {machine.name}`."
    return NotSetUp(f"Whetstone is not set up on {machine.name}.", remedy, field="machine")


def how_to_give_up(machine: Machine, job_folder: str) -> str:
    return f"To give it up, run this on {machine.name}: `rm -r {shlex.quote(job_folder[-1000:])}`"


def _set_up_again(machine: Machine) -> str:
    return f"Set it up again, in the Device step or with `whetstone machines set-up {machine.name}`."


@dataclass(frozen=True)
class LeftJob:
    """One that trained a run, and was never followed to its end."""

    name: str
    step: int  # of its newest checkpoint
    history_start: str  # the checksum of as much of its history as was asked for


@dataclass(frozen=True)
class Slot:
    """A folder there, as one end of `transfer.copy`."""

    connection: Connection
    name: str

    @property
    def path(self) -> str:
        return f"{self.connection.folder}/files/{self.name}"

    def left_job(self, history_bytes: int) -> LeftJob | None:
        answer, _ = self.connection.call("left_job", slot=self.name, history_bytes=history_bytes)
        return None if answer is None else self.connection.checked(answer, LeftJob)

    def missing(self, wanted: Sequence[File]) -> dict[str, int]:
        answer, _ = self.connection.call("missing", slot=self.name, wanted=list(map(asdict, wanted)))
        offsets = self.connection.checked(answer, dict[str, int])
        sizes = {file.checksum: file.size for file in wanted}
        if not all(0 <= offset <= sizes.get(checksum, -1) for checksum, offset in offsets.items()):
            raise self.connection.nonsense()
        return offsets

    def append(self, spans: Sequence[Span], content: bytes) -> None:
        self.connection.call("append", content, slot=self.name, spans=spans)

    def commit(self, wanted: Sequence[File], spared: Sequence[str]) -> None:
        """All else in the folder is deleted, but for the files and folders in `spared`."""
        self.connection.call("commit", slot=self.name, wanted=list(map(asdict, wanted)), spared=spared)

    def clear(self) -> None:
        self.connection.call("clear", slot=self.name)

    def offer(self, had: Sequence[str] | None = None) -> list[File]:
        """The files that are there now. For a run, `had` names the checkpoints to leave out."""
        return self.connection.checked(self.connection.call("offer", slot=self.name, had=had)[0], list[File])

    def read(self, spans: Sequence[Span]) -> bytes:
        return self.connection.call("read", spans=spans)[1]

    def checksum(self, span: Span) -> str:
        return self.connection.checked(self.connection.call("checksum", span=span)[0], str)
