"""What this computer does about a machine that is out of reach, or that still has a run. None needs a connection."""

import io
import json
import signal
from dataclasses import asdict

import pytest

from studio import files, garbage, jobs
from studio.cli.main import _interruptible
from studio.config import ExportConfig, ResumeConfig
from studio.devices import list_devices
from studio.errors import Damaged, StudioError
from studio.events import HandedOver, Monitor
from studio.gui.actions import trash
from studio.jobs import detached, messages, queue
from studio.jobs.job import Job
from studio.remote import agent, installation, machines, ssh
from studio.remote.link import Link, working_on
from studio.results.scores import NextStep
from studio.runs.folder import RunFolder
from tests.commands import whetstone
from tests.stored_runs import store_run


@pytest.fixture
def config(run_config):
    machines.add("box")
    return run_config({"machine": "box", "output_dir": None})


@pytest.fixture
def away(config):
    """The first of two queued runs, left on the machine."""
    queue.add(config, {"tuning.rank": [1, 2]})
    run = RunFolder(store_run(config, "away"))
    queue.run_next(lambda _, monitor: monitor.emit(HandedOver(run.path, "box")), Monitor())
    Link("box", "job", "a/away", {}).write(run)
    return run


@pytest.fixture
def attempts(monkeypatch):
    """Each attempt to connect, all of which fail."""
    made = []

    def fail(machine, *_):
        made.append(machine.name)
        raise ssh.Unreachable("box cannot be reached.")

    monkeypatch.setattr(ssh, "Shell", fail)
    return made


def test_an_outage_ends_the_queues_work_and_fails_no_item(config, attempts, capsys):
    queue.add(config, {"tuning.rank": [1, 2]})
    code, out = whetstone(capsys, "queue", "start")
    assert code == 2 and "box cannot be reached" in out and attempts == ["box"]
    assert [one.state for one in queue.standings()] == ["waiting", "waiting"]


def test_the_queue_starts_nothing_beside_a_run_that_it_left_there(away):
    started = []
    with pytest.raises(StudioError, match=r"still on box\. Catch up"):
        queue.run_next(lambda config, _: started.append(config), Monitor())
    assert not started and [one.state for one in queue.standings()] == ["detached", "waiting"]
    Link.remove(away)
    queue.run_next(lambda config, _: started.append(config), Monitor())
    assert len(started) == 1


def test_a_machine_is_needed_until_no_run_is_on_it_or_waits_for_it(away):
    box = machines.named("box")
    Link.remove(away)
    assert queue.needs(box) and not queue.needs(machines.add("another"))
    queue.remove(*(item.id for item in queue.items()))
    assert not queue.needs(box)
    Link("box", "job", "a/away", {}).write(away)
    assert queue.needs(box) and queue.needs(machines.add("box", folder="/larger/disk"))


def test_an_export_keeps_its_machine_from_being_switched_off_or_emptied(tiny_model, tmp_path, monkeypatch):
    box = machines.add("box")

    def connect(*_):
        assert queue.needs(box)
        with pytest.raises(StudioError, match="an export still needs box"):
            installation.remove(box, Monitor())
        raise ssh.Unreachable("box cannot be reached.")

    monkeypatch.setattr(ssh, "Shell", connect)
    config = {
        "source": str(tiny_model),
        "format": "safetensors",
        "out": str(tmp_path / "out"),
        "machine": "box",
    }
    with pytest.raises(ssh.Unreachable):
        jobs.export(ExportConfig.parse(config))
    assert not queue.needs(box)


