"""The parts that every view is made of. `plot` is imported apart, since pyqtgraph is slow to load."""

from studio.gui.widgets.basics import (
    Badge,
    Button,
    Combo,
    Icon,
    Label,
    column,
    one_line,
    restyle,
    row,
    rule,
    set_tip,
)
from studio.gui.widgets.dialogs import ask, choose_file, choose_folder, choose_save, reveal
from studio.gui.widgets.form import Form
from studio.gui.widgets.panels import (
    Banner,
    Card,
    Choice,
    EmptyState,
    Page,
    ProgressPanel,
    Stat,
    Table,
    scrolling,
)
from studio.gui.widgets.pickers import PathPicker, SourcePicker

__all__ = [
    "Badge",
    "Banner",
    "Button",
    "Card",
    "Choice",
    "Combo",
    "EmptyState",
    "Form",
    "Icon",
    "Label",
    "Page",
    "PathPicker",
    "ProgressPanel",
    "SourcePicker",
    "Stat",
    "Table",
    "ask",
    "choose_file",
    "choose_folder",
    "choose_save",
    "column",
    "one_line",
    "restyle",
    "reveal",
    "row",
    "rule",
    "scrolling",
    "set_tip",
]
