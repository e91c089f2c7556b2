"""The Chat page."""

from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QCheckBox, QPlainTextEdit, QWidget

from studio import jobs
from studio.config.chat import ChatConfig, SamplingConfig
from studio.data.examples import Message, Tools
from studio.errors import StudioError
from studio.events import Event, Log, Monitor, Progress, Text, Thought
from studio.gui.chat.parts import ToolsBox
from studio.gui.chat.saved import SavedPanel
from studio.gui.chat.text import Composer
from studio.gui.chat.turn import Turn
from studio.gui.widgets.basics import Button, Label, column, row, rule
from studio.gui.widgets.form import Form
from studio.gui.widgets.panels import Banner, Card, EmptyState, Page, describe, scrolling
from studio.gui.widgets.pickers import SourcePicker
from studio.gui.worker import Task, Worker
from studio.jobs.job import import_engine
from studio.models.lineage import base_of, known_of
from studio.models.trained import Provenance
from studio.results.evaluation import Answer

if TYPE_CHECKING:
    from studio.jobs.chatting import Chat

SETTINGS_WIDTH = 370


class _Models:
    """Keeps the models loaded between answers. Only the worker's thread calls it."""

    def __init__(self) -> None:
        self._chat: Chat | None = None

    def reply(
        self,
        config: ChatConfig,
        messages: list[Message],
        tools: Tools,
        sampling: SamplingConfig,
        monitor: Monitor,
    ) -> tuple[Answer, ...]:
        if not self._chat or self._chat.config != config:
            self.release(monitor)
            monitor.progress("Loading the model")
            import_engine()
            self._chat = jobs.Chat(config, monitor)
        return self._chat.reply(messages, sampling, monitor, tools=tools)

    def release(self, monitor: Monitor) -> None:
        if self._chat:
            self._chat.close()
            self._chat = None


