"""The question whether a model's own code may run. Nothing in the window allows it without this or its box."""

from collections.abc import Callable

from PySide6.QtWidgets import QWidget

from studio.errors import StudioError
from studio.gui.widgets import Banner, ask

SETTING = "trust_remote_code"
_RISK = "That code can do anything that you can on this computer. Allow it only if you trust its authors."


def ask_trust(parent: QWidget, reason: str, refusal: str = "Cancel") -> bool:
    title = "Run the model's own code?"
    return ask(parent, title, f"{reason}\n\n{_RISK}", "Allow its code", danger=True, refusal=refusal)


def offer_trust(banner: Banner, error: StudioError, retry: Callable[[], None]) -> None:
    """Shows a job's failure for lack of trust. `retry` is called if the user allows the code."""

    def consider() -> None:
        if ask_trust(banner, error.cause):
            retry()

    banner.show_message(error.cause, "warning", [("Allow its code…", consider)])
