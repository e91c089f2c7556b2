"""Signing in to the Hugging Face Hub. huggingface_hub keeps the token, and Whetstone never stores it."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QLineEdit

from studio.errors import StudioError
from studio.events import Monitor
from studio.gui.widgets import Banner, Button, Card, Label, ProgressPanel, row
from studio.gui.worker import Lane, Worker


def _signed_in(monitor: Monitor) -> bool:
    import huggingface_hub

    return huggingface_hub.get_token() is not None


def _sign_in(token: str, monitor: Monitor) -> bool:
    import huggingface_hub

    try:
        huggingface_hub.login(token, skip_if_logged_in=False)
    except Exception as error:  # Its messages can quote the token, so none is passed on.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403) or isinstance(error, ValueError):
            raise StudioError(
                "The Hub did not accept that token.", "Copy it again, or make a new one."
            ) from None
        raise StudioError("The Hub cannot be reached.", "Check your connection and try again.") from None
    return True


def _sign_out(monitor: Monitor) -> bool:
    import huggingface_hub

    try:
        huggingface_hub.logout()
    except OSError:
        raise StudioError("The token comes from the HF_TOKEN variable.", "Unset it to sign out.") from None
    return False


class AccountCard(Card):
    def __init__(self, worker: Worker) -> None:
        super().__init__(title="Hugging Face Hub")
        self.status = Label(role="small", wrap=True, selectable=True)
        self.token = QLineEdit(placeholderText="Access token", echoMode=QLineEdit.EchoMode.Password)
        self.token.setAccessibleName("Access token")
        self.token.returnPressed.connect(self._sign_in)
        self.in_button = Button("Sign in", self._sign_in)
        self.out_button = Button("Sign out", lambda: self._run(_sign_out))
        self.progress = ProgressPanel(worker)
        self.banner = Banner()
        self.body.addWidget(self.status)
        self.body.addLayout(row((self.token, 100), self.in_button, self.out_button, None))
        self.body.addWidget(self.progress)
        self.body.addWidget(self.banner)
        self._show(False)
        worker.submit(_signed_in, on_done=self._show, lane=Lane.QUICK)

    def _run(self, job: Callable[[Monitor], bool]) -> None:
        self.banner.clear()
        self.progress.run(
            job, "One moment", on_done=self._show, on_error=self.banner.show_error, lane=Lane.QUICK
        )

    def _sign_in(self) -> None:
        if token := self.token.text().strip():
            self._run(partial(_sign_in, token))

    def _show(self, signed_in: bool) -> None:
        self.status.setText(
            "You are signed in, here and in other tools that use the Hub."
            if signed_in
            else "Only gated or private models and uploads need this. Make a token at huggingface.co/settings/tokens."
        )
        self.token.clear()
        self.token.setVisible(not signed_in)
        self.in_button.setVisible(not signed_in)
        self.out_button.setVisible(signed_in)
