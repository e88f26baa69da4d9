"""What a store's client may do that must not pass for an answer."""

import errno
import os
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from fsspec.implementations.local import LocalFileSystem

from spanloom.storage.hub_data import HubPath
from spanloom.storage.remote_files import remote_file, remote_files
from spanloom.storage.stores import Bucket, StoreError
from tests.helpers import write_files


def test_an_error_is_neither_a_missing_file_nor_a_torn_one(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.json": "{", "inner/b.json": "{}"})
    store, ls = Bucket(f"file://{tmp_path}"), LocalFileSystem.ls
    assert store.read("a.json") == store.read("none.json") == {} and len(store.listing()) == 2

    def failing(self, path, *arguments, **keys):
        if path.endswith("inner"):
            raise OSError(errno.EIO, "no answer")
        return ls(self, path, *arguments, **keys)

    monkeypatch.setattr(LocalFileSystem, "ls", failing)
    monkeypatch.setattr(LocalFileSystem, "cat_file", lambda *_: int("no answer"))
    for ask in (store.listing, partial(store.read, "a.json")):
        with pytest.raises(StoreError, match="no answer"):
            ask()


def test_a_file_that_changes_on_a_server_without_tags_is_fetched_again(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for number in (1, 2):
            (tmp_path / "a.csv").write_text(f"a,{number}")
            os.utime(tmp_path / "a.csv", (1000 * number, 1000 * number))
            (pair,) = remote_files(f"http://127.0.0.1:{server.server_port}/a.csv").items()
            assert remote_file(*pair).read_text() == f"a,{number}"
        server.shutdown()


def test_a_hub_s_glob_means_what_a_local_one_does():
    names = ["data/a.csv", "data/x/b.csv", "data/x/y/c.csv", "other/data/d.csv"]
    for pattern, count in (("data/**/*.csv", 3), ("data/*.csv", 1), ("data/**.csv", 1)):
        assert list(filter(HubPath.parse(f"hf://datasets/o/n/{pattern}")._matches, names)) == names[:count]
