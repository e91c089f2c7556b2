"""Downloads, with the real huggingface_hub and hf_xet, from a stand-in on loopback."""

import base64
import hashlib
import os
import random
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from huggingface_hub.utils import WeakFileLock

from studio import background
from studio.config.address import Address, ModelAddress
from studio.data.sources.repository import HubRepository
from studio.errors import Cancelled, StudioError
from studio.events import Monitor
from studio.models import download, network
from studio.models import hub as models
from tests import hub as stand_in
from tests import xet
from tests.hub import Fault

BODY = random.Random(0).randbytes(13 * 2**20 + 5)
FILE = "big.gguf"
BEFORE_THE_STALL = 2 * xet.XORB_BYTES


@pytest.fixture(params=["xet", "http"])
def hub(request, monkeypatch, tmp_path):
    monkeypatch.setattr(network, "PAUSES_S", (0, 0, 0))
    for module in (background, network):
        monkeypatch.setattr(module, "TICK_S", 0.01)
    monkeypatch.setenv("HF_TOKEN", "hf_standin")
    repos = {"acme/big": stand_in.Repo({FILE: BODY}), "acme/rows": stand_in.DatasetRepo({FILE: BODY})}
    with stand_in.serving(repos, monkeypatch, tmp_path, with_xet=request.param == "xet") as hub:
        hub.by_xet = request.param == "xet"
        hub.bytes_route = "/xet/xorb/" if hub.by_xet else "/cdn/"
        yield hub
    assert hub.tokens <= {"Bearer hf_standin"}  # Or a private or gated repository would refuse.
    assert "Bearer hf_standin" not in hub.storage_tokens


def fetch_model(monitor=None):
    return models.fetch(ModelAddress("acme/big", inner=FILE), monitor or Monitor(), weights=True)


def fetch_dataset(monitor=None):
    return HubRepository(Address("acme/rows", on_hub=True), monitor or Monitor()).fetch([FILE], None)[0]


both = pytest.mark.parametrize("fetch", [fetch_model, fetch_dataset])

by_xet = pytest.mark.parametrize("hub", ["xet"], indirect=True)
by_http = pytest.mark.parametrize("hub", ["http"], indirect=True)


def fetch_shards(hub):
    shards = {f"{number}.parquet": BODY + bytes([number]) for number in range(2)}
    hub.repos["acme/rows"].push(shards)
    paths = HubRepository(Address("acme/rows", on_hub=True), Monitor()).fetch(list(shards), None)
    assert [path.read_bytes() for path in paths] == list(shards.values())
    return [hashlib.sha256(body).hexdigest() for body in shards.values()]


def count(hub, route):
    return sum(route in line for line in hub.requests)


def parts():
    return list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


def routes(hub):
    return {route for route in ("/xet/xorb/", "/cdn/") if any(route in line for line in hub.requests)}


def stop_partway(hub, fetch):
    """Returns while the stand-in is still stalled."""
    hub.flowing.clear()
    monitor = Monitor(lambda event: event.done >= BEFORE_THE_STALL and monitor.cancel())
    with pytest.raises(Cancelled):
        fetch(monitor)
    (part,) = parts()
    return part


def unstall(hub):
    """Lets the abandoned requests end, so that what is counted afterwards is new."""
    hub.flowing.set()
    while any(
        thread.name.endswith(("(work)", "(process_request_thread)")) for thread in threading.enumerate()
    ):
        time.sleep(0.01)
    hub.sent.clear()


@both
def test_a_file_is_counted_once_and_ends_in_the_standard_cache(hub, fetch):
    heard = []
    hub.flowing.clear()

    def listen(event):
        heard.append(event)
        if event.done:
            hub.flowing.set()

    path = fetch(Monitor(listen))
    assert path.read_bytes() == BODY and not parts()
    assert routes(hub) == {hub.bytes_route} and not hub.posted
    counts = [event.done for event in heard if event.total == len(BODY)]
    assert counts == sorted(counts) and counts[-1] == len(BODY)
    assert 0 < next(filter(None, counts)) <= stand_in.STALL_BYTES
    (repo,) = scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert (repo.size_on_disk, set(repo.refs)) == (len(BODY), {"main"})
    hub.sent.clear()
    assert path.samefile(hf_hub_download(repo.repo_id, FILE, repo_type=repo.repo_type))
    assert not hub.sent


