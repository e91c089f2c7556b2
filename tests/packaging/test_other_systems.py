"""Windows' and macOS's parts of set-up, with stand-ins for the system's own calls."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from whetstone_setup import launchers, main, windows
from whetstone_setup.folder import Folder
from whetstone_setup.release import Release
from whetstone_setup.session import Session

from tests.packaging.stand_ins import THEIR_PATH

PACKAGING = Path(__file__).parents[2] / "packaging"


def release_in(folder, version):
    (path := folder / "releases" / version).mkdir(parents=True)
    (path / "Uninstall.exe").touch()
    return Release(path, version, version, "")


def test_windows_gets_the_command_and_is_left_as_it_was(system, user):
    folder = user / "Whetstone"
    for version in ("1.0", "2.0"):
        windows.add_uninstaller(folder, release := release_in(folder, version), "Whetstone")
        windows.add_to_menu(folder, release)
    assert system.registry["Environment"]["Path"] == (f"{folder / 'bin'};{THEIR_PATH}", 2)
    assert system.told == [True]

    windows.remove(user / "another")
    assert len(list(system.menu.iterdir())) == 2
    windows.remove(folder)
    assert system.registry == {"Environment": {"Path": (THEIR_PATH, 2)}}
    assert not [*system.menu.iterdir(), *folder.glob("*.exe")]


def test_the_command_is_that_of_the_installation_in_the_menu(system, user):
    for name in ("one", "two", "one"):
        windows.add_to_menu(user / name, Release(user / name, "1.0", "1.0", ""))
        assert system.registry["Environment"]["Path"][0].split(";")[0] == str(user / name / "bin")


def test_a_command_on_the_systems_path_is_named(system, user):
    system.registry[windows._SYSTEM_KEY] = {"Path": (r"C:\Windows;%USERPROFILE%/Scripts;", 2)}
    launchers.write(user / "Scripts/whetstone.txt", "")
    windows.add_to_menu(user, release := release_in(user, "1.0"))
    launchers.write(user / "Scripts/whetstone.exe", "")
    with pytest.raises(OSError, match=r"Scripts.whetstone\.exe comes first"):
        windows.add_to_menu(user, release)


@pytest.mark.parametrize("platform", ["linux", "win32", "darwin"])
def test_an_upgrade_keeps_no_menu_only_where_it_was_asked_for(make_release, user, monkeypatch, platform):
    release, record = make_release("1.0"), user / "app/installed.json"
    assert main.main(release, ["--unattended", "--no-menu", "--dir", str(record.parent)]) == 0
    monkeypatch.setattr("whetstone_setup.session.sys", SimpleNamespace(platform=platform))
    assert not Session.begin(release, Folder(record.parent), None, menu=True).menu

    launchers.write(record, json.dumps(json.loads(record.read_bytes()) | {"format_version": 1}))
    assert Session.begin(release, Folder(record.parent), None, menu=True).menu == (platform != "linux")


def test_copied_shortcuts_outlive_an_upgrade(system, user):
    def copy(name, *targets):
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(system.menu / name, target)
        return targets

    other, folder, desktop = user / "app 2", user / "app", system.menu.with_name("desktop")
    windows.add_to_menu(other, release_in(other, "1.0"))
    theirs = [*copy("Whetstone.lnk", desktop / "Whetstone.lnk"), desktop / "Notices.lnk"]
    theirs[1].write_text(str(folder / "releases/1.0/NOTICES.txt"), "utf-16-le")
    before = [path.read_bytes() for path in theirs]
    windows.add_to_menu(folder, release_in(folder, "1.0"))
    places = (desktop, windows._pinned(), system.menu / "Tools")
    names = ("Whetstone.lnk", "Whetstone Setup.lnk")
    copies = {name: copy(name, *(place / f"My {name}" for place in places)) for name in names}

    windows.add_to_menu(folder, release_in(folder, "2.0"))
    for name, paths in copies.items():
        assert {path.read_bytes() for path in paths} == {(system.menu / name).read_bytes()}
    assert [path.read_bytes() for path in theirs] == before


def test_the_window_and_its_shortcut_have_one_id(system, user, monkeypatch):
    from studio.gui import app

    windows.add_to_menu(user, release_in(user, "2.0"))
    ids = []
    shell = SimpleNamespace(shell32=SimpleNamespace(SetCurrentProcessExplicitAppUserModelID=ids.append))
    monkeypatch.setattr(app, "ctypes", SimpleNamespace(windll=shell))
    monkeypatch.setattr(app, "sys", SimpleNamespace(platform="win32"))
    app.name_process()
    program, arguments, _, app_id = (system.menu / "Whetstone.lnk").read_text("utf-16-le").splitlines()
    assert [app_id] == ids
    assert "2.0" in program
    assert arguments.endswith("--launch")


def test_a_failed_set_up_on_windows_is_listed_under_apps(system, make_release, user, monkeypatch):
    release = make_release("1.0", fault="broken")
    monkeypatch.setattr("whetstone_setup.launchers.sys", SimpleNamespace(platform="win32"))
    folder = user / "app"
    assert main.main(release, ["--unattended", "--dir", str(folder)]) == 2
    assert system.registry[windows._APPS_KEY]["UninstallString"][0] == f'"{folder / "Uninstall.exe"}"'
    assert (folder / "Uninstall.exe").exists()
    Folder(folder).uninstall(lambda *_: None)
    assert windows._APPS_KEY not in system.registry
    assert not folder.exists()


def test_the_uninstaller_names_all_that_it_must_remove_without_python(make_release, user, monkeypatch):
    monkeypatch.setattr("whetstone_setup.launchers.sys", SimpleNamespace(platform="win32"))
    assert main.main(make_release("1.0"), ["--unattended", "--dir", str(user / "app")]) == 0
    made = {path.name for path in (user / "app").iterdir()} | {"setup.log"}  # The last by release 1.
    script = (PACKAGING / "windows.nsi").read_text("utf-8")
    assert made <= set(re.findall(r'(?:Delete|RMDir|RMDir /r) "\$INSTDIR\\(.+?)"', script))
    assert re.search(r';\$INSTDIR\\bin;.*WriteRegExpandStr HKCU "Environment" "Path"', script, re.DOTALL)


def test_the_windows_installer_asks_nothing_of_its_own():
    script = (PACKAGING / "windows.nsi").read_text("utf-8")
    assert re.findall(r"MUI_PAGE_\w+", script) == ["MUI_PAGE_INSTFILES"]
    assert re.search(r"Function \.onInit.*start\.py.*Quit\s+FunctionEnd", script, re.DOTALL)


@pytest.fixture
def mac_app(make_release, tmp_path):
    """The app's own programs, around this system's Python."""
    if sys.platform == "win32":
        pytest.skip("Linux and macOS only: the Mac app's programs are shell scripts")
    (contents := tmp_path / "My Apps/Whetstone.app/Contents").mkdir(parents=True)
    shutil.move(make_release("1.0").path, contents / "Resources")
    runtime = contents / "Resources/runtime"
    (runtime / "lib").symlink_to(Path(sys.base_prefix, "lib"))
    runpy.run_path(PACKAGING / "build.py")["add_programs"](release := Release.read(contents / "Resources"))
    return release


def test_the_mac_app_runs_a_python_inside_itself_in_the_installed_environment(mac_app, user):
    programs = mac_app.app_python.parent
    command = [programs / "setup", "--unattended", "--dir", user / "app"]
    subprocess.run(command, check=True, capture_output=True)
    said = subprocess.check_output(
        [programs / "Whetstone", "-psn_0_4711", "where"], text=True, encoding="utf-8"
    ).splitlines()
    (environment,) = (user / "app/envs").iterdir()
    assert said[1:] == [str(mac_app.app_python), str(environment / "bin/python")]


def test_set_up_never_goes_on_unseen(mac_app, make_release, user, monkeypatch, capsys):
    opened = []
    monkeypatch.setenv("DISPLAY", "a desktop")
    monkeypatch.setattr("os.execv", lambda *_: pytest.fail("It went on."))
    monkeypatch.setattr(main, "_window", lambda: None)
    monkeypatch.setattr(main, "run", lambda command: (not opened.append(command), ""))
    assert main.main(mac_app, ["--dir", str(user / "app"), "--launch"]) == 0
    assert opened == [["open", "-a", "Terminal", mac_app.app_python.with_name("setup")]]
    assert main.main(mac_app, ["--dir", str(user / "app"), "--uninstall"]) == 2  # Terminal would install.
    assert main.main(make_release("2.0"), ["--dir", str(user / "app")]) == 2
    assert "Run it in a terminal" in capsys.readouterr().err
    assert not (user / "app").exists()
