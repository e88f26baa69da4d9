"""`export --to` uploads with the hub's real client, to a stand-in on loopback."""

import json

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

import spanloom
from spanloom import InputError, SpanloomError
from spanloom.api import export_check
from spanloom.cli.app import app
from spanloom.storage.outages import OutageError
from tests.exporters.stand_in_hub import TOKEN, StandInHub


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with StandInHub() as running:
        monkeypatch.setattr(constants, "ENDPOINT", running.url)  # as HF_ENDPOINT sets it
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield running


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_upload_is_private_and_has_the_folders_files(hub, tiny_model, tmp_path):
    out = tmp_path / "out"
    assert spanloom.export(tiny_model, out=out, to="hf://team/model") == out
    assert "model.safetensors" in files_in(out)
    assert hub.repositories == {"team/model": {"private": True, "files": files_in(out)}}


def test_the_command_uploads_a_checked_public_model_without_a_folder(hub, tiny_model):
    options = ["--to", "hf://model", "--public", "--format", "ctranslate2", "--check-rows", "2", "--json"]
    document = json.loads(CliRunner().invoke(app, ["export", str(tiny_model), *options]).stdout)
    repository = hub.repositories["me/model"]
    assert not repository["private"] and "model.bin" in repository["files"]
    check = json.loads(repository["files"]["check.json"])
    assert document == {"folder": "hf://me/model", "url": f"{hub.url}/me/model", "check": check}


def test_a_public_repository_takes_an_upload_only_with_the_flag(hub, tiny_model):
    hub.repositories["me/model"] = {"private": False, "files": {}}
    with pytest.raises(InputError, match=r"me/model exists and is public\. Add --public"):
        spanloom.export(tiny_model, to="hf://model")
    assert not hub.repositories["me/model"]["files"] and not hub.large_files
    spanloom.export(tiny_model, to="hf://model", public=True)
    assert "config.json" in hub.repositories["me/model"]["files"]


def test_a_private_repository_stays_private_and_keeps_its_other_files(hub, tiny_model, log_text):
    hub.repositories["me/model"] = {"private": True, "files": {"config.json": b"old", "onnx/model.onnx": b"old"}}
    spanloom.export(tiny_model, to="hf://me/model", public=True)
    repository = hub.repositories["me/model"]
    assert repository["private"] and repository["files"]["onnx/model.onnx"] == b"old"
    assert json.loads(repository["files"]["config.json"])["model_type"] == "t5"
    assert "exists and is private, and stays so" in log_text()
    assert "keeps weights of an earlier upload, which may be another model's: onnx/model.onnx" in log_text()


def test_ctranslate2_does_not_replace_the_config_of_another_format(hub, tiny_model):
    hub.repositories["me/model"] = {"private": True, "files": {"config.json": b"old", "model.safetensors": b"old"}}
    with pytest.raises(InputError, match="can't share a config"):
        spanloom.export(tiny_model, to="hf://me/model", format="ctranslate2")
    assert hub.repositories["me/model"]["files"]["config.json"] == b"old"


def test_a_refused_upload_keeps_the_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another-made-up-token")
    with pytest.raises(InputError, match=r"answers 401.*your token may write there.*export is complete in") as caught:
        spanloom.export(tiny_model, out=tmp_path / "out", to="hf://me/model")
    assert "made-up" not in str(caught.value)
    assert (tmp_path / "out/model.safetensors").is_file()


def test_an_outage_is_no_input_error(hub, tiny_model):
    hub.faults = [503]
    with pytest.raises(OutageError, match=r"the hub answers 503\)\. Run the same command again"):
        spanloom.export(tiny_model, to="hf://me/model")
    assert spanloom.export(tiny_model, to="hf://me/model") == "hf://me/model"


def test_an_export_that_fails_its_check_is_not_uploaded(hub, tiny_model, monkeypatch):
    monkeypatch.setattr(export_check, "FP32_TOLERANCE", -1)
    with pytest.raises(SpanloomError, match="disagrees"):
        spanloom.export(tiny_model, to="hf://me/model", format="ctranslate2")
    assert not hub.requests


@pytest.mark.parametrize("address", ["me/model", "s3://bucket/model", "hf://", "hf://datasets/me/x", "hf://me/x@main"])
def test_another_address_is_refused_at_once(address, hub, tmp_path):
    with pytest.raises(InputError, match="as in hf://OWNER/NAME"):
        spanloom.export(tmp_path / "missing", to=address)
    assert not hub.requests


def test_an_upload_without_a_token_or_a_connection_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="hf auth login"):
        spanloom.export(tmp_path / "missing", to="hf://me/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="while HF_HUB_OFFLINE is set"):
        spanloom.export(tmp_path / "missing", to="hf://me/model")
