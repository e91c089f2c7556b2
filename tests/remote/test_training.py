"""Runs on the other end of a real sshd, against the same runs here."""

import shutil
import time

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from studio import jobs
from studio.config import ResumeConfig
from studio.errors import Cancelled, StudioError
from studio.events import CheckpointSaved, Log, Monitor, Paused, RunStarted, Step
from studio.jobs import queue, remote_training
from studio.jobs.remote_job import RemoteJob
from studio.remote import machines
from studio.remote.contents import newest_step
from studio.remote.link import Link
from studio.results.evaluation import Verdict
from studio.runs import checkpoint
from studio.runs.folder import RunFolder
from tests.commands import as_json, whetstone
from tests.remote.conftest import FOLDER
from tests.training.runs import column, stopping_at, train, weights

ENDLESS = {
    "training.max_steps": 100_000,
    "training.schedule": "constant",
    "training.warmup": 0,
    "training.checkpoint_every": 20,
    "training.eval_every": 50_000,
    "evaluation.samples": 0,
}


def watching(react):
    """A monitor that keeps its events, and calls `react(event, monitor)`."""

    def listen(event):
        monitor.events.append(event)
        react(event, monitor)

    monitor = Monitor(listen)
    monitor.events = []
    return monitor


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def test_a_run_there_gives_the_losses_of_one_here_and_its_verdict_and_export(
    box, there, sshd, run_config, tiny_model, tmp_path, capsys
):
    settings = {"training.max_steps": 6, "training.checkpoint_every": 2}
    local = train(run_config, tmp_path / "local", settings)
    run = tmp_path / "a run's $(folder)"
    run_config(settings | {"output_dir": str(run)}).save(tmp_path / "run.toml")

    code, out = whetstone(capsys, "train", tmp_path / "run.toml", "--on", "box")
    assert code == 0 and "box can be switched off" in out, out
    assert column(run) == column(local) and len(column(run)) == 6
    assert column(run, "eval_loss") == column(local, "eval_loss")
    assert_same_weights(run / "final", local / "final")
    assert list(there.glob(f"files/*/{run.name}/final"))
    assert set((sshd.side / "commands").read_text(encoding="utf-8").split()) == {"sh"}
    listed = {entry["name"]: entry for entry in as_json(capsys, "runs")}
    assert (listed[run.name]["state"], listed[run.name]["machine"]) == ("finished", "box")
    assert listed["local"]["machine"] == "" and "(on box)" in whetstone(capsys, "runs")[1]

    # Nothing here names the other machine's paths, so other programs load the result too.
    assert not [path for path in run.rglob("*") if path.is_file() and bytes(sshd.home) in path.read_bytes()]
    checkpoint.verify(run / "final")
    assert AutoPeftModelForCausalLM.from_pretrained(run / "final").name_or_path == str(tiny_model)
    assert RunFolder(run).divided()[1] == []

    measured = as_json(capsys, "eval", run, "--on", "box")
    assert measured["loss"] == pytest.approx(as_json(capsys, "eval", local)["loss"], rel=1e-5)
    assert Verdict.load(run).scores.loss == measured["loss"]

    exported = as_json(
        capsys, "export", run, "--format", "safetensors", "--out", tmp_path / "there", "--on", "box"
    )
    as_json(capsys, "export", local, "--format", "safetensors", "--out", tmp_path / "here", "--no-check")
    assert exported["verdict"] == "passed" and exported["models"][0]["path"] == str(tmp_path / "there")
    assert_same_weights(tmp_path / "there", tmp_path / "here")
    assert not list(there.glob("jobs/*")) and not list(there.glob("files/*/there"))


def test_a_run_outlives_a_dropped_connection_and_the_queue_takes_its_result(box, sshd, run_config, tmp_path):
    settings = {"training.max_steps": 120, "training.checkpoint_every": 40, "evaluation.samples": 0}
    local = train(run_config, tmp_path / "local", settings)
    queue.add(run_config(settings | {"machine": "box"}))

    def react(event, monitor):
        if event == Log("The connection to box was lost."):
            while sshd.processes("detached"):  # It finishes with nobody listening.
                time.sleep(0.05)
            sshd.start()
        elif isinstance(event, Step) and event.step == 1:
            sshd.stop()

    monitor = watching(react)
    result = queue.run_next(jobs.train, monitor)
    assert Log("Connected to box again.") in monitor.events
    assert result.state == "finished" and [one.state for one in queue.standings()] == ["finished"]
    assert [event.loss for event in monitor.events if isinstance(event, Step)] == column(local)
    assert column(result.run_dir) == column(local)
    assert_same_weights(result.run_dir / "final", local / "final")


def test_after_its_folder_there_is_deleted_a_run_resumes_here_from_the_mirror(
    box, there, sshd, run_config, tmp_path
):
    def react(event, monitor):
        if isinstance(event, CheckpointSaved):
            checkpoint.verify(event.path, to_resume=True)
            assert len(column(run.path)) >= event.step
            for folder in there.glob("files/*/run"):
                shutil.rmtree(folder.rename(folder.with_name("deleted")), ignore_errors=True)

    run = RunFolder(tmp_path / "run")
    with pytest.raises(StudioError, match=r"folder on box is gone\. Resume the run.* step \d+"):
        jobs.train(run_config(ENDLESS | {"machine": "box"}), watching(react))
    end = checkpoint.checkpoint_step(run.checkpoints()[-1]) + 5

    monitor = watching(
        lambda event, monitor: isinstance(event, Step) and event.step == end and monitor.cancel()
    )
    jobs.resume(run.path, monitor)
    local = train(run_config, tmp_path / "local", ENDLESS, stopping_at(end))
    assert len([event for event in monitor.events if isinstance(event, Step)]) == 5
    assert column(run.path) == column(local)
    assert_same_weights(run.checkpoint(end), RunFolder(local).checkpoint(end))


