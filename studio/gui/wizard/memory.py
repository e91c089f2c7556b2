"""A device's memory as a bar: what is taken already, and what the run would add, part by part."""

from collections.abc import Mapping

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QPainter, QPainterPath, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from studio.devices import Device
from studio.files import format_bytes
from studio.gui import theme

BAR, LINE = 12, 20
LABEL_WIDTH = 160


class MemoryBar(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[tuple[str, int, str | int]] = []
        self._total = 1
        self.setMinimumHeight(BAR + 8 + LINE)

    def set(self, device: Device, parts: Mapping[str, int]) -> None:
        self._total = max(1, device.total_bytes)
        self.parts = [("In use", device.total_bytes - device.free_bytes, "outline")]
        self.parts += [(name, size, number) for number, (name, size) in enumerate(parts.items()) if size]
        self.setAccessibleName(", ".join(f"{name} {format_bytes(size)}" for name, size, _ in self.parts))
        self._fit()
        self.update()

    def resizeEvent(self, event: object) -> None:
        self._fit()

    def _columns(self) -> int:
        return max(1, self.width() // LABEL_WIDTH)

    def _fit(self) -> None:
        self.setFixedHeight(BAR + 8 + LINE * -(-len(self.parts) // self._columns()))

    def paintEvent(self, event: QPaintEvent) -> None:
        needed = sum(size for _, size, _ in self.parts)
        scale = self.width() / max(self._total, needed)
        font, outline = self.font(), QPainterPath()
        font.setPixelSize(12)
        outline.addRoundedRect(QRectF(0, 2, self.width(), BAR), 4, 4)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setFont(font)
            painter.fillPath(outline, theme.colour("border"))
            left = 0.0
            for index, (name, size, colour) in enumerate(self.parts):
                piece = QPainterPath()
                piece.addRect(QRectF(left, 2, size * scale, BAR))
                painter.fillPath(piece.intersected(outline), theme.colour(colour))
                left += size * scale
                line, place = divmod(index, self._columns())
                x, y = place * LABEL_WIDTH, BAR + 8 + line * LINE
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(theme.colour(colour))
                painter.drawEllipse(QPointF(x + 4, y + LINE / 2), 4, 4)
                painter.setPen(theme.colour("muted"))
                box = QRectF(x + 13, y, LABEL_WIDTH, LINE)
                painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, f"{name} {format_bytes(size)}")
            if needed > self._total:  # where the device ends
                painter.setPen(QPen(theme.colour("error"), 2))
                painter.drawLine(QPointF(self._total * scale, 0), QPointF(self._total * scale, BAR + 4))
