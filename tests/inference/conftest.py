"""Small trained models that the tests of prediction share."""

import pytest

from spanloom.inference import file_job
from spanloom.inference.chunks import ChunkLimits
from tests.sample_runs import train_task, write_tasks


def train(tmp_path_factory, tiny_bert, name):
    folder = tmp_path_factory.mktemp(name)
    train_task(tiny_bert, write_tasks(folder)[name], folder / "run")
    return folder / "run/model"


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, tiny_bert):
    """A model with the template "kind: {text}", and the labels animal, fruit and tool."""
    return train(tmp_path_factory, tiny_bert, "label")


@pytest.fixture(scope="session")
def tagger(tmp_path_factory, tiny_bert):
    return train(tmp_path_factory, tiny_bert, "tags")


@pytest.fixture
def small_chunks(monkeypatch):
    for name in ("ENCODER_CHUNK", "GENERATOR_CHUNK"):
        monkeypatch.setattr(file_job, name, ChunkLimits(rows=3, characters=10_000))
