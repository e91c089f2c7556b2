"""Runs a script on a machine through the system's ssh, which never asks a question and forwards nothing."""

import base64
import hashlib
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, TypeVar, cast

from studio import files, paths, signals
from studio.background import awaited, in_background
from studio.errors import StudioError
from studio.remote.machines import Machine

Answer = TypeVar("Answer")
Check = Callable[[], None]  # called while waiting, and ends the wait by raising

_GREETING = "whetstone-begins-here"
_SSH_FAILED = 255
_SHOWN_LINES = 4
# ssh takes the first value that it meets, so these win over a pasted command and over the user's config.
_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "UpdateHostKeys=no",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "Tunnel=no",
    "ControlPath=none",  # A shared connection that has died would hang, whatever the time limits below.
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "LogLevel=ERROR",
    "ConnectTimeout=20",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
)


class Unavailable(StudioError):
    """Nothing can be done on the machine just now, through no fault of the job."""


class Vanished(Unavailable):
    """It may be gone for good, so a run that is on it may go on elsewhere."""


class Unreachable(Vanished):
    """The network or the machine is down, so trying again may help."""


@dataclass(frozen=True)
class HostKey:
    line: str  # of known_hosts

    @property
    def kind(self) -> str:
        return self.line.split()[1].removeprefix("ssh-").partition("-")[0].upper()

    @property
    def fingerprint(self) -> str:
        """As ssh and ssh-keygen show it."""
        digest = hashlib.sha256(base64.b64decode(self.line.split()[2])).digest()
        return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")

    def accept(self, machine: Machine) -> None:
        files.write_text(machine.key_file, self.line + "\n")


class UnknownHost(Unavailable):
    """Nothing says yet whether the machine that answers is the right one."""


class Shell:
    """One connection, on which `sh` runs `script` with $root set to Whetstone's folder there.

    The login shell, whichever it is, sees only the word "sh": the script comes on standard input. Once this is
    constructed, whatever that shell printed has been skipped, and the streams are the script's own.
    """

    def __init__(self, machine: Machine, script: str, check: Check, options: Sequence[str] = ()) -> None:
        self._machine = machine
        self._check = check
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = _start(machine, options, self._errors)
        self.input = cast(IO[bytes], self._process.stdin)
        self.output = cast(IO[bytes], self._process.stdout)
        try:
            self.wait_for(lambda: self._greet(script))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        in_background(self._close_streams)  # A thread may still be blocked on one.

    def wait_for(self, exchange: Callable[[], Answer]) -> Answer:
        """`exchange` reads and writes the streams, and raises EOFError if they end too soon."""
        try:
            return awaited(in_background(exchange), self._check)
        except (EOFError, OSError):
            raise self.failure() from None

    def finish(self) -> str:
        """Ends the script's input, and gives the rest of its output."""

        def drain() -> bytes:
            self.input.close()
            output = self.output.read()
            if self._process.wait():
                raise EOFError
            return output

        return self.wait_for(drain).decode(errors="replace").strip()

    def failure(self) -> StudioError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._errors.seek(0)
        return _explain(self._machine, self._errors.read().decode(errors="replace"), self._process.returncode)

    def _greet(self, script: str) -> None:
        folder = self._machine.folder
        root = shlex.quote(folder) if folder.startswith("/") else f'"$HOME"/{shlex.quote(folder)}'
        # sh reads the whole of the braces before it greets, so it cannot swallow what is sent afterwards.
        self.input.write(f"{{ root={root}; echo; echo {_GREETING}\n{script}\nexit; }}\n".encode())
        self.input.flush()
        if not any(line.strip() == _GREETING.encode() for line in self.output):
            raise EOFError

    def _close_streams(self) -> None:
        for stream in (self._errors, self.input, self.output):
            with suppress(OSError):
                stream.close()


def run(machine: Machine, script: str, check: Check) -> str:
    with Shell(machine, script, check) as shell:
        return shell.finish()


