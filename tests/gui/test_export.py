import os

import pytest

from studio import jobs
from studio.files import format_bytes
from studio.gui.export.snippet import SnippetBox
from studio.gui.export.view import ExportView
from studio.runs.folder import RunFolder
from tests import tiny
from tests.export import support


@pytest.fixture
def view(qtbot, worker, settle, tiny_model):
    view = ExportView(worker)
    qtbot.addWidget(view)
    view.show()
    assert not view.export_button.isEnabled()
    view.open_source(str(tiny_model))
    settle()
    return view


def test_several_types_are_sized_exported_and_plotted(view, settle, dialogs):
    assert not view.choices["adapter"].isEnabled() and "no adapter" in view.choices["adapter"].text.text()
    assert view.types.sizes["Q8_0"].text() == format_bytes(view.options.sizes["Q8_0"])
    view.types.boxes["Q8_0"].click()
    view.export_button.click()
    settle()
    small, large = view.result_panel.result.models
    assert (small.kind, large.kind) == ("Q4_K_M", "Q8_0") and view.result_panel.verdict.property(
        "tone"
    ) == "success"
    points = view.result_panel.plot.series
    assert points["Q8_0"].x[0] > points["Q4_K_M"].x[0] and points["Q8_0"].y[0] < points["Q4_K_M"].y[0]
    view.result_panel.open_button.click()
    assert dialogs.opened[0].toLocalFile() == view.result_panel.result.folder.as_posix()


def test_replacing_an_export_is_asked_and_a_full_folder_gets_a_new_one(view, settle, dialogs, tmp_path):
    (tmp_path / "holiday.jpg").touch()
    view.choose("safetensors")
    view.out.choose(tmp_path)
    weights, stamps = tmp_path / "tiny-llama-safetensors" / "export_metadata.json", []
    for dialogs.agree in (False, False, True):
        view.export_button.click()
        settle()
        stamps.append(weights.stat().st_mtime_ns)
    assert len(dialogs.asked) == 2 and stamps[0] == stamps[1] != stamps[2]


def test_cancel_writes_nothing(view, settle, tmp_path):
    view.out.choose(tmp_path / "out")
    view.export_button.click()
    view.progress.cancel_button.click()
    settle()
    assert (
        "Cancelled" in view.banner.text() and not any(tmp_path.iterdir()) and view.export_button.isEnabled()
    )


def test_a_failed_check_is_not_shown_as_success(view, settle, monkeypatch):
    monkeypatch.setattr(*support.unconverted())
    view.types.set_value(["Q4_0", "F16"])
    view.export_button.click()
    settle()
    assert (
        view.result_panel.verdict.property("tone") == "error"
        and "Do not use" in view.result_panel.verdict.text()
    )
    assert not view.result_panel.upload_button.isEnabled() and not view.result_panel.ollama_button.isEnabled()


def test_a_model_without_gguf_or_a_wrong_path_is_explained(view, settle, tmp_path):
    support.save_model(tmp_path / "neox", "gpt_neox")
    view.open_source(str(tmp_path / "neox"))
    settle()
    assert view.format == "safetensors" and "unavailable" in view.choices["gguf"].text.text()
    view.open_source(str(tmp_path / "nothing"))
    settle()
    assert "no model" in view.banner.text() and not view.export_button.isEnabled()


def test_the_result_goes_to_the_hub_and_to_ollama(view, settle, dialogs, monkeypatch, tmp_path):
    view.export_button.click()
    settle()
    dialogs.text = "tiny"
    with support.hub_stand_in(monkeypatch, tmp_path) as hub:
        view.result_panel.upload_button.click()
        settle()
    assert hub.repos["me/tiny"]["private"] and hub.url in view.result_panel.notice.text()
    with support.ollama_server(tmp_path) as ollama:
        monkeypatch.setenv("OLLAMA_HOST", ollama.host)
        for _ in range(2):
            view.result_panel.ollama_button.click()
            settle()
        assert ollama.names() == ["tiny"] and dialogs.asked[-1] == "Replace it?"


