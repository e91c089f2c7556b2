"""The installation folder: installing into it, upgrading it and removing it.

    installed.json    the release and environment in use; replacing this file is the upgrade
    releases/ID/      a copy of what the installer carried
    envs/ID/          the packages
    cache/            uv's downloads, which the environment shares through hard links

Runs, models and settings are in the user's own folders, which nothing here touches.
"""

import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from whetstone_setup import indexes, launchers
from whetstone_setup.environment import Plan, Recipe, check, pinned, python_in
from whetstone_setup.process import Report, SetupError, format_bytes, run
from whetstone_setup.release import WHEELS, Release

FORMAT_VERSION = 2
MENU = "Menu and PATH"
LOCK = ".whetstone"  # Also marks the folder as ours.
_REPORTS = 20  # while files are removed
_FIND_RUNNING = """
import psutil, sys
me = psutil.Process()
for process in psutil.process_iter(["cmdline"]):
    # On Windows the parent is the environment's own launcher.
    if process not in (me, me.parent()) and sys.argv[1] in (process.info["cmdline"] or [""])[0]:
        print("running:", process.pid)
"""


@dataclass(frozen=True)
class Installed:
    version: str
    release: str
    environment: str
    build: str
    chosen: bool  # The user overrode the detected build, so an upgrade keeps it.
    torch: str
    menu: bool
    format_version: int = FORMAT_VERSION


def _recipe(release: Release, cache: Path) -> Recipe:
    environ = indexes.uv_environment(os.environ)
    options: tuple[str, ...] = ("--no-build",)
    if release.offline:
        environ = {name: value for name, value in environ.items() if not name.startswith("UV_")}
        options += ("--no-config", "--offline", "--no-index", "--find-links", WHEELS)
    environ["UV_CACHE_DIR"] = str(cache)
    return Recipe(release.uv, release.path, f"./{release.wheel}", environ, options)


