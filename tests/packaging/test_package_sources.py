import functools
import hashlib
import http.server
import os
import random
import re
import ssl
import subprocess
import sys
import threading
import tomllib
import zipfile
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from whetstone_setup import checkout, indexes, libraries, process, sizes
from whetstone_setup.environment import Plan, Torch
from whetstone_setup.folder import Folder, make_plan
from whetstone_setup.process import SetupError

ROOT = Path(__file__).parents[2]
ORDINARY = "cpu" if sys.platform == "win32" else "cu130"  # the build that needs no index of PyTorch's


@contextmanager
def serving(handler, tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def index(tmp_path, user, monkeypatch):
    """A package index on this machine, which pip's settings name."""
    (folder := tmp_path / "index").mkdir()
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)) as server:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/")
        yield folder


def test_installs_from_the_users_index_with_size_and_progress(index, wheel, make_release, user):
    wheel(index / "torch", "torch", "2.13.0+cpu")
    wanted = wheel(index / "torch", "torch", "2.13.0", {"torch/data": bytes(3 * 2**20)})
    links = [
        f'<a href="{path.name}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}">{path.name}</a>'
        for path in wanted.parent.iterdir()
    ]
    (index / "torch/index.html").write_text("".join(links), encoding="utf-8")
    release, folder, reports = make_release("1.0", offline=False), Folder(user / "app"), []

    plan = make_plan(release, ORDINARY)
    assert plan.sizes == {"torch": wanted.stat().st_size}
    assert plan.describe().startswith("Up to 3 MB will be downloaded. It takes between ")  # No ranges here.
    assert not list(user.iterdir())

    folder.install(release, plan, lambda *report: reports.append(report), chosen=True, menu=False)
    assert [path.name for path in folder.path.glob("envs/**/site-packages/torch-*")] == [
        "torch-2.13.0.dist-info"
    ]
    assert 1.0 in [done for _, done in reports]
    assert not (user / ".cache").exists()


def test_a_guess_refuses_no_disk(index, wheel, make_release, user, monkeypatch):
    """This index serves no ranges, and its wheel takes 8 MB, packed or not."""
    wheel(index / "torch", "torch", "2.13.0", {"torch/data": bytes(8 * 2**20)})
    release = make_release("1.0", offline=False)
    monkeypatch.setattr("whetstone_setup.environment._BYTECODE", 0)
    monkeypatch.setattr(Folder, "free", lambda _: release.size() + 9 * 2**20)
    Folder(user / "app").require_room(plan := make_plan(release, ORDINARY))
    monkeypatch.setattr(Folder, "free", lambda _: release.size() + 7 * 2**20)
    with pytest.raises(SetupError, match="needs at least"):
        Folder(user / "app").require_room(plan)


def test_an_index_without_torch_is_explained(index, make_release, user):
    with pytest.raises(SetupError, match=r"(?s)package index settings.*torch"):
        make_plan(make_release("1.0", offline=False), ORDINARY)


def test_an_unknown_size_is_not_hidden():
    plan = Plan("cpu", Torch("torch"), {"numpy": 20 * 2**20, "torch": 0})
    assert plan.describe().startswith("Up to 20 MB will be downloaded, plus torch, whose size is not known.")
    assert "takes more than" in plan.describe()
    private = Plan("cpu", Torch("torch"), {f"package-{number}": 0 for number in range(90)})
    assert private.describe().startswith("The size of the download is not known. It takes more than")


