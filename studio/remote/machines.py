"""The machines that the user has added. A record says how to reach one, and holds no secret."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from studio import disk, files, paths
from studio.config.base import HERE
from studio.devices import Device
from studio.errors import StudioError
from studio.remote.address import SshAddress

FORMAT_VERSION = 1
DEFAULT_FOLDER = ".whetstone-remote"
_NAME = re.compile(r"\w[\w .:@-]{0,79}")


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    address: SshAddress
    folder: str = DEFAULT_FOLDER  # holds all that Whetstone puts there; a relative one is in the home folder
    sends_token: bool = False  # whether the user lets their Hub token go along with each job
    was_reached: bool = False
    devices: tuple[Device, ...] = ()  # as last seen; none until it is set up

    @property
    def may_be_unmounted(self) -> bool:
        """Whether its folder can be missing without having been deleted. A login shows that the home is there."""
        return self.folder != DEFAULT_FOLDER

    @property
    def key_file(self) -> Path:
        """The host key that the user accepted here, as a line of known_hosts."""
        return paths.config_dir() / "host-keys" / self.id


@dataclass(frozen=True)
class _Stored:
    machines: list[Machine]


def listed() -> list[Machine]:
    return files.read_record(_file(), _Stored, FORMAT_VERSION).machines if _file().exists() else []


def ready() -> list[str]:
    """The names of those that are set up, for a menu. It is for others to say what is wrong with the list."""
    with suppress(StudioError, OSError):
        return [machine.name for machine in listed() if machine.devices]
    return []


def find(name: str | None) -> Machine | None:
    return next((machine for machine in listed() if machine.name == name), None)


def named(name: str) -> Machine:
    machine = find(name)
    if not machine:
        remedy = "Add it in the Device step, or with `whetstone machines add`."
        raise StudioError(f"No machine named {name} has been added.", remedy, field="machine")
    return machine


def add(command: str, name: str = "", folder: str = "") -> Machine:
    """Nothing connects yet. A machine that is already listed is returned as it is."""
    address = SshAddress.parse(command)
    place = _checked_folder(folder)
    with _editing() as machines:
        for machine in machines:
            is_same = machine.address == address and (not folder or machine.folder == place)
            if is_same and name in ("", machine.name):
                return machine
        taken = {HERE, *(machine.name for machine in machines)}
        if name and (name in taken or not _NAME.fullmatch(name)):
            remedy = "Choose one that is not in use, of letters, digits, dots and dashes."
            raise StudioError(f"A machine cannot be named “{name:.80}”.", remedy, field="machine")
        numbered = (address.host, *(f"{address.host}-{number}" for number in range(2, len(taken) + 3)))
        name = name or next(one for one in numbered if one not in taken)
        machines.append(Machine(uuid.uuid4().hex[:12], name, address, place))
        return machines[-1]


def update(machine: Machine, **changes: Any) -> Machine:
    with _editing() as machines:
        machines[:] = [replace(one, **changes) if one.id == machine.id else one for one in machines]
    return replace(machine, **changes)


def readdress(machine: Machine, command: str) -> Machine:
    """For a rented machine that has come back at another address. Its runs stay its own, and its key is judged anew."""
    address = SshAddress.parse(command)
    disk.delete(machine.key_file)
    return update(machine, address=address)


def forget(machine: Machine) -> None:
    """Nothing changes there."""
    with _editing() as machines:
        machines[:] = [one for one in machines if one.id != machine.id]
    disk.delete(machine.key_file)


def forget_if_untouched(machine: Machine) -> None:
    if any(one.id == machine.id and not one.was_reached for one in listed()):
        forget(machine)


def _checked_folder(typed: str) -> str:
    folder = PurePosixPath(re.sub(r"^~(/+|$)", "", typed.strip() or DEFAULT_FOLDER))
    if not folder.name or ".." in folder.parts or ":" in str(folder) or not str(folder).isprintable():
        remedy = "Give a new folder of its own, such as /workspace/whetstone."
        raise StudioError(f"Whetstone cannot be put in “{typed:.200}”.", remedy, field="machine")
    return str(folder)


def _file() -> Path:
    return paths.config_dir() / "machines.json"


@contextmanager
def _editing() -> Iterator[list[Machine]]:
    with FileLock(_file().with_suffix(".lock")):
        machines = listed()
        yield machines
        files.write_record(_file(), _Stored(machines), FORMAT_VERSION)
