"""The key for an address. Each belongs to one origin, and is sent to no other."""

import os
from contextlib import suppress

from studio.config.synthesize import Endpoint
from studio.errors import StudioError

SERVICE = "whetstone"
_OPENAI = "https://api.openai.com"


def is_openai(endpoint: Endpoint) -> bool:
    """Whether the OPENAI_ variables are meant for it, as they would be in OpenAI's own client."""
    try:
        return endpoint.origin == Endpoint.parse(os.environ.get("OPENAI_BASE_URL") or _OPENAI).origin
    except ValueError:
        return False


def key_for(endpoint: Endpoint, variable: str | None = None) -> str | None:
    if variable and not os.environ.get(variable, "").strip():
        raise StudioError(
            "The environment variable that you named for the key is not set.",
            "Set it, or name another.",
            field="key_variable",
        )
    if variable:
        return _checked(os.environ[variable])
    if is_openai(endpoint) and os.environ.get("OPENAI_API_KEY"):
        return _checked(os.environ["OPENAI_API_KEY"])
    return saved_key(endpoint)


def saved_key(endpoint: Endpoint) -> str | None:
    import keyring

    with suppress(keyring.errors.KeyringError):  # A server often has no keyring, and its teacher no key.
        key = keyring.get_password(SERVICE, endpoint.origin)
        return key and _checked(key)
    return None


def save_key(endpoint: Endpoint, key: str | None) -> None:
    """None forgets it."""
    import keyring

    try:
        if key:
            keyring.set_password(SERVICE, endpoint.origin, _checked(key))
        elif keyring.get_password(SERVICE, endpoint.origin):
            keyring.delete_password(SERVICE, endpoint.origin)
    except keyring.errors.KeyringError:
        raise StudioError(
            "The system's keyring is missing or locked.",
            "Put the key in an environment variable, and give its name as --key-variable.",
        ) from None


def _checked(key: str) -> str:
    """The HTTP library would quote a header that it cannot send."""
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise StudioError("The key has characters that no key has.", "Copy it again.")
    return key