def test_without_ollama_the_button_says_how_to_get_it(view, settle, dialogs, monkeypatch, tmp_path):
    panel = view.result_panel
    with monkeypatch.context() as patch:
        support.hide_ollama(patch, tmp_path)
        view.export_button.click()
        settle()
        assert panel.ollama_button.isVisible() and "Get Ollama" in panel.ollama_button.text()
        panel.ollama_button.click()
        settle()
    assert "Install it from ollama.com" in panel.notice.text() and not dialogs.asked
    panel.notice.buttons[0].click()
    assert dialogs.opened[0].toString() == "https://ollama.com/download"
    dialogs.text = "tiny"
    with support.ollama_server(tmp_path) as ollama:
        monkeypatch.setenv("OLLAMA_HOST", ollama.host)
        support.hide_ollama(monkeypatch, tmp_path)
        panel.ollama_button.click()
        settle()
        assert ollama.names() == ["tiny"] and "Add to Ollama" in panel.ollama_button.text()


def cells(view):
    table = view.result_panel.table
    return {table.horizontalHeaderItem(x).text(): table.item(0, x).text() for x in range(table.columnCount())}


def test_it_shows_the_training_kept_and_that_the_run_is_unfinished(window, settle, run_config):
    folder = RunFolder(jobs.train(run_config({"evaluation.samples": 0})).run_dir)
    folder.drop_result()
    folder.update(state="stopped", total_steps=9)
    view = window.go(window.screens.export)
    view.open_source(str(folder.path))
    settle()
    view.choose("safetensors")
    view.export_button.click()
    settle()
    panel = view.result_panel
    assert cells(view)["Kept"] == "100%"
    assert not panel.table.horizontalScrollBar().maximum()
    assert panel.basis.text() == panel.result.models[0].check.basis and "for the base" in panel.basis.text()
    view.form.editor("precision").changed.emit(0)
    settle()
    assert panel.warnings.isVisible() and "step 4 of 9" in panel.warnings.text()


def test_it_says_when_a_small_update_is_written_in_fp32(view, settle, run_config, tmp_path):
    base = tiny.save(tmp_path / "base")
    tiny.model().bfloat16().save_pretrained(base)
    small = {"model": str(base), "training.precision": "bf16", "training.learning_rate": 1e-5}
    view.open_source(str(jobs.train(run_config(small | {"evaluation.samples": 0})).run_dir))
    settle()
    view.choose("safetensors")
    view.export_button.click()
    settle()
    assert cells(view)["Type"] == "fp32"
    assert view.result_panel.warnings.isVisible() and "written in fp32" in view.result_panel.warnings.text()


def test_the_bits_of_the_base_are_offered_only_for_merging_qlora(view, settle, run_config):
    view.form.show_advanced(True)
    line = view.form.rows["base_bits"]
    assert not line.isVisible()
    view.open_source(str(jobs.train(run_config({"tuning.base_bits": 4, "evaluation.samples": 0})).run_dir))
    settle()
    offered = {}
    for destination in ("adapter", "gguf", "safetensors"):
        view.choose(destination)
        offered[destination] = line.isVisible()
    assert offered == {"adapter": False, "gguf": True, "safetensors": True}

    divergences = []
    for bits in ("auto", 16):
        line.editor.set_value(bits)
        view.export_button.click()
        settle()
        divergences.append(view.result_panel.result.models[0].check.kl_divergence)
    assert divergences[0] < divergences[1] / 10


def test_earlier_exports_come_back_with_their_snippets(view, settle, qapp, tiny_model, tmp_path):
    made = [
        support.export(tiny_model, tmp_path / kind, kind, check=False) for kind in ("gguf", "safetensors")
    ]
    view.open_source(str(tiny_model))
    settle()
    panel = view.result_panel
    assert view.past.count() == 2 and panel.isVisible() and panel.result == made[1]
    view.past.set_value(made[0].folder)
    view.past.activated.emit(1)
    panel.snippet.copy_button.click()
    copied = qapp.clipboard().text().replace(os.environ["OLLAMA_HOST"], "127.0.0.1:11434")
    assert copied in (made[0].folder / "README.md").read_text(encoding="utf-8")
    assert "'tiny-llama'" in qapp.clipboard().text()


def test_all_of_a_long_snippet_is_in_view(qtbot):
    box = SnippetBox()
    qtbot.addWidget(box)
    code = "first\n" + "word " * 60 + "x" * 200 + "\nlast"
    box.show_code("Call it", code)
    for width in (700, 300):
        box.resize(width, 100)
        box.grab()
        qtbot.waitUntil(lambda: box.code.document().size().height() <= box.code.viewport().height())
        assert box.code.horizontalScrollBar().maximum() == 0 and box.code.toPlainText() == code
