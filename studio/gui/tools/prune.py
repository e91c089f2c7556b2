"""The Prune tab."""

from PySide6.QtCore import Signal, SignalInstance
from PySide6.QtWidgets import QLineEdit

from studio.config import DataConfig
from studio.config.compress import PruneConfig
from studio.files import format_bytes
from studio.gui.tools.heatmap import HeatMap
from studio.gui.tools.tool import Tool, new_folder_for, output_picker
from studio.gui.widgets import (
    Button,
    Combo,
    EmptyState,
    Form,
    Label,
    PathPicker,
    SourcePicker,
    Stat,
    choose_file,
    row,
    rule,
)
from studio.gui.worker import Worker
from studio.jobs.job import Job
from studio.results.compress import PruneResult

_ORDER = ("source", "method", "pattern", "sparsity", "data", "out")
_PATTERNS = {None: "Unstructured", "2:4": "2:4", "4:8": "4:8", "1:4": "1:4", "3:4": "3:4"}


class _Columns(QLineEdit):
    def __init__(self) -> None:
        super().__init__(placeholderText="prompt=text, response=category")
        self.changed = self.textEdited

    def value(self) -> dict[str, str]:
        pairs = (part.partition("=") for part in self.text().split(",") if part.strip())
        return {part.strip(): column.strip() for part, _, column in pairs}

    def set_value(self, value: dict[str, str]) -> None:
        self.setText(", ".join(f"{part}={column}" for part, column in value.items()))


def _millions(count: int) -> str:
    return f"{count / 1e9:.2f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"


def _perplexity(value: float) -> str:
    return f"{value:.1f}" if value < 1000 else f"{value:,.0f}" if value < 1e6 else f"{value:.1e}"


class PruneTool(Tool[PruneResult]):
    start_requested = Signal(object)
    train_requested = Signal(object)

    def __init__(self, worker: Worker) -> None:
        editors = {
            "source": SourcePicker(),
            "pattern": Combo(_PATTERNS),
            "data": PathPicker("A text, JSONL or CSV file"),
            "columns": _Columns(),
            "out": output_picker(),
        }
        names = [*_ORDER, *(name for name in PruneConfig.model_fields if name not in _ORDER)]
        empty = EmptyState(
            "scissors",
            "Remove what a model needs least",
            "Depth pruning drops whole blocks, for a smaller and faster model. The other methods turn weights into "
            "zeros, which only sparse runtimes gain from.",
        )
        super().__init__(worker, Form(PruneConfig, names, editors=editors, selector="method"), "Prune", empty)
        self.form.changed.connect(self._follow_pattern)
        self.perplexity = Stat("Perplexity")
        self.removed = Stat("")
        self.size_stat = Stat("On disk")
        self.note = Label(role="small", wrap=True)
        self.map_title = Label(role="strong")
        self.map = HeatMap()
        self.recovery = Combo({True: "By distilling the original", False: "By SFT on the text"})
        self.recover_button = Button("Recover", lambda: self._recover(self.start_requested), icon="play")
        self.adjust_button = Button(
            "Adjust first…", lambda: self._recover(self.train_requested), role="quiet"
        )
        self.report.addLayout(row(self.perplexity, self.removed, self.size_stat, None, gap=32))
        for widget in (self.note, self.map_title):
            self.report.addWidget(widget)
        self.report.addWidget(self.map, 1)
        self.report.addLayout(row((self.recovery, 1), self.recover_button, self.adjust_button))
        self.report.addWidget(rule())

    def _follow_pattern(self) -> None:
        """A pattern sets the share itself."""
        self.form.rows["sparsity"].setEnabled(not self.form.values().get("pattern"))

    def start(self) -> None:
        values = self.form.values()
        others = {"source": values["source"] or ""}
        others["out"] = values["out"] or new_folder_for(others["source"], values["method"])
        if pattern := values.get("pattern"):
            others["sparsity"] = PruneConfig(source="-", out="-", pattern=pattern).target
        if config := self.form.parse(**others):
            self.run(Job("prune", config))

    def show_result(self, result: PruneResult) -> None:
        before = result.perplexity_before
        after = result.perplexity_after
        self.perplexity.set(f"{_perplexity(before)} → {_perplexity(after)}" if before and after else "–")
        self.size_stat.set(format_bytes(result.size_bytes))
        scored = f"Measured on {result.held_out_tokens:,} held-out tokens; lower is better."
        scored = scored if before else "Perplexity was not measured: that needs held-out text."
        if result.dropped_blocks:
            self.removed.name.setText("Parameters")
            self.removed.set(f"{_millions(result.parameters_before)} → {_millions(result.parameters_after)}")
            self.note.setText(f"{scored} Blocks dropped: {', '.join(map(str, result.dropped_blocks))}.")
            self.map_title.setText("How much each block changed the hidden state (log scale)")
            self.map.set_values(
                ["1 − cosine"], [[change] for change in result.block_changes], result.dropped_blocks
            )
        else:
            self.removed.name.setText("Zeros in the whole model")
            self.removed.set(f"{result.global_sparsity:.1%}")
            self.note.setText(
                f"{scored} Zeros make the file neither smaller nor faster: only depth pruning does."
            )
            self.map_title.setText("Sparsity by layer")
            self.map.set_values(result.layers, result.sparsity)

    def _recover(self, signal: SignalInstance) -> None:
        data = self.result.data
        if data is None and (path := choose_file(self, "Choose the text to recover on")):
            data = DataConfig(path=path)
        if data:
            signal.emit(self.result.recovery(distill=self.recovery.value(), data=data))
