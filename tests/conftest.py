"""Fixtures for all tests: tiny models, a recipe, corpora, and local servers that stand in for remote storage."""

import gc
import logging
import os
import uuid
from pathlib import Path

import fsspec.config
import pytest
from huggingface_hub import constants

import spanloom
from spanloom.sources.model_source import find_model
from spanloom.storage import background, download, lease
from spanloom.tokenization.tokenizer import Tokenizer
from tests import services
from tests.helpers import prose, sentences, write_csv, write_files, write_tiny_bert, write_tiny_model
from tests.server import Server

os.environ |= services.CLIENT_SETTINGS
fsspec.config.set_conf_env(fsspec.config.conf)  # It has read the environment already, when it was imported.

RECIPE = """\
model: {model}
tasks:
  kinds:
    train: rows.csv
    validation: 0.15
    test: 0.15
    input: "kind: {{text}}"
    target: "{{kind}}"
train:
  steps: 12
  batch_size: 8
  learning_rate: 5e-3
checkpoints: {{every: 4}}
hardware: {{device: cpu, precision: fp32}}
"""


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_and_forbid_downloads(tmp_path_factory):
    """No test fetches data, except from the server that it starts itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPANLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SPANLOOM_OFFLINE", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def _skip_waiting_for_the_disk():
    """No test cuts the power, and a killed process loses nothing that it has written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="module", autouse=True)
def _freeze_loaded_objects():
    """A run collects garbage after each fold. Going through torch and transformers would take longer than the fold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    return Tokenizer.load(tiny_model)


@pytest.fixture(scope="session")
def t5_small():
    return find_model("google-t5/t5-small").folder


@pytest.fixture(scope="session", params=["google-t5/t5-small", "google/flan-t5-small"])
def released(request):
    """The folder of a published model: one test run with T5 1.0, and one with T5 1.1."""
    return find_model(request.param).folder


@pytest.fixture
def recipe(tmp_path, tiny_model):
    """A recipe for the tiny model, with 100 rows beside it."""
    write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(100))
    path = tmp_path / "recipe.yaml"
    path.write_text(RECIPE.format(model=tiny_model))
    return path


@pytest.fixture
def log_text(caplog):
    """A function that returns everything logged so far, from the INFO level up."""
    caplog.set_level(logging.INFO, "spanloom")
    return lambda: "\n".join(record.getMessage() for record in caplog.records)


@pytest.fixture
def public_data():
    """The folder of real data sets that docs/development.md describes."""
    folder = Path(os.environ.get("SPANLOOM_DATA", ""))
    if not all((folder / name).is_dir() for name in ("circa", "superglue", "fewglue", "glue", "e-snli", "wmt")):
        pytest.skip("needs the public data sets under $SPANLOOM_DATA")
    return folder


@pytest.fixture
def data(tmp_path, monkeypatch):
    """An empty folder that $SPANLOOM_DATA points to."""
    monkeypatch.setenv("SPANLOOM_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    """A local HTTP server that stands in for the data sets' publishers and for the Hugging Face hub."""
    with Server() as running:
        monkeypatch.delenv("SPANLOOM_OFFLINE")
        monkeypatch.setenv("SPANLOOM_MIRROR", running.url)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        url_template = running.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        monkeypatch.setattr(download, "_FIRST_PAUSE", 0)
        yield running


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, tiny_model):
    """A corpus of 600 documents, built with the tiny model's tokenizer."""
    folder = tmp_path_factory.mktemp("corpus")
    write_files(folder, {"text.jsonl": [{"text": text} for text in prose(600)]})
    spanloom.build_corpus(folder / "text.jsonl", tokenizer=tiny_model, out=folder / "corpus")
    return folder / "corpus"


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return write_tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def tiny_roberta(tmp_path_factory):
    return write_tiny_bert(tmp_path_factory.mktemp("roberta"), "roberta")


@pytest.fixture(scope="session")
def tiny_distilbert(tmp_path_factory):
    return write_tiny_bert(tmp_path_factory.mktemp("distilbert"), "distilbert")


@pytest.fixture(scope="session")
def bert_corpus(corpus, tiny_bert):
    """The documents of `corpus`, built with the tiny BERT's tokenizer."""
    spanloom.build_corpus(corpus.parent / "text.jsonl", tokenizer=tiny_bert, out=corpus.parent / "bert")
    return corpus.parent / "bert"


def skip_without_service(name):
    """Skip the test, or fail it under $SPANLOOM_NEEDS_SERVICES."""
    fail_or_skip = pytest.fail if os.environ.get("SPANLOOM_NEEDS_SERVICES") else pytest.skip
    fail_or_skip(f"needs {name}: make services")


def require_program(name):
    """Return the path of a program that `make services` installs."""
    path = services.find_program(name)
    if not path:
        skip_without_service(name)
    return path


@pytest.fixture(scope="session")
def s3():
    with services.s3_server(require_program("moto_server")) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        yield url


@pytest.fixture(scope="session")
def gs():
    with services.gcs_server(require_program("gcp-storage-emulator")) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", url)
        yield url


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    """The URL of empty remote storage. The parameter names its kind: "file" (the default), "s3", "gs" or "rclone"."""
    monkeypatch.setattr(lease, "SECONDS", 1.5)
    monkeypatch.setattr(background, "FIRST_PAUSE", 0.01)
    kind = getattr(request, "param", "file")
    if kind == "rclone":
        monkeypatch.setenv("PATH", f"{Path(require_program('rclone')).parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("RCLONE_CONFIG_DRIVE_TYPE", "alias")
        monkeypatch.setenv("RCLONE_CONFIG_DRIVE_REMOTE", str(tmp_path / "store"))
        return "drive:my models"
    if kind == "file":
        return f"file://{tmp_path}/store"
    request.getfixturevalue(kind)
    return f"{kind}://bucket/{uuid.uuid4().hex}"


def pytest_make_parametrize_id(val, argname):
    """Use the argument's name as the id of bytes. Archives hold timestamps, and all workers must get the same ids."""
    return argname if isinstance(val, bytes) else None