def test_a_runs_page_follows_the_work_that_needs_its_machine(config, window, qtbot, monkeypatch):
    monkeypatch.setattr("studio.gui.run.homecoming.REFRESH_MS", 20)
    box = machines.update(machines.named("box"), devices=tuple(list_devices()))
    run = RunFolder(store_run(config, "home", state="stopped"))
    window.open_run(run.path)
    banner = window.screens.run.homecoming.banner
    qtbot.waitUntil(lambda: "can be switched off" in banner.text(), timeout=60_000)
    with working_on(box):
        qtbot.waitUntil(lambda: "Other work still needs box" in banner.text(), timeout=60_000)
    qtbot.waitUntil(lambda: "can be switched off" in banner.text(), timeout=60_000)
    Link("box", "job", "a/home", {}).write(run)
    qtbot.waitUntil(lambda: not banner.isVisible(), timeout=60_000)
    Link.remove(run)
    qtbot.waitUntil(banner.isVisible, timeout=60_000)
    run.update(state="finished")  # with no result here
    qtbot.waitUntil(lambda: not banner.isVisible(), timeout=60_000)


@pytest.mark.parametrize("machine", ["box", None])
def test_a_queued_run_holds_up_chat_and_export_only_if_it_trains_here(
    machine, config, window, settle, monkeypatch
):
    def refuse(*_):
        raise StudioError("Not today.")

    monkeypatch.setattr(Job, "__call__", refuse)
    queue.add(config.changed({"machine": machine}))
    unloaded = []
    window.trainer.starting.connect(lambda: unloaded.append("the chat's model"))
    window.trainer.start_queue()
    assert window.worker.busy == bool(unloaded) == (machine is None)
    settle()
    assert [one.error for one in queue.standings()] == ["Not today."]


def test_the_queue_trains_no_other_item_than_the_one_expected(config):
    first, second = queue.add(config, {"tuning.rank": [1, 2]})
    started = []
    for expected in (second, first):
        queue.run_next(lambda config, _: started.append(config.tuning.rank), Monitor(), expected)
    assert started == [1]


@pytest.mark.parametrize(("number", "is_left"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_computer_that_shuts_down_leaves_the_run_training(number, is_left):
    monitor = Monitor()
    with _interruptible(monitor):
        signal.raise_signal(number)
    assert monitor.cancelled and monitor.detached == is_left


def test_a_window_that_reconnects_also_tells_of_the_queue(away, attempts, window, settle):
    window.notices.offer_recovery()
    settle()
    assert attempts == ["box"] and window.notices.banner.text() == "A run is waiting in the queue."


def test_a_run_can_be_deleted_once_its_machine_is_forgotten(away):
    with pytest.raises(StudioError, match=r"still on box\..*forget it"):
        trash.Share.of(away.path)
    machines.forget(machines.named("box"))
    assert trash.Share.of(away.path).path == away.path


@pytest.mark.parametrize("key", ["trust_remote_code", "data.path", "machine", "model"])
def test_stored_advice_changes_only_how_a_run_trains(key, tmp_path):
    path = tmp_path / "advice.json"
    step = NextStep("train_longer", "Longer", "Why", {"training.epochs": 8})
    files.write_record(path, step, 1)
    assert files.read_record(path, NextStep, 1) == step
    files.write_json(path, {"format_version": 1, **asdict(step), "changes": {key: "theirs"}})
    with pytest.raises(Damaged):
        files.read_record(path, NextStep, 1)


def test_the_job_there_has_the_token_that_it_was_piped(tmp_path, monkeypatch):
    from huggingface_hub import get_token

    seen = []
    job = Job("resume", ResumeConfig(run_dir="run"))
    (tmp_path / agent.JOB).write_text(json.dumps({"job": job.to_json()}), encoding="utf-8")
    monkeypatch.setenv("HF_TOKEN", "hf_the_machines_own")
    monkeypatch.setattr("sys.stdin", io.StringIO("hf_sent"))
    monkeypatch.setattr(garbage, "owns_process", garbage.owns_process)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(detached, "_obey", lambda *_: None)
    monkeypatch.setattr(messages, "run", lambda *_: seen.append(get_token()))
    detached.main(tmp_path)
    assert seen == ["hf_sent"]
