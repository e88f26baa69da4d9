"""What `submit` pins in a recipe, so that the job does what was checked and paid for."""

import pytest
import torch
from ruamel.yaml import YAML

import spanloom
from spanloom import InputError
from spanloom.launch.submission import submit_corpus

COMMIT = "c" * 40  # the test server's main branch
SHORT_RUN = ["train.steps=1", "evaluate.limit=2", "evaluate.test_limit=2"]


def frozen(recipe, overrides, to, out="s3://bucket/run"):
    return YAML(typ="safe").load(spanloom.submit(recipe, overrides, to=to, out=out, dry_run=True)[0]["recipe"])


@pytest.mark.parametrize(
    ("section", "settings", "device"),
    [
        ("slurm", {}, "auto"),
        ("slurm", {"gpus": "a100:2"}, "cuda"),
        ("slurm", {"options": ["--gpus-per-node=2"]}, "cuda"),
        ("slurm", {"options": ["--hold --gres=tmp:9,gpu:a100:1"]}, "cuda"),
        ("slurm", {"options": ["--gres=gpu:0", "--partition=gpu"]}, "auto"),
        ("kubernetes", {"image": "a", "gpus": 1}, "cuda"),
        ("cloud", {"install": "https://example.org/a.whl"}, "auto"),
        ("cloud", {"install": "https://example.org/a.whl", "accelerators": "L4"}, "cuda"),
        ("cloud", {"install": "https://example.org/a.whl", "accelerators": "tpu-v6e-8"}, "tpu"),
    ],
)
def test_a_job_that_asks_for_accelerators_must_use_them(recipe, cluster, tmp_path, section, settings, device):
    settings = settings | ({"volumes": {str(tmp_path.parent): "work"}} if section == "kubernetes" else {})
    assert frozen(recipe, ["hardware={device: auto}"], cluster(**{section: settings}))["hardware"]["device"] == device


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_job_that_cannot_see_its_gpu_stops(recipe, cluster, tmp_path, log_text):
    to = cluster(slurm={"gpus": 1})
    values = frozen(recipe, ["hardware.device=auto", *SHORT_RUN], to)
    with pytest.raises(InputError, match=r"finds no CUDA device.*set hardware\.device=cpu"):
        spanloom.run(values, out=tmp_path / "run")
    values = frozen(recipe, ["hardware.device=cpu", *SHORT_RUN], to)
    assert spanloom.run(values, out=tmp_path / "run")["train"]["steps"] == 1
    assert "CUDA devices will be idle" in log_text()

    # A run that was trained on a GPU can still be scored on a machine without one.
    stored = tmp_path / "run/recipe.yaml"
    stored.write_text(stored.read_text().replace("device: cpu", "device: cuda"))
    assert "device: cuda" in stored.read_text() and spanloom.evaluate(tmp_path / "run", limit=2)["scores"]
    with pytest.raises(InputError, match="finds no CUDA device"):
        spanloom.evaluate(tmp_path / "run", overrides=["hardware.device=cuda"], limit=3)


def test_hub_data_is_pinned_to_a_commit_that_an_offline_job_can_read(recipe, cluster, server, tmp_path, monkeypatch):
    for revision in ("main", COMMIT):
        server.add_hub_file("me/kinds", "data/a.csv", (tmp_path / "rows.csv").read_bytes(), revision)
    overrides = ["vars.owner=me", "tasks.kinds.train=hf://datasets/${owner}/kinds/data/*.csv", *SHORT_RUN]
    values = frozen(recipe, overrides, cluster(slurm={}))
    assert values["tasks"]["kinds"]["train"] == f"hf://datasets/me/kinds@{COMMIT}/data/*.csv"
    monkeypatch.setenv("SPANLOOM_OFFLINE", "1")
    assert spanloom.run(values, out=tmp_path / "run")["train"]["steps"] == 1


def test_a_corpus_job_is_pinned_too_or_warns(cluster, server, tiny_model, monkeypatch, log_text):
    options = {"files": ["hf://datasets/me/text@main/*.gz"], "tokenizer": str(tiny_model), "out": "s3://bucket/corpus"}
    to = cluster(slurm={})
    assert f"hf://datasets/me/text@{COMMIT}/*.gz" in submit_corpus(to, 2, dry_run=True, **options)["file"]
    assert not server.downloads
    monkeypatch.setenv("SPANLOOM_OFFLINE", "1")
    assert "text@main/" in submit_corpus(to, 2, dry_run=True, **options)["file"]
    assert "me/text can't be pinned" in log_text()
