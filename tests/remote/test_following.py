"""Catching up with a job: the real agent in this process, and a journal that the test writes."""

import shutil

import pytest

from studio import files, jobs
from studio.config import ResumeConfig
from studio.errors import Cancelled, StudioError
from studio.events import Log, Monitor, RunStarted
from studio.jobs import messages, queue, remote_results, remote_training
from studio.jobs.job import Job
from studio.remote import agent, mirror, ssh
from studio.remote.link import Link
from studio.runs.folder import RunFolder
from tests.remote.test_copies import Direct, send
from tests.stored_runs import store_run

SAFE = Log("Everything is safely here, so box can be switched off.")


class Left:
    """A run whose job there has begun. It ends at its fifth poll, unless the test ends it sooner."""

    def __init__(self, run, root):
        self.run = run
        self.job = root / "jobs/job"
        self.events = []
        self.monitor = Monitor(self.events.append)
        self.wishes = []  # that the job had at each poll
        self.connection = Direct(root)
        self.connection.open = lambda: None
        copies, slot = send(self.connection, run)
        self.there = RunFolder(slot.path)
        Link("box", "job", slot.name, dict(copies.copies)).write(run)
        files.write_json(self.job / agent.JOB, {"format_version": 1})
        self.write(messages.of_event(RunStarted(self.there.path, 3, 9)))
        self.connection.tamper = self._answered

    def write(self, *lines):
        (self.job / agent.JOURNAL).write_text("".join(map(messages.line, lines)), encoding="utf-8")

    def end(self):
        values = {"run_dir": "", "state": "stopped", "step": 3, "metrics": {}}
        with (self.job / agent.JOURNAL).open("a", encoding="utf-8") as journal:
            journal.write(messages.line({"kind": "Result", "values": values}))

    def resume(self):
        return remote_training.rejoin(self.run, ResumeConfig(run_dir=str(self.run.path)), self.monitor)

    def _answered(self, request, answer):
        if request == "poll":
            self.wishes.append([wish for wish in agent.WISHES if (self.job / wish).exists()])
            if len(self.wishes) == 5:
                self.end()
        return answer


@pytest.fixture
def left(run_config, tmp_path, monkeypatch):
    left = Left(RunFolder(store_run(run_config(), "away", state="stopped")), tmp_path / "there")
    monkeypatch.setattr(agent, "_is_running", lambda job: True)
    monkeypatch.setattr("studio.jobs.remote_job.POLL_SECONDS", 0)
    monkeypatch.setattr(remote_training, "Connection", lambda *_: left.connection)
    return left


def test_resuming_lifts_a_pause_that_a_window_left(left):
    (left.job / "pause").touch()
    assert left.resume().state == "stopped"
    assert not any(left.wishes) and SAFE in left.events


def test_reconnecting_keeps_the_pause(left):
    (left.job / "pause").touch()
    remote_training.follow(left.run.path, left.monitor)
    assert left.monitor.paused and left.wishes[-1] == ["pause"]


def test_a_run_that_does_not_fit_here_can_be_stopped_and_is_not_called_home(left, monkeypatch):
    def refuse(*_):
        left.monitor.cancel()
        raise StudioError("The copy needs more room.")

    monkeypatch.setattr(mirror, "pull", refuse)
    with pytest.raises(StudioError, match="needs more room"):
        left.resume()
    assert left.wishes[-1] == ["cancel"] and left.run.link.exists() and SAFE not in left.events


def test_a_machine_on_which_the_run_is_about_to_go_on_is_not_called_free(left):
    left.end()
    assert left.resume() is None
    assert not left.run.link.exists() and SAFE not in left.events


def test_a_result_is_copied_though_the_journal_has_lost_its_beginning(left):
    left.write()
    left.end()
    left.there.replay.write_text("made there", encoding="utf-8")
    remote_training.follow(left.run.path, left.monitor)
    assert left.run.replay.read_text(encoding="utf-8") == "made there"


def test_a_run_is_not_given_up_for_a_blip_while_it_comes_home(left):
    def fail(*_, **__):
        left.connection.open = fail
        left.connection._monitor.cancel()  # as the monitor of a move is
        raise ssh.Unreachable("box cannot be reached.")

    left.connection.call = fail
    with pytest.raises(ssh.Unreachable):
        remote_training.rejoin(
            left.run, ResumeConfig(run_dir=str(left.run.path), machine="here"), left.monitor
        )
    assert left.run.link.exists()


def test_a_job_whose_run_is_deleted_during_a_copy_is_ended(left, monkeypatch):
    def gone(*_):
        raise mirror.Gone

    monkeypatch.setattr(mirror, "pull", gone)
    with pytest.raises(StudioError, match="folder on box is gone"):
        remote_training.follow(left.run.path, left.monitor)
    assert not left.job.exists()


def test_a_job_that_never_started_leaves_the_run_to_resume_there(left):
    mirror.set_machine(left.run, "box")
    shutil.rmtree(left.job)
    assert left.resume() is None and left.run.config().machine == "box"


def test_a_job_that_may_have_started_keeps_its_run_and_its_place_in_the_queue(left, run_config, tmp_path):
    call = left.connection.call

    def refuse_start(request, *given, **named):
        assert queue.needs(left.connection.machine)
        if request == "start":
            raise ssh.Unavailable("box did not accept your key.")
        return call(request, *given, **named)

    Link.remove(left.run)
    left.connection.call = refuse_start
    queue.add(run_config({"machine": "box", "device": "auto"}))
    with pytest.raises(ssh.Unavailable, match="may still be training"):
        queue.run_next(jobs.train, Monitor())
    assert [one.state for one in queue.standings()] == ["detached"]


def test_cancelling_a_verdict_or_an_export_does_not_wait_for_a_silent_machine(left, monkeypatch):
    def silence(*_, **__):
        left.monitor.cancel()
        for _ in range(100_000):
            left.connection.check()
        pytest.fail("It waits for ever.")

    monkeypatch.setattr(remote_results, "_CANCEL_SECONDS", 0)
    left.connection.call = silence
    with pytest.raises(Cancelled):
        remote_results._run(Job("resume", ResumeConfig(run_dir="run")), left.connection, left.monitor)
