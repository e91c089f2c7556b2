"""What is sent and what is taken, with the real agent in this process in place of a connection."""

import json
import os
import random
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from studio import jobs
from studio.config import ResumeConfig
from studio.devices import Device
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs import remote_training
from studio.remote import machines, mirror, transfer
from studio.remote.agent import Agent, run_job
from studio.remote.connection import Connection
from studio.remote.inputs import FurtherThere, Inputs
from studio.remote.link import Link
from studio.remote.places import Places
from studio.remote.transfer import File, Inbox, Outbox
from studio.runs import checkpoint
from studio.runs.folder import RunFolder
from tests import tiny
from tests.training.runs import column, stopping_at, train


class Direct(Connection):
    def __init__(self, root):
        super().__init__(machines.add("box"), Monitor())
        self.folder = str(root)
        self.agent = Agent(root)
        self.sent = 0
        self.tamper = lambda request, answer: answer

    def call(self, request, payload=b"", **arguments):
        self.agent.payload = payload
        self.sent += len(payload)
        answer = self.tamper(request, getattr(self.agent, request)(**json.loads(json.dumps(arguments))))
        return (None, answer) if isinstance(answer, bytes) else (answer, b"")


def send(connection, run):
    inputs = Inputs(Monitor())
    inputs.add_run(run, run.config())
    return inputs.send(connection), inputs.slot(connection, run.path)


def tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_copy_goes_on_where_it_was_cut_and_sends_nothing_twice(tmp_path):
    (tmp_path / "from/inner").mkdir(parents=True)
    large = random.Random(0).randbytes(2**20)
    for name, content in {"large": large, "inner/twin": large, "empty": b"", "é 1": b"1"}.items():
        (tmp_path / "from" / name).write_bytes(content)
    read = []

    class Counted(Outbox):
        def read(self, spans):
            read.append(sum(length for _, _, length in spans))
            return super().read(spans)

    def cut(done, total):
        if done:
            raise ConnectionError

    source, target = Counted(tmp_path / "from"), Inbox(tmp_path / "to", tmp_path / "spool")
    wanted = [source.describe(name) for name in tree(tmp_path / "from")]
    with pytest.raises(ConnectionError):
        transfer.copy(wanted, source, target, cut)
    assert 0 < sum(read) < len(large) and not (tmp_path / "to").exists()
    for _ in range(2):
        transfer.copy(wanted, source, target, lambda *_: None)
        target.commit(wanted)
    assert tree(tmp_path / "to") == tree(tmp_path / "from") and sum(read) == len(large) + 1


def test_bytes_that_were_damaged_on_the_way_never_show(tmp_path):
    target = Inbox(tmp_path / "to", tmp_path / "spool")
    wanted = [File.of("a", b"right")]
    target.missing(wanted)
    target.append([(wanted[0].checksum, 0, 5)], b"wrong")
    with pytest.raises(StudioError, match="changed while it was being copied"):
        target.commit(wanted)
    assert not (tmp_path / "to").exists() and target.missing(wanted) == {wanted[0].checksum: 0}


@pytest.mark.parametrize(
    "name",
    [
        "../a",
        "/a",
        "final/../../a",
        "",
        "a//b",
        "./a",
        *(["a\\..\\b", "C:a", "a:b"] if os.name == "nt" else []),
    ],
)
def test_a_name_cannot_leave_its_folder(name):
    with pytest.raises(ValueError, match="not inside"):
        File.of(name, b"")


def test_only_a_path_within_a_copy_is_brought_home(tmp_path):
    copies = Places({str(tmp_path / "model"): "/there/model"})
    assert copies.here("/there/model/a/b") == str(tmp_path / "model/a/b")
    for name in ("/there/model/../../a", "/there/model2", "/etc/a"):
        assert copies.here(name) == name
    assert copies.there(f"{tmp_path / 'model'}:train") == "/there/model:train"


