"""What earlier releases have stored must open whole, and go on."""

import json
import shutil
from pathlib import Path

import pytest

import spanloom
from spanloom.api.checkpoints import list_checkpoints
from spanloom.corpus.folder import Corpus
from tests.helpers import json_lines

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_the_corpus_opens(stored):
    corpus = Corpus(stored / "corpus")
    first = corpus.tokenizer.decode([corpus.tokens(0)[: corpus.document_ends(0)[0]]])[0]
    assert first == json.loads((stored / "expected.json").read_text())["first_document"]


@pytest.mark.parametrize("name", ["t5", "bert"])
def test_a_stopped_run_goes_on_with_the_losses_that_it_would_have_had(stored, name, log_text, monkeypatch):
    shutil.copytree(stored / name, stored / "with-kernels")
    assert spanloom.run(stored / "with-kernels")["train"]["steps"] > 3
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")  # They have other dropout masks than the stored runs had.
    assert [entry["step"] for entry in list_checkpoints(stored / name, verify=True) if not entry["damage"]] == [3]
    spanloom.run(stored / name)
    assert "Resuming from step 3" in log_text()
    losses = [line["loss"] for line in json_lines(stored / name / "train.jsonl")]
    assert losses == pytest.approx(json.loads((stored / "expected.json").read_text())[name], rel=1e-4)
