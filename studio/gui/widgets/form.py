"""A form made from a settings model: its titles, help, defaults and bounds have no second home."""

import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QCheckBox, QLineEdit, QPlainTextEdit, QWidget

from studio.config.base import Section, default_of
from studio.errors import StudioError
from studio.gui.widgets.basics import Button, Combo, Label, column, restyle, row
from studio.gui.widgets.pickers import PathPicker
from studio.gui.widgets.wording import for_window

S = TypeVar("S", bound=Section)
EDITOR_WIDTH = 150
_NAMES = {
    name.lower(): name
    for name in ("SFT", "DPO", "ORPO", "LoRA", "DoRA", "SLERP", "TIES", "DARE", "SparseGPT", "GGUF")
} | {"adamw": "AdamW", "adamw_8bit": "8-bit AdamW"}
_NAMES |= {name: name for name in ("fp32", "fp16", "bf16", "fp8")}


def choice_label(value: object) -> str:
    if isinstance(value, bool):
        return "On" if value else "Off"
    text = "None" if value is None else str(value)
    return _NAMES.get(text) or (text.replace("_", " ").capitalize() if text.islower() else text)


def _members(annotation: Any) -> Iterator[Any]:
    """The alternatives of a type, without their bounds."""
    if get_origin(annotation) is Annotated:
        yield from _members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    else:
        yield annotation


class _Switch(QCheckBox):
    def __init__(self) -> None:
        super().__init__()
        self.changed = self.clicked

    def value(self) -> bool:
        return self.isChecked()

    def set_value(self, value: bool) -> None:
        self.setChecked(bool(value))


class _Text(QLineEdit):
    """Numbers are typed too, since a spin box shows 2e-4 as 0.00. The model parses them."""

    def __init__(self, members: list[Any], default: Any) -> None:
        super().__init__()
        self.changed = self.textEdited
        self._words = [
            word for member in members if get_origin(member) is Literal for word in get_args(member)
        ]
        self._is_list = any(get_origin(member) in (list, tuple) for member in members)
        self._default = default
        self.setPlaceholderText(self._format(default) or "Not set")

    def value(self) -> Any:
        text = self.text().strip()
        if not text:
            return self._default
        if text.lower() in self._words:
            return text.lower()
        return [part.strip() for part in text.split(",") if part.strip()] if self._is_list else text

    def set_value(self, value: Any) -> None:
        self.setText(self._format(value))
        self.setCursorPosition(0)

    @staticmethod
    def _format(value: Any) -> str:
        if isinstance(value, list | tuple):
            return ", ".join(map(str, value))
        return "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")