def test_a_run_moves_there_and_back_while_it_trains_and_the_token_leaves_no_trace(
    box, there, sshd, run_config, tmp_path, monkeypatch
):
    token = "hf_" + "secret" * 5
    monkeypatch.setenv("HF_TOKEN", token)
    machines.update(box, sends_token=True)
    run = RunFolder(train(run_config, tmp_path / "run", ENDLESS, stopping_at(3)))
    seen = []

    def leave(event, monitor):
        if isinstance(event, Step) and not seen:
            seen.extend(" ".join(process.cmdline()) for process in sshd.processes())
            monitor.detach()

    with pytest.raises(Cancelled, match="keeps training on box"):
        jobs.resume(ResumeConfig(run_dir=str(run.path), machine="box"), watching(leave))
    assert run.status().state == "detached" and sshd.processes("detached")
    assert seen and token not in "".join(seen)
    written = [path for folder in ("jobs", "files", "home") for path in (there / folder).rglob("*")]
    assert not [
        path for path in written if path.suffix != ".safetensors" and token.encode() in _content(path)
    ]

    def stop_here(event, monitor):
        if isinstance(event, Step) and not run.link.exists():
            monitor.cancel()

    result = jobs.resume(ResumeConfig(run_dir=str(run.path), machine="here"), watching(stop_here))
    assert run.config().machine is None and run.status().state == "stopped"
    local = train(run_config, tmp_path / "local", ENDLESS, stopping_at(result.step))
    assert result.step > 4 and column(run.path) == column(local)


@pytest.mark.parametrize("trains_here", [False, True])
def test_a_run_that_was_given_up_for_lost_meets_the_copy_that_it_left(
    trains_here, box, there, sshd, run_config, tmp_path, home
):
    run = RunFolder(tmp_path / "run")

    def leave(event, monitor):
        if isinstance(event, Step):
            monitor.pause()
        if event == Paused(True):
            monitor.detach()

    def resume(machine, until):
        monitor = watching(lambda event, monitor: getattr(event, "step", 0) >= until and monitor.cancel())
        step = jobs.resume(ResumeConfig(run_dir=str(run.path), machine=machine), monitor).step
        return [event.step for event in monitor.events if isinstance(event, RunStarted)], step

    with pytest.raises(Cancelled):
        jobs.train(run_config(ENDLESS | {"machine": "box"}), watching(leave))
    job = there / "jobs" / Link.read(run).job
    copy = RunFolder(there / "files" / Link.read(run).slot)
    machines.forget(box)
    remote_training.rejoin(run, ResumeConfig(run_dir=str(run.path)), Monitor())
    assert sshd.processes("detached") and not run.link.exists() and run.config().machine is None
    machines.add(sshd.command(home / "ssh"), folder=FOLDER)

    if trains_here:
        _, here = resume("here", newest_step(copy) + 25)
        starts, step = resume("box", here + 1)
        assert starts == [here]
    else:
        here = newest_step(run)
        (job / "pause").unlink()
        while newest_step(copy) <= here:
            time.sleep(0.05)
        starts, step = resume("box", here + 1)
        assert starts == [0]  # It is the first job still.
    assert step > here and not job.exists()
    assert column(run.path) == column(train(run_config, tmp_path / "local", ENDLESS, stopping_at(step)))


def _content(path):
    try:
        return path.read_bytes()
    except OSError:  # a folder, or a checkpoint that was rotated away
        return b""


def test_a_disk_that_fills_in_training_is_named_and_the_run_is_kept(box, sshd, run_config, tmp_path):
    def react(event, monitor):
        if isinstance(event, CheckpointSaved):
            sshd.full_disk.touch()

    monitor = watching(react)
    with pytest.raises(StudioError, match=r"On box: A checkpoint needs .* 0 B free\. Free some space"):
        jobs.train(run_config(ENDLESS | {"machine": "box"}), monitor)
    assert Log("Everything is safely here, so box can be switched off.") in monitor.events
    run = RunFolder(tmp_path / "run")
    assert run.status().state == "failed"
    checkpoint.verify(run.checkpoints()[-1], to_resume=True)


def test_a_job_that_is_killed_before_it_trains_is_reported_and_leaves_no_run(
    box, sshd, run_config, tmp_path, monkeypatch
):
    start = RemoteJob.start

    def start_and_kill(*arguments):
        start(*arguments)
        for process in sshd.processes("detached"):
            process.kill()

    monkeypatch.setattr(RemoteJob, "start", start_and_kill)
    with pytest.raises(StudioError, match=r"job on box was cut off.*restarted"):
        jobs.train(run_config({"machine": "box"}))
    assert not (tmp_path / "run").exists()


def test_a_device_that_the_machine_lacks_is_refused_before_anything_is_sent(box, run_config, tmp_path):
    with pytest.raises(StudioError, match=r"cuda:1 cannot be used on box\. Choose from: cpu") as caught:
        jobs.train(run_config({"machine": "box", "device": "cuda:1"}))
    assert caught.value.field == "device" and not (tmp_path / "run").exists()
