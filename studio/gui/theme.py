"""Colours, icons and the style sheet, in light and dark. Colours are named in resources/themes."""

import functools
import importlib.util
import json
from pathlib import Path
from string import Template
from typing import Any

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPaintDevice, QPainter, QPalette, QPixmap
from PySide6.QtWidgets import QApplication

from studio import paths

GAP = 12  # between neighbours
PAD = 16  # inside a card
MARGIN = 28  # around a page

_PALETTE = {
    "Window": "window",
    "WindowText": "text",
    "Base": "surface",
    "AlternateBase": "window",
    "Text": "text",
    "Button": "surface",
    "ButtonText": "text",
    "Highlight": "accent",
    "HighlightedText": "on_accent",
    "PlaceholderText": "faint",
    "Link": "accent",
    "ToolTipBase": "surface",
    "ToolTipText": "text",
}


class _State(QObject):
    changed = Signal()
    choice = "system"
    name = ""

    def follow_system(self) -> None:
        apply(self.choice)


_state = _State()
changed = _state.changed  # Connect a widget's own method, so that the link ends with the widget.


@functools.cache
def _colours(name: str) -> dict[str, Any]:
    return json.loads(paths.resource("themes", f"{name or 'light'}.json").read_bytes())


def colour(name: str | int) -> QColor:
    """A named colour of the current theme, or the colour of the series with this number."""
    colours = _colours(_state.name)
    return QColor(
        colours[name] if isinstance(name, str) else colours["series"][name % len(colours["series"])]
    )


@functools.cache
def _icon_font() -> tuple[str, dict[str, str]]:
    """QtAwesome's Phosphor font. Importing that package loads all of Qt and 12 fonts: half of the start-up."""
    package = importlib.util.find_spec("qtawesome")
    assert package and package.origin
    fonts = Path(package.origin).with_name("fonts")
    number = QFontDatabase.addApplicationFont(str(next(fonts.glob("phosphor*.ttf"))))
    codes = json.loads(next(fonts.glob("phosphor*.json")).read_bytes())
    return QFontDatabase.applicationFontFamilies(number)[0], codes


def glyph(name: str) -> str:
    """A Phosphor icon, such as "play" or "folder-open", as a character of its font."""
    return chr(int(_icon_font()[1][name], 16))


def draw_glyph(device: QPaintDevice, character: str, tint: str) -> None:
    font = QFont(_icon_font()[0])
    font.setPixelSize(device.height())
    font.setHintingPreference(QFont.HintingPreference.PreferNoHinting)
    font.setStyleStrategy(QFont.StyleStrategy.NoSubpixelAntialias)
    with QPainter(device) as painter:
        painter.setFont(font)
        painter.setPen(colour(tint))
        painter.drawText(0, 0, device.width(), device.height(), Qt.AlignmentFlag.AlignCenter, character)


def icon(name: str, tint: str = "text") -> QIcon:
    return _icon(name, tint, _state.name)


@functools.cache
def _icon(name: str, tint: str, theme: str) -> QIcon:
    result = QIcon()
    for mode, ink in ((QIcon.Mode.Normal, tint), (QIcon.Mode.Disabled, "faint")):
        for size in (16, 32, 48):
            pixmap = QPixmap(size, size)
            pixmap.fill(Qt.GlobalColor.transparent)
            draw_glyph(pixmap, glyph(name), ink)
            result.addPixmap(pixmap, mode)
    return result


def apply(choice: str = "system") -> None:
    """Styles the whole application: "light", "dark" or "system"."""
    app = QApplication.instance()
    assert isinstance(app, QApplication)
    if not _state.name:
        app.setStyle("Fusion")
        font = app.font()
        if "Inter" in QFontDatabase.families():
            font.setFamily("Inter")
        font.setPixelSize(13)
        app.setFont(font)
        app.styleHints().colorSchemeChanged.connect(_state.follow_system)
    _state.choice = choice
    if choice == "system":
        choice = "dark" if app.styleHints().colorScheme() == Qt.ColorScheme.Dark else "light"
    if choice == _state.name:
        return
    _state.name = choice
    palette = QPalette(colour("window"))
    for role, name in _PALETTE.items():
        palette.setColor(QPalette.ColorRole[role], colour(name))
    app.setPalette(palette)
    folder = paths.resource("themes")
    sheet = Template((folder / "style.qss").read_text(encoding="utf-8"))
    mono = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont).family()
    app.setStyleSheet(sheet.substitute(_colours(choice), folder=folder.as_posix(), name=choice, mono=mono))
    changed.emit()
