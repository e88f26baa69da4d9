"""Tests that one row in the table of formats is all that a new exporter needs."""

import json

import pytest
from typer.testing import CliRunner

import spanloom
from spanloom.cli.app import app
from spanloom.errors import InputError
from spanloom.exporters.formats import FORMATS
from tests.helpers import TINY


def write_toy_format(folder, export):
    (folder / "toy.txt").write_text(str(export.model.config.vocab_size))


@pytest.fixture(autouse=True)
def toy_format(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", f"{__name__}:write_toy_format")


def files_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_the_function_exports_to_a_new_format(tiny_model, tmp_path):
    folder = spanloom.export(tiny_model, out=tmp_path / "out", format="toy")
    assert files_in(folder) == {"toy.txt": str(TINY.vocab_size)}


def test_the_command_exports_to_a_new_format(tiny_model, tmp_path):
    out = tmp_path / "out"
    result = CliRunner().invoke(app, ["export", str(tiny_model), "--out", str(out), "--format", "toy", "--json"])
    assert result.exit_code == 0
    assert json.loads(result.stdout) == {"folder": str(out)}
    assert files_in(out) == {"toy.txt": str(TINY.vocab_size)}


def test_an_unknown_format_is_refused_before_anything_is_written(tiny_model, tmp_path):
    out = tmp_path / "parent/out"
    with pytest.raises(InputError, match=r"--format can't be 'toys'.*Did you mean 'toy'"):
        spanloom.export(tiny_model, out=out, format="toys")
    with pytest.raises(InputError, match="--format can't be 'toys'"):
        CliRunner().invoke(
            app, ["export", str(tiny_model), "--out", str(out), "--format", "toys"], catch_exceptions=False
        )
    assert list(tmp_path.iterdir()) == []
