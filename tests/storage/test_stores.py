"""Stores, remote files and hub globs, including client errors that must not be mistaken for valid answers."""

import errno
import os
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from fsspec.implementations.local import LocalFileSystem

from spanloom.storage.hub_data import HubPath
from spanloom.storage.remote_files import cached_download, list_remote_files
from spanloom.storage.stores import Bucket, StoreError
from tests.helpers import write_files


def test_a_client_error_is_not_mistaken_for_a_missing_or_half_written_file(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.json": "{", "inner/b.json": "{}"})
    store = Bucket(f"file://{tmp_path}")
    real_ls = LocalFileSystem.ls
    assert store.read_json("a.json") == store.read_json("none.json") == {} and len(store.listing()) == 2

    def failing_ls(self, path, *args, **kwargs):
        if path.endswith("inner"):
            raise OSError(errno.EIO, "no answer")
        return real_ls(self, path, *args, **kwargs)

    monkeypatch.setattr(LocalFileSystem, "ls", failing_ls)
    monkeypatch.setattr(LocalFileSystem, "cat_file", lambda *_: int("no answer"))  # raises ValueError, as bad JSON does
    for request in (store.listing, partial(store.read_json, "a.json")):
        with pytest.raises(StoreError, match="no answer"):
            request()


def test_a_file_that_changes_on_a_server_without_etags_is_fetched_again(tmp_path, monkeypatch):
    monkeypatch.delenv("SPANLOOM_OFFLINE")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for version in (1, 2):
            (tmp_path / "a.csv").write_text(f"a,{version}")
            os.utime(tmp_path / "a.csv", (1000 * version, 1000 * version))
            [(url, info)] = list_remote_files(f"http://127.0.0.1:{server.server_port}/a.csv").items()
            assert cached_download(url, info).read_text() == f"a,{version}"
        server.shutdown()


def test_a_hub_glob_matches_like_a_local_glob():
    names = ["data/a.csv", "data/x/b.csv", "data/x/y/c.csv", "other/data/d.csv"]
    for pattern, count in (("data/**/*.csv", 3), ("data/*.csv", 1), ("data/**.csv", 1)):
        assert list(filter(HubPath.parse(f"hf://datasets/o/n/{pattern}")._matches, names)) == names[:count]