@both
def test_cancel_does_not_wait_and_the_next_download_goes_on_from_there(hub, fetch):
    part = stop_partway(hub, fetch)
    kept = part.stat().st_size
    unstall(hub)
    assert BEFORE_THE_STALL <= kept == part.stat().st_size < len(BODY)
    heard = []
    assert fetch(Monitor(heard.append)).read_bytes() == BODY and not parts()
    assert hub.sent[FILE] <= len(BODY) - kept + xet.CHUNK_BYTES
    assert next(event.done for event in heard if event.total) == kept


def test_a_part_goes_on_by_the_other_way(hub, monkeypatch):
    stop_partway(hub, fetch_model)
    unstall(hub)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", hub.by_xet)
    assert fetch_model().read_bytes() == BODY
    assert len(routes(hub)) == 2 and hub.sent[FILE] < len(BODY) / 2


# Windows cannot send Ctrl-C to one process, so the command presses it itself once a file appears.
INTERRUPTIBLE = """
import os, sys, threading, time
from studio.cli.main import main
from tests.signals import press_ctrl_c

def watch():
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.02)
    press_ctrl_c()

threading.Thread(target=watch, daemon=True).start()
sys.exit(main(["data", "hf://datasets/acme/rows/rows.jsonl"]))
"""


@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_the_command_line_stops_on_a_stalled_download_and_keeps_the_part(hub, ending, tmp_path):
    hub.flowing.clear()
    command = [sys.executable, "-c", INTERRUPTIBLE, tmp_path / "ctrl-c"]
    hub.repos["acme/rows"].push({"rows.jsonl": BODY})
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
        while process.poll() is None and sum(part.stat().st_size for part in parts()) < BEFORE_THE_STALL:
            time.sleep(0.02)
        process.kill() if ending == "SIGKILL" else (tmp_path / "ctrl-c").touch()
        said = process.communicate()[1]
    assert ending == "SIGKILL" or (process.returncode == 130 and "Traceback" not in said), said
    unstall(hub)
    path = HubRepository(Address("acme/rows", on_hub=True), Monitor()).fetch(["rows.jsonl"], None)[0]
    assert path.read_bytes() == BODY and hub.sent.total() < len(BODY) / 2


@pytest.mark.parametrize(("fetch", "status"), [(fetch_model, 429), (fetch_dataset, 503)])
def test_every_request_is_made_again_when_the_hub_is_busy(hub, fetch, status):
    asked = [
        "GET /api/",
        "HEAD ",
        *(["/xet/token", "/reconstructions/"] if hub.by_xet else []),
        hub.bytes_route,
    ]
    hub.faults += [Fault(route, status, times=2) for route in asked]
    assert fetch().read_bytes() == BODY
    assert not any(fault.times for fault in hub.faults)


def test_a_connection_may_drop_any_number_of_times_while_it_gains(hub):
    hub.faults.append(Fault(hub.bytes_route, cut=2**20, times=8))
    assert fetch_model().read_bytes() == BODY and not hub.faults[0].times
    assert hub.by_xet or hub.sent[FILE] == len(BODY)


def test_the_wait_that_the_hub_asks_for_is_shown_and_can_be_cancelled(hub):
    for headers in ({"Retry-After": "200"}, {"RateLimit": '"api";r=0;t=200'}):
        hub.faults[:] = [Fault("GET /api/", 429, headers)]
        waits = []

        def listen(event, waits=waits):
            waits += [event] * (event.label == network.WAITING)
            if len(waits) == 5:
                raise Cancelled

        with pytest.raises(Cancelled):
            fetch_model(Monitor(listen))
    assert len(hub.requests) == 2


