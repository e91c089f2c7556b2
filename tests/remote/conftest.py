import os
import shutil
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from studio.events import Monitor
from studio.remote import installation, machines
from tests.gui.conftest import click, dialogs, settle, window, worker  # noqa: F401
from tests.remote import sshd as server

FOLDER = "it's $HOME; a `folder`"  # Every test shows that a path reaches the shell as text.


@pytest.fixture(scope="session")
def sshd():
    if sys.platform != "linux":
        pytest.skip("Linux only: this machine plays the other one, with sshd")
    if not (server.program() and shutil.which("ssh")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs OpenSSH's sshd and ssh")
    started = server.Sshd()
    try:
        started.start()
        yield started
    finally:
        started.close()


def _stand_ins(patch):
    patch.setattr(installation, "fetch_uv", lambda *_: Path(find_uv_bin()).read_bytes())
    patch.setattr("studio.remote.release.requirements", lambda: ["borrowed"])


@pytest.fixture
def no_downloads(monkeypatch):
    _stand_ins(monkeypatch)


@pytest.fixture(scope="session")
def set_up(sshd, tmp_path_factory):
    """The one real set-up: the machine as it left it, and its events."""
    events = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHETSTONE_HOME", str(tmp_path_factory.mktemp("home")))
        _stand_ins(patch)
        machine = machines.add(sshd.command(tmp_path_factory.mktemp("ssh")), folder=FOLDER)
        return installation.set_up(machine, Monitor(events.append)), events


@pytest.fixture
def box(sshd, set_up, home, monkeypatch):
    """The machine, added under the name "box"."""
    monkeypatch.setattr("studio.remote.connection.RETRY_SECONDS", (0.1,))
    machine = machines.add(sshd.command(home / "ssh"), folder=FOLDER)
    yield machines.update(machine, was_reached=True, devices=set_up[0].devices)
    sshd.start()  # A test that failed may have left it down.
    sshd.kill_jobs()
    for job in (sshd.home / FOLDER).glob("jobs/*"):
        shutil.rmtree(job)
    sshd.full_disk.unlink(missing_ok=True)


@pytest.fixture
def there(sshd):
    """Whetstone's folder on the machine."""
    return sshd.home / FOLDER
