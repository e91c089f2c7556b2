"""What can be done with a run, from the list or from its own page."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QFile, QObject, QPoint, Signal
from PySide6.QtWidgets import QMenu, QWidget

from studio.config import ResumeConfig
from studio.errors import StudioError
from studio.events import Monitor
from studio.files import format_bytes
from studio.gui.widgets import ask, reveal
from studio.gui.widgets.basics import short_path
from studio.gui.widgets.dialogs import ask_text
from studio.gui.worker import Lane, Worker
from studio.models.lineage import provide_for_heirs
from studio.runs import catalog
from studio.runs.checkpoint import checkpoint_step
from studio.runs.folder import RunFolder


class RunActions(QObject):
    changed = Signal()
    trashed = Signal()
    failed = Signal(object)
    resume_requested = Signal(object)  # a ResumeConfig
    chat_requested = Signal(str)
    export_requested = Signal(str)
    clone_requested = Signal(object)  # the RunConfig in the run's folder
    continue_requested = Signal(object)  # the RunConfig of the run to build on
    compare_requested = Signal(object)  # run folders

    def __init__(self, worker: Worker, window: QWidget) -> None:
        super().__init__(window)
        self._worker, self._window = worker, window

    def resume(self, path: Path) -> None:
        self.resume_requested.emit(ResumeConfig(run_dir=str(path)))

    def chat(self, path: Path) -> None:
        self.chat_requested.emit(str(path))

    def export(self, path: Path) -> None:
        self.export_requested.emit(str(path))

    def clone(self, path: Path) -> None:
        self._do(lambda _: RunFolder(path).config(), self.clone_requested.emit)

    def build_on(self, path: Path) -> None:
        self._do(lambda _: RunFolder(path).config(), self.continue_requested.emit)

    def rename(self, path: Path) -> None:
        old = catalog.summarize(path).name
        if name := ask_text(self._window, "Rename the run", "Its folder keeps its own name.", "Rename", old):
            self._do(lambda _: RunFolder(path).rename(name), lambda _: self.changed.emit())

    def trash(self, paths: Sequence[Path]) -> None:
        self._do(lambda _: catalog.list_runs(), partial(self._confirm_trash, paths))

    def menu(self, path: Path) -> QMenu:
        entry, folder, menu = catalog.summarize(path), RunFolder(path), QMenu(self._window)
        sound, idle = entry.state != "damaged", entry.state != "running"
        checkpoints = folder.checkpoints()
        has_weights = folder.final.exists() or bool(checkpoints)

        def add(text: str, action: Callable[[], Any], enabled: bool = True, to: QMenu = menu) -> None:
            item = to.addAction(text)
            item.setEnabled(enabled)
            item.triggered.connect(lambda: action())

        add("Resume", partial(self.resume, path), entry.state in catalog.RESUMABLE)
        for text, action in (("Chat with", self.chat), ("Export", self.export)):
            choices = menu.addMenu(text)
            choices.setEnabled(has_weights)
            add("The result", partial(action, path), folder.final.exists(), choices)
            for checkpoint in reversed(checkpoints):
                add(f"Step {checkpoint_step(checkpoint):,}", partial(action, checkpoint), to=choices)
        menu.addSeparator()
        add(
            "Continue with other data or another goal",
            partial(self.build_on, path),
            sound and idle and has_weights,
        )
        add("Clone into a new run", partial(self.clone, path), sound)
        add("Save plots or metrics", partial(self.compare_requested.emit, [path]), sound)
        menu.addSeparator()
        add("Rename…", partial(self.rename, path), sound)
        add("Open folder", partial(reveal, path))
        add("Move to trash…", partial(self.trash, [path]), idle)
        return menu

    def pop_up(self, path: Path, at: QWidget | QPoint) -> None:
        menu = self.menu(path)
        if isinstance(at, QWidget):
            at = at.mapToGlobal(QPoint(at.width() - menu.sizeHint().width(), at.height() + 4))
        menu.exec(at)
        menu.deleteLater()

    def _confirm_trash(self, paths: Sequence[Path], entries: list[catalog.RunSummary]) -> None:
        chosen = [entry for entry in entries if entry.path in paths]
        if not chosen:
            return
        what = f"{len(chosen)} runs" if chosen[1:] else f"“{chosen[0].name}”"
        where = "Their folders go" if chosen[1:] else f"The folder {short_path(chosen[0].path)} goes"
        text = f"{where}, with everything inside: {format_bytes(sum(e.size for e in chosen))}."
        if ask(self._window, f"Move {what} to the trash?", text, "Move to trash", danger=True):
            self._do(partial(_trash, [entry.path for entry in chosen]), lambda _: self.trashed.emit())

    def _do(self, job: Callable[[Monitor], Any], then: Callable[[Any], Any]) -> None:
        self._worker.submit(job, on_done=then, on_error=self.failed.emit, lane=Lane.QUICK)


def _trash(paths: Sequence[Path], monitor: Monitor) -> None:
    for path in paths:
        if RunFolder(path).in_use():
            raise StudioError(f"{path.name} is still training.", "Stop it first.")
        provide_for_heirs(RunFolder(path), monitor)
        path = RunFolder(path).set_apart()
        if not QFile(str(path)).moveToTrash():
            raise StudioError(
                f"{path} could not be moved to the trash.", "Open its folder and delete it there."
            )