@both
def test_a_lasting_failure_is_explained_and_loses_nothing(hub, fetch):
    kept = stop_partway(hub, fetch).stat().st_size
    unstall(hub)
    hub.faults += [Fault(route, 500, times=999) for route in ("/xet/xorb/", "/cdn/")]
    with pytest.raises(StudioError, match=r"500.*goes on where it stopped"):
        fetch()
    assert [part.stat().st_size for part in parts()] == [kept]


def test_a_refusal_is_not_asked_again(hub):
    hub.repos["acme/big"].gated = True
    with pytest.raises(StudioError, match="gated"):
        fetch_model()
    assert len(hub.requests) == 2


def test_wrong_bytes_never_reach_the_cache(hub):
    part = stop_partway(hub, fetch_model)
    unstall(hub)
    part.write_bytes(bytes(part.stat().st_size))  # as after a power cut
    hub.faults += [Fault(route, times=999) for route in ("/xet/xorb/", "/cdn/")]
    with pytest.raises(StudioError, match="checksum"):
        fetch_model()
    assert hub.sent[FILE] < 2 * len(BODY)  # A third try would cost the whole file again.
    assert not list(Path(constants.HF_HUB_CACHE).rglob(FILE))
    hub.faults.clear()
    part.write_bytes(bytes(len(BODY)))
    assert fetch_model().read_bytes() == BODY


def test_a_small_file_is_verified_too(hub):
    hub.repos["acme/rows"].push({FILE: b"", "a/rows.csv": b"prompt\n"})
    hub.faults.append(Fault("GET /datasets/acme/rows/resolve"))
    paths = HubRepository(Address("acme/rows", on_hub=True), Monitor()).fetch(["a/rows.csv", FILE], None)
    assert [path.read_bytes() for path in paths] == [b"prompt\n", b""] and not hub.faults[0].times


def test_a_network_that_blocks_xet_and_ignores_ranges_still_gives_the_file(hub):
    stop_partway(hub, fetch_model)
    unstall(hub)
    hub.has_ranges = False
    hub.faults.append(Fault("/xet/", 403, times=999))
    assert fetch_model().read_bytes() == BODY and hub.sent[FILE] == len(BODY)


def test_two_downloads_of_one_file_fetch_it_once(hub):
    hub.flowing.clear()
    begun = threading.Event()
    first = background.in_background(lambda: fetch_model(Monitor(lambda event: event.done and begun.set())))
    begun.wait()
    second = fetch_model(Monitor(lambda event: event.done and hub.flowing.set()))
    assert first.result() == second and second.read_bytes() == BODY
    assert hub.sent[FILE] < len(BODY) + xet.CHUNK_BYTES


def test_without_links_the_file_is_stored_once_and_others_parts_are_removed(hub, monkeypatch):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    part = stop_partway(hub, fetch_model)
    unstall(hub)
    part.with_suffix(".0a1b2c3d.incomplete").touch()
    path = fetch_model()
    assert path.read_bytes() == BODY and not path.is_symlink() and not any(part.parent.iterdir())


def test_only_what_is_left_needs_room(hub, monkeypatch):
    kept = stop_partway(hub, fetch_model).stat().st_size
    unstall(hub)
    needs = []
    monkeypatch.setattr("studio.files.require_space", lambda _, needed, __: needs.append(needed))
    fetch_model()
    assert needs == [len(BODY) - kept]


@by_http
@both
@pytest.mark.parametrize("route", ["/api/", "/resolve/"])
def test_a_proxys_page_is_never_taken_for_the_hubs_answer(hub, fetch, route):
    hub.faults.append(Fault(route, 200, {"ETag": '"5f3-1a2"'}, times=999, body=b"<html>Sign in</html>"))
    with pytest.raises(StudioError, match="not seem to be the Hub"):
        fetch()
    assert not list(Path(constants.HF_HUB_CACHE).rglob(FILE))


