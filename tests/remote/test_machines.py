"""Reaching a machine, setting it up and removing Whetstone from it, and each way in which that fails."""

import json
import socket
import subprocess

import psutil
import pytest

from studio import jobs
from studio.config import ResumeConfig
from studio.errors import StudioError
from studio.events import Log, Monitor, Progress
from studio.jobs import queue
from studio.jobs.job import Job
from studio.jobs.remote_job import RemoteJob
from studio.remote import installation, machines, mirror, release, ssh
from studio.remote.connection import Connection
from studio.remote.link import Link
from studio.runs.folder import RunFolder
from tests.commands import whetstone
from tests.remote.conftest import FOLDER
from tests.remote.sshd import new_key
from tests.stored_runs import store_run
from tests.training.runs import stopping_at, train


def fingerprint(sshd):
    listed = subprocess.run(
        ["ssh-keygen", "-lf", "-"], input=sshd.host_key, capture_output=True, text=True, encoding="utf-8"
    )
    return listed.stdout.split()[1]


def test_set_up_installs_this_version_in_one_private_folder_and_checks_it(set_up, sshd, there):
    machine, events = set_up
    assert "Checking the installation with a training step" in [
        e.label for e in events if isinstance(e, Progress)
    ]
    assert any("PyTorch build" in event.text for event in events if isinstance(event, Log))
    assert [(device.id, device.machine) for device in machine.devices] == [("cpu", "box")]
    assert (
        json.loads((there / "program/installed.json").read_text(encoding="utf-8"))["release"]
        == release.identity()
    )
    assert there.stat().st_mode & 0o777 == 0o700
    assert (there.owner(), [entry.name for entry in sshd.home.iterdir()]) == (sshd.user, [FOLDER])


def test_the_release_asks_for_all_that_training_needs_and_no_qt():
    names = " ".join(release.requirements())
    assert "torch" in names and "peft" in names and "PySide6" not in names and "pytest" not in names


