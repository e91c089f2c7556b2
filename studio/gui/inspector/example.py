"""One example as the model sees it: trained tokens coloured, special ones in bold, the cut marked."""

from collections.abc import Sequence

from PySide6.QtGui import QFont, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from studio.data.provenance import Provenance
from studio.gui import theme
from studio.gui.source import SourceView
from studio.gui.widgets import Badge, Label, column, row, scrolling
from studio.results.data import Piece, Rendering

CUT_MARK = " ✂ cut off here "
_SHOWN_CHARS = 30_000  # Laying out more would hold up the window.


def _style(colour: str, background: str | None = None, bold: bool = False) -> QTextCharFormat:
    style = QTextCharFormat()
    style.setForeground(theme.colour(colour))
    if background:
        fill = theme.colour(background)
        fill.setAlpha(50)
        style.setBackground(fill)
    if bold:
        style.setFontWeight(QFont.Weight.Bold)
    return style


class _Pane(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._answer_at: int | None = None
        self.title = Label(role="small", elide=True)
        self.text = QPlainTextEdit(readOnly=True, tabChangesFocus=True, undoRedoEnabled=False)
        self.text.setProperty("role", "mono")
        self.text.setAccessibleName("The example")
        column(self.title, (self.text, 1), gap=4, on=self)

    def fill(self, renderings: Sequence[Rendering]) -> None:
        self.setVisible(bool(renderings))
        self.text.clear()
        if not renderings:
            return
        cursor = QTextCursor(self.text.document())
        cursor.beginEditBlock()
        self._answer_at = None
        several = len(renderings) > 1
        self.title.setText(
            "The template rewrites earlier turns, so each answer has its own sequence"
            if several
            else _heading(renderings[0])
        )
        for number, rendering in enumerate(renderings):
            if several and cursor.position() < _SHOWN_CHARS:
                cursor.insertText(
                    "\n\n" * bool(number) + _heading(rendering) + "\n", _style("accent", bold=True)
                )
            if not self._write(cursor, rendering):
                cursor.insertText("\n… the rest is too long to show", _style("faint"))
                break
        cursor.endEditBlock()
        # A long prompt would hide the answer, which is what the user came to see.
        cursor.setPosition(self._answer_at or 0)
        self.text.setTextCursor(cursor)
        self.text.centerCursor()

    def _write(self, cursor: QTextCursor, rendering: Rendering) -> bool:
        """False when not all of it was shown."""
        was_cut = False
        for piece in rendering.pieces:
            if piece.cut and not was_cut:
                cursor.insertText(CUT_MARK, _style("error", "error", bold=True))
            was_cut = piece.cut
            if self._answer_at is None and (piece.trained or piece.cut):
                self._answer_at = cursor.position()
            colour = "faint" if piece.cut else "text" if piece.trained or not rendering.trained else "muted"
            room = max(_SHOWN_CHARS - cursor.position(), 0)
            cursor.insertText(
                piece.text[:room], _style(colour, "accent" if piece.trained else None, piece.special)
            )
            if len(piece.text) > room:
                return False
        return not rendering.hidden


def _heading(rendering: Rendering) -> str:
    counts = f"{rendering.tokens:,} tokens, {rendering.trained:,} trained" if rendering.tokens else ""
    return " · ".join(filter(None, [rendering.title, counts]))


class ExampleView(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.title = Label(role="strong")
        self.remark = Label(role="small", wrap=True)
        self.state = Badge()
        self._key = Badge()
        self.panes = (_Pane(), _Pane())
        self._sides: list[Sequence[Rendering]] = []
        self.heading = row(self.title, self.state, (self.remark, 1), self._key)
        self.source = SourceView()
        self._beside = scrolling(column(self.source, None))
        self._beside.hide()
        sides = row(*((side, 1) for side in (*self.panes, self._beside)), gap=12)
        column(self.heading, (sides, 1), gap=2, on=self)
        theme.changed.connect(self._draw)
        self._draw()

    def set_heading(self, title: str, remark: str = "", kept: bool = True, edit: str = "") -> None:
        """`edit` is what the user has done to the row, such as "changed"."""
        self.title.setText(title)
        self.remark.setText(remark)
        if kept:
            self.state.set(edit.capitalize(), "success")
        else:
            self.state.set("Left out", "neutral" if edit == "left out" else "error")

    def show_source(self, provenance: Provenance, answer: str) -> None:
        self._beside.setVisible(bool(provenance.source_text))
        self.source.show_passage(provenance.source, provenance.source_text, answer)
        self.source.scroll_in(self._beside)

    def show_tokens(self, renderings: list[Rendering], side_by_side: bool) -> None:
        self._sides = [[one] for one in renderings] if side_by_side else [renderings]
        self._key.set("Coloured text is learned" if any(one.trained for one in renderings) else "", "info")
        self._draw()

    def show_turns(self, sides: dict[str, list[tuple[str, str]]]) -> None:
        """Plain messages, for when there are no tokens to show."""
        renderings = []
        for title, turns in sides.items():
            pieces = []
            for role, text in turns:
                pieces += [
                    Piece(f"{role}\n" if role else "", False, True, False),
                    Piece(f"{text}\n\n", False, False, False),
                ]
            renderings.append(Rendering(title, tuple(pieces), 0, 0))
        self.show_tokens(renderings, side_by_side=True)

    def _draw(self) -> None:
        for pane, renderings in zip(self.panes, [*self._sides, [], []], strict=False):
            pane.fill(renderings)
