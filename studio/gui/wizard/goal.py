"""Step 1: what the model should learn."""

from functools import partial

from PySide6.QtCore import Signal

from studio import paths
from studio.gui.widgets import Choice, Label, column, scrolling
from studio.gui.wizard.draft import Draft
from studio.gui.wizard.step import WizardStep, grid
from studio.gui.worker import Worker

GOALS = {
    "example": (
        "Teach by example",
        "You have prompts or conversations with the answers that you want. The usual place to start.",
        "chat-circle-text",
    ),
    "documents": (
        "Answer questions about my documents",
        "You have a handbook or a manual, and no examples. A teacher writes questions, and an exam.",
        "files",
    ),
    "prompts": (
        "Teach a small model from a large one",
        "You have prompts without answers. A large model answers them, and a small one learns to.",
        "chalkboard-teacher",
    ),
    "preference": (
        "Teach preferences",
        "You have pairs of answers, one better than the other. Good for tone, length and taste.",
        "scales",
    ),
    "text": (
        "Learn from text",
        "You have text, PDF, Word files or web pages whose style and subject the model should pick up.",
        "book-open",
    ),
    "distill": (
        "Distil a smaller model",
        "You have a model that is good but slow. A small, fast student learns to imitate it on your data.",
        "funnel",
    ),
}
SAMPLES = {
    "labels": ("Route support tickets", "Labelled tickets teach it to pick one of six queues.", "tag"),
    "sft": ("Talk like a pirate", "Example answers give a small model a new voice.", "anchor"),
    "preference": ("Keep it short", "Pairs of answers teach it to stop after one sentence.", "scissors"),
}


class GoalStep(WizardStep):
    open_requested = Signal(object)  # the path of a run file

    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__(draft, worker)
        self.goals = {goal: Choice(*words, large=True) for goal, words in GOALS.items()}
        for goal, card in self.goals.items():
            card.setMinimumHeight(112)
            card.clicked.connect(partial(self._choose, goal))
        self.samples = {name: Choice(*words) for name, words in SAMPLES.items()}
        for name, card in self.samples.items():
            card.clicked.connect(partial(self._open_sample, name))
        intro = column(
            Label("No data yet? Try a sample", "heading"),
            Label("Each is ready to start, and takes a few minutes without a GPU.", "muted"),
            gap=2,
        )
        intro.setContentsMargins(0, 16, 0, 0)
        cards = grid(list(self.goals.values()), 2), intro, grid(list(self.samples.values()), len(SAMPLES))
        column(self.banner, scrolling(column(*cards, None)), on=self)

    def enter(self) -> None:
        for goal, card in self.goals.items():
            card.set_chosen(goal == self.draft.chosen_goal)

    def _open_sample(self, name: str) -> None:
        self.open_requested.emit(paths.samples_dir() / f"{name}.toml")

    def _choose(self, goal: str) -> None:
        self.draft.set_goal(goal)
        self.enter()
        self.action_changed.emit()  # Some goals have a step more.
