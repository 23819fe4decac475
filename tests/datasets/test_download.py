import hashlib
import io
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from jax_filler.datasets import load
from jax_filler.datasets.benchmarks import download
from jax_filler.datasets.benchmarks.catalogue import SOURCES
from jax_filler.datasets.benchmarks.checksums import SHA256
from jax_filler.errors import InputError
from jax_filler.support.files import exclusive


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        reply = self.server.reply
        if isinstance(reply, list):
            reply = reply.pop(0)
        self.server.requests.append(self.path)
        self.send_response(reply.get("status", 200))
        if "length" in reply:
            self.send_header("Content-Length", str(reply["length"]))
        self.end_headers()
        self.wfile.write(reply.get("body", b""))
        if reply.get("stall"):
            self.server.finished.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.finished = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        for name, source in SOURCES.items():
            monkeypatch.setitem(SOURCES, name, replace(source, base_url=server.url))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def npz_bytes(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_a_file_is_fetched_once(server, arrays, monkeypatch):
    server.reply = {"body": npz_bytes(**arrays)}
    monkeypatch.setitem(SHA256, "actor.npz", hashlib.sha256(server.reply["body"]).hexdigest())
    for _ in range(2):
        np.testing.assert_array_equal(load("actor").graph.nodes, arrays["x"])
    assert server.requests == ["/actor.npz"]


def test_only_the_needed_members_of_a_zip_are_kept(server, arrays, cache, monkeypatch):
    row, col = arrays["edge_index"]
    nodes = npz_bytes(feature=arrays["x"], label=arrays["y"], node_types=np.arange(12) // 4 + 1)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("reddit_data.npz", nodes)
        archive.writestr("reddit_graph.npz", npz_bytes(row=row, col=col))
        archive.writestr("notes.txt", "")
    server.reply = {"body": buffer.getvalue()}
    monkeypatch.delitem(SHA256, "reddit.zip")
    assert load("reddit").graph.n_edge == 24
    assert files_in(cache / "downloads") == ["reddit_data.npz", "reddit_graph.npz"]


@pytest.mark.parametrize(
    ("name", "reply", "cause"),
    [
        ("flickr", {"status": 404}, "answered 404"),
        ("flickr", {"body": b"\n<!DOCTYPE html><p>Sign in"}, "web page"),
        ("flickr", {"body": b""}, "empty"),
        ("flickr", {"body": b"PK\x03\x04", "length": 1000}, "cut short"),
        ("flickr", {"body": b"PK\x03\x04"}, "cut short"),
        ("wikics", {"body": b'{"features": [[0.1, '}, "cut short"),
        ("flickr", {"body": b"PK", "length": 1000, "stall": True}, "timed out"),
        ("actor", {"body": npz_bytes(x=[1])}, "checksum"),
    ],
)
def test_a_failed_download_says_why_and_leaves_nothing(
    server, cache, monkeypatch, name, reply, cause
):
    if reply.get("stall"):
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    server.reply = reply
    with pytest.raises(InputError, match=cause) as raised:
        load(name)
    assert server.url in str(raised.value)
    assert str(cache / "downloads" / name) in str(raised.value)
    assert files_in(cache) == []


def test_a_broken_transfer_starts_again(server, arrays, monkeypatch):
    body = npz_bytes(**arrays)
    monkeypatch.setitem(SHA256, "actor.npz", hashlib.sha256(body).hexdigest())
    monkeypatch.setattr(download, "RETRIES", 2)
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
    server.reply = [{"body": body[:99], "length": len(body)}, {"status": 503}, {"body": body}]
    np.testing.assert_array_equal(load("actor").graph.nodes, arrays["x"])
    assert server.requests == ["/actor.npz"] * 3


def test_a_second_download_into_the_folder_stops(server, cache):
    with (
        exclusive(cache / "downloads" / "actor", ""),
        pytest.raises(InputError, match="Another run"),
    ):
        load("actor")
    assert not server.requests


def test_a_zip_without_the_files_is_not_kept(server, cache):
    server.reply = {"body": npz_bytes(x=[1])}
    with pytest.raises(InputError, match=r"does not hold adj_full\.npz"):
        load("flickr")
    assert files_in(cache) == []


def test_without_a_network_the_missing_file_is_named(tmp_path):
    for file in SOURCES["pubmed"].layouts[0].files[1:]:
        (tmp_path / file).touch()
    with pytest.raises(InputError, match=r"lacks ind\.pubmed\.allx\. .*no network connection"):
        load("pubmed", data_dir=tmp_path)


def test_the_checksums_are_those_of_the_real_files(real_data):
    folder = real_data("ind.cora.allx")
    for file in filter(lambda file: file.name in SHA256, folder.iterdir()):
        with file.open("rb") as opened:
            assert hashlib.file_digest(opened, "sha256").hexdigest() == SHA256[file.name]
