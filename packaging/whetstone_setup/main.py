"""Installs, upgrades, repairs or removes Whetstone: in a window, in a terminal, or unattended."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from whetstone_setup import hardware, launchers, libraries
from whetstone_setup.environment import python_in
from whetstone_setup.folder import Folder
from whetstone_setup.process import SetupError, say
from whetstone_setup.release import Release
from whetstone_setup.session import KEPT, Session


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("setup", description=__doc__)
    parser.add_argument("--dir", type=Path, help=f"the folder to use (default: {launchers.default_folder()})")
    builds = ("auto", *hardware.BUILDS[sys.platform])
    parser.add_argument("--torch", choices=builds, help="the build of PyTorch (default: detected)")
    parser.add_argument("--unattended", action="store_true", help="show no window and ask nothing")
    parser.add_argument("--no-menu", action="store_true", help="add no menu entry or command link")
    parser.add_argument("--uninstall", action="store_true", help=f"remove Whetstone. {KEPT}")
    # For the Windows installer, which has its own first and last pages.
    parser.add_argument("--embedded", action="store_true", help=argparse.SUPPRESS)
    # For the .deb, the Mac app and the Start menu: set up if need be, then run whetstone with the rest.
    parser.add_argument("--launch", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _window() -> ModuleType | None:
    """The window's module, unless there is no display or Tk's X libraries are missing."""
    try:
        from whetstone_setup import window
    except ImportError:
        return None
    return window if window.available() else None


def _confirm(question: str) -> None:
    if input(f"{question} [Y/n] ").strip().lower() not in ("", "y", "yes"):
        raise SetupError("Cancelled.")


def _install_in_terminal(session: Session, *, ask: bool, ask_folder: bool) -> None:
    say(f"Whetstone {session.release.version}. {session.detected.reason}")
    if ask and ask_folder:
        session.move_to(input(f"Folder [{session.folder.path}]: ").strip() or str(session.folder.path))
    plan = session.plan()
    say(f"PyTorch build: {hardware.LABELS[plan.build]}. {plan.describe()} {session.replacing()}".strip())
    if ask:
        _confirm(f"Install in {session.folder.path}?")
    advice = session.install(plan, say, libraries.sudo(may_ask=ask))
    say(f"Whetstone is installed in {session.folder.path}.\n{advice}".strip())


def _start(folder: Folder, arguments: list[str]) -> int:
    if not (installed := folder.installed()):
        return 2
    python = python_in(folder.environment(installed), windowed=True)
    command = [str(python), "-I", "-m", "studio", *arguments]
    if sys.platform == "win32":
        subprocess.Popen(command)
        return 0
    return os.execv(python, command)


def _is_ready(folder: Folder, release: Release) -> bool:
    installed = folder.installed()
    return bool(installed and installed.release == release.id and folder.environment(installed).exists())


def main(release: Release, arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    launching = options.launch is not None
    # makeself runs this in a temporary folder, and says where the user was.
    here = Path(os.environ.get("USER_PWD", ""))
    folder = Folder((here / (options.dir or launchers.default_folder()).expanduser()).resolve())
    ask = not options.unattended and sys.stdin is not None and sys.stdin.isatty()
    window = None
    try:
        if launching and _is_ready(folder, release):
            return _start(folder, options.launch)
        window = None if options.unattended or options.launch else _window()
        if options.uninstall:
            question = f"Remove Whetstone from {folder.path}? {KEPT}"
            if window and not window.confirm(question):
                return 1
            if ask and not window:
                _confirm(question)
            folder.uninstall()
            (window.inform if window else say)(f"Whetstone was removed. {KEPT}")
            return 0
        session = Session.begin(release, folder, options.torch, menu=not (options.no_menu or launching))
        if not window:
            _install_in_terminal(session, ask=ask, ask_folder=not options.dir)
            return _start(session.folder, options.launch) if launching else 0
        installed, start = window.install(session, fixed_folder=bool(options.dir), embedded=options.embedded)
        # After a failed or declined upgrade, the menu entry still opens the version that works.
        if start or (launching and not installed):
            os.chdir(Path.home())  # Not the installer's temporary folder.
            return _start(session.folder, [])
        return 0 if installed else 1
    except (SetupError, OSError) as error:
        (window.complain if window else say)(str(error))
        return _start(folder, options.launch) if launching else 2
    except (KeyboardInterrupt, EOFError):
        say("Stopped. Run set-up again to go on from here.")
        return 130
