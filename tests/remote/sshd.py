"""A real sshd on loopback, with keys, a config and a home of its own. Under root it also has its own user."""

import os
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import psutil

# A login that greets, as many do, and notes the command that its shell is given.
LOGIN = """#!/bin/sh
printf 'Welcome!\\n{"bytes": 3}\\n\\377 no newline'
echo "$SSH_ORIGINAL_COMMAND" >> "$HOME/../commands"
exec $SSH_ORIGINAL_COMMAND
"""
# While the file exists, a disk has no room. No disk can be filled in a test.
FULL_DISK = """
import os, shutil
real = shutil.disk_usage
shutil.disk_usage = lambda path: real(path)._replace(free=0) if os.path.exists({flag!r}) else real(path)
"""


def program():
    return shutil.which("sshd", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))


def new_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text(encoding="utf-8")


def _wheel(folder, name, version, members=()):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
        for member, text in dict(members).items():
            archive.writestr(member, text)


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class Sshd:
    def __init__(self):
        import pwd

        self.folder = Path(tempfile.mkdtemp(prefix="whetstone-sshd-"))
        self.folder.chmod(0o755)
        self.side = self.folder / "machine"  # all that belongs to the other machine
        self.home = self.side / "home"
        self.home.mkdir(parents=True)
        self.full_disk = self.folder / "disk-is-full"
        self.has_own_user = os.geteuid() == 0
        self.user = (
            f"whetstone-test-{os.getpid()}" if self.has_own_user else pwd.getpwuid(os.geteuid()).pw_name
        )
        self._process = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.host_key = new_key(self.side / "host_key")
        (self.side / "authorized_keys").write_text(new_key(self.folder / "key"), encoding="utf-8")
        (self.side / "login").write_text(LOGIN, encoding="utf-8")
        (self.side / "login").chmod(0o755)
        self._configure()
        if self.has_own_user:
            subprocess.run(
                ["/usr/sbin/useradd", "-M", "-d", self.home, "-s", "/bin/sh", "-p", "*", self.user],
                check=True,
            )
            subprocess.run(["chown", "-R", f"{self.user}:", self.side], check=True)

    def command(self, folder, *, key=None, host_key=None):
        """What a user would paste, with a config in `folder`. An empty `host_key` leaves the host unknown."""
        folder.mkdir(parents=True, exist_ok=True)
        known = self.host_key if host_key is None else host_key
        (folder / "known_hosts").write_text(known and f"[127.0.0.1]:{self.port} {known}", encoding="utf-8")
        (folder / "config").write_text(
            f"""Host box
            HostName 127.0.0.1
            Port {self.port}
            User {self.user}
            IdentityFile "{key or self.folder / "key"}"
            IdentitiesOnly yes
            IdentityAgent none
            UserKnownHostsFile "{folder / "known_hosts"}"
            GlobalKnownHostsFile /dev/null
            """,
            encoding="utf-8",
        )
        return f"ssh -F {shlex.quote(str(folder / 'config'))} box"

    def start(self):
        if self._process and self._process.poll() is None:
            return
        # As its user, sshd needs nothing of the system's own set-up for it.
        identity = {"user": self.user, "extra_groups": []} if self.has_own_user else {}
        if self.has_own_user:
            identity["group"] = self.side.stat().st_gid
        with (self.folder / "log").open("a", encoding="utf-8") as log:
            self._process = subprocess.Popen(
                [self._program, "-D", "-e", "-f", self.side / "config"], stderr=log, cwd=self.side, **identity
            )
        while self._process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.02)
        raise RuntimeError((self.folder / "log").read_text(encoding="utf-8"))

    def stop(self):
        """As a network that fails: every connection drops, and what the machine runs is left alone."""
        listener = psutil.Process(self._process.pid)
        for process in [*listener.children(recursive=True), listener]:
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("sshd"):
                    process.kill()
        self._process.wait()

    @contextmanager
    def silenced(self):
        """As a laptop that has slept: the open connections answer nothing, and never close."""
        children = psutil.Process(self._process.pid).children(recursive=True)
        sessions = [process for process in children if process.name().startswith("sshd")]
        for process in sessions:
            process.suspend()
        try:
            yield
        finally:
            for process in sessions:
                process.kill()

    def processes(self, word=""):
        """Those that were started from this machine's folder."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or [""]
            if words[0].startswith(str(self.home)) and word in " ".join(words):
                found.append(process)
        return found

    def kill_jobs(self):
        left = self.processes()
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        while self.processes():
            time.sleep(0.02)

    def close(self):
        if self._process:
            self.stop()
        self.kill_jobs()
        if self.has_own_user:
            subprocess.run(["/usr/sbin/userdel", "--force", self.user], check=True, capture_output=True)
        shutil.rmtree(self.folder)

    def _reachable(self, path, name, *left_out):
        """`path`, or links to its files if it lies where the other user cannot look, as in /root."""
        path = Path(path).resolve()
        if not self.has_own_user or all(above.stat().st_mode & stat.S_IXOTH for above in path.parents):
            return path
        ignore = shutil.ignore_patterns(*left_out)
        shutil.copytree(path, self.folder / name, symlinks=True, ignore=ignore, copy_function=_link_or_copy)
        return self.folder / name

    def _configure(self):
        self._program = program()
        python = self._reachable(sys.base_prefix, "python", "site-packages", "test", "share")
        packages = self._reachable(sysconfig.get_path("purelib"), "packages")
        # The real set-up installs these, in place of gigabytes: they lend it the tests' own packages.
        (wheels := self.folder / "wheels").mkdir()
        hook = FULL_DISK.format(flag=str(self.full_disk))
        _wheel(
            wheels, "borrowed", "1", {"borrowed.pth": f"{packages}\nimport full_disk\n", "full_disk.py": hook}
        )
        for local in ("", "+cpu"):
            _wheel(wheels, "torch", metadata.version("torch").partition("+")[0] + local)
        variables = {
            "HOME": self.home,
            "PATH": f"{python}/bin:/usr/bin:/bin",
            "LD_LIBRARY_PATH": f"{python}/lib",
            "OMP_NUM_THREADS": 1,
            "CUDA_VISIBLE_DEVICES": "",
            "QT_QPA_PLATFORM": "offscreen",
            "HF_HUB_OFFLINE": 1,
            "PIP_CONFIG_FILE": os.devnull,
            "UV_NO_CONFIG": 1,
            "UV_OFFLINE": 1,
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_FIND_LINKS": wheels,
        }
        (self.side / "config").write_text(
            f"""ListenAddress 127.0.0.1:{self.port}
            HostKey {self.side}/host_key
            AuthorizedKeysFile {self.side}/authorized_keys
            AllowUsers {self.user}
            PidFile none
            StrictModes no
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            PermitUserRC no
            ForceCommand {self.side}/login
            SetEnv {" ".join(f'"{name}={value}"' for name, value in variables.items())}
            {self._no_penalties()}
            """,
            encoding="utf-8",
        )

    def _no_penalties(self):
        """From 9.8, sshd turns an address away after a few failed logins."""
        asked = [self._program, "-G", "-f", os.devnull]
        known = subprocess.run(asked, capture_output=True, text=True, encoding="utf-8").stdout
        return "PerSourcePenalties no" if "persourcepenalties" in known else ""
