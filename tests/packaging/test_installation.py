import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from whetstone_setup import launchers, shells
from whetstone_setup.folder import Folder
from whetstone_setup.main import main
from whetstone_setup.process import SetupError

from tests.windows import WINE

WINDOWS = sys.platform == "win32"
COMMAND = "whetstone.cmd" if WINDOWS else "whetstone"
not_on_windows = pytest.mark.skipif(WINDOWS, reason="Linux and macOS only: shells' start-up files")


@pytest.fixture
def app(user):
    name = "été's $HOME 100%"
    return user / "Mes programmes" / (name.rstrip("%") if WINE else name)  # Wine's cmd drops a lone %.


def set_up(release, *arguments):
    return main(release, ["--unattended", *map(str, arguments)])


def answer(*command):
    return subprocess.run(
        command, capture_output=True, text=True, check=True, encoding="utf-8"
    ).stdout.strip()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_install_upgrade_and_uninstall_keep_the_users_files(make_release, app, user):
    theirs = [user / ".local/share/whetstone/runs/a/run.toml", user / ".config/whetstone/settings.toml"]
    assert set_up(make_release("1.0"), "--dir", app) == 0
    theirs.append(app / "my runs/run.toml")
    for path in theirs:
        launchers.write(path, "mine")
    assert answer((app if WINDOWS else user / ".local") / "bin" / COMMAND, "a b") == "1.0 a b"

    assert set_up(newer := make_release("2.0")) == 0  # It finds the folder by itself.
    assert answer(app / COMMAND) == "2.0"
    assert (names(app / "releases"), len(names(app / "envs"))) == (["2.0"], 1)

    assert set_up(newer, "--uninstall") == 0
    left = {path for path in user.rglob("*") if not path.is_dir()}
    assert left == {*theirs, app / ".whetstone"}
    assert all(path.read_text(encoding="utf-8") == "mine" for path in theirs)


def test_an_upgrade_that_fails_its_check_leaves_the_old_version(make_release, app, capsys):
    set_up(make_release("1.0"), "--dir", app)
    assert set_up(make_release("2.0", fault="no kernel image")) == 2
    assert "no kernel image" in capsys.readouterr().err
    assert answer(app / COMMAND) == "1.0"
    assert len(names(app / "envs")) == 1


def test_a_failed_set_up_says_why_keeps_each_log_and_can_be_removed(make_release, app, user, capsys):
    (user / "doctor.txt").write_text(
        "failed   GPU: no kernel image\n         Choose another build.", encoding="utf-8"
    )
    for fault in ("first fault", "second fault"):
        assert set_up(make_release(f"1.{len(fault)}", fault=fault), "--dir", app) == 2
    said = capsys.readouterr().err
    assert "failed its check. GPU: no kernel image. Choose another build." in said
    assert f"The log is {launchers.log_file()}" in said
    assert f"To remove it, run {app / ('Uninstall.exe' if WINDOWS else 'uninstall')}" in said

    if WINDOWS:  # Uninstall.exe is made with the installer, and runs this.
        assert set_up(make_release("2.0"), "--dir", app, "--uninstall") == 0
    else:
        answer(app / "uninstall", "--unattended")
    assert not app.exists()
    assert all(
        f"{nth} fault" in launchers.log_file().read_text(encoding="utf-8") for nth in ("first", "second")
    )


def test_a_disk_without_room_is_refused_before_anything_is_written(make_release, app, monkeypatch, capsys):
    monkeypatch.setattr(Folder, "free", lambda _: 2**20)
    assert set_up(make_release("1.0"), "--dir", app) == 2
    assert "that disk has 1 MB free" in capsys.readouterr().err
    assert not app.exists()


def test_a_drive_that_is_not_there_is_refused(app, monkeypatch):
    monkeypatch.setattr(Path, "exists", lambda _: False)  # as for Z:\\ on Windows
    with pytest.raises(SetupError, match="another folder"):
        Folder(app).free()


def test_the_next_set_up_finds_the_folder_of_one_that_failed(make_release, app, user, capsys):
    assert set_up(make_release("1.0", fault="broken"), "--dir", app) == 2
    assert set_up(make_release("2.0"), "--no-menu") == 0
    assert answer(app / COMMAND) == "2.0"
    assert f"is installed in {app}" in capsys.readouterr().err

    assert set_up(make_release("3.0", fault="broken"), "--dir", user / "other") == 2
    assert launchers.default_folder() == app  # The one that works.


def test_the_same_installer_puts_back_what_was_taken(make_release, app):
    set_up(release := make_release("1.0"), "--dir", app)
    for path in (release.python, release.path / "release.json"):
        (app / "releases/1.0" / path.relative_to(release.path)).unlink()
    assert set_up(release) == 0
    assert answer(app / COMMAND) == "1.0"


