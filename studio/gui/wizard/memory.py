"""A device's memory as a bar: what is taken already, and what the run would add, part by part."""

from collections.abc import Mapping

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QPainter, QPainterPath, QPaintEvent, QPen, QResizeEvent
from PySide6.QtWidgets import QWidget

from studio.files import format_bytes
from studio.gui import theme

BAR = 12
LINE = 20


class MemoryBar(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[tuple[str, int, str | int]] = []
        self._total = 1
        self._places: list[tuple[int, int]] = []
        self.setMinimumHeight(BAR + 8 + LINE)

    def set(self, total: int, free: int, parts: Mapping[str, int]) -> None:
        self._total = max(1, total)
        self.parts = [("In use", total - free, "faint")]
        self.parts += [(name, size, number) for number, (name, size) in enumerate(parts.items()) if size]
        self.setAccessibleName(", ".join(f"{name} {format_bytes(size)}" for name, size, _ in self.parts))
        self._fit()
        self.update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit()

    def _fit(self) -> None:
        """Lays the legend out in as many lines as it needs."""
        self._places = []
        x = 0
        y = BAR + 8
        for name, size, _ in self.parts:
            width = self.fontMetrics().horizontalAdvance(f"{name} {format_bytes(size)}") + 22
            if x and x + width > self.width():
                x = 0
                y = y + LINE
            self._places.append((x, y))
            x += width
        self.setFixedHeight(y + LINE)

    def paintEvent(self, event: QPaintEvent) -> None:
        needed = sum(size for _, size, _ in self.parts)
        scale = self.width() / max(self._total, needed)
        font = self.font()
        outline = QPainterPath()
        font.setPixelSize(12)
        outline.addRoundedRect(QRectF(0, 2, self.width(), BAR), 4, 4)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setFont(font)
            painter.fillPath(outline, theme.colour("hover"))
            left = 0.0
            for (name, size, colour), (x, y) in zip(self.parts, self._places, strict=True):
                piece = QPainterPath()
                piece.addRect(QRectF(left, 2, size * scale, BAR))
                painter.fillPath(piece.intersected(outline), theme.colour(colour))
                left += size * scale
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(theme.colour(colour))
                painter.drawEllipse(QPointF(x + 4, y + LINE / 2), 4, 4)
                painter.setPen(theme.colour("muted"))
                box = QRectF(x + 13, y, self.width(), LINE)
                painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, f"{name} {format_bytes(size)}")
            if needed > self._total:  # where the device ends
                painter.setPen(QPen(theme.colour("error"), 2))
                painter.drawLine(QPointF(self._total * scale, 0), QPointF(self._total * scale, BAR + 4))
