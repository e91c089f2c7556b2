"""Puts `whetstone` on the PATH of a new terminal, on Linux and macOS."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_MARK = b"  # Added by Whetstone's set-up, and removed with Whetstone.\n"
_NEW_FILE = b"# This file was made for the next line." + _MARK
_POSIX_LINE = b'case ":$PATH:" in *":$HOME/.local/bin:"*) ;; *) export PATH="$PATH:$HOME/.local/bin" ;; esac'
_FISH_LINE = b"contains $HOME/.local/bin $PATH; or set -gx PATH $PATH $HOME/.local/bin"
_CSH_LINE = b'if ( ":${PATH}:" !~ *":$HOME/.local/bin:"* ) setenv PATH "${PATH}:$HOME/.local/bin"'
_LINES = {"fish": _FISH_LINE, "csh": _CSH_LINE, "tcsh": _CSH_LINE}
_LINES |= dict.fromkeys(("bash", "zsh", "sh", "dash", "ksh"), _POSIX_LINE)
# Of each of these lists, the shell reads only the first file that exists.
_BASH_LOGIN = (".bash_profile", ".bash_login", ".profile")
_CSH = (".tcshrc", ".cshrc")


def link() -> Path:
    return Path.home() / ".local/bin/whetstone"


def _first(names: tuple[str, ...]) -> Path:
    paths = [Path.home() / name for name in names]
    return next((path for path in paths if path.exists()), paths[-1])


def _start_up_files(shell: str) -> list[Path]:
    home = Path.home()
    if shell == "zsh":
        return [Path(os.environ.get("ZDOTDIR") or home, ".zshrc")]
    if shell == "fish":
        return [Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "fish/conf.d/whetstone.fish")]
    if shell == "bash":  # A terminal starts a login shell on macOS, and a plain one on Linux.
        return [home / ".bashrc", _first(_BASH_LOGIN)]
    if shell in ("csh", "tcsh"):
        return [_first(_CSH)]
    return [home / ".profile"]


def add(command: Path) -> None:
    """Raises OSError if a new terminal may not find it. A `whetstone` that set-up did not make stays."""
    if link().is_symlink() and (not link().exists() or link().readlink().with_name(".whetstone").exists()):
        link().unlink()
    if os.path.lexists(link()):
        raise FileExistsError(f"{link()} is another program's, and was left alone")
    link().parent.mkdir(parents=True, exist_ok=True)
    link().symlink_to(command)
    if link().parent not in map(Path, os.get_exec_path()):
        _add_line(Path(os.environ.get("SHELL", "")).name)
    if (found := shutil.which("whetstone")) and Path(found).resolve() != command.resolve():
        raise FileExistsError(f"{found} comes first on the PATH, so a terminal runs that until it is removed")


def _add_line(shell: str) -> None:
    line = _LINES.get(shell, _POSIX_LINE) + _MARK
    for path in _start_up_files(shell):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_bytes(_NEW_FILE + line)
        elif _MARK not in (text := path.read_bytes()):
            with path.open("ab") as file:
                file.write(b"\n" + line if text and not text.endswith(b"\n") else line)
    if shell not in _LINES:
        raise OSError(f"Add {link().parent} to your shell's PATH, unless it reads ~/.profile")


def _remove_line(path: Path) -> None:
    lines = path.read_bytes().splitlines(keepends=True)
    kept = [line for line in lines if not line.endswith(_MARK)]
    if not kept and _NEW_FILE in lines and not path.is_symlink():
        path.unlink()
    elif kept != lines:
        # In place, which keeps the file's links and owner, and needs no room on the disk.
        with path.open("r+b") as file:
            file.writelines(kept)
            file.truncate()


def remove(command: Path) -> None:
    """A link that leads to another installation stays, and so does the line that it needs."""
    if not (link().is_symlink() and link().readlink() == command):
        return
    link().unlink()
    at_home = [Path.home() / name for name in (".bashrc", *_BASH_LOGIN, *_CSH)]
    for path in (*at_home, *_start_up_files("zsh"), *_start_up_files("fish")):
        with suppress(OSError):
            _remove_line(path)
