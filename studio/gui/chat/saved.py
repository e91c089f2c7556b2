"""The corrections and preferences that are saved for a model."""

from collections import Counter
from functools import partial

from PySide6.QtCore import Signal

from studio.data.rows import counted
from studio.errors import StudioError, explain
from studio.gui.widgets import Banner, Button, Card, ask, one_line, row, set_tip
from studio.gui.widgets.records import Column, RecordTable
from studio.gui.worker import Lane, Task, Worker
from studio.jobs import feedback
from studio.jobs.feedback import Collection, Saved

_HEIGHT = 250


class SavedPanel(Card):
    changed = Signal()
    failed = Signal(object)  # a StudioError
    train_requested = Signal(object)  # a RunConfig

    def __init__(self, worker: Worker) -> None:
        super().__init__(gap=8)
        self._worker = worker
        self._reading: Task | None = None
        self._source: str | None = None
        self.train_buttons: dict[Collection, Button] = {}
        columns = [
            Column[Saved]("Kind", 170, lambda saved: saved.kind),
            Column[Saved]("Question", 0, lambda saved: one_line(saved.question)),
            Column[Saved]("Answer", 0, lambda saved: one_line(saved.answer)),
        ]
        self.table = RecordTable(columns, id, lambda saved: f"{saved.question:.1000}\n\n{saved.answer:.1000}")
        self.table.setAccessibleName("Saved answers")
        self.table.selected.connect(self._offer_deleting)
        self.banner = Banner()
        self.delete_button = Button("Delete", self._delete, role="danger", icon="trash")
        self._buttons = row(None, self.delete_button)
        self.body.addWidget(self.table, 1)
        self.body.addWidget(self.banner)
        self.body.addLayout(self._buttons)
        self.setFixedHeight(_HEIGHT)
        self._offer_deleting()

    def show_source(self, source: str | None) -> None:
        """Reads what is saved for it, and says when that has `changed`."""
        if self._reading:
            self._reading.abandon()
        if source != self._source:
            self._show(source, [])
        self._reading = self._worker.submit(
            lambda _: feedback.saved(source) if source else [],
            on_done=partial(self._show, source),
            on_error=self.failed.emit,
            lane=Lane.QUICK,
        )

    def _show(self, source: str | None, rows: list[Saved]) -> None:
        if (source, rows) == (self._source, self.table.rows):
            return
        self._source = source
        self.table.clearSelection()
        self.table.set_rows(rows)
        for button in self.train_buttons.values():
            button.hide()
            button.deleteLater()
        self.train_buttons = {}
        for place, (kept, count) in enumerate(Counter(saved.collection for saved in rows).items()):
            noun = f"earlier {kept.noun}" if kept.is_shared else kept.noun
            button = Button(f"Train on {counted(count, noun)}", partial(self._train, kept))
            set_tip(button, str(kept.path))
            self._buttons.insertWidget(place, button)
            self.train_buttons[kept] = button
        self.changed.emit()

    def _train(self, kept: Collection) -> None:
        assert self._source
        self.train_requested.emit(kept.run_config(self._source))

    def _offer_deleting(self) -> None:
        self.delete_button.setEnabled(bool(self.table.chosen()))

    def _delete(self) -> None:
        chosen = self.table.chosen()
        title = f"Delete {counted(len(chosen), 'saved answer')}?"
        if not ask(self, title, "This cannot be undone.", "Delete", danger=True):
            return
        self.banner.clear()
        try:
            for saved in chosen:
                saved.delete()
        except OSError as error:
            self.banner.show_error(explain(error) or StudioError(f"It could not be deleted: {error}."))
        self.show_source(self._source)
