"""A line to type a label in, which offers those that the data has."""

from collections.abc import Sequence

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QCompleter, QLineEdit, QStyledItemDelegate, QWidget

from studio.gui import theme
from studio.gui.widgets import restyle

NEW_LABEL = "No row has this label yet."
_END = QLineEdit.ActionPosition.TrailingPosition


class LabelBox(QLineEdit):
    """It takes a new label too, and marks it. An editable combo box would change the case of what is typed."""

    chosen = Signal()  # from the list

    def __init__(self, labels: Sequence[str], parent: QWidget | None = None) -> None:
        super().__init__(parent)
        self._labels = [label for label in labels if label.isprintable()]
        self.offers = QCompleter(self._labels, self)
        self.offers.setCaseSensitivity(Qt.CaseSensitivity.CaseInsensitive)
        self.offers.setFilterMode(Qt.MatchFlag.MatchContains)
        self.offers.setMaxVisibleItems(10)
        self.setCompleter(self.offers)
        self.offers.activated.connect(self.chosen)
        popup = self.offers.popup()
        assert popup
        self.popup = popup
        popup.setItemDelegate(QStyledItemDelegate(popup))
        popup.setProperty("role", "offers")
        restyle(popup)
        self.list_all = self.addAction(theme.icon("caret-down", "muted"), _END)
        self.list_all.setToolTip("List the labels (Alt+Down)")
        self.list_all.setShortcut("Alt+Down")
        self.list_all.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
        self.list_all.triggered.connect(self._list_all)
        self.warning = self.addAction(theme.icon("warning", "warning"), _END)
        self.warning.setToolTip(NEW_LABEL)
        self.warning.setVisible(False)
        self.textChanged.connect(lambda: self.warning.setVisible(self.is_new))
        self.textEdited.connect(self._close_if_whole, Qt.ConnectionType.QueuedConnection)

    @property
    def is_new(self) -> bool:
        return bool(self.text()) and self.text() not in self._labels

    def _list_all(self) -> None:
        self.setFocus()
        self.offers.setCompletionPrefix("")
        self.offers.complete()

    def _close_if_whole(self) -> None:
        """An open list would take the Enter that is meant to save."""
        if self.text() in self._labels and self.offers.completionCount() == 1:
            self.popup.hide()
