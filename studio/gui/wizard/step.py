"""What the wizard's steps have in common."""

from collections.abc import Sequence

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QGridLayout, QWidget

from studio.errors import StudioError
from studio.gui import theme
from studio.gui.widgets import Banner
from studio.gui.wizard.draft import Draft
from studio.gui.worker import Worker


class WizardStep(QWidget):
    """Shows the draft on `enter`, and writes each edit straight back to it."""

    setting_requested = Signal(str)  # the key of one that the method step holds
    action_changed = Signal()
    finished = Signal(str, str)  # Its work is done. The next step shows this message, in this tone.

    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__()
        self.draft = draft
        self.worker = worker
        self.banner = Banner()

    def enter(self) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        """The wizard goes to another step, so work for this one is no longer wanted."""

    def check(self) -> None:
        """Raises a `StudioError` when the user cannot go on yet."""

    def action(self) -> tuple[str, bool] | None:
        """What Next says while the step has work of its own for it, and whether it can be pressed."""
        return None

    def act(self) -> None:
        """Does that work."""

    def show_error(self, error: StudioError) -> None:
        self.banner.show_error(error)


def grid(cards: Sequence[QWidget], columns: int, layout: QGridLayout | None = None) -> QGridLayout:
    """Cards in equal columns. Those that `layout` held before are deleted."""
    layout = QGridLayout() if layout is None else layout
    layout.setSpacing(theme.GAP)
    while item := layout.takeAt(0):
        if old := item.widget():
            old.hide()
            old.deleteLater()
    for index, card in enumerate(cards):
        layout.addWidget(card, *divmod(index, columns))
    for index in range(columns):
        layout.setColumnStretch(index, 1)
    return layout