def offered_key(machine: Machine, check: Check) -> HostKey:
    """The key that the machine shows, for the user to judge. Nothing logs in, and nothing is remembered."""
    with files.scratch_beside(paths.cache_dir() / "host-key") as scratch:
        seen = scratch / "known_hosts"
        options = (
            "StrictHostKeyChecking=accept-new",
            f"UserKnownHostsFile={_as_option(seen).replace('%', '%%')}",
            "PreferredAuthentications=none",
        )
        with suppress(StudioError), Shell(machine, ":", check, options):
            pass
        lines = seen.read_text(encoding="utf-8").splitlines() if seen.exists() else []
    if not lines:
        raise StudioError(
            f"A jump host on the way to {machine.name} has a host key that is not known.",
            f"Connect once in a terminal, and check the key that it shows: `{machine.address}`",
            field="machine",
        )
    return HostKey(lines[0])


def _as_option(path: Path) -> str:
    return f'"{path.as_posix()}"'


def _start(machine: Machine, options: Sequence[str], errors: IO[bytes]) -> subprocess.Popen[bytes]:
    accepted = [f"GlobalKnownHostsFile={_as_option(machine.key_file)}"] if machine.key_file.exists() else []
    ours = [word for option in (*options, *accepted, *_OPTIONS) for word in ("-o", option)]
    try:
        return subprocess.Popen(
            ["ssh", *ours, *machine.address.options, "--", machine.address.destination, "sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            **signals.APART,  # Ctrl-C must leave the connection up, to carry the request to stop.
        )
    except FileNotFoundError:
        remedy = "Install OpenSSH's client. On Windows it is under Settings, System, Optional features."
        raise StudioError("This computer has no ssh.", remedy, field="machine") from None


def _explain(machine: Machine, errors: str, code: int | None) -> StudioError:
    name = machine.name
    said = " ".join(errors.strip().splitlines()[-_SHOWN_LINES:])[-600:].rstrip(".")
    if "No space left" in errors or "Disk quota exceeded" in errors:
        return full_disk(machine)
    if code not in (_SSH_FAILED, None) and code >= 0:
        remedy = "It must be Linux, with an account that can run sh and write in its folder."
        return StudioError(f"A command failed on {name}: {said}.", remedy, field="machine")
    if "IDENTIFICATION HAS CHANGED" in errors or "REVOKED HOST KEY" in errors:
        return Vanished(
            f"The host key of {name} has changed, so this may be another machine, and nothing was sent.",
            "If you know that it was replaced, take any old key out of known_hosts with `ssh-keygen -R`, and "
            f"give its address again, in its menu or with `whetstone machines address {name} HOST`.",
            field="machine",
        )
    if "Host key verification failed" in errors:
        remedy = "Set it up again, and check the key that is shown."
        return UnknownHost(f"The host key of {name} is not known.", remedy, field="machine")
    missing_key = re.search(r"Identity file (.*) not accessible", errors)
    if missing_key and "Permission denied (" in errors:
        remedy = "Check the path after -i."
        return Unavailable(f"There is no key at {missing_key[1]}.", remedy, field="machine")
    if "Permission denied (" in errors or "Too many authentication failures" in errors:
        return Unavailable(
            f"{name} did not accept your key.",
            "Check the user name, and put your public key there with `ssh-copy-id`. Load a key that has a "
            "passphrase with `ssh-add`: Whetstone asks for no password.",
            field="machine",
        )
    remedy = f"Check that it is on, and that this works in a terminal: `{machine.address}`."
    return Unreachable(
        f"{name} cannot be reached{said and ': '}{said.removeprefix('ssh: ')}.", remedy, field="machine"
    )


def full_disk(machine: Machine) -> StudioError:
    remedy = "Free some space there, or add the machine again with a folder on a larger disk."
    return StudioError(f"The disk of {machine.name} is full.", remedy, field="machine")
