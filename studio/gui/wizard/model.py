"""Step 3: the model to start from, and for distilling, its teacher."""

import copy
import math
from functools import partial

from PySide6.QtWidgets import QWidget

from studio.config.compress import PRESETS
from studio.config.run import NEW_MODEL, preset_of
from studio.errors import StudioError
from studio.events import Monitor
from studio.files import format_bytes
from studio.gui.widgets import Banner, Choice, Label, SourcePicker, column, row, scrolling, set_tip
from studio.gui.wizard.badges import size_up
from studio.gui.wizard.draft import Draft, suggestions
from studio.gui.wizard.step import WizardStep, grid
from studio.gui.worker import Lane, Task, Worker
from studio.models.families import gguf_obstacle
from studio.models.hub import local_models
from studio.models.lookup import resolve
from studio.planning.sizes import ModelSizes

COLUMNS = 3
MAX_DOWNLOADED = 6


def look_up(name: str, monitor: Monitor) -> str | None:
    """Fetches the model's small files, and says why GGUF is unavailable for it, if it is."""
    if preset_of(name):
        return None
    config = resolve(name, monitor, weights=False).source.config()
    return gguf_obstacle(config) if config else None


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 5e8 else f"{math.ceil(parameters / 1e6)}M"


class _Field(QWidget):
    """A model's name, with what looking it up found right under it."""

    def __init__(self, title: str, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self._task: Task | None = None
        self.error: StudioError | None = None
        self.title = Label(title, "strong")
        self.picker = SourcePicker()
        self.note = Banner()
        self.title.setFixedWidth(60)
        self.picker.field.setAccessibleName(title)
        column(row(self.title, (self.picker, 1)), self.note, gap=8, on=self)

    def show_model(self, name: str | None, *, exported: bool = True) -> None:
        self.picker.set_value(name)
        self.note.clear()
        self.error = None
        if self._task:
            self._task.abandon()
        if name:
            warn = partial(self.note.show_message, tone="warning")
            self._task = self._worker.submit(
                partial(look_up, name),
                on_done=lambda obstacle: warn(obstacle if obstacle and exported else ""),
                on_error=self.show_error,
                lane=Lane.QUICK,
            )

    def show_error(self, error: StudioError) -> None:
        self.error = error
        self.note.show_error(error)


class ModelStep(WizardStep):
    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__(draft, worker)
        self.cards: dict[str, Choice] = {}
        self._sizing: Task | None = None
        self._downloaded: dict[str, int] = {}
        self.model = _Field("Model", worker)
        self.teacher = _Field("Teacher", worker)
        self.model.picker.changed.connect(lambda: self.choose(self.model.picker.value() or ""))
        self.teacher.picker.changed.connect(self._teacher_chosen)
        titles = "Suggested", "A new model, from random weights", "Also on this computer"
        self._groups = [(Label(title, "muted"), grid([], COLUMNS)) for title in titles]
        lists = column(*(column(*group, gap=8) for group in self._groups), None, gap=16)
        column(self.banner, self.teacher, self.model, (scrolling(lists), 1), on=self)

    def enter(self) -> None:
        distilling = self.draft.goal == "distill"
        self.teacher.setVisible(distilling)
        self.teacher.show_model(self.draft["objective.teacher"], exported=False)
        self.model.title.setText("Student" if distilling else "Model")
        self.model.show_model(self.draft["model"])
        self._fill(self._downloaded)
        self.worker.submit(lambda _: dict(local_models()), on_done=self._found, lane=Lane.QUICK)

    def choose(self, name: str) -> None:
        self.draft.set_model(name)
        self.model.show_model(name)
        self._mark()

    def check(self) -> None:
        wanted = {"model": self.model} | (
            {"objective.teacher": self.teacher} if self.draft.goal == "distill" else {}
        )
        for key, field in wanted.items():
            if not self.draft[key]:
                raise StudioError("No model is chosen yet.", "Pick one, or type its name.", field=key)
            if field.error and field.picker.value() == self.draft[key]:
                raise StudioError(field.error.cause, field.error.remedy, field=key)

    def show_error(self, error: StudioError) -> None:
        (self.model if error.field == "model" else self.teacher).note.show_error(error)

    def _teacher_chosen(self) -> None:
        self.draft.set_teacher(self.teacher.picker.value())
        self.teacher.show_model(self.draft["objective.teacher"], exported=False)
        self._size_up()

    def _found(self, downloaded: dict[str, int]) -> None:
        if downloaded != self._downloaded:
            self._fill(downloaded)

    def _fill(self, downloaded: dict[str, int]) -> None:
        self._downloaded = downloaded
        suggested = {
            model.name: f"{_count(ModelSizes.of(model.shape).parameters)} parameters{', downloaded' * (model.name in downloaded)}. {model.note}"
            for model in suggestions(self.draft.goal)
        }
        new = {
            NEW_MODEL
            + size: f"{_count(preset.parameters())} parameters, and more with the teacher's vocabulary."
            if self.draft.goal == "distill"
            else f"{_count(preset.parameters())} parameters. Its tokenizer is made from your text."
            for size, preset in PRESETS.items()
            if self.draft.goal in ("text", "distill")
        }
        others = [(name, size) for name, size in downloaded.items() if name not in suggested]
        local = {name: f"{format_bytes(size)} on disk." for name, size in others[:MAX_DOWNLOADED]}
        self.cards = {}
        for (title, layout), notes in zip(self._groups, (suggested, new, local), strict=True):
            for name, note in notes.items():
                short = name.removeprefix(NEW_MODEL).capitalize() if name in new else name.rpartition("/")[2]
                self.cards[name] = card = Choice(short, note)
                set_tip(card, name)
                card.clicked.connect(partial(self.choose, name))
            grid([self.cards[name] for name in notes], COLUMNS, layout)
            title.setVisible(bool(notes))
        self._mark()
        self._size_up()

    def _size_up(self) -> None:
        if self._sizing:
            self._sizing.abandon()
        job = partial(size_up, copy.copy(self.draft), list(self.cards))
        self._sizing = self.worker.submit(job, on_done=self._sized, lane=Lane.SLOW)

    def _sized(self, badges: dict[str, tuple[str, str]]) -> None:
        for name, badge in badges.items():
            self.cards[name].badge.set(*badge)

    def _mark(self) -> None:
        chosen = self.draft["model"]
        if self.draft.is_new_model:  # A preset's name may be typed in any case.
            chosen = chosen.lower().replace(" ", "")
        for name, card in self.cards.items():
            card.set_chosen(name == chosen)
