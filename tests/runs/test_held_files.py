"""Other programs hold files, as they do on Windows, and nothing is lost."""

import errno
import mmap
import os
import stat
import struct
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from studio import checksums, disk, files, jobs, paths, staging
from studio.config import ExportConfig, MergeConfig
from studio.data import cache
from studio.data.writers import write_rows
from studio.engine.train.micro_batches import GradientAccumulator
from studio.engine.train.objectives.sft import Sft
from studio.engine.train.optimizer import Optimizer
from studio.errors import Damaged, StudioError, explain
from studio.events import Evaluation, Monitor, RunStarted, Step
from studio.jobs import past_exports
from studio.models.source import Adapter, Source
from studio.runs.folder import RunFolder
from studio.runs.metrics import Recorder
from tests import windows
from tests.training.runs import assert_same_run, column, stopping_at, train


@pytest.fixture(autouse=True)
def on_windows(monkeypatch):
    windows.imitate(monkeypatch)
    monkeypatch.setattr(disk, "PATIENCE_S", 0.05)


@pytest.fixture
def held():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def briefly(monkeypatch, held):
    """What is `held` is let go as soon as anyone waits for it."""
    monkeypatch.setattr(disk, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: held.close()))
    return held


@pytest.fixture
def note(tmp_path):
    path = tmp_path / "folder" / "note.txt"
    files.write_text(path, "old")
    return path


def test_the_imitation_refuses_what_windows_does(note, tmp_path):
    with note.open("rb") as file:
        view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for change in (note.unlink, lambda: note.parent.rename(tmp_path / "other")):
        with pytest.raises(PermissionError):
            change()
    view.close()
    note.unlink()


def write_anew(note):
    with files.new_file(note) as staged:
        staged.write_bytes(b"new")


CHANGES = {
    "write_text": (lambda note: files.write_text(note, "new"), {"note.txt": b"new"}),
    "new_file": (write_anew, {"note.txt": b"new"}),
    "rename": (lambda note: disk.rename(note, note.with_name("b")), {"b": b"old"}),
    "delete": (disk.delete, {}),
    "delete a folder": (lambda note: disk.delete(note.parent), {}),
    "remove_folder": (lambda note: files.remove_folder(note.parent), {}),
}