class Ranges(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.server.sent += last + 1 - first
        self.send_response(206)
        self.end_headers()
        self.wfile.write(self.server.wheel[first : last + 1])


@pytest.mark.skipif(sys.platform != "linux", reason="Linux only: counts blocks with GNU find")
@pytest.mark.parametrize(("members", "zip64"), [(3, False), (2000, False), (3, True)])
def test_the_disk_figure_is_what_the_wheel_unpacks_to_without_fetching_it(
    tmp_path, user, monkeypatch, members, zip64
):
    if zip64:  # as for a wheel over 2 GB
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2**20)
    noise = random.Random(0)
    with zipfile.ZipFile(path := tmp_path / "a.whl", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("library.so", noise.randbytes(2**21) + bytes(2**23))
        for number in range(members):
            archive.writestr(f"package/module_{number}.py", bytes(noise.randrange(1, 9000)))
        archive.extractall(tmp_path / "unpacked")
    blocks = subprocess.check_output(["find", tmp_path / "unpacked", "-type", "f", "-printf", "%b\n"])
    with serving(Ranges) as server:
        server.wheel, server.sent = path.read_bytes(), 0
        remote = {"url": f"http://127.0.0.1:{server.server_port}/a.whl", "size": len(server.wheel)}
        found = sizes.measure({"remote": remote, "local": {"url": path.as_uri()}}, {})
    assert found["remote"].disk == found["local"].disk
    assert found["remote"].disk == pytest.approx(512 * sum(map(int, blocks.split())), rel=0.02)
    assert server.sent < len(server.wheel) / 8


def test_stopping_waits_for_no_server(user, monkeypatch):
    class Silent(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            process.stop_all()
            over.wait()

    monkeypatch.setattr(process, "_stopped", threading.Event())
    over, before = threading.Event(), set(threading.enumerate())
    with serving(Silent) as server:
        try:
            with pytest.raises(SetupError, match="Stopped"):
                sizes.measure({"a": {"url": f"http://127.0.0.1:{server.server_port}/a.whl"}}, {})
            assert all(thread.daemon for thread in set(threading.enumerate()) - before)  # Nor does the exit.
        finally:
            over.set()


def self_signed(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return path


def test_a_certificate_error_is_called_one(tmp_path, make_release, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(self_signed(tmp_path / "certificate.pem"))
    with serving(Ranges, context) as server:
        monkeypatch.setenv("PIP_INDEX_URL", f"https://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        with pytest.raises(SetupError, match=r"^[^\n]*certificate is not trusted[^\n]*SSL_CERT_FILE"):
            make_plan(make_release("1.0", offline=False), ORDINARY)


def test_pip_settings_reach_uv_in_pips_order(tmp_path, monkeypatch):
    weak, strong = tmp_path / "site.conf", tmp_path / "user.conf"
    weak.write_text(
        "[global]\nindex-url = http://a.test/\nproxy = http://p%40.test:1\ncert = /a.pem\n", encoding="utf-8"
    )
    strong.write_text(
        "[global]\nindex_url = http://b.test/\n[install]\nfind-links =\n  /one\n  /two\n", encoding="utf-8"
    )
    monkeypatch.setattr(indexes, "pip_files", lambda _: [weak, strong])

    environ = indexes.uv_environment({"PIP_CERT": "/b.pem", "http_proxy": "http://mine.test"})
    assert environ["UV_INDEX_URL"] == "http://b.test/"
    assert environ["UV_FIND_LINKS"] == "/one,/two"
    assert environ["SSL_CERT_FILE"] == "/b.pem"
    assert environ["HTTPS_PROXY"] == "http://p%40.test:1"
    assert "HTTP_PROXY" not in environ

    strong.write_text("index-url = no section", encoding="utf-8")
    with pytest.raises(SetupError, match=r"user\.conf"):
        indexes.uv_environment({})


@pytest.mark.skipif(os.name == "nt", reason="Linux and macOS only: package managers and sudo")
@pytest.mark.parametrize(
    ("manager", "command"),
    [
        ("apt-get", "sudo apt-get update && sudo apt-get install -y --no-install-recommends libxcb-cursor0"),
        ("dnf", "sudo dnf install -y 'libxcb-cursor.so.0()(64bit)'"),
        ("pacman", "sudo pacman -S --needed --noconfirm xcb-util-cursor"),
        ("unknown", "libxcb-cursor.so.0"),
    ],
)
def test_without_the_right_to_install_the_exact_command_is_given(monkeypatch, manager, command):
    monkeypatch.setattr(libraries, "missing", lambda: ["libxcb-cursor.so.0"])
    monkeypatch.setattr("shutil.which", lambda name: name == manager)
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    assert libraries.provide(["sudo"], lambda *_: None) == command


def test_every_dependency_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["dev"], "uv", "triton-windows"]
    names = {re.match(r"[\w-]+", line)[0].lower().replace("_", "-") for line in needed}
    pins = re.findall(
        r"^([\w-]+)==[\w.]+$", (ROOT / "constraints.txt").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert names - set(pins) == set()


def test_a_checkout_is_set_up_again_only_when_something_changed(tmp_path, user, monkeypatch):
    installs = []
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).write_text("", encoding="utf-8")
    monkeypatch.setattr(checkout, "importlib", Mock())  # This Python need not have ensurepip.
    monkeypatch.setattr(checkout, "_uv", lambda *_: Path("uv"))
    monkeypatch.setattr(checkout, "check", lambda *_: {})
    monkeypatch.setattr(checkout.Recipe, "plan", lambda _, build, python: Plan(build, Torch("torch"), {}))
    monkeypatch.setattr(
        checkout.Recipe, "install", lambda r, plan, *_: installs.append((r.requirement, plan.build))
    )

    for build, dev in (("cu126", False), (None, False), (None, True), (None, False), (None, True)):
        assert checkout.prepare(tmp_path, build, dev=dev).exists()
    (tmp_path / "constraints.txt").write_text("torch==3", encoding="utf-8")
    checkout.prepare(tmp_path, None, dev=False)
    assert installs == [("-e .", "cu126"), ("-e .[dev]", "cu126"), ("-e .[dev]", "cu126")]