def test_an_unknown_host_key_is_shown_and_used_only_once_it_is_accepted(
    set_up, sshd, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(installation, "set_up", installation.look_at)  # That has been done.
    command = sshd.command(tmp_path, host_key="")
    add = ("machines", "add", command, "--folder", FOLDER)
    logins = (sshd.side / "commands").read_text(encoding="utf-8")
    code, out = whetstone(capsys, *add)
    assert code == 2 and f"ED25519 host key is {fingerprint(sshd)}" in out and "--accept-key" in out
    code, out = whetstone(capsys, *add, "--accept-key", "SHA256:another")
    assert code == 2 and "not the one that you gave" in out
    assert not machines.listed() and (sshd.side / "commands").read_text(encoding="utf-8") == logins

    code, out = whetstone(capsys, *add, "--accept-key", fingerprint(sshd))
    assert code == 0 and "cpu     CPU (" in out, out
    assert (tmp_path / "known_hosts").read_text(encoding="utf-8") == ""


@pytest.mark.parametrize("known_from", ["known_hosts", "accepted here"])
def test_a_changed_host_key_is_refused_whatever_the_pasted_command_says(known_from, sshd, tmp_path):
    other = new_key(tmp_path / "other")
    command = sshd.command(tmp_path, host_key=other if known_from == "known_hosts" else "")
    machine = machines.add(f"{command} -o StrictHostKeyChecking=no")
    if known_from == "accepted here":
        ssh.HostKey(f"[127.0.0.1]:{sshd.port} {other}").accept(machine)
    with pytest.raises(StudioError, match=r"host key of box has changed.*ssh-keygen -R"):
        installation.set_up(machine, Monitor())


def test_a_wrong_key_is_named_with_its_remedy(sshd, run_config, tmp_path, capsys):
    new_key(tmp_path / "wrong")
    run_config().save(tmp_path / "run.toml")
    code, out = whetstone(
        capsys, "train", tmp_path / "run.toml", "--on", sshd.command(tmp_path, key=tmp_path / "wrong")
    )
    assert code == 2 and "box did not accept your key" in out and "ssh-copy-id" in out
    assert not machines.listed() and not (tmp_path / "run").exists()


def test_a_key_file_that_is_missing_is_named(sshd, tmp_path, capsys):
    new_key(tmp_path / "wrong")
    command = f"{sshd.command(tmp_path, key=tmp_path / 'wrong')} -i {tmp_path / 'kye'}"
    assert f"There is no key at {tmp_path / 'kye'}." in whetstone(capsys, "machines", "add", command)[1]


def test_a_failed_set_up_gives_its_cause_and_its_log_and_no_traceback():
    report = {"error": "It failed its check.\n\nTraceback (most recent call last):"}
    with pytest.raises(StudioError) as failure:
        installation._follow(machines.add("box"), report, Monitor())
    assert str(failure.value) == (
        "Set-up failed on box. It failed its check. The log is .whetstone-remote/setup.log there."
    )


def test_a_machine_that_is_off_is_named_with_its_remedy(box, sshd, run_config, tmp_path):
    sshd.stop()
    try:
        with pytest.raises(StudioError, match=r"box cannot be reached.*refused.*Check that it is on"):
            jobs.train(run_config({"machine": "box"}))
    finally:
        sshd.start()
    assert not (tmp_path / "run").exists()


def test_a_jump_host_leads_there_and_no_forward_is_opened(set_up, sshd, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = sshd.command(tmp_path)
    config = (tmp_path / "config").read_text(encoding="utf-8")
    (tmp_path / "config").write_text(
        f"{config}LocalForward {port} 127.0.0.1:{sshd.port}\n{config.replace('box', 'gate')}",
        encoding="utf-8",
    )
    machine = machines.add(f"{command} -J gate -R {port}:127.0.0.1:{sshd.port}", folder=FOLDER)
    with Connection(machine, Monitor()) as connection:
        assert connection.machine.devices
        assert any("-W" in child.cmdline() for child in psutil.Process().children(recursive=True))
        socket.create_server(("127.0.0.1", port)).close()


def test_another_version_there_is_named_with_its_remedy(box, there, run_config):
    [module] = there.glob("environment/lib/*/site-packages/studio/__init__.py")
    extra = module.with_name("of_another_version.py")
    extra.touch()
    try:
        with pytest.raises(
            StudioError, match=rf"box has Whetstone .*, and this is {release.identity()}.*set-up box"
        ):
            jobs.train(run_config({"machine": "box"}))
    finally:
        extra.unlink()


def test_a_full_disk_there_is_named_before_anything_is_sent(box, sshd, run_config, tmp_path):
    sshd.full_disk.touch()
    with pytest.raises(StudioError, match=r"On box: The copy needs .* 0 B free\. Free some space"):
        jobs.train(run_config({"machine": "box"}))
    assert not (tmp_path / "run").exists()


def test_a_disk_that_fills_during_set_up_is_named(sshd, no_downloads, tmp_path):
    machine = machines.add(sshd.command(tmp_path), folder="full")
    ssh.run(
        machine,
        'mkdir "$root"; : > "$root/.whetstone-remote"; ln -s /dev/full "$root/uv.partial"',
        lambda: None,
    )
    try:
        with pytest.raises(StudioError, match=r"disk of box is full\. Free some space"):
            installation.set_up(machine, Monitor())
    finally:
        installation.remove(machine, Monitor())


def test_a_folder_of_the_users_is_neither_used_nor_removed(sshd, no_downloads, tmp_path):
    machine = machines.add(sshd.command(tmp_path), folder="~/thesis")
    ssh.run(machine, 'mkdir "$root"; : > "$root/draft"', lambda: None)
    with pytest.raises(StudioError, match="holds other files"):
        installation.set_up(machine, Monitor())
    installation.remove(machine, Monitor())
    assert ssh.run(machine, 'ls -A "$root"; rm -r "$root"', lambda: None) == "draft"


def test_removal_spares_what_the_user_has_put_in_the_folder_since(sshd, tmp_path):
    machine = machines.add(sshd.command(tmp_path), folder="shared")
    ssh.run(machine, 'mkdir -p "$root/files"; cd "$root"; : > .whetstone-remote; : > draft', lambda: None)
    with pytest.raises(StudioError, match=r"is not whole\. Set it up again"):
        installation.look_at(machine, Monitor())
    installation.remove(machine, Monitor())
    assert ssh.run(machine, 'ls -A "$root"; rm -r "$root"', lambda: None) == "draft"


def test_a_run_is_not_given_up_while_its_machine_only_needs_setting_up(box, run_config, monkeypatch):
    run = RunFolder(store_run(run_config(), "away"))
    Link("box", "job", "a/away", {}).write(run)
    monkeypatch.setattr(release, "identity", lambda: "newer")
    with pytest.raises(StudioError, match="Set it up again"):
        jobs.resume(ResumeConfig(run_dir=str(run.path), machine="here"))
    assert run.status().state == "detached"


def test_removal_waits_for_a_run_to_come_home_and_then_leaves_nothing(sshd, run_config, tmp_path, capsys):
    machine = machines.add(sshd.command(tmp_path), folder="spare")
    ssh.run(machine, 'mkdir -p "$root/files/a"; : > "$root/.whetstone-remote"', lambda: None)
    run = RunFolder(store_run(run_config(), "away"))
    Link("box", "job", "a/away", {}).write(run)
    code, out = whetstone(capsys, "machines", "remove", "box")
    assert code == 2 and "is still on box" in out and (sshd.home / "spare").exists()
    Link.remove(run)
    code, out = whetstone(capsys, "machines", "remove", "box")
    assert code == 0 and "not set up there" in out and not (sshd.home / "spare").exists()
    assert "no machines" in whetstone(capsys, "machines", "forget", "box")[1]


def test_removal_waits_for_a_run_that_this_computer_does_not_know_of(sshd, tmp_path):
    machine = machines.add(sshd.command(tmp_path), folder="it's shared")
    ssh.run(machine, 'mkdir -p "$root/jobs/run-a-1"; : > "$root/.whetstone-remote"', lambda: None)
    with pytest.raises(StudioError, match="has a run that has not come home") as refusal:
        installation.remove(machine, Monitor())
    ssh.run(machine, refusal.value.remedy.partition(": `")[2].removesuffix("`"), lambda: None)
    installation.remove(machine, Monitor())
    assert not (sshd.home / "it's shared").exists()


def test_a_run_is_not_given_up_for_a_key_that_is_not_loaded(sshd, run_config, tmp_path):
    new_key(tmp_path / "wrong")
    machines.add(sshd.command(tmp_path, key=tmp_path / "wrong"))
    run = RunFolder(store_run(run_config(), "away"))
    Link("box", "job", "a/away", {}).write(run)
    with pytest.raises(StudioError, match="ssh-add"):
        jobs.resume(ResumeConfig(run_dir=str(run.path), machine="here"))
    assert run.status().state == "detached"


def test_a_machine_that_needs_setting_up_fails_no_item_of_the_queue(box, run_config, monkeypatch, capsys):
    monkeypatch.setattr(release, "identity", lambda: "newer")
    queue.add(run_config({"machine": "box", "output_dir": None}), {"tuning.rank": [1, 2]})
    code, out = whetstone(capsys, "queue", "start")
    assert code == 2 and "Set it up again" in out
    assert [one.state for one in queue.standings()] == ["waiting", "waiting"]


def test_a_machine_at_a_new_address_is_the_same_one_with_a_key_to_accept(
    set_up, sshd, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(installation, "set_up", installation.look_at)  # That has been done.
    before = machines.add("ssh -p 1 me@127.0.0.1", "box", FOLDER)
    ssh.HostKey(f"[127.0.0.1]:{sshd.port} {new_key(tmp_path / 'old')}").accept(before)
    change = ("machines", "address", "box", sshd.command(tmp_path, host_key=""))
    assert "box is new to this computer" in whetstone(capsys, *change)[1]
    assert whetstone(capsys, *change, "--accept-key", fingerprint(sshd))[0] == 0
    [after] = machines.listed()
    assert after.devices and (after.id, after.folder) == (before.id, before.folder)


@pytest.mark.parametrize("is_default", [True, False])
def test_a_run_is_given_up_only_if_its_folder_cannot_be_on_a_volume(is_default, sshd, run_config, tmp_path):
    machines.add(sshd.command(tmp_path), folder="" if is_default else "volume/whetstone")
    run = RunFolder(train(run_config, tmp_path / "run", {}, stopping_at(2)))
    mirror.set_machine(run, "box")
    Link("box", "job", "a/away", {}).write(run)
    request = ResumeConfig(run_dir=str(run.path))
    if not is_default:
        with pytest.raises(StudioError, match=r"mount it and try again.*checkpoint of step 2"):
            jobs.resume(request)
        assert run.status().state == "detached"
        request = request.changed({"machine": "here"})
    assert jobs.resume(request).state == "finished" and not run.link.exists()


def test_a_connection_that_goes_silent_is_made_again(box, sshd, monkeypatch):
    monkeypatch.setattr(ssh, "_OPTIONS", ("ServerAliveInterval=1", "ServerAliveCountMax=5", *ssh._OPTIONS))
    events = []
    with Connection(box, Monitor(events.append)) as connection, sshd.silenced():
        assert connection.persist(lambda: connection.call("hello")[0])["release"] == release.identity()
    assert Log("Connected to box again.") in events


def test_a_run_file_cannot_send_data_to_a_host_that_was_not_added(run_config, monkeypatch):
    monkeypatch.setattr(ssh, "Shell", None)
    with pytest.raises(StudioError, match="No machine named stranger has been added"):
        jobs.train(run_config({"machine": "stranger"}))
    with pytest.raises(StudioError, match="No machine named stranger has been added"):
        queue.add(run_config({"machine": "stranger"}))


@pytest.mark.parametrize("agreed", [False, True])
def test_the_token_goes_only_to_a_machine_that_it_is_allowed_for(agreed, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    machines.add("box")
    whetstone(capsys, "machines", "token", "box", "yes" if agreed else "no")
    sent = {}
    monkeypatch.setattr(Connection, "call", lambda self, request, **arguments: sent.update(arguments))
    connection = Connection(machines.named("box"), Monitor())
    RemoteJob(connection, "job", Monitor(), print).start(Job("resume", ResumeConfig(run_dir="run")))
    assert sent["token"] == ("hf_secret" if agreed else None) and "hf_secret" not in sent["text"]