@pytest.mark.skipif(WINE, reason="Wine makes no junctions")
@pytest.mark.parametrize("name", ["cache", "envs/linked"])
def test_uninstalling_follows_no_link(user, system, app, name):
    launchers.write(theirs := user / "shared/deep/file", "mine")
    for ours in (".whetstone", "envs/one/file"):
        launchers.write(app / ours, "")
    link = pytest.importorskip("_winapi").CreateJunction if WINDOWS else os.symlink
    link(str(user / "shared"), str(app / name))
    Folder(app).uninstall(lambda *_: None)
    assert theirs.exists()
    assert not (app / "envs").exists()


def test_uninstalling_reports_its_progress(make_release, app):
    set_up(make_release("1.0"), "--dir", app)
    shares = []
    Folder(app).uninstall(lambda _, done: shares.append(done or 0))
    assert shares == sorted(shares)
    assert shares[-1] > 0.8
    assert not app.exists()


def test_an_interrupted_uninstaller_can_be_run_again(make_release, app):
    def interrupt(*_):
        raise KeyboardInterrupt

    set_up(release := make_release("1.0"), "--dir", app)
    with pytest.raises(KeyboardInterrupt):
        Folder(app).uninstall(interrupt)
    assert launchers.uninstaller(app).exists()
    assert set_up(release, "--uninstall") == 0
    assert not app.exists()


def test_a_rename_outlasts_a_virus_scanner(make_release, app, monkeypatch):
    replace, refused = Path.replace, set()

    def scanned(path, target):
        if path not in refused:
            refused.add(path)
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    release = make_release("1.0")
    monkeypatch.setattr(Path, "replace", scanned)
    monkeypatch.setattr(Path, "rename", scanned)
    assert set_up(release, "--dir", app) == 0
    assert answer(app / COMMAND) == "1.0"


@not_on_windows
@pytest.mark.parametrize(
    "shell", ["bash -i", "bash -l", "zsh -i", "fish", "tcsh", "sh -l"], ids=lambda text: text.replace(" ", "")
)
def test_a_new_terminal_has_the_command_until_it_is_uninstalled(make_release, app, user, monkeypatch, shell):
    name, *options = shell.split()
    if not (program := shutil.which(name)):
        pytest.skip(f"needs {name}")
    monkeypatch.setenv("SHELL", program)
    (user / "dotfiles").write_bytes(mine := b"# caf\xe9\nexport MINE=1\n")
    for file in (".bashrc", ".zshrc"):
        (user / file).symlink_to("dotfiles")
    release = make_release("1.0")
    for _ in range(2):
        assert set_up(release, "--dir", app) == 0
    assert (user / "dotfiles").read_bytes().count(b"Whetstone's") <= 1

    clean = ["env", "-i", f"HOME={user}", "PATH=/usr/bin:/bin", "setsid", "--wait"]
    path = answer(*clean, program, *options, "-c", "printenv PATH").splitlines()[-1].split(":")
    assert path.count(str(user / ".local/bin")) == 1
    assert answer(user / ".local/bin/whetstone", "here") == "1.0 here"  # By name, it may be the .deb's.
    assert set_up(release, "--uninstall") == 0
    assert (user / ".bashrc").is_symlink()
    assert (user / ".bashrc").read_bytes() == mine
    assert not [*user.glob(".*cshrc"), *user.glob(".profile")]
    assert not [*user.glob(".config/fish/conf.d/*"), *user.glob(".local/bin/*")]


@not_on_windows
def test_a_start_up_file_that_cannot_be_written_costs_only_the_path(make_release, app, user, capsys):
    (user / ".bashrc").mkdir()
    assert set_up(make_release("1.0"), "--dir", app) == 0
    said = capsys.readouterr().err
    assert f"The whetstone command is in {app}" in said
    assert "new terminal" not in said


@not_on_windows
@pytest.mark.parametrize("mine", [b"", b"export MINE=1\r\n"])
def test_start_up_files_are_left_as_they_were(user, app, monkeypatch, mine):
    monkeypatch.setenv("PATH", str(user))  # The checkout's own has a whetstone.
    (profile := user / ".bash_profile").write_bytes(mine)  # Even an empty one keeps bash from .profile.
    os.link(profile, other_name := user / "dotfile")
    shells.add(app / "whetstone")
    assert b".local/bin" in other_name.read_bytes()
    shells.remove(app / "whetstone")
    assert profile.read_bytes() == other_name.read_bytes() == mine
    assert not (user / ".bashrc").exists()


@not_on_windows
def test_another_whetstone_command_stays_and_is_named(make_release, app, user, capsys):
    launchers.write(theirs := user / ".local/bin/whetstone", "mine")
    assert set_up(make_release("1.0"), "--dir", app) == 0
    said = capsys.readouterr().err
    assert theirs.read_text(encoding="utf-8") == "mine"
    assert str(theirs) in said
    assert "new terminal" not in said


