"""The histogram of token lengths, against the length limit."""

from PySide6.QtCore import QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QFrame, QSpinBox, QToolTip, QWidget

from studio.gui import theme
from studio.gui.widgets import Button, Label, column, row
from studio.results.data import Lengths

_AXIS = 16
Align = Qt.AlignmentFlag


class Histogram(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.lengths: Lengths | None = None
        self.cuts = True
        self.setFixedHeight(84)
        self.setMouseTracking(True)

    def _span(self, lengths: Lengths) -> float:
        """The limit is drawn unless it is so far off that the bars would vanish."""
        near = self.cuts and lengths.limit <= 2 * lengths.edges[-1]
        return max(lengths.edges[-1], lengths.limit * 1.02 * near)

    def paintEvent(self, event: QPaintEvent) -> None:
        if not (lengths := self.lengths):
            return
        span = self._span(lengths)
        floor = self.height() - _AXIS
        font = self.font()
        scale = self.width() / span
        font.setPixelSize(11)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setFont(font)
            for low, high, count in zip(lengths.edges, lengths.edges[1:], lengths.counts, strict=False):
                height = max(2, (floor - 4) * count / max(lengths.counts)) if count else 0
                over = self.cuts and min(high, lengths.longest) > lengths.limit
                bar = QRectF(low * scale, floor - height, max((high - low) * scale - 1, 1), height)
                painter.fillRect(bar, theme.colour(1 if over else 0))
            painter.fillRect(QRectF(0, floor, self.width(), 1), theme.colour("border"))
            painter.setPen(theme.colour("muted"))
            axis = QRectF(0, floor + 2, self.width(), _AXIS - 2)
            for align, share in ((Align.AlignLeft, 0), (Align.AlignHCenter, 0.5), (Align.AlignRight, 1)):
                painter.drawText(axis, align, f"{span * share:,.0f}")
            if self.cuts and lengths.limit <= span:
                x = lengths.limit * scale
                left = x > self.width() - 40
                painter.drawText(
                    QRectF(x - 44 if left else x + 4, 0, 40, 14),
                    Align.AlignRight if left else Align.AlignLeft,
                    "limit",
                )
                painter.setPen(QPen(theme.colour("text"), 1, Qt.PenStyle.DashLine))
                painter.drawLine(QPointF(x, 0), QPointF(x, floor))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if lengths := self.lengths:
            bar = int(event.position().x() / self.width() * self._span(lengths) // lengths.edges[1])
            if 0 <= bar < len(lengths.counts):
                text = f"{lengths.edges[bar] + 1:,} to {lengths.edges[bar + 1]:,} tokens: {lengths.counts[bar]:,}"
                QToolTip.showText(event.globalPosition().toPoint(), text, self)


class LengthsCard(QFrame):
    limit_chosen = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self.setProperty("role", "card")
        self.histogram = Histogram()
        self.summary = Label(role="small", elide=True)
        self.limit = QSpinBox(minimum=2, maximum=2**24, singleStep=64)
        self.limit.setKeyboardTracking(False)
        self.limit.setAccessibleName("Length limit")
        self.limit.setFixedWidth(88)
        self.limit.valueChanged.connect(self.limit_chosen)
        self.suggest = Button(
            "",
            self._use_suggested,
            role="quiet",
            tip="Use this limit. It fits all but rare, very long examples.",
        )
        self.summary.setAlignment(Align.AlignRight | Align.AlignVCenter)
        limit = row(Label("Limit", "muted"), self.limit, None, self.suggest)
        column(
            row(Label("Tokens", "strong"), (self.summary, 1)),
            self.histogram,
            limit,
            gap=6,
            margin=12,
            on=self,
        )
        self.hide()

    def show_lengths(self, lengths: Lengths | None, cuts: bool) -> None:
        """`cuts` is false for plain text, where the limit is the size of the windows."""
        self.setVisible(lengths is not None)
        self.histogram.lengths = lengths
        self.histogram.cuts = cuts
        if lengths is None:
            return
        self.histogram.update()
        self.summary.setText(f"median {lengths.median:,} · longest {lengths.longest:,}")
        self.limit.blockSignals(True)
        self.limit.setValue(lengths.limit)
        self.limit.blockSignals(False)
        self.suggest.set(f"Suggested: {lengths.suggested_limit:,}")
        self.suggest.setVisible(lengths.suggested_limit != lengths.limit)

    def _use_suggested(self) -> None:
        if self.histogram.lengths:
            self.limit_chosen.emit(self.histogram.lengths.suggested_limit)
