"""Runs that wait their turn, and how sweeps came out."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from PySide6.QtCore import QTimer, Signal
from PySide6.QtGui import QHideEvent, QShowEvent
from PySide6.QtWidgets import QWidget

from studio.config import RunConfig
from studio.gui.actions.run_actions import RunActions
from studio.gui.trainer import Trainer
from studio.gui.widgets import Banner, Button, EmptyState, Label, Page, column, row
from studio.gui.widgets.records import STATUS, Column, RecordTable, figure
from studio.gui.worker import Lane, Task, Worker
from studio.jobs import queue
from studio.jobs.queue import Standing

REFRESH_MS = 2000
_COLUMNS: tuple[Column[Standing], ...] = (
    Column("Run", 0, lambda s: s.item.name),
    Column(STATUS, 116, lambda s: s.state),
    Column("Where", 110, lambda s: s.item.machine or "Here"),
    Column("Score", 116, lambda s: str(s.score or "–")),
    Column("Validation loss", 124, lambda s: figure(s.eval_loss)),
    Column("Place in its sweep", 136, lambda s: "Best" if s.rank == 1 else str(s.rank or "")),
)
_WHERE = [column.title for column in _COLUMNS].index("Where")
_UNDER_WAY = ("preparing", "running")


class QueueView(Page):
    open_requested = Signal(object)
    edit_requested = Signal(object)  # the RunConfig of a run that has no folder
    new_requested = Signal()

    def __init__(self, worker: Worker, trainer: Trainer, actions: RunActions) -> None:
        super().__init__("Queue")
        self._worker = worker
        self._trainer = trainer
        self._actions = actions
        self._listing: Task | None = None
        self.start_button = Button("Start the queue", trainer.start_queue, role="primary", icon="play")
        self.hold_button = Button("Hold after this run", trainer.hold_queue, icon="pause")
        self.table = RecordTable(_COLUMNS, lambda s: s.item.id, lambda s: s.error or s.item.run_dir)
        self.table.selected.connect(self._arrange)
        self.table.opened.connect(self._open)
        self.up_button = Button("Sooner", lambda: self._move(-1), icon="arrow-up")
        self.down_button = Button("Later", lambda: self._move(1), icon="arrow-down")
        self.remove_button = Button("Remove", lambda: self._remove(self.table.chosen()), icon="x")
        self.compare_button = Button("Compare", self._compare, icon="chart-line")
        self.clear_button = Button("Clear ended runs", lambda: self._remove(self._ended()), role="quiet")
        self.banner = Banner()
        self.hint = Label(role="small", wrap=True)
        self.unranked = Banner()
        self._list = QWidget()
        tools = self.up_button, self.down_button, self.remove_button, self.compare_button
        column(row(*tools, None, self.clear_button), self.unranked, (self.table, 1), self.hint, on=self._list)
        text = "On a new run's last step, choose “Add to queue”, or give a setting several values to try them all."
        start = Button("New run", self.new_requested.emit, role="primary")
        self.empty = EmptyState("queue", "Nothing is waiting", text, start)
        for button in (self.hold_button, self.start_button):
            self.tools.addWidget(button)
        self.body.addWidget(self.banner)
        for part in (self._list, self.empty):
            self.body.addWidget(part, 1)
        self._timer = QTimer(self, interval=REFRESH_MS)
        self._timer.timeout.connect(self.refresh)
        trainer.changed.connect(self._show_buttons)
        trainer.ended.connect(self.refresh)
        self._listed([])

    def refresh(self) -> None:
        if self._listing:
            self._listing.abandon()
        self._listing = self._worker.submit(
            lambda _: queue.standings(),
            on_done=self._listed,
            on_error=self.banner.show_error,
            lane=Lane.QUICK,
        )

    def showEvent(self, event: QShowEvent) -> None:
        self.refresh()
        self._timer.start()

    def hideEvent(self, event: QHideEvent) -> None:
        self._timer.stop()

    def _listed(self, standings: list[Standing]) -> None:
        taken = self._trainer.item.id if self._trainer.task and self._trainer.item else None
        self.table.set_rows(
            [replace(s, state="preparing") if s.item.id == taken and s.item.waiting else s for s in standings]
        )
        self.table.setColumnHidden(_WHERE, not any(s.item.machine for s in standings))
        self.unranked.show_message(" ".join(queue.caveats(standings)), "warning")
        self._list.setVisible(bool(standings))
        self.empty.setVisible(not standings)
        self._arrange()

    def _ended(self) -> list[Standing]:
        return [s for s in self.table.rows if s.state not in ("waiting", *_UNDER_WAY)]

    def _comparable(self) -> list[Path]:
        """The chosen runs, or with one chosen, those of its sweep."""
        chosen = self.table.chosen()
        if len(chosen) == 1 and chosen[0].item.sweep:
            chosen = [s for s in self.table.rows if s.item.sweep == chosen[0].item.sweep]
        return [
            Path(s.item.run_dir) for s in chosen if s.item.run_dir and s.state not in ("removed", "damaged")
        ]

    def _show_buttons(self) -> None:
        waiting = sum(s.state == "waiting" for s in self.table.rows)
        working = self._trainer.working_queue
        self.start_button.setVisible(bool(waiting) and not working)
        self.hold_button.setVisible(bool(waiting) and working)
        then = "They start by themselves, one after another." if working else "The queue is on hold."
        self.subtitle.setText(f"{waiting} waiting. {then}" if waiting else "")

    def _arrange(self) -> None:
        chosen = self.table.chosen()
        for button in (self.up_button, self.down_button):
            button.setEnabled(len(chosen) == 1 and chosen[0].state == "waiting")
        self.remove_button.setEnabled(bool(chosen) and all(s.state not in _UNDER_WAY for s in chosen))
        self.compare_button.setEnabled(len(self._comparable()) > 1)
        self.clear_button.setEnabled(bool(self._ended()))
        problem = chosen[0].error if len(chosen) == 1 else ""
        self.hint.setText(
            problem or "The queue outlives a restart. A run that is removed from it stays in Runs."
        )
        self._show_buttons()

    def _edit(self, change: Callable[[], Any]) -> None:
        self._worker.submit(
            lambda _: change(),
            on_done=lambda _: self.refresh(),
            on_error=self.banner.show_error,
            lane=Lane.QUICK,
        )

    def _move(self, places: int) -> None:
        item = self.table.chosen()[0].item
        self._edit(lambda: queue.move(item.id, places))

    def _remove(self, standings: list[Standing]) -> None:
        self._edit(lambda: queue.remove(*(standing.item.id for standing in standings)))

    def _compare(self) -> None:
        self._actions.compare_requested.emit(self._comparable())

    def _open(self, standing: Standing) -> None:
        if standing.item.run_dir and standing.state != "removed":
            self.open_requested.emit(Path(standing.item.run_dir))
        else:
            self.edit_requested.emit(RunConfig.parse(standing.item.settings))