def make_plan(release: Release, build: str) -> Plan:
    """It needs no folder, so nothing is left behind if the user then declines."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        plan = _recipe(release, Path(cache)).plan(build, release.python)
    return replace(plan, disk=plan.disk + release.size())


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = path / "installed.json"

    def installed(self) -> Installed | None:
        try:
            stored = json.loads(self._record.read_text())
            if stored["format_version"] > FORMAT_VERSION:
                raise SetupError(
                    f"{self.path} holds a newer Whetstone. Use its installer, or another folder."
                )
            return Installed(**stored)
        except (OSError, ValueError, TypeError, KeyError):
            return None  # Installing again repairs a damaged record.

    def environment(self, installed: Installed) -> Path:
        return self.path / "envs" / installed.environment

    def require_usable(self) -> None:
        if os.pathsep in str(self.path) or not str(self.path).isprintable():
            raise SetupError(
                f"Python cannot run from a path with “{os.pathsep}” or a control character in it."
            )
        if self.path.is_file():
            raise SetupError(f"{self.path} is a file. Choose a folder.")
        # Set-up deletes inside the folder, so it must never adopt one of the user's.
        if self.path.exists() and not (self.path / LOCK).exists() and any(self.path.iterdir()):
            raise SetupError(
                f"{self.path} holds other files. Choose an empty or new folder, such as {self.path / 'Whetstone'}."
            )

    @contextmanager
    def _held(self) -> Iterator[None]:
        """Keeps a second set-up out."""
        self.require_usable()
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / LOCK).open("a") as file:
            try:
                _lock(file.fileno())
            except OSError:
                raise SetupError(
                    f"Another set-up is working in {self.path}. Wait for it to finish."
                ) from None
            yield

    def free(self) -> int:
        for path in (self.path, *self.path.parents):
            if path.exists():
                return shutil.disk_usage(path).free
        raise SetupError(f"There is no drive {self.path.anchor}. Choose another folder.")

    def require_room(self, plan: Plan) -> None:
        # What an earlier set-up downloaded is shared, so then the plan's figure is too high to refuse by.
        if not (self.path / "cache").exists() and self.free() < plan.disk:
            raise SetupError(
                f"Whetstone needs at least {format_bytes(plan.disk)}, and that disk has {format_bytes(self.free())} "
                "free. Free some space, or choose a folder on another disk."
            )

    def is_unfinished(self) -> bool:
        return (self.path / "releases").exists() and (self.path / LOCK).exists() and not self._record.exists()

    def install(
        self, release: Release, plan: Plan, report: Report, *, chosen: bool, menu: bool, noted: bool = True
    ) -> dict[str, str]:
        """Builds a new environment beside the old one, and switches only once it has passed its check.

        A `noted` folder is the one that set-up looks in next time. Returns the warnings, by what they are about.
        """
        self.require_room(plan)
        with self._held():
            before = self.installed()
            name = uuid.uuid4().hex[:8]
            environment = self.path / "envs" / name
            try:
                report("Copying Python", None)
                kept = release.copy_into(self.path / "releases")
                if not before:
                    launchers.add_uninstaller(self.path, kept, finished=False)
                if noted and not launchers.noted_folder():  # If this attempt fails, the next goes on here.
                    launchers.note_folder(self.path)
                ok, output = run([kept.python, "-I", "-m", "venv", "--without-pip", environment])
                if not ok:
                    raise SetupError(f"The environment could not be made. Try another folder.\n\n{output}")
                _recipe(release, self.path / "cache").install(plan, environment, report)
                warnings = check(environment, plan.build, report)
            except BaseException:
                for path in (environment, *self.path.glob("releases/*.partial")):
                    shutil.rmtree(path, ignore_errors=True)
                raise
            torch = f"{pinned(release.path / 'constraints.txt', 'torch')}+{plan.build}"
            now = Installed(release.version, release.id, name, plan.build, chosen, torch, menu)
            launchers.write(self._record, json.dumps(asdict(now), indent=2))
            launchers.add_command(self.path, environment)
            if noted:
                launchers.note_folder(self.path)
            launchers.add_uninstaller(self.path, kept, finished=True)
            try:
                if menu:
                    launchers.add_to_menu(self.path, kept)
            except OSError as error:
                warnings[MENU] = f"{error}. The whetstone command is in {self.path}."
            report("Removing what is no longer needed", None)
            self._tidy(now, release)
            # Hard links keep the environment whole, and the old torch would otherwise stay for good.
            if before and before.torch != torch:
                shutil.rmtree(self.path / "cache", ignore_errors=True)
            return warnings

    def _in_use(self, installed: Installed) -> bool:
        """Whether a running program was started from any environment here."""
        python = python_in(self.environment(installed))
        return (
            python.exists() and "running:" in run([python, "-I", "-c", _FIND_RUNNING, self.path / "envs"])[1]
        )

    def _tidy(self, now: Installed, running: Release) -> None:
        if self._in_use(now):  # A run in the old version goes on; the next set-up tidies.
            return
        keep = (self.environment(now), self.path / "releases" / now.release, running.path)
        for path in [*self.path.glob("envs/*"), *self.path.glob("releases/*")]:
            if path not in keep:
                shutil.rmtree(path, ignore_errors=True)

    def uninstall(self, report: Report) -> None:
        """Removes what set-up made. Anything else that is in the folder stays."""
        if not (self.path / LOCK).exists():
            raise SetupError(f"Whetstone is not installed in {self.path}.")
        with self._held():
            if (installed := self.installed()) and self._in_use(installed):
                raise SetupError("Whetstone is running. Close it, then uninstall.")
            self._record.unlink(missing_ok=True)
            _remove([self.path / "envs", self.path / "cache"], report)
            launchers.remove(self.path)  # Until here, an interrupted uninstaller can be run again.
            # Last, since this program may be in there. Windows keeps it; its uninstaller removes that.
            shutil.rmtree(self.path / "releases", ignore_errors=True)
        (self.path / "setup.log").unlink(missing_ok=True)  # Release 1 kept it here.
        # Beside the user's files the marker stays, so that installing there again is allowed.
        if [entry.name for entry in self.path.iterdir()] == [LOCK]:
            (self.path / LOCK).unlink()
            with suppress(OSError):
                self.path.rmdir()


def _files(folder: Path) -> Iterator[Path]:
    """os.walk would enter a folder that is itself a link, and any junction on Windows."""
    with suppress(OSError):
        if os.path.samestat(folder.lstat(), folder.stat()):
            for entry in list(os.scandir(folder)):
                yield from _files(Path(entry)) if entry.is_dir() else [Path(entry)]


def _remove(folders: list[Path], report: Report) -> None:
    report("Removing the packages", None)
    files = [file for folder in folders for file in _files(folder)]
    for count, file in enumerate(files):
        if count % (len(files) // _REPORTS + 1) == 0:
            report("Removing the packages", count / len(files))
        with suppress(OSError):
            file.unlink()
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
