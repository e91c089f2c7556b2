"""Tab goes through a screen as it is laid out. Qt's own order is that of creation, and screens are built late."""

from collections.abc import Iterator
from itertools import pairwise

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLayout, QWidget


def order_tabs(window: QWidget) -> None:
    for first, second in pairwise(list(_stops(window))):
        QWidget.setTabOrder(first, second)


def _stops(widget: QWidget) -> Iterator[QWidget]:
    if widget.focusPolicy() & Qt.FocusPolicy.TabFocus and not widget.focusProxy():
        yield widget
    if layout := widget.layout():
        children = list(_members(layout))
    else:
        found = widget.findChildren(QWidget, options=Qt.FindChildOption.FindDirectChildrenOnly)
        children = sorted(found, key=lambda child: (child.y(), child.x()))
    for child in children:
        if child.isVisible() and not child.isWindow():
            yield from _stops(child)


def _members(layout: QLayout) -> Iterator[QWidget]:
    for item in filter(None, map(layout.itemAt, range(layout.count()))):
        if widget := item.widget():
            yield widget
        elif inner := item.layout():
            yield from _members(inner)
