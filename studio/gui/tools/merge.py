"""The Merge tab."""

from studio.config.compress import MergeConfig
from studio.files import format_bytes
from studio.gui.tools.sources import Sources
from studio.gui.tools.tool import Tool, new_folder_for, output_picker
from studio.gui.widgets import EmptyState, Form, Label, SourcePicker, Stat, Table, row, rule
from studio.gui.worker import Worker
from studio.jobs.job import Job
from studio.results.compress import MergeResult

_ORDER = ("sources", "method", "weights", "t", "density", "drop", "scale", "base", "out")


class MergeTool(Tool[MergeResult]):
    def __init__(self, worker: Worker) -> None:
        editors = {
            "sources": Sources(2),
            "base": SourcePicker("Found from the adapters or runs"),
            "out": output_picker(),
        }
        names = [*_ORDER, *(name for name in MergeConfig.model_fields if name not in _ORDER)]
        empty = EmptyState(
            "git-merge",
            "One model with the skills of several",
            "Merge runs, adapters or models that were tuned from the same base. Linear averages them; TIES and DARE "
            "thin out each one's changes first, so that they clash less; SLERP blends two along an arc.",
        )
        super().__init__(worker, Form(MergeConfig, names, editors=editors, selector="method"), "Merge", empty)
        self.parameters = Stat("Parameters")
        self.tensors = Stat("Tensors")
        self.size_stat = Stat("On disk")
        self.table = Table(["Model", "Share"])
        self.note = Label(role="small", wrap=True)
        self.report.addLayout(row(self.parameters, self.tensors, self.size_stat, None, gap=32))
        self.report.addWidget(self.table, 1)
        self.report.addWidget(self.note)
        self.report.addWidget(rule())

    def start(self) -> None:
        values = self.form.values()
        out = values["out"] or new_folder_for(next(iter(values["sources"]), ""), values["method"])
        if config := self.form.parse(out=out):
            self.run(Job("merge", config))

    def show_result(self, result: MergeResult) -> None:
        self.parameters.set(f"{result.parameters:,}")
        self.tensors.set(f"{result.tensors:,}")
        self.size_stat.set(format_bytes(result.size_bytes))
        self.table.set_rows([(name, f"{share:.0%}") for name, share in result.shares])
        base = f"Changes were measured from {result.base}. " if result.base else ""
        self.note.setText(
            f"{base}A merge can lose what each model knew: try it in Chat before you rely on it."
        )
