"""The dialog in which a row's cells are edited, or a new example is written."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QEvent, Qt, QTimer, Signal
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QDialog, QWidget

from studio.data.provenance import provenance_columns
from studio.gui.focus import order_tabs
from studio.gui.inspector.fields import Field, LabelField, ObjectField, TextField, blank, offering
from studio.gui.widgets import Banner, Button, Label, ask, column, row, scrolling

if TYPE_CHECKING:
    from studio.data.dataset import Dataset

_WIDTH = 720
_MOST_HEIGHT = 620
_MOST_COLUMNS = 60


class RowEditor(QDialog):
    typed = Signal(object)  # the cells that were changed

    def __init__(
        self,
        parent: QWidget,
        title: str,
        action: str,
        cells: dict[str, Any],
        labels: Mapping[str, Sequence[str]],
        remark: str = "",
    ) -> None:
        """`labels` are those to offer, by column."""
        super().__init__(parent)
        self.setWindowTitle("Whetstone")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._cells = cells
        shown = {
            name: offering(value, labels[name]) if name in labels else value
            for name, value in list(cells.items())[:_MOST_COLUMNS]
        }
        self.form = ObjectField(shown, [], is_row=True)
        self.yes = Button(action, self.accept, role="primary", tip="Ctrl+Enter")
        self.yes.setDefault(True)
        for keys in ("Ctrl+Return", "Ctrl+Enter"):
            QShortcut(QKeySequence(keys), self, self.accept)
        self._area = scrolling(column(self.form, None))
        self.form.installEventFilter(self)
        buttons = row(
            Label("Your own file stays as it is.", "small"), None, Button("Cancel", self.reject), self.yes
        )
        column(
            Label(title, "heading"),
            Banner(remark, "warning"),
            (self._area, 1),
            buttons,
            margin=22,
            gap=14,
            on=self,
        )
        self.resize(_WIDTH, 200)

    def changes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.form.value().items()
            if value is not self._cells[name] and value != self._cells[name]
        }

    def start_at(self, text: str) -> None:
        """Opens with the cursor in the field that starts with `text`, or else in the first empty one."""
        fields = [one for one in self.form.findChildren(Field) if isinstance(one, TextField | LabelField)]
        fitting = [field for field in fields if text and " ".join(field.text().split()).startswith(text)]
        self.open()
        for field in (fitting or [field for field in fields if not field.text()] or fields)[:1]:
            field.start()

    def accept(self) -> None:
        if changes := self.changes():
            self.typed.emit(changes)
        super().accept()

    def reject(self) -> None:
        text = "What you typed here will be lost."
        if not self.changes() or ask(
            self, "Discard the changes?", text, "Discard", danger=True, refusal="Go on editing"
        ):
            super().reject()

    def eventFilter(self, watched: Any, event: QEvent) -> bool:
        if event.type() == QEvent.Type.LayoutRequest:
            QTimer.singleShot(0, self, self._fit)
        return False

    def _fit(self) -> None:
        """Grows with the form, and keeps Tab in order as turns come and go."""
        needed = self.height() - self._area.height() + self.form.sizeHint().height() + 4
        growth = min(needed, _MOST_HEIGHT) - self.height()
        if growth > 0:  # about its middle, so that the buttons stay on the screen
            self.setGeometry(self.geometry().adjusted(0, -(growth // 2), 0, growth - growth // 2))
        order_tabs(self)
        if self.form.isAncestorOf(focus := self.focusWidget() or self):
            self._area.ensureWidgetVisible(focus)


def blank_row(dataset: "Dataset") -> dict[str, Any]:
    """The columns that examples are made of, shaped as in a usable row. Its system prompt and tools stay."""
    about = dataset.about
    like = dataset.cells(int(dataset.usable.argmax())) or dict.fromkeys(about["columns"] or ["text"], "")
    shared = [about["mapping"].get(part) for part in ("system", "tools")]
    unused = [*about["unused"], *about["copies"], *provenance_columns(about["columns"])]
    used = {name: value for name, value in like.items() if name not in unused}
    # A number here is that row's label or answer. Inside a turn it is a weight, which `blank` keeps.
    own = {name: "" if isinstance(value, int | float) else blank(value) for name, value in used.items()}
    return own | {name: value for name, value in used.items() if name in shared}


def editable_row(dataset: "Dataset", number: int) -> dict[str, Any]:
    """The row's cells, those in use first. An unusable row may lack some, and gets them blank."""
    cells = dataset.cells(number)
    if not dataset.usable[number]:
        cells = blank_row(dataset) | cells
    hidden = [*dataset.about["copies"], *provenance_columns(dataset.about["columns"])]
    cells = {name: value for name, value in cells.items() if name not in hidden}
    return dict(sorted(cells.items(), key=lambda cell: cell[0] in dataset.about["unused"]))
