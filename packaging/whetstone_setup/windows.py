"""An installation's place in Windows: its entry under Apps, the Start menu and the user's PATH."""

import importlib
import ntpath
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from whetstone_setup import win32
from whetstone_setup.release import Release

# The taskbar gives a window the name and icon of the shortcut that has its id. studio/gui/app.py has the first.
APP_ID = "Whetstone.Studio"
SETUP_ID = "Whetstone.Setup"
UNINSTALLER = "Uninstall.exe"
_APPS_KEY = r"Software\Microsoft\Windows\CurrentVersion\Uninstall\Whetstone"
_SYSTEM_KEY = r"SYSTEM\CurrentControlSet\Control\Session Manager\Environment"
_SHORTCUTS = {"Whetstone.lnk": True, "Whetstone Setup.lnk": False}  # Whether each launches the app.


def _registry() -> Any:
    return importlib.import_module("winreg")


def _read(key_name: str, name: str, root: str = "HKEY_CURRENT_USER") -> tuple[str, int]:
    """A value, and its type."""
    winreg = _registry()
    try:
        with winreg.OpenKey(getattr(winreg, root), key_name) as key:
            return winreg.QueryValueEx(key, name)
    except FileNotFoundError:
        return "", winreg.REG_EXPAND_SZ


def _write(key_name: str, name: str, value: str | int, kind: int) -> None:
    winreg = _registry()
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, key_name) as key:
        winreg.SetValueEx(key, name, 0, kind, value)


def _same(one: str, other: Path) -> bool:
    return ntpath.normcase(one).rstrip("\\") == ntpath.normcase(other)


def _set_on_path(folder: Path, *, wanted: bool) -> None:
    """It goes before any other installation's. The rest stay as written, with their %VARIABLES% unexpanded."""
    before, kind = _read("Environment", "Path")
    others = [entry for entry in before.split(";") if before and not _same(entry, folder)]
    if (after := ";".join([str(folder), *others] if wanted else others)) != before:
        _write("Environment", "Path", after, kind)
        win32.announce_environment()


def _require_first_on_path() -> None:
    """The system's PATH comes before the user's."""
    for entry in filter(None, _read(_SYSTEM_KEY, "Path", "HKEY_LOCAL_MACHINE")[0].split(";")):
        for suffix in (".exe", ".bat", ".cmd"):
            if os.path.lexists(found := Path(ntpath.expandvars(entry), f"whetstone{suffix}")):
                raise FileExistsError(
                    f"{found} comes first on the PATH, so a terminal runs that until it is removed"
                )


def _pinned() -> Path:
    roaming = os.environ.get("APPDATA") or Path.home() / "AppData/Roaming"
    return Path(roaming, "Microsoft/Internet Explorer/Quick Launch/User Pinned/TaskBar")


def add_uninstaller(folder: Path, release: Release, name: str) -> None:
    uninstaller = folder / UNINSTALLER
    shutil.copy(release.path / UNINSTALLER, uninstaller)
    texts = {
        "DisplayName": name,
        "DisplayVersion": release.version,
        "DisplayIcon": str(uninstaller),
        "InstallLocation": str(folder),
        "UninstallString": f'"{uninstaller}"',
        "QuietUninstallString": f'"{uninstaller}" /S',
    }
    for field, text in texts.items():
        _write(_APPS_KEY, field, text, _registry().REG_SZ)
    for field in ("NoModify", "NoRepair"):
        _write(_APPS_KEY, field, 1, _registry().REG_DWORD)


def listed_folder() -> str:
    return _read(_APPS_KEY, "InstallLocation")[0]


def _write_shortcut(path: Path, folder: Path, release: Release, *, launches: bool) -> None:
    program = release.python.with_name("pythonw.exe")  # It has no console window.
    start = ["-E", "-s", str(release.path / "start.py"), "--dir", str(folder)]
    arguments = subprocess.list2cmdline([*start, "--launch"] if launches else start)
    win32.write_shortcut(
        path, program, arguments, release.path / "icon.ico", APP_ID if launches else SETUP_ID
    )


def _mentions(shortcut: Path, text: str) -> bool:
    """A shortcut holds its arguments as UTF-16."""
    return text.encode("utf-16-le").lower() in shortcut.read_bytes().lower()


def _renew_copies(folder: Path, release: Release) -> None:
    """A copied or pinned shortcut would go on naming the release that an upgrade removes."""
    for path in (
        *win32.start_menu().rglob("*.lnk"),
        *win32.desktop().glob("*.lnk"),
        *_pinned().glob("*.lnk"),
    ):
        with suppress(OSError):
            if _mentions(path, str(folder / "releases")) and _mentions(path, "start.py"):
                _write_shortcut(path, folder, release, launches=_mentions(path, " --launch"))


def add_to_menu(folder: Path, release: Release) -> None:
    for name, launches in _SHORTCUTS.items():
        _write_shortcut(win32.start_menu() / name, folder, release, launches=launches)
    _set_on_path(folder / "bin", wanted=True)
    _renew_copies(folder, release)
    _require_first_on_path()


def remove(folder: Path) -> None:
    """The entries of another installation stay."""
    _set_on_path(folder / "bin", wanted=False)
    if _same(listed_folder(), folder):
        for name in _SHORTCUTS:
            (win32.start_menu() / name).unlink(missing_ok=True)
        _registry().DeleteKey(_registry().HKEY_CURRENT_USER, _APPS_KEY)
    with suppress(OSError):  # It may be the program that is running.
        (folder / UNINSTALLER).unlink()