@pytest.mark.parametrize("obstacle", ["a reader", "read-only"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_gets_past(name, obstacle, note, briefly, tmp_path):
    if obstacle == "a reader":
        briefly.enter_context(note.open("rb"))
    else:
        note.chmod(stat.S_IREAD)
    change, expected = CHANGES[name]
    change(note)
    assert {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == expected


def test_a_folder_goes_once_its_pending_deletes_have(note, briefly, monkeypatch):
    real = os.rmdir
    pending = [note]
    briefly.callback(pending.clear)

    def rmdir(path, **options):
        if pending:
            raise windows.refusal(windows.DIR_NOT_EMPTY, path)
        real(path, **options)

    monkeypatch.setattr(os, "rmdir", rmdir)
    disk.delete(note.parent)
    assert not note.parent.exists()


def test_a_read_waits_while_the_file_is_being_replaced(note, briefly, monkeypatch):
    files.write_json(note, {"a": 1})
    locked = [note]
    briefly.callback(locked.clear)
    windows.lock(monkeypatch, locked.__contains__)
    assert files.read_json(note) == {"a": 1}


def test_the_windows_thread_hardly_waits_and_its_jobs_do(note, qtbot, monkeypatch):
    from studio.gui import app
    from studio.gui.worker import Worker

    def seconds_waited(*_):
        clock = [0.0]
        fake = SimpleNamespace(monotonic=lambda: sum(clock), sleep=clock.append)
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(disk, "time", fake)
            files.read_json(note)
        return sum(clock)

    def event_loop():
        waits.append(seconds_waited())
        worker.submit(seconds_waited, on_done=waits.append)
        qtbot.waitUntil(lambda: len(waits) == 2, timeout=60_000)

    waits, worker = [], Worker()
    windows.lock(monkeypatch, note.__eq__)
    monkeypatch.setattr(disk, "PATIENCE_S", 10.0)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # to put it back
    for name in ("prepare_process", "QTimer"):
        monkeypatch.setattr(app, name, Mock())
    monkeypatch.setattr(app, "QApplication", lambda _: Mock(exec=event_loop))
    monkeypatch.setattr(app, "Window", lambda: Mock(worker=worker))
    app.run()
    assert waits[0] < 0.5 < 10 <= waits[1]


def test_a_file_that_stays_open_is_named_with_the_remedy(note):
    with note.open("rb"), pytest.raises(OSError) as caught:
        files.write_text(note, "new")
    assert str(note) in explain(caught.value).cause
    assert "Close any program" in explain(caught.value).remedy
    assert [path.read_bytes() for path in note.parent.iterdir()] == [b"old"]


def test_answers_are_kept_if_their_sheet_is_open(tmp_path):
    out = tmp_path / "answers.jsonl"
    out.write_bytes(b"old")
    with out.open("rb"), pytest.raises(StudioError, match=r"saved as answers-2\.jsonl"):
        write_rows(out, ["a"], [{"a": 1}])
    assert out.read_bytes() == b"old"
    assert files.read_json(tmp_path / "answers-2.jsonl") == {"a": 1}


def exported(model, out):
    """Exports once, and gives the settings that would replace that export."""
    config = ExportConfig.parse(
        {"source": str(model), "format": "safetensors", "out": str(out), "check": False, "overwrite": True}
    )
    jobs.export(config)
    return config


def test_an_export_that_is_in_use_is_not_half_replaced(tiny_model, tmp_path):
    out = tmp_path / "out"
    config = exported(tiny_model, out)
    before = {path: path.read_bytes() for path in out.iterdir()}
    with (out / "model.safetensors").open("rb"), pytest.raises(OSError, match=r"model\.safetensors"):
        jobs.export(config)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_text_is_written_with_the_same_bytes_everywhere(note):
    files.write_text(note, "é\n\x1a")
    assert note.read_bytes() == b"\xc3\xa9\n\x1a"


@pytest.mark.parametrize("has_links", [True, False])
def test_a_folder_appears_while_a_scanner_holds_its_files(has_links, tmp_path, held, monkeypatch):
    if not has_links:
        monkeypatch.setattr(disk, "link", lambda *_: False)
    with files.new_folder(tmp_path / "out") as staged:
        for name in ("free", "weights", "deeper/weights"):
            files.write_text(staged / name, name)
        checksums.seal(staged)
        for path in staged.rglob("weights"):
            held.enter_context(path.open("rb"))
    checksums.verify(tmp_path / "out")
    held.close()
    staging.sweep()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_half_a_folder_is_taken_back(tmp_path, held, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "link", lambda *_: False)
    monkeypatch.setattr(disk, "copy", full)
    with pytest.raises(OSError, match="No space"), files.new_folder(tmp_path / "out") as staged:
        files.write_text(staged / "a", "a")
        files.write_text(staged / "b", "b")
        held.enter_context((staged / "b").open("rb"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("last", "bytes_copied"), [("config.json", 0), ("export_metadata.json", 9)])
def test_an_export_that_is_killed_as_it_arrives_is_damaged(
    tiny_model, tmp_path, monkeypatch, last, bytes_copied
):
    def move(source, target):
        if source.name == last:
            if bytes_copied:
                target.write_bytes(source.read_bytes()[:bytes_copied])
            raise KeyboardInterrupt
        source.rename(target)

    out = tmp_path / "out"
    config = exported(tiny_model, out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "_renamed", lambda *_: False)
        patch.setattr(files, "_move", move)
        patch.setattr(files, "_undo", lambda *_: None)  # A kill leaves no time for it.
        jobs.export(config)
    assert not past_exports.exports_of(str(tiny_model))
    for kind in (Source, Adapter):
        with pytest.raises(Damaged):
            kind.at(out)

    monkeypatch.setattr(files, "_renamed", lambda *_: False)
    jobs.export(config)
    assert [past.result.folder for past in past_exports.exports_of(str(tiny_model))] == [out]
    assert not list(out.glob(".*"))


def test_a_list_of_arrivals_that_outlasts_them_goes_when_the_folder_is_opened(tmp_path):
    (tmp_path / "README.md").write_bytes(b"short")
    files.write_json(tmp_path / files.ARRIVING, {"format_version": 1, "sizes": {"README.md": 5}})
    files.require_whole(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]


def test_a_damaged_cache_is_rebuilt_while_it_is_being_read():
    def build(folder):
        for name in ("ids.bin", "about.json"):
            (folder / name).write_bytes(b"whole")

    first = cache.cached("rows", build, Monitor())
    with (first / "ids.bin").open("rb"):
        (first / "about.json").write_bytes(b"wh")
        assert (cache.cached("rows", build, Monitor()) / "about.json").read_bytes() == b"whole"


def test_a_sample_whose_copy_was_cut_short_is_copied_again(monkeypatch):
    def killed(source, target):
        target.write_bytes(source.read_bytes()[:5])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.copyfile", killed)
        paths.samples_dir()
    for sample in paths.resource("samples").iterdir():
        assert (paths.samples_dir() / sample.name).read_bytes() == sample.read_bytes()


def test_a_run_ends_well_under_readers_that_never_let_go(run_config, tmp_path, held):
    run = tmp_path / "run"
    changes = {"training.checkpoint_every": 1, "training.keep_checkpoints": 1, "data.validation_split": 0}
    train(run_config, run, changes, stopping_at(1))
    for name in ("metrics.jsonl", "events.jsonl", "checkpoints/step-1/state.json"):
        held.enter_context((run / name).open("rb"))

    def hold_status(event):
        if isinstance(event, RunStarted):
            held.enter_context((run / "status.json").open("rb"))

    assert jobs.resume(run, Monitor(hold_status)).state == "finished"
    status = RunFolder(run).status()
    assert (status.state, status.step) == ("finished", 4)
    assert column(run, "step") == [1, 2, 3, 4]
    assert [path.name for path in RunFolder(run).checkpoints()] == ["step-1", "step-4"]


def test_history_that_cannot_be_written_catches_up(run_config, tmp_path, monkeypatch):
    steps = []
    windows.lock(
        monkeypatch,
        lambda path: steps[-1:] in ([1], [2]) and (path.suffix == ".jsonl" or "tfevents" in path.name),
    )
    monitor = Monitor(lambda event: isinstance(event, Step) and steps.append(event.step))
    changes = {"training.tensorboard": True, "data.validation_split": 0}
    run = train(run_config, tmp_path / "run", changes, monitor)
    assert column(run, "step") == [1, 2, 3, 4]
    [log] = (run / "tensorboard").iterdir()
    assert log.read_bytes().count(b"grad_norm") == 4


def test_half_a_line_from_a_full_disk_is_written_over(tmp_path, monkeypatch):
    recorder = Recorder(tmp_path, 0)
    real = Path.open

    def full(path, mode):
        with real(path, mode) as file:
            file.write(b'{"step": 1, "ev')
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        recorder.record(Evaluation(1, 0.5))
    recorder.close()
    assert column(tmp_path, "eval_loss") == [0.5]


def test_tensorboards_records_are_those_that_tensorboardx_writes(tmp_path):
    from tensorboardX import SummaryWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    def payloads(folder):
        [log] = folder.glob("events.out.*")
        rest = log.read_bytes()
        while rest:
            [length] = struct.unpack("<Q", rest[:8])
            yield rest[12 : 12 + length]
            rest = rest[16 + length :]

    def events(folder):
        parsed = map(Event.FromString, payloads(folder))
        return [(e.step, e.file_version, e.session_log.status, e.summary) for e in parsed]

    recorder = Recorder(tmp_path, 2, tensorboard=True)
    recorder.record(Evaluation(3, 0.5))
    with SummaryWriter(str(tmp_path / "theirs"), purge_step=3) as writer:
        writer.add_scalar("eval_loss", 0.5, 3)
    assert events(tmp_path / "tensorboard")[-2:] == events(tmp_path / "theirs")[-2:]
    framed = RecordWriter(str(tmp_path / "framed"))
    for payload in payloads(tmp_path / "tensorboard"):
        framed.write(payload)
    framed.close()
    assert (tmp_path / "framed").read_bytes() == next((tmp_path / "tensorboard").iterdir()).read_bytes()


def failing(monkeypatch, owner, name, call):
    """The method does its work, and on that call fails afterwards."""
    calls, real = iter(range(1, 100)), getattr(owner, name)

    def method(*arguments):
        result = real(*arguments)
        if next(calls) == call:
            raise OSError(errno.EIO, "Input/output error", "data")
        return result

    monkeypatch.setattr(owner, name, method)


def test_a_run_that_fails_keeps_its_steps(run_config, tmp_path, monkeypatch):
    changes = {"data.validation_split": 0, "tuning.dropout": 0.2}
    unbroken = train(run_config, tmp_path / "unbroken", changes)
    failing(monkeypatch, Sft, "loss", 3)
    with pytest.raises(OSError, match="Input/output"):
        train(run_config, tmp_path / "run", changes)
    folder = RunFolder(tmp_path / "run")
    assert (folder.status().state, folder.checkpoints()) == ("failed", [folder.checkpoint(2)])
    jobs.resume(folder.path)
    assert_same_run(folder.path, unbroken)


def test_a_best_step_that_was_saved_before_its_validation_reports_its_own_loss(
    run_config, tmp_path, monkeypatch
):
    losses = iter([9.0, OSError(errno.EIO, "Input/output error"), 1.0, 5.0])

    def validate(_):
        if isinstance(loss := next(losses), OSError):
            raise loss
        return [loss]

    monkeypatch.setattr(GradientAccumulator, "validate", validate)
    monkeypatch.setattr(Sft, "metrics", ())
    changes = {"training.max_steps": 2, "training.eval_every": 1, "training.early_stopping": 1}
    with pytest.raises(OSError, match="Input/output"):
        train(run_config, tmp_path / "run", changes)
    assert jobs.resume(tmp_path / "run").metrics["eval_loss"] == 1.0


def test_weights_from_the_middle_of_a_step_are_not_kept(run_config, tmp_path, monkeypatch):
    failing(monkeypatch, Optimizer, "step", 3)
    with pytest.raises(OSError, match="Input/output"):
        train(run_config, tmp_path / "run", {"data.validation_split": 0})
    assert RunFolder(tmp_path / "run").checkpoints() == []


def test_whetstone_itself_holds_nothing_that_it_moves(run_config, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_join", None)  # the way round a held folder
    changes = {"objective.kind": "distill", "objective.teacher": str(tiny_model), "tuning.kind": "full"}
    run = train(run_config, tmp_path / "run", changes | {"training.max_steps": 2})
    for kind in ("safetensors", "gguf"):
        jobs.export(ExportConfig.parse({"source": str(run), "format": kind, "out": str(tmp_path / kind)}))
    sources = [str(run), str(tmp_path / "safetensors")]
    jobs.merge(MergeConfig.parse({"sources": sources, "method": "linear", "out": str(tmp_path / "merged")}))
    assert not list(tmp_path.rglob("*.partial"))
