"""A grid of shares: a column for each block of a model, and a row for each kind of layer."""

import math
from collections.abc import Sequence

from PySide6.QtCore import QEvent, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QHelpEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QToolTip, QWidget

from studio.gui import theme
from studio.gui.widgets.basics import as_tip

_LINE = 20
_TALLEST_CELL = 44
_LEGEND_STEPS = 10


class HeatMap(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.names: Sequence[str] = ()
        self.values: Sequence[Sequence[float]] = ()
        self._dropped: Sequence[int] = ()
        self.setMinimumHeight(120)

    def set_values(
        self, names: Sequence[str], values: Sequence[Sequence[float]], dropped: Sequence[int] = ()
    ) -> None:
        """`values[block][layer]`. With `dropped` blocks, which are crossed out, they are changes, as bars."""
        self.names = names
        self.values = values
        self._dropped = dropped
        flat = [value for block in values for value in block]
        # A few blocks change far more than the rest, so changes get a logarithmic scale.
        self._range = (max(min(flat), 1e-4), max(*flat, 2e-4)) if dropped else (0.0, 1.0)
        self.setAccessibleName(
            f"{len(values)} blocks, from {self._text(min(flat))} to {self._text(max(flat))}"
        )
        self.update()

    def _text(self, value: float) -> str:
        return f"{value:.3f}" if self._dropped else f"{value:.1%}".replace(".0%", "%")

    def _strength(self, value: float) -> float:
        low, high = self._range
        return math.log(max(value, low) / low) / max(math.log(high / low), 1e-9) if self._dropped else value

    def _colour(self, strength: float) -> QColor:
        colour = theme.colour("accent")
        colour.setAlphaF(0.08 + 0.92 * min(1.0, strength))
        return colour

    def _grid(self) -> QRectF:
        left = min(self.width() // 3, max(map(self.fontMetrics().horizontalAdvance, self.names)) + 10)
        room = self.height() - 2 * _LINE - 6
        height = room if self._dropped else min(room, _TALLEST_CELL * len(self.names))
        return QRectF(left, 0, self.width() - left, height)

    def cell(self, block: int, layer: int) -> QRectF:
        grid = self._grid()
        width = grid.width() / len(self.values)
        height = grid.height() / len(self.names)
        return QRectF(grid.left() + block * width, layer * height, width, height)

    def describe(self, point: QPointF) -> str:
        for block, values in enumerate(self.values):
            for layer, value in enumerate(values):
                if self.cell(block, layer).contains(point):
                    dropped = " (dropped)" if block in self._dropped else ""
                    return f"Block {block}{dropped}, {self.names[layer]}: {self._text(value)}"
        return ""

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            QToolTip.showText(event.globalPos(), as_tip(self.describe(QPointF(event.pos()))), self)
            return True
        return super().event(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.names:
            return
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            font = painter.font()
            font.setPixelSize(11)
            painter.setFont(font)
            self._paint_cells(painter)
            painter.setPen(theme.colour("muted"))
            self._paint_axes(painter)
            self._paint_legend(painter)

    def _paint_cells(self, painter: QPainter) -> None:
        for block, values in enumerate(self.values):
            for layer, value in enumerate(values):
                box = self.cell(block, layer).adjusted(0.75, 0.75, -0.75, -0.75)
                if self._dropped:
                    box.setTop(box.bottom() - box.height() * (0.1 + 0.9 * self._strength(value)))
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(self._colour(self._strength(value)))
                painter.drawRoundedRect(box, 2, 2)
                if block in self._dropped:
                    painter.setPen(QPen(theme.colour("error"), 1.5))
                    arm = min(4.0, box.width() / 3)
                    for corner in (QPointF(arm, arm), QPointF(arm, -arm)):
                        painter.drawLine(box.center() - corner, box.center() + corner)
                elif box.width() > 44 and box.height() > 14:
                    painter.setPen(theme.colour("on_accent" if self._strength(value) > 0.7 else "text"))
                    painter.drawText(box, Qt.AlignmentFlag.AlignCenter, self._text(value))

    def _paint_axes(self, painter: QPainter) -> None:
        grid = self._grid()
        middle = Qt.AlignmentFlag.AlignVCenter
        for layer, name in enumerate([*self.names, "Block"]):
            cell = self.cell(0, layer)
            box = QRectF(0, cell.top(), grid.left() - 8, cell.height() if layer < len(self.names) else _LINE)
            text = painter.fontMetrics().elidedText(name, Qt.TextElideMode.ElideLeft, int(box.width()))
            painter.drawText(box, Qt.AlignmentFlag.AlignRight | middle, text)
        every = next((n for n in (1, 2, 5, 10) if n * self.cell(0, 0).width() >= 24), 20)
        for block in range(0, len(self.values), every):
            box = QRectF(self.cell(block, 0).center().x() - 20, grid.bottom(), 40, _LINE)
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, str(block))

    def _paint_legend(self, painter: QPainter) -> None:
        top = self._grid().bottom() + _LINE + 4
        left = self.width() - 190
        middle = Qt.AlignmentFlag.AlignVCenter
        low, high = map(self._text, self._range)
        painter.drawText(QRectF(left, top, 40, _LINE), Qt.AlignmentFlag.AlignRight | middle, low)
        for step in range(_LEGEND_STEPS):
            painter.fillRect(
                QRectF(left + 46 + 10 * step, top + 6, 10, 8), self._colour(step / (_LEGEND_STEPS - 1))
            )
        painter.drawText(QRectF(left + 152, top, 38, _LINE), middle, high)