@by_http
@pytest.mark.parametrize(
    "etag_of",
    [
        lambda body: hashlib.sha1(body).hexdigest(),
        lambda body: base64.urlsafe_b64encode(hashlib.md5(body).digest()).decode(),
    ],
    ids=["sha1", "base64"],
)
def test_a_mirror_may_have_its_own_etags(hub, etag_of):
    hub.etag_of = etag_of
    assert fetch_model().read_bytes() == BODY


@by_http
def test_a_blocked_storage_host_is_named_and_is_no_misspelling(hub):
    hub.faults.append(Fault("/cdn/", 403, times=999))
    with pytest.raises(StudioError, match=rf"{stand_in.CDN} refuses it \(error 403\)"):
        fetch_model()


@by_xet
def test_wrong_bytes_from_xet_are_fetched_over_http(hub):
    hub.faults.append(Fault("/xet/xorb/", times=999))
    assert fetch_model().read_bytes() == BODY


@by_xet
def test_a_xet_that_limits_its_rate_is_left_soon_and_for_the_later_files_too(hub, monkeypatch):
    monkeypatch.delenv("HF_XET_CLIENT_RETRY_BASE_DELAY")  # Its own pauses add up to many minutes.
    hub.faults.append(Fault("/reconstructions/", 429, times=999))
    first, second = fetch_shards(hub)
    assert count(hub, f"/reconstructions/{first}") and not count(hub, f"/reconstructions/{second}")


@by_xet
def test_later_files_begin_with_pieces_as_large_as_the_line_allows(hub, monkeypatch):
    monkeypatch.setattr("studio.models.xet._PIECE_S", 3600)  # All that has come is then one piece's worth.
    first, second = fetch_shards(hub)
    assert [count(hub, f"/reconstructions/{etag}") for etag in (first, second)] == [7, 1]


@by_http
def test_parts_that_nobody_came_back_for_are_deleted(hub):
    own = stop_partway(hub, fetch_model)
    kept = own.stat().st_size
    unstall(hub)
    cache = Path(constants.HF_HUB_CACHE)
    assert not scan_cache_dir(cache).warnings
    blobs = cache / "datasets--acme--other" / "blobs"
    blobs.mkdir(parents=True)
    names = ["old.incomplete", "killed.0a1b2c3d.incomplete", "held.incomplete", "whole", "recent.incomplete"]
    for path in [own, *(blobs / name for name in names)]:
        path.touch()
        then = time.time() - (13 if path.stem == "recent" else 15) * 24 * 3600
        os.utime(path, (then, then))
    with WeakFileLock(cache / ".locks" / blobs.parent.name / "held.lock"):
        assert fetch_model().read_bytes() == BODY
    assert {path.name for path in blobs.iterdir()} == set(names[2:])
    assert hub.sent[FILE] == len(BODY) - kept


@by_http
@pytest.mark.skipif(os.name == "nt", reason="Linux and macOS only: Windows has no file modes")
def test_another_user_of_a_shared_cache_can_wait_for_the_lock(hub):
    modes = set()
    locks = Path(constants.HF_HUB_CACHE) / ".locks"
    fetch_model(
        Monitor(lambda _: modes.update(path.stat().st_mode & 0o777 for path in locks.rglob("*.lock")))
    )
    assert modes == {0o664}


@both
@by_http
def test_without_a_network_it_says_so_at_once(hub, fetch, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        heard = []
        with pytest.raises(StudioError, match="Check your connection"):
            fetch(Monitor(heard.append))
    assert network.WAITING not in {event.label for event in heard}


def test_a_name_cannot_lead_out_of_the_cache(tmp_path):
    with pytest.raises(StudioError, match="outside itself"):
        download.download(tmp_path, "model", "acme/big", "abc", {"../../x": 1}, Monitor())
    with pytest.raises(StudioError, match="not seem to be the Hub"):
        download.download(tmp_path, "model", "acme/big", "../abc", {}, Monitor())