def test_a_run_on_a_run_goes_with_its_base_and_its_data_and_nothing_else(run_config, tiny_model, tmp_path):
    laptop = tmp_path / "laptop"
    base = shutil.copytree(tiny_model, laptop / "base")
    (laptop / "data/images").mkdir(parents=True)
    tiny.write_jsonl(laptop / "data/train.jsonl", tiny.questions())
    for private in ("data/images/me.png", "base/training_args.bin", "diary.txt"):
        (laptop / private).write_text("private", encoding="utf-8")
    settings = {"model": str(base), "data.path": f"{laptop / 'data'}:train"}
    parent = train(run_config, laptop / "parent", settings)
    settings["model"] = str(parent / "final")
    whole = column(train(run_config, laptop / "whole", settings))
    run = RunFolder(train(run_config, laptop / "run", settings, stopping_at(2)))
    (run.path / "notes.txt").write_text("private", encoding="utf-8")

    connection = Direct(tmp_path / "there")
    copies, slot = send(connection, run)
    sent = connection.sent
    send(connection, run)
    assert connection.sent == sent and b"private" not in tree(tmp_path / "there").values()

    laptop.rename(
        tmp_path / "asleep"
    )  # One disk serves both here, which would hide a path that was not changed.
    jobs.resume(slot.path)
    (tmp_path / "asleep").rename(laptop)
    mirror.pull(run, slot, copies, lambda *_: None)
    connection.agent._outbox.close()
    shutil.rmtree(tmp_path / "there")
    assert column(run.path) == whole and run.status().state == "finished"
    checkpoint.verify(run.final)
    assert jobs.resume(ResumeConfig(run_dir=str(run.path), max_steps=5)).step == 5


@pytest.fixture
def sent(run_config, tmp_path):
    """A run that was stopped here, and has gone on there: its folder here, and the arguments of a pull."""
    settings = {"training.checkpoint_every": 1, "training.keep_checkpoints": 1}
    run = RunFolder(train(run_config, tmp_path / "run", settings, stopping_at(1)))
    copies, slot = send(Direct(tmp_path / "there"), run)
    jobs.resume(slot.path)
    return run, slot, copies


def test_the_mirror_is_a_whole_run_at_every_moment_of_a_pull(sent, monkeypatch):
    run, slot, copies = sent
    moments = []

    def checked(change):
        def changed(source, target):
            result = change(source, target)
            newest = run.checkpoints()[-1]
            checkpoint.verify(newest, to_resume=True)
            assert len(column(run.path)) >= checkpoint.checkpoint_step(newest)
            assert run.final.exists() or not run.has_finished()
            moments.append(target)
            return result

        return changed

    monkeypatch.setattr(Path, "replace", checked(Path.replace))
    monkeypatch.setattr(Path, "rename", checked(Path.rename))
    mirror.pull(run, slot, copies, lambda *_: None)
    assert run.final in moments and [path.name for path in run.checkpoints()] == ["step-4"]


@pytest.mark.parametrize("has_only_grown", [True, False])
def test_of_a_long_history_only_the_new_lines_come(has_only_grown, sent):
    run, slot, copies = sent
    own, theirs = (folder / "metrics.jsonl" for folder in (run.path, Path(slot.path)))
    long = b"\n" * 2**20
    theirs.write_bytes(theirs.read_bytes() + long)
    mirror.pull(run, slot, copies, lambda *_: None)
    theirs.write_bytes(theirs.read_bytes() + b"new" if has_only_grown else b"new" + theirs.read_bytes())
    came = []
    slot.connection.tamper = lambda request, answer: (request == "read" and came.append(answer)) or answer
    mirror.pull(run, slot, copies, lambda *_: None)
    assert own.read_bytes() == theirs.read_bytes()
    assert b"".join(came) == (b"new" if has_only_grown else theirs.read_bytes())


def test_settings_from_there_give_no_trust_and_name_no_file(sent, tmp_path):
    run, slot, copies = sent
    before = run.config()
    changes = {
        "trust_remote_code": True,
        "data.path": str(tmp_path / "diary"),
        "machine": "other",
        "training.seed": 7,
    }
    RunFolder(slot.path).config().changed(changes).save(Path(slot.path, "run.toml"))
    run.rename("Mine")
    mirror.pull(run, slot, copies, lambda *_: None)
    assert run.config() == before.changed({"training.seed": 7})
    assert not run.asks_for_trust() and run.status().name == "Mine"


