"""How an installation is found and started: its scripts, its menu entry and a note of where it is."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

from whetstone_setup.environment import python_in
from whetstone_setup.release import Release

_SCRIPTS = ("whetstone", "whetstone.cmd", "setup", "uninstall")


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.partial")
    staged.write_text(text, encoding="utf-8")
    staged.chmod(mode)
    staged.replace(path)


def _user_dir(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def _note() -> Path:
    if sys.platform == "win32":
        settings = _user_dir("LOCALAPPDATA", "AppData/Local")
    elif sys.platform == "darwin":
        settings = Path.home() / "Library/Application Support"
    else:
        settings = _user_dir("XDG_CONFIG_HOME", ".config")
    return settings / "whetstone" / "installation.json"


def _menu_entry() -> Path:
    return _user_dir("XDG_DATA_HOME", ".local/share") / "applications" / "whetstone.desktop"


def _command_link() -> Path:
    return Path.home() / ".local/bin/whetstone"


def noted_folder() -> Path | None:
    try:
        return Path(json.loads(_note().read_text())["folder"])
    except (OSError, ValueError, KeyError):
        return None


def default_folder() -> Path:
    if sys.platform == "win32":
        fresh = _user_dir("LOCALAPPDATA", "AppData/Local") / "Programs" / "Whetstone"
    else:
        mac = sys.platform == "darwin"
        fresh = Path.home() / (
            "Library/Application Support/Whetstone Program" if mac else ".local/opt/whetstone"
        )
    return noted_folder() or fresh


def _exec_line(*arguments: str | Path) -> str:
    """The Desktop Entry Specification quotes each argument, and then escapes the line as a string."""
    quoted = ['"' + re.sub(r'(["`$\\])', r"\\\1", str(argument)) + '"' for argument in arguments]
    return " ".join(quoted).replace("\\", "\\\\").replace("%", "%%")


def desktop_entry(start: list[str], setup: list[str], uninstall: list[str] | None, icon: str) -> str:
    actions = {"setup": ("Repair or Change Hardware", setup), "uninstall": ("Uninstall", uninstall)}
    lines = [
        "[Desktop Entry]",
        "Type=Application",
        "Name=Whetstone",
        "Comment=Fine-tune language models on your own machine",
        f"Exec={_exec_line(*start)}",
        "Icon=" + icon.replace("\\", "\\\\"),
        "Terminal=false",
        "Categories=Development;",
        "Keywords=LLM;LoRA;training;",
        "Actions=" + "".join(f"{key};" for key, (_, command) in actions.items() if command),
    ]
    for key, (name, command) in actions.items():
        if command:
            lines += ["", f"[Desktop Action {key}]", f"Name={name}", f"Exec={_exec_line(*command)}"]
    return "\n".join(lines) + "\n"


def add(folder: Path, release: Release, environment: Path, *, menu: bool) -> None:
    write(_note(), json.dumps({"format_version": 1, "folder": str(folder)}))
    python = python_in(environment)
    if sys.platform == "win32":  # NSIS makes the Start menu entries.
        write(folder / "whetstone.cmd", f'@"%~dp0{python.relative_to(folder)}" -I -m studio %*\n')
        return
    # -I, and -E -s, keep the user's own Python settings and packages out.
    setup = [release.python, "-E", "-s", release.path / "start.py", "--dir", folder]
    commands = {
        "whetstone": [python, "-I", "-m", "studio"],
        "setup": setup,
        "uninstall": [*setup, "--uninstall"],
    }
    for name, command in commands.items():
        write(folder / name, f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n', 0o755)
    if menu and sys.platform == "linux":
        # GLib looks for the program before it expands "%%", so the path goes in an argument.
        start, repair, uninstall = (["/bin/sh", str(folder / name)] for name in commands)
        write(_menu_entry(), desktop_entry(start, repair, uninstall, str(release.path / "icon.png")))
        if not os.path.lexists(link := _command_link()):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder / "whetstone")


def remove(folder: Path) -> None:
    """An entry or a link that leads to another installation stays."""
    entry, link = _menu_entry(), _command_link()
    if entry.exists() and _exec_line(folder / "whetstone") in entry.read_text(encoding="utf-8"):
        entry.unlink()
    if link.is_symlink() and link.readlink() == folder / "whetstone":
        link.unlink()
    if noted_folder() == folder:
        _note().unlink()
    for name in _SCRIPTS:
        (folder / name).unlink(missing_ok=True)
