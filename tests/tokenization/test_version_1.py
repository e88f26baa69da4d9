"""`tokenizers` 1.x gives what 0.x gives. It runs in another process, and `make services` installs it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import spanloom
from tests.compatibility.stored_runs_0_2 import ROW
from tests.conftest import skip_without_service
from tests.helpers import prose, write_files
from tests.surface import ROOT
from tests.tokenization import jobs
from tests.tokenization.samples import ODD_TEXTS, PLAIN_TEXT, released_tokenizers

pytestmark = pytest.mark.slow
STORED = ROOT / "tests/fixtures/release-0.2.0"
SCRIPT = """
import pickle, sys, tokenizers
assert tokenizers.__version__.startswith("1."), tokenizers.__version__
job, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(job(*arguments), sys.stdout.buffer)
"""


@pytest.fixture
def with_version_1(tmp_path_factory):
    """A function that calls a job with `tokenizers` 1.x, and returns its result."""
    packages = list(Path(sys.prefix).glob("tokenizers1/lib/*/site-packages/tokenizers"))
    if not packages:
        skip_without_service("tokenizers 1.x")
    folder = tmp_path_factory.mktemp("packages")
    (folder / "tokenizers").symlink_to(packages[0])
    search_path = os.pathsep.join([str(folder), str(ROOT), os.environ.get("PYTHONPATH", "")])

    def call(job, *arguments):
        environment = os.environ | {"PYTHONPATH": search_path, "SPANLOOM_CACHE": str(folder / "cache")}
        request = pickle.dumps((job, arguments))
        process = subprocess.run([sys.executable, "-c", SCRIPT], input=request, env=environment, capture_output=True)
        assert process.returncode == 0, process.stderr.decode()
        return pickle.loads(process.stdout)

    return call


@pytest.mark.parametrize("size", ["tiny", pytest.param("released", marks=pytest.mark.long)])
def test_every_kind_of_tokenizer_gives_the_same_tokens(size, with_version_1, tiny_tokenizers):
    arguments = tiny_tokenizers if size == "tiny" else released_tokenizers(), [PLAIN_TEXT, *ODD_TEXTS]
    assert with_version_1(jobs.tokenize, *arguments) == jobs.tokenize(*arguments)


def test_a_vocabulary_and_a_corpus_have_the_same_bytes(with_version_1, tmp_path):
    write_files(tmp_path, {"text.jsonl": [{"text": text} for text in [*prose(100), *ODD_TEXTS]]})
    files = jobs.prepare(tmp_path / "text.jsonl", tmp_path / "0")
    assert len(files) == 2 and with_version_1(jobs.prepare, tmp_path / "text.jsonl", tmp_path / "1") == files


def test_runs_that_need_offsets_predict_and_resume_alike(with_version_1, tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    arguments = STORED, ["entities", "span"], ROW
    assert with_version_1(jobs.train_on, *arguments, tmp_path / "1") == jobs.train_on(*arguments, tmp_path / "0")


def test_the_code_on_a_card_runs_or_names_the_version_that_it_needs(with_version_1, tmp_path):
    classifier = spanloom.export(STORED / "folds/model", format="ctranslate2", out=tmp_path / "classifier")
    assert with_version_1(jobs.run_card, Path(classifier)) == jobs.run_card(Path(classifier))
    tagger = spanloom.export(STORED / "entities/model", format="ctranslate2", out=tmp_path / "tagger")
    assert "`pip install ctranslate2 'tokenizers<1' regex`" in Path(tagger, "README.md").read_text()
    with pytest.raises(AssertionError, match="Version 1 gives no offsets"):
        with_version_1(jobs.run_card, Path(tagger))