def test_a_file_from_there_that_is_not_the_runs_is_refused(sent, tmp_path):
    run, slot, copies = sent
    planted = asdict(File.of("a", b"").with_text("planted"))
    slot.connection.tamper = lambda request, answer: [*answer, planted] if request == "offer" else answer
    before = tree(run.path)
    for name in ("../outside", "notes.txt", "remote.json", "run.edits.json"):
        planted["name"] = name
        with pytest.raises(StudioError, match="does not accept"):
            mirror.pull(run, slot, copies, lambda *_: None)
    assert tree(run.path) == before and not (tmp_path / "outside").exists()


def test_the_planner_fits_a_run_to_another_machines_gpus(run_config):
    cards = tuple(
        Device(f"cuda:{n}", f"GPU:{n}", "cuda", 2**33, free, capability=(8, 0), machine="box")
        for n, free in enumerate([2**33, 2**10])
    )
    machines.update(machines.add("box"), devices=cards)
    plan = jobs.plan(run_config({"machine": "box", "device": "auto"}))
    assert plan.chosen.device == "cuda:0" and [one.fits for one in plan.elsewhere["box"]] == [True, False]
    assert not jobs.plan(run_config({"machine": "box", "device": "cuda:0,cuda:1"})).chosen.fits


def test_a_run_that_is_deleted_just_before_its_last_pull_does_not_count_as_home(sent):
    run, slot, copies = sent
    shutil.rmtree(slot.path)
    with pytest.raises(mirror.Gone):
        mirror.pull(run, slot, copies, lambda *_: None)


def test_a_file_that_an_adapter_names_as_its_base_is_not_sent(tmp_path):
    for name in ("home/key", "home/config.json", "home/notes.txt", "adapter/adapter_model.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"private" if name.startswith("home") else b"")
    for named in ("home/key", "home/config.json", "home"):
        config = json.dumps({"base_model_name_or_path": str(tmp_path / named)})
        (tmp_path / "adapter/adapter_config.json").write_bytes(config.encode())
        inputs = Inputs(Monitor())
        inputs.add_model(str(tmp_path / "adapter"))
        inputs.send(Direct(tmp_path / "there"))
        assert tree(tmp_path / "there") and b"private" not in tree(tmp_path / "there").values()


def test_a_new_run_in_a_moved_runs_folder_leaves_that_ones_result_there(sent, run_config, tmp_path):
    run, slot, _ = sent
    run.path.rename(tmp_path / "moved")
    run.create(run_config())
    run.update(created="2001-01-01T00:00:00+00:00")
    send(slot.connection, run)
    assert RunFolder(slot.path).has_finished()


@pytest.mark.parametrize(
    ("trains_here", "remedy"),
    [(False, "Resume the run there"), (True, "cannot be joined. To keep that copy")],
)
def test_a_copy_that_went_further_there_is_replaced_only_once_it_is_given_up(
    trains_here, remedy, sent, tmp_path
):
    run, slot, _ = sent
    job = tmp_path / "there/jobs" / f"{run_job(slot.name)}left"
    job.mkdir(parents=True)
    before = tree(Path(slot.path))
    if trains_here:
        jobs.resume(run.path, stopping_at(2))
    with pytest.raises(StudioError, match=rf"went on to step 4\..*{remedy}.*rm -r .*{job.name}") as refusal:
        send(slot.connection, run)
    assert tree(Path(slot.path)) == before and isinstance(refusal.value, FurtherThere) != trains_here
    job.rmdir()
    send(slot.connection, run)
    assert not RunFolder(slot.path).final.exists()


def test_a_copy_that_is_in_use_there_is_not_written_in(sent, monkeypatch):
    run, slot, _ = sent
    monkeypatch.setattr("studio.remote.agent._END_SECONDS", 0)
    with RunFolder(slot.path).locked(), pytest.raises(StudioError, match="has not stopped yet"):
        send(slot.connection, run)
    assert RunFolder(slot.path).has_finished()


def test_a_result_comes_home_though_the_folder_of_its_job_has_gone(sent, monkeypatch):
    run, slot, copies = sent
    Link("box", "job", slot.name, dict(copies.copies)).write(run)
    slot.connection.open = lambda: None
    monkeypatch.setattr(remote_training, "Connection", lambda *_: slot.connection)
    assert jobs.resume(run.path).state == "finished" and not run.link.exists()
    assert (run.path / "metrics.jsonl").read_bytes() == Path(slot.path, "metrics.jsonl").read_bytes()
