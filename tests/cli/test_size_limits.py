"""A huge number on the command line, or in the config.json of a model that predicts, is refused."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import spanloom
from spanloom.cli.app import app
from spanloom.errors import InputError


@pytest.mark.parametrize(
    "command",
    [
        "checkpoints rewind run 0 --skip-batches HUGE",
        "checkpoints archive run --every HUGE",
        "export run --out out --shard-gb inf",
        "eval run --limit HUGE",
        "corpus text --tokenizer none --out out --workers HUGE",
        "tokenizer text --out out --size HUGE",
    ],
)
def test_a_huge_option_is_refused_with_its_limit(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"\d,\d{3}"):
        CliRunner().invoke(app, command.replace("HUGE", str(10**30)).split(), catch_exceptions=False)


def test_a_model_that_cannot_fit_is_refused_before_it_predicts(tiny_bert, tmp_path):
    folder = shutil.copytree(tiny_bert, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 2**20, "max_position_embeddings": 2**20}))
    with pytest.raises(InputError, match="GiB"):
        spanloom.load(folder).predict("a [MASK]")