class Lines(QPlainTextEdit):
    """An editor for a list of sentences, one to a line."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__(placeholderText="One to a line", tabChangesFocus=True)
        self.setFixedHeight(84)
        self.textChanged.connect(self._typed)

    def value(self) -> list[str]:
        # A value that came with line breaks inside survives until it is edited.
        return self._value

    def set_value(self, value: Sequence[str] | None) -> None:
        self.blockSignals(True)
        self.setPlainText("\n".join(value or ()))
        self.blockSignals(False)
        self._value = list(value or ())

    def _typed(self) -> None:
        self._value = [line.strip() for line in self.toPlainText().splitlines() if line.strip()]
        self.changed.emit()


def _editor(name: str, info: FieldInfo, labels: Mapping[Any, str]) -> QWidget:
    members = list(_members(info.annotation))
    if members == [bool]:
        return _Switch()
    if name.endswith(("_dir", "_path")):
        return PathPicker(folder=name.endswith("_dir"))
    fixed = {bool: (True, False), types.NoneType: (None,)}
    if all(member in fixed or get_origin(member) is Literal for member in members):
        values = [value for member in members for value in fixed.get(member) or get_args(member)]
        editor: QWidget = Combo({value: labels.get(value) or choice_label(value) for value in values})
    else:
        editor = _Text(members, default_of(info))
    return editor


class _Row(QWidget):
    def __init__(self, info: FieldInfo, editor: Any) -> None:
        super().__init__()
        hints: Any = info.json_schema_extra or {}
        self.advanced: bool = hints.get("advanced", False)
        self.only: list[str] = hints.get("only", [])
        self.offered = True
        self.title = info.title or ""
        self.editor = editor
        self.error = Label(role="error", wrap=True)
        self.error.hide()
        editor.setAccessibleName(self.title)
        editor.setAccessibleDescription(info.description or "")
        words = column(Label(self.title, "strong"), Label(info.description or "", "small", wrap=True), gap=1)
        if isinstance(editor, _Switch | _Text | Combo):
            if not isinstance(editor, _Switch):
                editor.setFixedWidth(EDITOR_WIDTH)
            line = row((words, 1), editor, gap=16)
            line.setAlignment(editor, Qt.AlignmentFlag.AlignVCenter)
            column(line, self.error, gap=4, on=self)
        else:  # Paths need the whole width.
            column(words, editor, self.error, gap=6, on=self)

    def set_error(self, text: str) -> None:
        self.error.setText(for_window(text))
        self.error.setVisible(bool(text))
        restyle(self.editor, invalid=bool(text))


class Form(QWidget, Generic[S]):
    """A row for each setting of `model`, or for those in `names`.

    `editors` replaces the editor of a setting by a widget with `value()`, `set_value()` and `changed`;
    `labels` names the values of choices; `prefix` is the model's place in a larger one, as in "tuning.".
    Rows marked `only` follow the setting `selector`. With `fold`, advanced rows wait behind a button.
    """

    changed = Signal()

    def __init__(
        self,
        model: type[S],
        names: Sequence[str] | None = None,
        *,
        exclude: Sequence[str] = (),
        editors: Mapping[str, QWidget] | None = None,
        labels: Mapping[Any, str] | None = None,
        prefix: str = "",
        selector: str = "kind",
        fold: bool = True,
    ) -> None:
        super().__init__()
        self.model = model
        self.prefix = prefix
        self._selector = selector
        self._kind: object = None
        self._advanced = False
        self.rows: dict[str, _Row] = {}
        for name in model.model_fields if names is None else names:
            info = model.model_fields[name]
            nested = isinstance(info.annotation, type) and issubclass(info.annotation, BaseModel)
            if name not in exclude and not nested:
                editor = (editors or {}).get(name) or _editor(name, info, labels or {})
                self.rows[name] = _Row(info, editor)
                self.rows[name].editor.changed.connect(self._edited)
        self._fold = fold
        self.more = Button("Advanced", lambda: self.show_advanced(not self._advanced), role="quiet")
        basic, advanced = (
            [r for r in self.rows.values() if r.advanced == wanted] for wanted in (False, True)
        )
        column(*basic, row(self.more, None), *advanced, on=self)
        self.set_values({name: default_of(info) for name, info in model.model_fields.items()})

    def editor(self, name: str) -> Any:
        return self.rows[name].editor

    def values(self) -> dict[str, Any]:
        """What the rows hold, not yet validated. Those that do not apply are left out."""
        return {name: line.editor.value() for name, line in self.rows.items() if self._applies(line)}

    def set_values(self, values: Mapping[str, Any] | Section) -> None:
        values = values.as_given() if isinstance(values, Section) else values
        for name, line in self.rows.items():
            if name in values:
                line.editor.set_value(values[name])
        self._kind = values.get(self._selector, self._kind)
        self.clear_errors()
        self._arrange()

    def parse(self, **others: Any) -> S | None:
        """The settings, with `others` for those that have no row; or None, with the error shown."""
        self.clear_errors()
        try:
            return self.model.parse(self.values() | others)
        except StudioError as error:
            if not self.show_error(error, prefixed=False):
                shown = [line for line in self.rows.values() if not line.isHidden()]
                (shown or list(self.rows.values()))[-1].set_error(str(error))
            return None

    def show_error(self, error: StudioError, *, prefixed: bool = True) -> bool:
        """Shows the error beside its field, and says whether that field is in this form."""
        field = error.field or ""
        prefix = self.prefix if prefixed else ""
        if field and f"{field}." == prefix:  # A rule between a section's settings.
            field = prefix + self._selector
        line = self.rows.get(field.removeprefix(prefix)) if field.startswith(prefix) else None
        if line:
            text = str(error).removeprefix(f"{error.field}: ")
            line.set_error(text.replace(f"{field} cannot", f"{line.title} cannot", 1))
            if line.advanced:
                self.show_advanced(True)
        return line is not None

    def clear_errors(self) -> None:
        for line in self.rows.values():
            line.set_error("")

    def offer(self, name: str, offered: bool) -> None:
        """A row that is not offered is hidden, and its setting keeps its default."""
        self.rows[name].offered = offered
        self._arrange()

    def show_advanced(self, shown: bool) -> None:
        self._advanced = shown
        self._arrange()

    def _applies(self, line: _Row) -> bool:
        kind = self.editor(self._selector).value() if self._selector in self.rows else self._kind
        return line.offered and (not line.only or kind is None or kind in line.only)

    def _arrange(self) -> None:
        for line in self.rows.values():
            line.setVisible(self._applies(line) and (self._advanced or not line.advanced))
        self.more.setVisible(self._fold and any(r.advanced and self._applies(r) for r in self.rows.values()))
        self.more.set("Advanced", "caret-down" if self._advanced else "caret-right")

    def _edited(self) -> None:
        self.clear_errors()
        self._arrange()
        self.changed.emit()
