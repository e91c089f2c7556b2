"""The key that clients must send. It comes from the environment or is made afresh, and is never stored."""

import os
import re
import secrets

from studio.config.serve import KEY_VARIABLE, ServeConfig
from studio.errors import StudioError

_SHORTEST = 16


def given() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None


def generate() -> str:
    return f"wsk-{secrets.token_urlsafe(24)}"


def check(key: str | None, config: ServeConfig) -> None:
    if key and not re.fullmatch(r"[!-~]+", key):
        raise StudioError(f"{KEY_VARIABLE} cannot be sent in a header.", "Use ASCII, without spaces.")
    if config.needs_key and len(key or "") < _SHORTEST:
        raise StudioError(
            f"Other computers can reach {config.host}, so it needs a key.",
            f"Set {KEY_VARIABLE} to a secret of at least {_SHORTEST} characters.",
            field="host",
        )
