"""Folders, theme, the Hub account, and help when something is wrong."""

from contextlib import suppress

from PySide6.QtWidgets import QApplication

from studio import __version__, paths
from studio.config.settings import Settings
from studio.errors import StudioError, explain
from studio.events import Monitor
from studio.gui import theme
from studio.gui.diagnostics import diagnostics
from studio.gui.settings.account import AccountCard
from studio.gui.widgets import Banner, Button, Card, Form, Label, Page, ProgressPanel, column, row, scrolling
from studio.gui.worker import Lane, Worker
from studio.jobs.job import import_engine
from studio.models.hub import cache_dir
from studio.results.doctor import Diagnosis
from studio.runs.known import known_runs, remember


def _diagnose(monitor: Monitor) -> Diagnosis:
    from studio.jobs.doctor import diagnose

    with suppress(Exception):  # The check says what is wrong with it.
        import_engine()
    return diagnose(monitor)


class SettingsView(Page):
    def __init__(self, worker: Worker) -> None:
        super().__init__("Settings", f"Whetstone {__version__}. The command line uses these folders too.")
        self.banner = Banner()
        self.form = Form(Settings, ["theme", "runs_dir", "models_dir"])
        self.form.changed.connect(self._save)
        try:
            self.form.set_values(Settings.load())
            self._show_defaults()
        except StudioError as error:
            self.banner.show_error(error)
        self.account = AccountCard(worker)
        self.progress = ProgressPanel(worker)
        self.message = Banner()
        self.copy_button = Button("Copy diagnostics", self._copy, icon="copy")
        self.check_button = Button("Check installation", self._check, icon="first-aid-kit")
        self.report = Label(role="mono", wrap=True, selectable=True)
        self.report.hide()
        about = "Diagnostics list versions, devices and recent errors, for a bug report. The check trains a tiny model on each device."
        buttons = row(self.copy_button, self.check_button, None)
        trouble = Card(
            Label(about, "small", wrap=True),
            buttons,
            self.progress,
            self.message,
            self.report,
            title="If something is wrong",
        )
        left = column(Card(self.form, title="Look and folders"), None)
        right = column(self.account, trouble, None)
        self.body.addWidget(self.banner)
        self.body.addWidget(scrolling(row((left, 1), (right, 1), gap=theme.GAP)), 1)

    def _show_defaults(self) -> None:
        self.form.editor("runs_dir").field.setPlaceholderText(str(Settings().runs_path))
        self.form.editor("models_dir").field.setPlaceholderText(str(cache_dir()))

    def _save(self) -> None:
        if not (settings := self.form.parse()):
            return
        theme.apply(settings.theme)
        for name in ("runs_dir", "models_dir"):
            folder = paths.expand(getattr(settings, name) or "~")
            if not folder.is_absolute() or folder.is_file():
                self.form.show_error(StudioError("Give the whole path of a folder.", field=name))
                return
        try:
            self._keep_runs(settings)
            settings.save()
        except OSError as error:
            self.banner.show_message(str(explain(error) or error), "error")
        else:
            self.banner.clear()
            self._show_defaults()

    @staticmethod
    def _keep_runs(settings: Settings) -> None:
        """The runs in the old folder stay in the list."""
        try:
            moved = Settings.load().runs_path != settings.runs_path
        except StudioError:
            return
        for path in known_runs() if moved else []:
            remember(path)

    def _copy(self) -> None:
        self.progress.run(
            diagnostics, on_done=self._copied, on_error=self.message.show_error, lane=Lane.QUICK
        )

    def _copied(self, text: str) -> None:
        QApplication.clipboard().setText("\n\n".join(filter(None, [text, self.report.text()])))
        self.message.show_message("Copied to the clipboard.", "success")

    def _check(self) -> None:
        self.message.clear()
        self.progress.run(_diagnose, "Checking", on_done=self._checked, on_error=self.message.show_error)

    def _checked(self, diagnosis: Diagnosis) -> None:
        self.message.show_message(
            *(("It can train.", "success") if diagnosis.passed else ("A check failed.", "error"))
        )
        self.report.setText(diagnosis.text())
        self.report.show()