@not_on_windows
@pytest.mark.parametrize(
    ("shell", "path", "said"),
    [
        ("bash", [], "works in a new terminal"),
        ("ksh", [], "works in a new terminal"),
        ("bash", [".local/bin", "pip"], "works in a new terminal"),
        ("bash", ["pip", ".local/bin"], "pip/whetstone comes first on the PATH"),
        ("bash", ["pip"], "pip/whetstone comes first on the PATH"),
        ("nu", [], ".local/bin to your shell's PATH"),
        ("nu", [".local/bin"], "works in a new terminal"),
    ],
)
def test_the_command_is_promised_only_if_a_terminal_will_find_it(
    make_release, app, user, monkeypatch, capsys, shell, path, said
):
    launchers.write(user / "pip/whetstone", "", 0o755)
    release = make_release("1.0")
    monkeypatch.setenv("SHELL", f"/bin/{shell}")
    monkeypatch.setenv("PATH", ":".join(str(user / name) for name in (*path, "empty")))
    assert set_up(release, "--dir", app) == 0
    printed = capsys.readouterr().err
    assert said in printed
    assert ("new terminal" in printed) == ("new terminal" in said)


def test_set_up_goes_on_after_a_kill(make_release, app):
    for leftover in (".whetstone", "releases/1.0.partial/uv", "envs/half/pyvenv.cfg"):
        launchers.write(app / leftover, "")
    assert set_up(release := make_release("1.0"), "--dir", app) == 0
    assert answer(app / COMMAND) == "1.0"
    assert "half" not in names(app / "envs")
    assert set_up(release, "--uninstall") == 0
    assert not app.exists()


def test_a_running_version_is_not_deleted_under_it(make_release, app, capsys):
    set_up(make_release("1.0"), "--dir", app)
    with subprocess.Popen([app / COMMAND, "wait"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as old:
        old.stdout.readline()
        assert set_up(newer := make_release("2.0")) == 0
        assert names(app / "releases") == ["1.0", "2.0"]
        assert set_up(newer, "--uninstall") == 2
    assert "Whetstone is running" in capsys.readouterr().err
    assert answer(app / COMMAND) == "2.0"


@pytest.mark.parametrize("action", [[], ["--uninstall"]])
def test_a_folder_of_the_users_is_never_adopted(make_release, user, action):
    launchers.write(user / "envs/precious/file", "mine")
    assert set_up(make_release("1.0"), "--dir", user, *action) == 2
    assert [path.name for path in (user / "envs").rglob("*")] == ["precious", "file"]
    assert names(user) == sorted([launchers.log_file().relative_to(user).parts[0], "envs"])


def test_two_set_ups_do_not_share_a_folder(make_release, app, capsys):
    with Folder(app)._held():
        assert set_up(make_release("1.0"), "--dir", app) == 2
    assert "Another set-up" in capsys.readouterr().err


def test_the_offline_installer_refuses_a_gpu_build(make_release, app, capsys):
    assert set_up(make_release("1.0"), "--dir", app, "--torch", "cu130") == 2
    assert "only the CPU build" in capsys.readouterr().err


def test_launching_sets_up_once_for_each_release(make_release, user, monkeypatch):
    started = []

    def start(command, **_):
        started.append((command[0], answer(*command)))

    monkeypatch.setattr("os.execv", lambda _, command: start(command))
    monkeypatch.setattr("whetstone_setup.main.subprocess", SimpleNamespace(Popen=start))  # on Windows
    first = make_release("1.0")
    for release in (first, first, make_release("2.0", fault="broken"), make_release("3.0")):
        set_up(release, "--no-menu", "--launch", "devices", "--json")
    assert [said for _, said in started] == [f"{v} devices --json" for v in ("1.0", "1.0", "1.0", "3.0")]
    assert len({python for python, _ in started}) == 2
    assert not (user / ".local/share/applications").exists()


@pytest.mark.skipif(
    not (shutil.which("gio") and shutil.which("desktop-file-validate")),
    reason="Linux only: needs GLib's gio and desktop-file-validate",
)
def test_the_desktop_starts_the_entry_whatever_the_folder_is_called(tmp_path):
    script, entry = tmp_path / 'a "b" \\c `d` $e é %f' / "whetstone", tmp_path / "whetstone.desktop"
    launchers.write(script, 'touch "$0.ran"\n')
    command = ["/bin/sh", str(script)]
    entry.write_text(launchers.desktop_entry(command, command, None, "whetstone"), encoding="utf-8")
    assert answer("desktop-file-validate", entry) == ""
    answer("gio", "launch", entry)
    deadline = time.monotonic() + 20
    while not script.with_suffix(".ran").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
