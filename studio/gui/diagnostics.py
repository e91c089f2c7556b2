"""The window's log, and what a bug report needs."""

import platform
from pathlib import Path

from PySide6.QtCore import qVersion

from studio import __version__, files, paths
from studio.events import Monitor

_PACKAGES = {
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "huggingface_hub",
    "gguf",
    "pyqtgraph",
    "triton",
}
LOG_LINES = 80


def log_file() -> Path:
    return paths.data_dir() / "window.log"


def diagnostics(monitor: Monitor) -> str:
    """What a bug report needs. It holds no token, and the home folder is written as ~."""
    from importlib import metadata  # These would slow the start.

    from studio.devices import list_devices

    versions = {d.name: d.version for d in metadata.distributions() if d.name in _PACKAGES}
    lines = [
        f"Whetstone {__version__}, Python {platform.python_version()}, Qt {qVersion()}, {platform.platform()}",
        ", ".join(f"{name} {version}" for name, version in sorted(versions.items())),
        *(f"{d.label}, {files.format_bytes(d.free_bytes)} free. {d.note}".strip() for d in list_devices()),
    ]
    if log_file().exists():
        lines += ["", *log_file().read_text(encoding="utf-8", errors="replace").splitlines()[-LOG_LINES:]]
    return "\n".join(lines).replace(str(Path.home()), "~")
