"""A run's curves: the loss large, and the rest around it."""

import math
import textwrap
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PySide6.QtWidgets import QWidget

from studio.events import Samples
from studio.gui import theme
from studio.gui.widgets import Card, Label, column, row, rule, scrolling
from studio.gui.widgets.plot import Plot
from studio.runs.history import RunHistory


@dataclass(frozen=True)
class Metric:
    title: str
    noisy: bool = True
    scale: float = 1


METRICS = {
    "loss": Metric("Loss"),
    "reward_margin": Metric("Reward margin"),
    "reward_accuracy": Metric("Reward accuracy"),
    "soft_loss": Metric("Soft loss (teacher)"),
    "hard_loss": Metric("Hard loss (data)"),
    "replay_loss": Metric("Replay loss"),
    "router_loss": Metric("Router loss"),
    "learning_rate": Metric("Learning rate", noisy=False),
    "grad_norm": Metric("Gradient norm"),
    "tokens_per_s": Metric("Tokens a second"),
    "memory_bytes": Metric("Memory (GB)", noisy=False, scale=2**-30),
}
_OBJECTIVES = ("reward_margin", "reward_accuracy", "soft_loss", "hard_loss", "replay_loss", "router_loss")
_BELOW = ("learning_rate", "grad_norm", "tokens_per_s", "memory_bytes")
_FROM_ZERO = (*_BELOW, "reward_accuracy")


def smoothed(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mean of each value's neighbours on both sides, so that the curve does not lag. Gaps are skipped."""
    count = len(values)
    index = np.arange(count)
    # The window narrows towards the start, where a loss falls fastest.
    reach = np.minimum(math.ceil(math.sqrt(count) / 2), index)
    low = index - reach
    high = np.minimum(index + reach + 1, count)
    finite = np.isfinite(values)
    sums, counts = (np.concatenate([[0], np.cumsum(part)]) for part in (np.where(finite, values, 0), finite))
    with np.errstate(invalid="ignore"):
        return (sums[high] - sums[low]) / (counts[high] - counts[low])


def scaled(history: RunHistory, key: str, metric: Metric) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    steps, values = history.curve(key)
    return np.asarray(steps, dtype=float), np.asarray(values, dtype=float) * metric.scale


class Glimpse(Card):
    """One pinned prompt, with its first answer and its latest."""

    def __init__(self) -> None:
        self.prompt = Label(role="strong", wrap=True)
        self.when = Label(role="small")
        self.before = Label(role="muted", wrap=True)
        self.after = Label(wrap=True)
        self._later = rule()
        parts = (
            self.prompt,
            rule(),
            Label("Before training", "small"),
            self.before,
            self._later,
            self.when,
            self.after,
        )
        content = column(*parts, None, gap=7)
        content.setContentsMargins(0, 0, 10, 0)
        super().__init__(scrolling(content))
        self.body.setContentsMargins(14, 14, 4, 8)

    def show_samples(self, rounds: list[Samples]) -> None:
        first = rounds[0]
        last = rounds[-1]
        self.prompt.setText(_brief(first.prompts[0]))
        self.before.setText(_brief(first.answers[0]))
        self.when.setText(f"After step {last.step:,}")
        self.after.setText(_brief(last.answers[0]))
        for part in (self._later, self.when, self.after):
            part.setVisible(last is not first)


def _brief(text: str) -> str:
    return textwrap.shorten(text, 150, placeholder=" …")


class Charts(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.plots = {
            key: Plot(metric.title, from_zero=key in _FROM_ZERO)
            for key, metric in METRICS.items()
            if key != "loss"
        }
        self.plots["loss"] = Plot("Loss", empty="The curve starts with the first step. Lower is better.")
        self._beside = QWidget()
        column(*(self.plots[key] for key in _OBJECTIVES), on=self._beside)
        self.glimpse = Glimpse()
        top = row((self.plots["loss"], 2), (self._beside, 1), (self.glimpse, 1), gap=theme.GAP)
        below = row(*((self.plots[key], 1) for key in _BELOW), gap=theme.GAP)
        column((top, 2), (below, 1), on=self).setContentsMargins(0, theme.GAP, 0, 0)

    def clear(self) -> None:
        for plot in self.plots.values():
            plot.clear()

    def draw(self, history: RunHistory) -> None:
        for key, plot in self.plots.items():
            steps, values = scaled(history, key, METRICS[key])
            checked = history.curve(f"eval_{key}")
            name = "Training" if key == "loss" else ""
            if METRICS[key].noisy:
                plot.set_series("raw", steps, values, style="faint")
                values = smoothed(values)
            plot.set_series("training", steps, values, label=name)
            if key == "loss" or len(checked[0]):
                plot.set_series("validation", *checked, label=name and "Validation", colour=1, style="dots")
        self.plots["loss"].set_marks(history.kept_checkpoints(), "Checkpoint")
        rounds = [samples for samples in history.samples if samples.answers]
        self.glimpse.setVisible(bool(rounds))
        if rounds:
            self.glimpse.show_samples(rounds)
        for key in _OBJECTIVES:
            self.plots[key].setVisible(key in history.curves)
        self._beside.setVisible(any(key in history.curves for key in _OBJECTIVES))
