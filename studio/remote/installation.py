"""Puts Whetstone in a private folder on a machine, and takes it away again."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial

from uv import find_uv_bin

from studio import disk, files, paths, signals
from studio.background import awaited, in_background
from studio.errors import StudioError
from studio.events import Monitor
from studio.remote import machines, release, ssh
from studio.remote.agent import RUN_JOB
from studio.remote.connection import IN_FOLDER, MARK, Connection, how_to_give_up
from studio.remote.link import has_work, runs_on
from studio.remote.machines import Machine

_PYTHON = "3.11"  # that the pins are tested with
_PIECE_BYTES = 2**18
_CLAIM = f"""
[ "$(uname -s)" = Linux ] || {{ echo "other $(uname -s)"; exit; }}
[ -e "$root/{MARK}" ] || [ -z "$(ls -A "$root" 2>/dev/null)" ] || {{ echo taken; exit; }}
mkdir -p "$root" && chmod 700 "$root" && : > "$root/{MARK}" || exit
echo "$(uname -m) $("$root/uv" --version 2>/dev/null)"
"""
# The folder may have been the user's empty one, and hold their work by now. The mark goes last, for a second try.
_REMOVE = f"""
[ -e "$root/{MARK}" ] || exit 0
cd -P "$root" || exit
rm -rf environment environment.new jobs files home cache program python release || exit
rm -f release.zip release.zip.partial uv uv.partial setup.log setup.log.1 {MARK} || exit
cd / && rmdir "$root" 2>/dev/null || :
"""
_LEFT_JOB = f"""
cd -P "$root" 2>/dev/null || exit 0
for job in jobs/{RUN_JOB}*; do [ ! -e "$job" ] || {{ printf %s "$PWD/$job"; exit; }}; done
"""
# uv's own Python comes with the headers that Triton needs. Where it cannot be had, the system's will do.
_INSTALL = f"""
{IN_FOLDER}
export UV_PYTHON_INSTALL_DIR="$PWD/python" UV_CACHE_DIR="$PWD/cache/uv" UV_SYSTEM_CERTS=1
./uv python install --quiet --no-bin {_PYTHON} >&2
find_python() {{ ./uv python find --system --no-project "$1"; }}
python=$(find_python {_PYTHON} || find_python '>={_PYTHON}') || {{ echo '{{"no_python": true}}'; exit 0; }}
"$python" -I release.zip
"""


def set_up(machine: Machine, monitor: Monitor) -> Machine:
    """Installs this version, or repairs it. The one that is there stays until the new one has passed `doctor`."""
    monitor.progress(f"Connecting to {machine.name}")
    processor, *uv = _claim(machine, monitor)
    machine = machines.update(machine, was_reached=True)
    if uv[1:2] != [_uv_version()]:
        _send(machine, "uv", fetch_uv(processor, monitor), monitor)
    _send(machine, "release.zip", release.archive(), monitor)
    monitor.progress(f"Getting Python on {machine.name}")
    with ssh.Shell(machine, _INSTALL, monitor.check) as shell:
        while line := shell.wait_for(shell.output.readline):
            with suppress(ValueError):  # Anything else is some program's own output.
                _follow(machine, json.loads(line), monitor)
        shell.finish()
    return look_at(machine, monitor)


def look_at(machine: Machine, monitor: Monitor) -> Machine:
    """The machine, with its devices as they are now."""
    with Connection(machine, monitor) as connection:
        return connection.machine


def remove(machine: Machine, monitor: Monitor) -> Machine:
    """Deletes Whetstone's folder there, unless a job still runs in it or has not come home."""
    away = runs_on(machine.name)
    if away:
        remedy = "Resume it and let it end, or stop it then. That brings it home."
        raise StudioError(f"The run in {away[0]} is still on {machine.name}.", remedy, field="machine")
    if has_work(machine):
        cause = f"A copy, a verdict or an export still needs {machine.name}."
        raise StudioError(cause, "Wait for it to end, or cancel it.", field="machine")
    monitor.progress(f"Removing Whetstone from {machine.name}")
    job = ssh.run(machine, _LEFT_JOB, monitor.check)
    if job:
        remedy = f"Resume it there, from the computer that started it. {how_to_give_up(machine, job)}"
        raise StudioError(f"{machine.name} has a run that has not come home.", remedy, field="machine")
    connection = Connection(machine, monitor, any_version=True)
    with suppress(StudioError), connection:  # What is there may be broken.
        pass
    if connection.is_busy:
        raise StudioError(
            f"Whetstone is still working on {machine.name}.", "Wait for that to end.", field="machine"
        )
    ssh.run(machine, _REMOVE, monitor.check)
    return machines.update(machine, devices=())


