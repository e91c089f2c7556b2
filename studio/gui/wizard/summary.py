"""The run in words, on Review: what will happen, and why the settings left at "auto" are as they are."""

from collections.abc import Sequence

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QGridLayout

from studio.config import RunConfig, TrainingConfig
from studio.config.address import title_of
from studio.config.settings import Settings
from studio.data.rows import counted
from studio.gui import theme
from studio.gui.verdict.answers import empty
from studio.gui.widgets import Button, Card, Label, row
from studio.gui.widgets.basics import short_path
from studio.gui.widgets.form import choice_label
from studio.gui.wizard.draft import TASKS, is_written
from studio.gui.wizard.goal import GOALS
from studio.planning.defaults import applied
from studio.results.plan import Choice, Plan
from studio.runs.catalog import run_name

_LINES = ("Goal", "Task", "Model", "Data", "Machine", "Trains", "Schedule", "Afterwards", "Saved in")
_TOP = Qt.AlignmentFlag.AlignTop


def summary(config: RunConfig, goal: str, plan: Plan | None = None) -> dict[str, str]:
    """Until there is a `plan`, it names no value that is still to be chosen. A line that does not apply is empty."""
    if plan:
        config = applied(config, plan.choices)
    teacher = f", taught by {_name(config.teacher)}" if config.teacher else ""
    trusted = ". Its own code may run." if config.trust_remote_code else ""
    retrieval = ", with and without retrieval" * bool(config.evaluation.documents)
    lines = (
        f"{GOALS[goal][0]} ({choice_label(config.objective.kind)})",
        _task(config, goal, plan),
        _name(config.model) + teacher + trusted,
        _data(config, plan),
        f"{config.machine}, which is sent the data" if config.machine else "",
        _trains(config),
        _schedule(config.training),
        f"A verdict: the tuned model against its base{retrieval}"
        if config.evaluation.verdict
        else "No verdict",
        short_path(config.output_dir or Settings.load().runs_path),
    )
    return dict(zip(_LINES, lines, strict=True))


def _name(source: str) -> str:
    return run_name(source) or short_path(source)


def _task(config: RunConfig, goal: str, plan: Plan | None) -> str:
    if config.evaluation.documents and (plan.task if plan else config.data.task) == "text":
        return "Questions about documents"
    if not plan:
        has_answers = goal not in ("preference", "text")
        return TASKS.get(config.data.task, "To be told from the data") if has_answers else ""
    if plan.labels:
        return f"One of {counted(plan.labels, 'label')}"
    return TASKS[plan.task] if plan.task else ""


def _data(config: RunConfig, plan: Plan | None) -> str:
    data = config.data
    files = ", ".join(title_of(name) + " (model-written)" * is_written(name) for name in data.paths)
    files += " as you edited it" * bool(data.edits)
    if data.validation_path:
        return f"{files}, with {title_of(data.validation_path)} for validation"
    if not (plan.held_out if plan else data.validation_split):
        return f"{files}, with nothing held out"
    if plan:
        return f"{files}, with {plan.held_out:,} of {plan.examples + plan.held_out:,} examples held out"
    return files


def _trains(config: RunConfig) -> str:
    tuning = config.tuning
    parts = [
        "Every weight"
        if tuning.kind == "full"
        else f"A {choice_label(tuning.kind)} adapter of rank {tuning.rank}"
    ]
    if tuning.base_bits != 16:
        parts.append(f"on a {tuning.base_bits}-bit base")
    if config.quantization.kind != "none":
        parts.append("aware of quantization")
    if config.pruning.kind != "none":
        parts.append(f"pruning to {config.pruning.target:.0%}")
    return ", ".join(parts)


def _schedule(training: TrainingConfig) -> str:
    parts = []
    if training.max_steps:
        parts.append(counted(training.max_steps, "step"))
    elif not training.is_auto("epochs"):
        parts.append(f"{training.epochs:,.10g} epoch{'s' * (training.epochs != 1)}")
    if not training.is_auto("batch_size"):
        parts.append(f"batches of {training.batch_size}")
    if not training.is_auto("learning_rate"):
        parts.append(f"learning rate {training.learning_rate:g}")
    parts = parts or ["to be chosen for the data and the model"]
    if training.replay:
        parts.append(f"with replay of {counted(training.replay, 'answer')} a step")
    text = ", ".join(parts)
    return text[0].upper() + text[1:]


def _table() -> QGridLayout:
    table = QGridLayout()
    table.setHorizontalSpacing(theme.PAD)
    table.setVerticalSpacing(6)
    return table


class SummaryCard(Card):
    def __init__(self) -> None:
        table = _table()
        super().__init__(table, title="What will happen")
        self.lines = {name: Label(wrap=name != "Saved in", elide=name == "Saved in") for name in _LINES}
        self._names = {name: Label(name, "muted") for name in _LINES}
        self.change_task = Button("Change", role="quiet", icon="pencil-simple", tip="Correct the task")
        self.change_task.setStyleSheet("padding: 0 4px; min-height: 16px")  # no taller than a line
        for place, name in enumerate(_LINES):
            if name == "Task":
                table.addWidget(self._names[name], place, 0)
                table.addLayout(row((self.lines[name], 1), self.change_task), place, 1)
            else:
                table.addWidget(self._names[name], place, 0, _TOP)
                table.addWidget(self.lines[name], place, 1)
        table.setColumnStretch(1, 1)

    def show_run(self, config: RunConfig, goal: str, plan: Plan | None) -> None:
        for name, text in summary(config, goal, plan).items():
            self.lines[name].setText(text)
            self.lines[name].setVisible(bool(text))
            self._names[name].setVisible(bool(text))
        self.change_task.setVisible(bool(self.lines["Task"].text()))


class ReasonsCard(Card):
    def __init__(self) -> None:
        self._table = _table()
        super().__init__(self._table, title="Chosen for you")
        self._table.setColumnStretch(2, 1)
        self.hide()

    def show_choices(self, choices: Sequence[Choice]) -> None:
        empty(self._table)
        told = [choice for choice in choices if choice.reason and choice.key != "data.task"]
        for place, choice in enumerate(told):
            self._table.addWidget(Label(choice.title, "muted"), place, 0, _TOP)
            self._table.addWidget(Label(choice.shown, "strong"), place, 1, _TOP)
            self._table.addWidget(Label(choice.reason, wrap=True), place, 2)
        self.setVisible(bool(told))
