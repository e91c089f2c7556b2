"""The column beside the rows. A thin scroll bar is easily missed, so a button says when there is more."""

from PySide6.QtWidgets import QLayout, QWidget

from studio.gui.widgets import Button, column, scrolling

_WIDTH = 312
_OVERLAP = 80  # of one page with the next, so that a card that was cut is seen whole


class Side(QWidget):
    def __init__(self, content: QLayout) -> None:
        super().__init__()
        area = scrolling(content)
        self.bar = area.verticalScrollBar()
        self.more = Button("More below", self._turn, role="quiet", icon="caret-down")
        self.more.setStyleSheet("text-align: center; padding: 2px")
        column((area, 1), self.more, gap=2, on=self)
        self.setFixedWidth(_WIDTH)
        self.bar.rangeChanged.connect(self._show)
        self.bar.valueChanged.connect(self._show)
        self._show()

    @property
    def _is_at_end(self) -> bool:
        return self.bar.value() == self.bar.maximum()

    def _show(self) -> None:
        text, icon = ("Back to the top", "caret-up") if self._is_at_end else ("More below", "caret-down")
        self.more.set(text, icon)
        self.more.setAccessibleName(text)
        self.more.setVisible(self.bar.maximum() > 0)

    def _turn(self) -> None:
        step = max(self.bar.pageStep() - _OVERLAP, _OVERLAP)
        self.bar.setValue(0 if self._is_at_end else self.bar.value() + step)
