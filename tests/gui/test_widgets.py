import threading

import numpy as np
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QTextDocument

from studio import garbage
from studio.config import TrainingConfig, TuningConfig
from studio.errors import StudioError
from studio.events import Log
from studio.gui import theme
from studio.gui.run.charts import smoothed
from studio.gui.widgets import Button, Form, Icon, Label, ProgressPanel, SourcePicker
from studio.gui.widgets.plot import Plot
from studio.gui.worker import Lane
from tests.stored_runs import store_run


def test_a_job_runs_elsewhere_and_reports_here(worker, settle):
    seen = []

    def job(monitor):
        monitor.log("half way")
        return threading.get_ident()

    def note(value):
        seen.append((value, threading.get_ident()))

    worker.submit(job, on_event=note, on_done=note)
    settle()
    here = threading.get_ident()
    assert seen[0] == (Log("half way"), here)
    assert seen[1][0] != here == seen[1][1]


@pytest.mark.parametrize(
    "error", [StudioError("Bad.", "Fix it.", field="model"), KeyError("x"), SystemExit(1)]
)
def test_a_failure_comes_without_frames_and_the_worker_goes_on(worker, settle, error):
    def job(monitor):
        raise error

    seen = []
    worker.submit(job, on_error=seen.append)
    worker.submit(lambda _: "next", on_done=seen.append)
    settle()
    assert seen[0].__traceback__ is None and seen[0].__context__ is None
    assert seen[0].field == getattr(error, "field", None)
    assert seen[1] == "next"


def test_light_work_passes_a_busy_worker_and_cancel_ends_it(qtbot, worker, settle):
    def endless(monitor):
        while True:
            monitor.progress("Copying", 3 * 2**32, 4 * 2**32, "bytes")
            threading.Event().wait(0.005)

    seen = []
    qtbot.addWidget(panel := ProgressPanel(worker))
    panel.run(endless, on_cancel=lambda: seen.append("cancelled"))
    worker.submit(lambda _: "light", on_done=seen.append, lane=Lane.QUICK)
    worker.submit(lambda _: "stale", on_done=seen.append).abandon()
    qtbot.waitUntil(lambda: seen == ["light"] and panel.bar.value() == 750)
    assert panel.label.text() == "Copying: 12.0 GB of 16.0 GB"
    panel.cancel_button.click()
    settle()
    assert seen == ["light", "cancelled"] and panel.isHidden()


def test_a_form_reads_numbers_as_typed_and_shows_errors_beside_them(qtbot):
    qtbot.addWidget(form := Form(TrainingConfig))
    assert form.parse() == TrainingConfig()
    form.editor("learning_rate").setText(" 2e-4 ")
    form.editor("eval_every").setText("AUTO")
    form.editor("epochs").setText("")
    assert form.parse() == TrainingConfig(learning_rate=2e-4)

    form.editor("seed").setText("-1")
    assert form.rows["seed"].isHidden()
    assert form.parse() is None
    assert form.rows["seed"].error.text().startswith("Seed cannot be")
    assert not form.rows["seed"].isHidden()


def test_a_form_leaves_out_what_does_not_apply(qtbot):
    qtbot.addWidget(form := Form(TuningConfig))
    config = TuningConfig(base_bits=4, targets=["q_proj", "v_proj"])
    form.set_values(config)
    assert form.parse() == config
    form.set_values({"kind": "full"})
    assert form.parse() == TuningConfig(kind="full")


def test_text_is_never_markup(qtbot):
    text = "<img src=x> a & b"
    qtbot.addWidget(button := Button(text, tip=text))
    tip = QTextDocument()
    tip.setHtml(button.toolTip())
    assert tip.toPlainText() == text
    assert button.shortcut().isEmpty()
    assert Label(text).textFormat() == Qt.TextFormat.PlainText


def test_the_plot_reads_out_the_point_under_the_pointer(qtbot):
    qtbot.addWidget(plot := Plot("Loss"))
    plot.set_series("loss", [1, 2, 3], [0.9, 0.5, 0.25], label="Training")
    plot.show()
    qtbot.waitExposed(plot)
    plot.grab()
    plot.canvas.scene().sigMouseMoved.emit(plot.view.getViewBox().mapViewToScene(QPoint(2, 0)))
    assert [text for text, _ in plot.legend.entries] == ["Step 2", "Training 0.5"]


def test_the_source_picker_offers_finished_runs(qtbot, run_config):
    path = store_run(run_config(), "R&D")
    (path / "final").mkdir()
    qtbot.addWidget(picker := SourcePicker())
    [action] = [action for action in picker.menu().actions() if action.text().startswith("R&&D")]
    with qtbot.waitSignal(picker.changed):
        action.trigger()
    assert picker.value() == str(path)


@pytest.mark.parametrize("name", ["light", "dark"])
def test_text_has_the_contrast_that_wcag_asks_for(name):
    def luminance(key):
        linear = [
            c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in theme.colour(key).getRgbF()
        ]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    theme.apply(name)
    pairs = [
        (ink, ground)
        for ink in ("text", "muted")
        for ground in ("window", "surface", "sidebar", "accent_soft")
    ]
    pairs += [(tone, f"{tone}_soft") for tone in ("accent", "success", "warning", "error")]
    for pair in [*pairs, ("on_accent", "accent")]:
        low, high = sorted(map(luminance, pair))
        assert high / low >= 4.5, pair


def test_an_icon_that_does_not_exist_fails_when_it_is_made():
    with pytest.raises(KeyError, match="no-such-icon"):
        Icon("no-such-icon")


def test_a_jobs_garbage_is_collected_at_once_but_on_the_windows_thread(worker, settle):
    class Cycle:
        def __del__(self):
            died_on.append(threading.get_ident())

    def job(monitor):
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        garbage.collect()
        return list(died_on)

    died_on, seen = [], []
    worker.submit(job, on_done=seen.append)
    settle()
    assert seen == [[threading.get_ident()]]


def test_smoothing_is_the_mean_of_the_neighbours_and_skips_gaps():
    assert list(smoothed(np.array([9, 3, np.nan, 1]))) == [9, 6, 2, 1]
    assert list(smoothed(np.array([]))) == []