class ChatView(Page):
    train_requested = Signal(object)

    def __init__(self, worker: Worker, parent: QWidget | None = None) -> None:
        super().__init__("Chat", "Try a model, compare two, and keep the good answers to train on.", parent)
        self._worker = worker
        self._models = _Models()
        self._task: Task | None = None
        self._loaded = False
        self._following = True
        self._trained = Provenance()  # of the model whose system prompt and temperature are on show
        self.turns: list[Turn] = []

        self.new_button = Button("New chat", self.new_chat, icon="plus")
        self.settings_button = Button("Settings", self._arrange, icon="sliders-horizontal")
        self.settings_button.setCheckable(True)
        self.saved_button = Button("Saved", self._arrange, icon="graduation-cap")
        self.saved_button.setCheckable(True)
        self.tools.addWidget(self.saved_button)
        self.tools.addWidget(self.new_button)
        self.tools.addWidget(self.settings_button)

        self.source = SourcePicker()
        self.other = SourcePicker("The model to compare it with")
        self.source.field.setAccessibleName("Model")
        self.other.field.setAccessibleName("Model to compare with")
        self.compare = QCheckBox("Compare")
        self.compare.toggled.connect(self._compare_toggled)
        self.banner = Banner()
        self.empty = EmptyState(
            "chats-circle",
            "Ask it something",
            "Choose a run, a checkpoint, an export or a Hub model. Compare puts its base beside it.",
        )
        self._transcript = column(None, gap=18)
        self.area = scrolling(self._transcript)
        self.area.verticalScrollBar().rangeChanged.connect(self._follow)
        self.area.verticalScrollBar().valueChanged.connect(self._scrolled)
        self.composer = Composer()
        self.composer.submitted.connect(self.send)
        self.send_button = Button("Send", self.send, role="primary", icon="paper-plane-right")
        self.stop_button = Button("Stop", self.stop, icon="stop")
        self.saved_panel = SavedPanel(worker)
        self.saved_panel.changed.connect(self._arrange)
        self.saved_panel.failed.connect(self.banner.show_error)
        self.saved_panel.train_requested.connect(self.train_requested)
        self.settings = self._settings_panel()
        self.source.changed.connect(self._source_changed)

        writing = row((self.composer, 1), self.send_button, self.stop_button)
        conversation = column(self.banner, self.saved_panel, (self.empty, 1), (self.area, 1), writing)
        self.body.addLayout(row((self.source, 1), self.compare, (self.other, 1), gap=14))
        self.body.addLayout(row((conversation, 1), self.settings, gap=16), 1)
        self._arrange()

    def _settings_panel(self) -> Card:
        self.system = QPlainTextEdit(placeholderText="Empty: none is sent", tabChangesFocus=True)
        self.system.setAccessibleName("System prompt")
        self.system.setFixedHeight(72)
        self.toolbox = ToolsBox()
        self.sampling = Form(
            SamplingConfig, ["thinking", *(n for n in SamplingConfig.model_fields if n != "thinking")]
        )
        self.loading = Form(ChatConfig, exclude=["sources"])
        for form in (self.sampling, self.loading):
            for line in form.rows.values():
                if not isinstance(line.editor, QCheckBox):
                    line.editor.setFixedWidth(84)
        system = column(Label("System prompt", "strong"), self.system, gap=6)
        panel = Card(
            scrolling(column(system, self.toolbox, self.sampling, rule(), self.loading, None, margin=14))
        )
        panel.body.setContentsMargins(1, 2, 1, 2)
        panel.setFixedWidth(SETTINGS_WIDTH)
        return panel

    def open_source(self, source: str) -> None:
        """Starts a new chat with this model."""
        self.new_chat()
        if (
            source != self.source.value()
        ):  # Trust was given to another model, and its box may be out of sight.
            self.loading.set_values({"trust_remote_code": False})
        self.source.set_value(source)
        self._source_changed()
        self.other.set_value(None)
        self._compare_toggled()
        self.composer.setFocus()

    def new_chat(self) -> None:
        if self._task:
            self._task.abandon()
            self._task = None
        while self.turns:
            self._remove_last()
        self.banner.clear()
        self._arrange()

    def send(self) -> None:
        question = self.composer.toPlainText().strip()
        if question and self._ask([{"role": "user", "content": question}]):
            self.composer.clear()

    def _send_results(self, results: list[Message]) -> None:
        if self._ask(results):
            self.composer.setFocus()  # The field that had it is hidden now.

    def _ask(self, asked: list[Message]) -> bool:
        """Whether it was sent."""
        if self._task:
            return False
        pickers = [self.source, self.other] if self.compare.isChecked() else [self.source]
        if missing := next((picker for picker in pickers if not picker.value()), None):
            self.banner.show_message("Choose a model first.", "warning")
            missing.setFocus()
            return False
        self._source_changed()
        sampling = self.sampling.parse()
        config = self.loading.parse(sources=[p.value() for p in pickers])
        try:
            tools = self.toolbox.tools()
        except StudioError:
            config = None
        if not sampling or not config:
            self.settings_button.setChecked(True)
            self._arrange()
            return False
        system = self._system_prompt()
        is_said = system or self._trained.system_prompt  # A cleared box turns the model's own off.
        history: list[Message] = [{"role": "system", "content": system}] if is_said else []
        history += [message for turn in self.turns for message in turn.messages()]

        turn = Turn(history, asked, tools, config.sources)
        turn.saved.connect(self._saved)
        turn.answered.connect(self._send_results)
        turn.failed.connect(self.banner.show_error)
        self._transcript.insertWidget(len(self.turns), turn)
        self.turns.append(turn)
        self.banner.clear()
        self._loaded = self._following = True
        self._task = self._worker.submit(
            partial(self._models.reply, config, turn.prompt, tools, sampling),
            on_event=self._event,
            on_done=self._answered,
            on_error=self._take_back,
            on_cancel=self._take_back,
        )
        self._arrange()
        return True

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
            if not self._heard_from_model():  # It may wait for hours behind a training run.
                self._task.abandon()
                self._take_back()

    def release(self) -> None:
        """Frees the models' memory. The conversation stays, and the next message loads them again."""
        if self._loaded:
            self._loaded = False
            self._worker.submit(self._models.release)

    def showEvent(self, event: QShowEvent) -> None:
        self.saved_panel.show_source(self.source.value())  # A terminal may have saved some meanwhile.

    def _heard_from_model(self) -> bool:
        return any(card.box.text() or card.thought.box.text() for card in self.turns[-1].cards)

    def _event(self, event: Event) -> None:
        cards = self.turns[-1].cards
        if isinstance(event, Text):
            cards[event.side].extend(event.text)
        elif isinstance(event, Thought):
            cards[event.side].think(event.text)
        elif isinstance(event, Log) and event.level == "warning":
            self.banner.show_message(event.text, "warning")
        elif isinstance(event, Progress):
            cards[0].note.setText(describe(event))

    def _answered(self, answers: tuple[Answer, ...]) -> None:
        self._task = None
        self.turns[-1].finish(answers)
        self._arrange()

    def _take_back(self, error: StudioError | None = None) -> None:
        """Returns an unanswered question to the message box, above anything typed since."""
        self._task = None
        self.composer.setPlainText(f"{self.turns[-1].question}\n{self.composer.toPlainText()}".strip())
        self._remove_last()
        if error:
            self.banner.show_error(error)
        self._arrange()

    def _remove_last(self) -> None:
        turn = self.turns.pop()
        self._transcript.removeWidget(turn)
        turn.hide()
        turn.deleteLater()

    def _compare_toggled(self) -> None:
        source = self.source.value()
        if self.compare.isChecked() and source and not self.other.value():
            # A model against itself gives two draws to choose between.
            self.other.set_value(base_of(source) or source)
        self._arrange()

    def _saved(self) -> None:
        self.banner.clear()
        self.saved_panel.show_source(self.source.value())

    def _source_changed(self) -> None:
        """Shows the model's own system prompt and temperature, where the user has not put others."""
        known = known_of(self.source.value() or "")
        if known != self._trained:
            if self._system_prompt() in ("", self._trained.system_prompt):
                self.system.setPlainText(known.system_prompt or "")
            editor = self.sampling.editor("temperature")
            if str(editor.value()) == f"{_temperature(self._trained):g}":
                editor.set_value(_temperature(known))
            self._trained = known
        self.saved_panel.show_source(self.source.value())

    def _system_prompt(self) -> str:
        """The trained one is sent to the letter, although the box changes some spaces."""
        typed = self.system.toPlainText().strip()
        trained = self._trained.system_prompt or ""
        return trained if typed.split() == trained.split() else typed

    def _scrolled(self, position: int) -> None:
        self._following = position >= self.area.verticalScrollBar().maximum() - 8

    def _follow(self, top: int, bottom: int) -> None:
        if self._following:
            self.area.verticalScrollBar().setValue(bottom)

    def _arrange(self) -> None:
        self.other.setVisible(self.compare.isChecked())
        self.settings.setVisible(self.settings_button.isChecked())
        self.empty.setVisible(not self.turns)
        self.area.setVisible(bool(self.turns))
        for turn in self.turns:
            turn.set_last(turn is self.turns[-1] and not self._task)
        self.new_button.setEnabled(bool(self.turns))
        self.send_button.setVisible(not self._task)
        self.stop_button.setVisible(bool(self._task))
        count = len(self.saved_panel.table.rows)
        self.saved_button.set(f"{count:,} saved", "graduation-cap")
        self.saved_button.setVisible(count > 0)
        self.saved_panel.setVisible(count > 0 and self.saved_button.isChecked())


def _temperature(model: Provenance) -> float:
    return 0.0 if model.is_greedy else SamplingConfig().temperature
