"""The user's pip settings, restated for uv, which does not read them."""

import configparser
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from whetstone_setup.process import SetupError

# pip's name for a setting: uv's variables for it, and what separates their values.
_VARIABLES = {
    "index-url": (["UV_INDEX_URL"], " "),
    "extra-index-url": (["UV_EXTRA_INDEX_URL"], " "),
    "find-links": (["UV_FIND_LINKS"], ","),
    "trusted-host": (["UV_INSECURE_HOST"], " "),
    "proxy": (["HTTPS_PROXY", "HTTP_PROXY"], " "),
    "cert": (["SSL_CERT_FILE"], " "),
    "client-cert": (["SSL_CLIENT_CERT"], " "),
}


def pip_files(environ: Mapping[str, str]) -> list[Path]:
    """Where pip looks for its settings, weakest first."""
    named = environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    home = Path.home()
    if sys.platform == "win32":
        folders = [environ.get("PROGRAMDATA"), home, environ.get("APPDATA")]
        files = [Path(folder, "pip", "pip.ini") for folder in folders if folder]
    else:
        support = "Library/Application Support/pip"
        user = Path(environ.get("XDG_CONFIG_HOME") or home / ".config", "pip")
        shared = map(Path, ["/etc/xdg/pip", "/etc", f"/{support}"])
        files = [folder / "pip.conf" for folder in (*shared, home / ".pip", user, home / support)]
    return [*files, Path(named)] if named else files


def pip_settings(files: Iterable[Path], environ: Mapping[str, str]) -> dict[str, str]:
    parser = configparser.RawConfigParser()
    try:
        parser.read(files)
    except (configparser.Error, UnicodeError) as error:
        raise SetupError(f"Your pip settings cannot be read. Correct them and try again.\n{error}") from None
    pairs = [pair for name in ("global", "install") if name in parser for pair in parser.items(name)]
    pairs += [(name[4:], value) for name, value in environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value.strip()}


def uv_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` with pip's index, proxy and certificate settings added. What is set for uv wins."""
    settings = pip_settings(pip_files(environ), environ)
    added = {
        "UV_SYSTEM_CERTS": "1",  # A company's proxy is trusted through the system's store.
        "UV_INDEX_STRATEGY": "unsafe-best-match",  # pip's rule, which extra indexes were set up for.
        "UV_HTTP_TIMEOUT": "300",
    }
    already_set = {name.upper() for name in environ}
    for name, (variables, separator) in _VARIABLES.items():
        if name in settings:
            added |= dict.fromkeys(set(variables) - already_set, separator.join(settings[name].split()))
    # The build is chosen here, and the environment is not the caller's.
    dropped = ("UV_TORCH_BACKEND", "PYTHONHOME", "PYTHONPATH")
    return added | {name: value for name, value in environ.items() if name not in dropped}
