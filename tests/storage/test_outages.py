"""Inputs on servers that are down, refuse, say nothing about changes, or must not be contacted."""

import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

import spanloom
from spanloom.errors import InputError, SpanloomError
from spanloom.readers.files import find_files
from spanloom.storage.copies import local_copy
from spanloom.storage.hub import HubModel
from tests import services
from tests.helpers import write_files
from tests.server import Handler


class FaultyHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.requests += 1
        return self.send_error(self.server.status) if self.server.status else super().send_head()

    def send_header(self, name, value):
        if name not in self.server.omitted_headers:
            super().send_header(name, value)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A web server for `tmp_path`, where data/a.csv is. It answers `status` to everything, if that is set."""
    monkeypatch.delenv("SPANLOOM_OFFLINE")
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path / "cache"))
    write_files(tmp_path, {"data/a.csv": "old"})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(FaultyHandler, directory=tmp_path)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.status = server.requests = 0
        server.omitted_headers = ()
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def read_file(url):
    return find_files(f"{url}/data/a.csv")[0].read_text()


def read_glob(url):
    return find_files(f"{url}/data/*.csv")[0].read_text()


def read_folder(url):
    return (local_copy(f"{url}/data") / "a.csv").read_text()


def failure(function, *arguments, **options):
    with pytest.raises(SpanloomError) as caught:
        function(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("read", [read_file, read_glob, read_folder])
def test_an_outage_exits_1_and_a_refusal_exits_2(web, read):
    assert failure(read, services.CLOSED_PORT_URL).exit_code == 1
    for web.status, exit_code in ((503, 1), (429, 1), (403, 2), (404, 2)):
        error = failure(read, web.url)
        assert error.exit_code == exit_code
        assert web.status == 404 or (str(web.status) in str(error) and "There is no" not in str(error))
    web.status = 0
    assert read(web.url) == "old"


def test_an_outage_keeps_its_exit_code_through_a_run(web, recipe, tmp_path):
    overrides = {"tasks.kinds.train": f"{web.url}/rows.csv", "train.steps": 1}
    web.status = 503
    assert failure(spanloom.run, recipe, overrides, out=tmp_path / "run").exit_code == 1
    web.status = 0
    results = spanloom.run(recipe, overrides, out=tmp_path / "run")
    web.status = 503
    assert spanloom.run(tmp_path / "run") == results


@pytest.mark.parametrize("read", [read_file, read_glob])
@pytest.mark.parametrize("omitted", [["Last-Modified"], ["Last-Modified", "Content-Length"]])
def test_a_file_without_a_version_is_fetched_each_time(web, tmp_path, read, omitted):
    web.omitted_headers = omitted
    assert read(web.url) == "old"
    write_files(tmp_path, {"data/a.csv": "new"})
    assert read(web.url) == "new"


def test_a_folder_follows_the_dates_of_its_files_and_warns_if_there_are_none(web, tmp_path, log_text):
    assert read_folder(web.url) == read_folder(web.url) == "old"
    assert "does not say" not in log_text()
    web.omitted_headers = ["Last-Modified"]
    write_files(tmp_path, {"data/a.csv": "new"})
    assert read_folder(web.url) == read_folder(web.url) == "new"
    assert "does not say when its files change" in log_text()


@pytest.mark.parametrize("read", [read_file, read_glob, read_folder])
@pytest.mark.parametrize("omitted", [[], ["Last-Modified"]])
def test_offline_uses_the_cached_copy_or_refuses(web, monkeypatch, read, omitted):
    web.omitted_headers = omitted
    monkeypatch.setenv("SPANLOOM_OFFLINE", "1")
    with pytest.raises(InputError, match=r"SPANLOOM_OFFLINE is set\. Unset it"):
        read(web.url)
    assert web.requests == 0
    monkeypatch.delenv("SPANLOOM_OFFLINE")
    read(web.url)
    web.requests = 0
    monkeypatch.setenv("SPANLOOM_OFFLINE", "1")
    assert (read(web.url), web.requests) == ("old", 0)


@pytest.fixture
def hub_answers(server, monkeypatch):
    """A function that makes the hub answer every request with a status."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The hub's client pauses between its retries.
    return lambda status: monkeypatch.setattr(Handler, "do_GET", lambda self: self.reply(status, b""))


@pytest.mark.parametrize(("status", "exit_code"), [(401, 2), (403, 2), (404, 2), (429, 1), (503, 1)])
def test_a_model_that_the_hub_lacks_is_told_from_an_outage(hub_answers, status, exit_code):
    hub_answers(status)
    for error in (failure(HubModel, "me/model"), failure(find_files, "hf://datasets/me/rows/a.csv")):
        assert error.exit_code == exit_code
        assert f"answers {status}" in str(error) and "can't be reached" not in str(error)


def test_an_unreachable_hub_exits_1(hub_answers, monkeypatch):
    template = services.CLOSED_PORT_URL + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    error = failure(HubModel, "me/model")
    assert error.exit_code == 1 and "can't be reached" in str(error)


def test_a_file_of_a_model_is_not_taken_for_absent_during_an_outage(server, hub_answers):
    server.files["/me/model/resolve/main/config.json"] = b"{}"
    model = HubModel("me/model")
    assert model.fetch("vocab.txt") is None
    hub_answers(503)
    assert failure(model.fetch, "tokenizer_config.json").exit_code == 1
