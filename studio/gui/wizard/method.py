"""Step 5: how to train. Every setting that no other step holds is here."""

from functools import partial
from typing import Any

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QCheckBox

from studio.config import RunConfig
from studio.errors import StudioError
from studio.gui import theme
from studio.gui.widgets import Card, Combo, Form, PathPicker, column, row, scrolling
from studio.gui.widgets.form import Lines, choice_label
from studio.gui.wizard.draft import OBJECTIVES, Draft
from studio.gui.wizard.step import Step
from studio.gui.worker import Worker

# section -> (title, side, whether the whole card is advanced)
_CARDS = {
    "tuning": ("What is trained", 0, False),
    "objective": ("Objective", 0, False),
    "training": ("Training", 1, False),
    "data": ("Examples", 1, False),
    "evaluation": ("Checking the result", 0, True),
    "quantization": ("Quantization", 0, True),
    "pruning": ("Pruning", 0, True),
    "": ("Files and trust", 0, True),
}
_ELSEWHERE = ("model", "device", "path", "teacher", "columns", "leave_out", "roles", "header", "encoding")


class MethodStep(Step):
    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__(draft, worker)
        self.advanced = QCheckBox("Show advanced settings")
        self.advanced.toggled.connect(self._arrange)
        self.forms: dict[str, Form[Any]] = {}
        self._cards: dict[str, Card] = {}
        sides = column(), column()
        for section, (title, side, _) in _CARDS.items():
            self.forms[section] = form = _form(section)
            form.changed.connect(partial(self._edited, form))
            self._cards[section] = Card(form, title=title)
            sides[side].addWidget(self._cards[section])
        for box in sides:
            box.addStretch(1)
        self._area = scrolling(row((sides[0], 1), (sides[1], 1), gap=theme.GAP))
        column(self.banner, self.advanced, (self._area, 1), on=self)

    def enter(self) -> None:
        kinds = OBJECTIVES[self.draft.goal]
        objective = self.forms["objective"]
        objective.editor("kind").set_choices({kind: choice_label(kind) for kind in kinds})
        for form in self.forms.values():
            form.set_values({name: self.draft[form.prefix + name] for name in form.rows})
        self._arrange()

    def check(self) -> None:
        self.draft.config()

    def show_error(self, error: StudioError) -> None:
        for section, form in self.forms.items():
            if form.show_error(error):
                line = next(line for line in form.rows.values() if line.error.text())
                if line.advanced or _CARDS[section][2]:
                    self.advanced.setChecked(True)
                line.editor.setFocus()
                QTimer.singleShot(0, self, partial(self._area.ensureWidgetVisible, line))  # once laid out
                return
        super().show_error(error)

    def _arrange(self) -> None:
        advanced = self.advanced.isChecked()
        for section, card in self._cards.items():
            self.forms[section].show_advanced(advanced)
            card.setVisible(advanced or not _CARDS[section][2])
        self._cards["objective"].setVisible(self.draft["objective.kind"] != "sft")

    def _edited(self, form: Form[Any]) -> None:
        values = {form.prefix + name: value for name, value in form.values().items()}
        self.draft.update(values, without=[form.prefix + name for name in form.rows])
        self.banner.clear()


def _form(section: str) -> Form[Any]:
    model: Any = RunConfig.model_fields[section].annotation if section else RunConfig
    makers: dict[str, Any] = {"prompts": Lines, "tokenizer": PathPicker}
    if section == "objective":
        makers["kind"] = Combo
    editors = {name: make() for name, make in makers.items() if name in model.model_fields}
    return Form(model, exclude=_ELSEWHERE, editors=editors, prefix=section and f"{section}.", fold=False)