def fetch_uv(processor: str, monitor: Monitor) -> bytes:
    """uv for that machine's Linux. It is fetched here, since there may be nothing there to fetch it with."""
    monitor.progress("Downloading uv, which installs the packages")
    with files.scratch_beside(paths.cache_dir() / "uv") as scratch:
        platform = ("--python-platform", f"{processor}-manylinux_2_28", "--python-version", _PYTHON)
        command = [
            find_uv_bin(),
            "pip",
            "install",
            "--no-cache",
            "--no-build",
            "--target",
            scratch,
            *platform,
        ]
        with subprocess.Popen(
            [*map(str, command), "--python", sys.executable, f"uv=={_uv_version()}"],
            env={"UV_SYSTEM_CERTS": "1", **os.environ},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **signals.APART,
        ) as process:
            try:
                output = awaited(in_background(process.communicate), monitor.check)[0]
            finally:
                process.kill()
        programs = [path for path in scratch.glob("*/uv") if path.is_file()]
        if not programs:
            cause = f"uv could not be downloaded. {output.decode(errors='replace').strip()[-600:]}"
            raise StudioError(cause, "Check this computer's connection, and try again.", field="machine")
        return disk.read(programs[0])


def _uv_version() -> str:
    return re.findall(r"(?m)^uv==(\S+)", release.constraints().read_text(encoding="utf-8"))[0]


def _claim(machine: Machine, monitor: Monitor) -> list[str]:
    """Its processor, and then what its uv says of its version, if it has one."""
    words = ssh.run(machine, _CLAIM, monitor.check).split()
    if words == ["taken"]:
        remedy = "Add the machine again, with a new or empty folder."
        raise StudioError(f"{machine.folder} on {machine.name} holds other files.", remedy, field="machine")
    if words[:1] not in (["x86_64"], ["aarch64"]):
        kind = " ".join(words).removeprefix("other ")
        remedy = "Choose one with Linux, on x86-64 or ARM64."
        raise StudioError(f"{machine.name} is a {kind:.40} machine.", remedy, field="machine")
    return words


def _send(machine: Machine, name: str, content: bytes, monitor: Monitor) -> None:
    script = f"""
    cd "$root" && cat > {name}.partial && [ "$(wc -c < {name}.partial)" -eq {len(content)} ] &&
    chmod +x {name}.partial && mv {name}.partial {name}
    """
    with ssh.Shell(machine, script, monitor.check, ["Compression=yes"]) as shell:
        for start in range(0, len(content), _PIECE_BYTES):
            monitor.progress(f"Sending the installer to {machine.name}", start, len(content), "bytes")
            shell.wait_for(partial(shell.input.write, content[start : start + _PIECE_BYTES]))
        shell.finish()


def _follow(machine: Machine, report: object, monitor: Monitor) -> None:
    match report:
        case {"stage": str(stage), "done": int(done), "total": int(total)}:
            monitor.progress(stage, done, total, "bytes" if total else "")
        case {"stage": str(stage)}:
            monitor.progress(stage)
        case {"log": str(text)}:
            monitor.log(f"On {machine.name}: {text}")
        case {"warning": str(text)}:
            monitor.warn(text)
        case {"error": str(text)} if "No space left" in text or "Disk quota exceeded" in text:
            raise ssh.full_disk(machine)
        case {"error": str(text)}:
            summary = text.partition("\n\n")[0]  # What follows is a program's whole output.
            remedy = f"The log is {machine.folder}/setup.log there."
            raise StudioError(f"Set-up failed on {machine.name}. {summary:.600}", remedy, field="machine")
        case {"no_python": True}:
            cause = f"{machine.name} has no Python {_PYTHON} or newer, and could not download one."
            raise StudioError(cause, "Check its connection, or install Python there.", field="machine")
