"""The Model step's cards: suggestions for this computer, or what a search of the Hub finds."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import QTimer, Signal
from PySide6.QtWidgets import QLineEdit, QWidget

from studio import paths
from studio.config import FindConfig
from studio.config.run import NEW_MODEL
from studio.errors import StudioError
from studio.files import format_bytes
from studio.gui.widgets import Badge, Banner, Button, Choice, Label, column, row, scrolling, set_tip
from studio.gui.wizard.draft import Draft
from studio.gui.wizard.step import grid
from studio.gui.worker import Task, Worker
from studio.jobs.finding import new_models
from studio.jobs.job import Job
from studio.models import catalog
from studio.results.models import FoundModel, FoundModels, format_parameters

COLUMNS = 3
TYPING_MS = 400  # The Hub is asked once the keys have rested this long.
_TONES = {"fits": "success", "fits_in_4_bits": "warning", "too_large": "error", "other_tokens": "neutral"}
_OLLAMA = {True: ("Runs in Ollama", "neutral"), False: ("Not for Ollama", "warning"), None: ("", "neutral")}
_GROUPS = {"new": "A new model, from random weights", "downloaded": "Also on this computer"}


class ModelCard(Choice):
    def __init__(self, model: FoundModel) -> None:
        owner, _, name = Path(model.name).as_posix().rpartition("/")
        super().__init__(name.removeprefix(NEW_MODEL).capitalize() if model.origin == "new" else name)
        self._owner = owner if model.origin in ("hub", "downloaded") else ""
        self.model = model
        self.facts = Label(role="small", elide=True)
        self.ollama = Badge()
        self.gated = Badge()
        self.recommended = Badge()
        self.body.insertWidget(1, self.facts)
        self.body.addStretch(1)
        self.body.addSpacing(3)
        self.body.addLayout(row(self.ollama, self.gated, self.recommended, None, gap=6))
        set_tip(self.gated, "Its owner asks you to accept a licence on the Hub. Then sign in under Settings.")
        self.show_model(model)

    def show_model(self, model: FoundModel, *, recommended: bool = False) -> None:
        self.model = model
        size = format_bytes(model.weight_bytes) if model.weight_bytes else ""
        facts = [
            f"{format_parameters(model.parameters)} parameters" if model.parameters else "",
            size and f"{size} {'on disk' if model.downloaded else 'download'}",
        ]
        self.facts.setText(" · ".join(filter(None, facts)))
        self.text.setText(
            " ".join(filter(None, [self._owner and f"By {self._owner}.", model.obstacle or model.note]))
        )
        for label in (self.facts, self.text):
            label.setVisible(bool(label.text()))
        self.badge.set(
            model.verdict, "warning" if model.is_very_slow else _TONES.get(model.fit or "", "error")
        )
        self.ollama.set(*_OLLAMA[model.reaches_ollama])
        self.gated.set("Gated" if model.gated else "", "warning")
        self.recommended.set("Recommended" if recommended else "", "info")
        set_tip(self, model.name)
        set_tip(self.ollama, model.gguf_obstacle or "The result can be exported as GGUF.")
        needs = f"Training needs about {format_bytes(model.memory_bytes)}." if model.memory_bytes else ""
        slow = " A million tokens would take over five hours." if model.is_very_slow else ""
        set_tip(self.badge, needs + slow)
        said = (self.facts, self.badge, self.ollama, self.gated, self.recommended, self.text)
        self.setAccessibleDescription(", ".join(label.text() for label in said if label.text()))


class Finder(QWidget):
    """The suggestions show at once, and gain their badges when those have been worked out."""

    chosen = Signal(str)

    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__()
        self._draft = draft
        self._worker = worker
        self._task: Task | None = None
        self._recommended = ""
        self.cards: dict[str, ModelCard] = {}
        self.status = Label(role="muted", elide=True)
        self.take = Button("", lambda: self.chosen.emit(self._recommended), role="offer", icon="magic-wand")
        self.search = QLineEdit(placeholderText="Search the Hub", clearButtonEnabled=True)
        self.search.setAccessibleName("Search the Hub")
        self.search.setFixedWidth(260)
        self.notice = Banner()
        self._typing = QTimer(self, singleShot=True, interval=TYPING_MS)
        self._typing.timeout.connect(self.refresh)
        self.search.textChanged.connect(self._typed)
        self.search.returnPressed.connect(self.refresh)
        self._main = grid([], COLUMNS)
        self._groups = {
            origin: (Label(title, "muted"), grid([], COLUMNS)) for origin, title in _GROUPS.items()
        }
        lists = column(self._main, *(column(*group, gap=8) for group in self._groups.values()), None, gap=16)
        column(
            row((self.status, 1), self.take, self.search), self.notice, (scrolling(lists), 1), gap=8, on=self
        )

    def refresh(self) -> None:
        self.abandon()
        self.notice.clear()
        self._recommended = ""
        goal = self._draft.goal
        words = self.search.text().strip()
        listings = catalog.matching(catalog.suggested(goal), words) + ([] if words else new_models(goal))
        if not self.cards or not words:  # During a search, the last one's cards stay.
            self._show([listing.model for listing in listings])
        self.status.setText("Searching the Hub…" if words else "Working out what fits…")
        try:
            run = self._draft.with_model(catalog.suggested(goal)[0].model.name).config()
        except StudioError:  # The step that has the bad setting says so.
            run = None
        config = FindConfig.parse(
            {
                "words": words,
                "goal": goal,
                "run": run,
                "longest": self._draft.longest or None,
                "folder": None if words else self._folder(),
            }
        )
        self._task = self._worker.submit(
            Job("find_models", config), on_done=self._found, on_error=self._failed
        )

    def abandon(self) -> None:
        self._typing.stop()
        if self._task:
            self._task.abandon()

    def show_chosen(self) -> None:
        """A folder gets a card of its own, among the suggestions."""
        folder = self._folder()
        if folder and folder not in self.cards:
            self.search.clear()
            self.refresh()
        self.mark()

    def _folder(self) -> str | None:
        name = self._draft["model"]
        exists = name and os.path.exists(paths.expand(name))  # noqa: PTH110 (Path raises for a name too long)
        return name if exists else None

    def mark(self) -> None:
        chosen = self._draft["model"]
        if self._draft.is_new_model:  # A preset's name may be typed in any case.
            chosen = chosen.lower().replace(" ", "")
        for name, card in self.cards.items():
            card.set_chosen(name == chosen)
        self.take.setVisible(self._recommended not in ("", chosen))

    def _typed(self) -> None:
        self.abandon()
        self._typing.start()

    def _found(self, found: FoundModels) -> None:
        room = f"{found.device}, with {format_bytes(found.free_bytes)} free"
        if not found.models:
            self.status.setText("No model matches. Try fewer words.")
        else:
            self.status.setText(
                f"Judged for {room}" if self.search.text().strip() else f"Suggested for {room}"
            )
        if found.notice:
            self.notice.show_message(found.notice, "info", [("Try again", self.refresh)])
        self._recommended = found.recommended or ""
        self.take.set(f"Use {self._recommended.rpartition('/')[2]}", "magic-wand")
        self._show(found.models)

    def _failed(self, error: StudioError) -> None:
        self.status.setText("Suggested")
        self.notice.show_message(f"What fits could not be worked out. {error}", "warning")

    def _show(self, models: Sequence[FoundModel]) -> None:
        """Cards that are there already stay, with the keyboard's focus."""
        searching = bool(self.search.text().strip())
        groups = [(None, self._main), *((origin, layout) for origin, (_, layout) in self._groups.items())]
        cards = {}
        for origin, layout in groups:
            members = [one for one in models if origin == (None if searching else _group_of(one))]
            shown = [card for card in self.cards.values() if layout.indexOf(card) >= 0]
            if [card.model.name for card in shown] != [model.name for model in members]:
                shown = [self._card(model) for model in members]
                grid(shown, COLUMNS, layout)
            for card, model in zip(shown, members, strict=True):
                card.show_model(model, recommended=model.name == self._recommended)
                cards[model.name] = card
            if origin:
                self._groups[origin][0].setVisible(bool(members))
        self.cards = cards
        self.mark()

    def _card(self, model: FoundModel) -> ModelCard:
        card = ModelCard(model)
        card.clicked.connect(partial(self.chosen.emit, model.name))
        return card


def _group_of(model: FoundModel) -> str | None:
    return model.origin if model.origin in _GROUPS else None
