"""Runs, inputs and archives at URLs: file:// folders, S3 and GCS emulators, and rclone."""

import json
import shutil
import threading
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import spanloom
from spanloom.api import checkpoints as checkpoints_api
from spanloom.cli.app import app
from spanloom.corpus import building
from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.recipe.loading import load_recipe
from spanloom.runs.mirror import Mirror
from spanloom.sources.lookup import find_tokenizer, local_model
from spanloom.storage.copies import local_copy, upload
from spanloom.storage.lease import LEASE, Lease
from spanloom.storage.stores import Bucket, StoreError
from spanloom.trainer import stages
from tests import services
from tests.helpers import json_lines, stop_at, weights_bytes, write_files

pytestmark = pytest.mark.slow

LOCAL_ONLY = ("damaged", "wandb")  # the folders of a run that are deliberately not uploaded


@pytest.fixture(autouse=True)
def _allow_fetching_from_the_emulators(monkeypatch):
    monkeypatch.delenv("SPANLOOM_OFFLINE")


@pytest.fixture
def switch_machine(tmp_path_factory, monkeypatch):
    """A function that simulates moving to a new machine, by switching to an empty cache."""
    return lambda: monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))


def fail_uploads(monkeypatch, should_fail):
    """Make the upload of a file fail whenever `should_fail` is true for its name."""
    put = Bucket.put

    def put_or_fail(self, path, name):
        if should_fail(name):
            raise StoreError("over quota")
        put(self, path, name)

    monkeypatch.setattr(Bucket, "put", put_or_fail)


@pytest.mark.parametrize("store", ["s3", "gs"], indirect=True)
def test_a_run_resumes_on_a_new_machine_from_its_url_alone(
    store, recipe, tiny_model, tmp_path, monkeypatch, switch_machine, log_text
):
    expected = spanloom.run(recipe, out=tmp_path / "local")
    upload(tiny_model, Bucket(f"{store}/model"))
    Bucket(store).put(tmp_path / "rows.csv", "data/rows.csv")
    overrides = [f"model={store}/model", f"tasks.kinds.train={store}/data/*.csv", "checkpoints.keep.last=1"]
    stop_at(monkeypatch, 6)
    with pytest.raises(Stopped):
        spanloom.run(recipe, overrides, out=f"{store}/run")
    switch_machine()
    results = spanloom.run(f"{store}/run")
    assert "Resuming from step 6" in log_text()
    assert [score["value"] for score in results["scores"]] == [score["value"] for score in expected["scores"]]

    switch_machine()
    run = shutil.copytree(local_model(f"{store}/run", "checkpoints"), tmp_path / "fetched")
    assert weights_bytes(run, 12) == weights_bytes(tmp_path / "local", 12)
    assert [line["step"] for line in json_lines(run / "train.jsonl")] == list(range(1, 13))
    entries = checkpoints_api.list_checkpoints(f"{store}/run", verify=True)
    assert {entry["step"] for entry in entries if not entry["damage"]} == {12, results["best_step"]}
    assert spanloom.load(f"{store}/run").predict("fox") == spanloom.load(tmp_path / "local").predict("fox")
    assert LEASE not in Bucket(f"{store}/run").listing()
    secret = services.CLIENT_SETTINGS["AWS_SECRET_ACCESS_KEY"]
    assert secret not in log_text()
    assert not any(secret.encode() in path.read_bytes() for path in run.rglob("*.*"))


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_vocabularies_corpora_exports_and_scores_go_to_urls(store, corpus, tmp_path, monkeypatch, switch_machine):
    monkeypatch.setattr(building, "MIN_SHARD_BYTES", 30_000)
    text = corpus.parent / "text.jsonl"
    spanloom.train_tokenizer(text, kind="wordpiece", size=100, out=f"{store}/v")
    for part in ("0/2", "1/2"):
        switch_machine()
        result = spanloom.build_corpus(text, tokenizer=f"{store}/v", out=f"{store}/c", shard=part, workers=1)
        assert bool(result["missing"]) == (part == "0/2")
    recipe = {"model": {"preset": "bert-tiny", "num_hidden_layers": 1}, "tasks": {"text": {"corpus": f"{store}/c"}}}
    spanloom.run(recipe | {"train": {"steps": 1}, "evaluate": {"limit": 2}}, out=tmp_path / "run")
    spanloom.export(tmp_path / "run", out=f"{store}/m")
    scores = spanloom.evaluate(f"{store}/m", recipe=recipe, limit=2, out=f"{store}/e")
    assert Bucket(f"{store}/e").read_json("results.json") == scores
    with pytest.raises(InputError, match="already holds other files"):
        spanloom.run(tmp_path / "run", out=f"{store}/m")


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_live_lease_keeps_others_out_and_a_dead_one_does_not(store):
    with Lease(Bucket(store), "first") as first:
        with pytest.raises(InputError, match="is in use by process"), Lease(Bucket(store), "second"):
            pass
        first._released.set()  # This stops the renewals, as if the process had died.
        first._renewal_thread.join()
        with Lease(Bucket(store), "second") as second:
            assert second.is_held()
            assert not first.is_held()


def test_a_process_that_has_lost_its_lease_uploads_no_more(store, recipe, monkeypatch):
    log_step = stages._log_step

    def log_step_and_lose_lease(logs, result, speed):
        log_step(logs, result, speed)
        Bucket(store).write_json(LEASE, {"id": "another"})

    monkeypatch.setattr(stages, "_log_step", log_step_and_lose_lease)
    with pytest.raises(SpanloomError, match="Another process has taken"):
        spanloom.run(recipe, ["train.steps=400", "log.every=1"], out=store)
    assert not any(name.endswith("manifest.json") for name in Bucket(store).listing())


def test_training_continues_during_an_outage_and_uploads_catch_up(store, recipe, tmp_path, monkeypatch, log_text):
    outage = threading.Event()
    outage.set()
    fail_uploads(monkeypatch, lambda name: outage.is_set())
    with pytest.raises(Stopped, match="not all of it is uploaded: over quota"):
        spanloom.run(recipe, out=store)
    assert "Selected step" in log_text()
    outage.clear()
    spanloom.run(recipe, out=store)
    assert "is finished" in log_text()
    assert (tmp_path / "store/results.json").is_file()
    assert not any(entry["damage"] for entry in checkpoints_api.list_checkpoints(tmp_path / "store", verify=True))


def test_an_upload_interrupted_at_any_point_leaves_a_resumable_run(
    store, recipe, tmp_path, monkeypatch, switch_machine
):
    states = []  # a copy of the store after each write or deletion

    def copy_store_after(method):
        def wrapper(self, *args):
            method(self, *args)
            copy = tmp_path / f"state-{len(states)}"
            shutil.copytree(tmp_path / "store", copy, ignore=shutil.ignore_patterns(LEASE))
            states.append(copy)

        return wrapper

    settings = ["checkpoints.keep.last=1", "evaluate.select=last"]
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "put", copy_store_after(Bucket.put))
        patch.setattr(Bucket, "remove", copy_store_after(Bucket.remove))
        spanloom.run(recipe, settings, out=store)
    for state in states[:: len(states) // 7]:
        spanloom.run(recipe, settings, out=f"file://{state}")
        assert weights_bytes(state, 12) == weights_bytes(tmp_path / "store", 12)
        assert [entry["step"] for entry in checkpoints_api.list_checkpoints(state) if not entry["damage"]] == [12]
        assert len(json_lines(state / "train.jsonl")) == 12
        assert len(json_lines(state / "eval/validation/kinds-metrics.jsonl")) == 3


def test_every_file_of_a_run_is_uploaded_or_deliberately_local(store, recipe, tmp_path):
    """If this fails for a new file or folder, add its path to `RunFolder`."""
    overrides = {"checkpoints.archive": {"to": str(tmp_path / "archive")}}
    spanloom.run(recipe, overrides, out=store)
    checkpoints_api.rewind(store, 8)
    spanloom.run(recipe, overrides, out=store)
    run = Mirror(store).folder.path
    names = {path.relative_to(run).as_posix() for path in run.rglob("*") if path.is_file()}
    expected = {name for name in names if not name.startswith(".") and name.partition("/")[0] not in LOCAL_ONLY}
    assert Bucket(store).listing().keys() - {"writer.json"} == expected
    assert {"archive.json", "rewound/1/train.jsonl"} <= expected


def test_a_rewind_reaches_the_store_and_replaces_a_stale_working_copy(
    store, recipe, tmp_path, monkeypatch, switch_machine
):
    spanloom.run(recipe, out=store)
    with monkeypatch.context() as patch:
        patch.setenv("SPANLOOM_CACHE", str(tmp_path / "elsewhere"))
        checkpoints_api.rewind(store, 4, 2)
    assert [entry["step"] for entry in checkpoints_api.list_checkpoints(store)] == [4]
    assert "results.json" not in Bucket(store).listing()
    with Mirror(store) as mirror:
        assert mirror.folder.read_record().skips == {"4": 2}


@pytest.mark.parametrize("store", ["s3", "rclone"], indirect=True)
def test_a_rule_moves_checkpoints_to_the_archive_and_restore_brings_one_back(store, recipe, tmp_path):
    run = tmp_path / "run"
    rule = {"every": 2, "keep": {"last": 1, "every": 2}, "archive": {"to": store, "every": 8, "move": True}}
    spanloom.run(recipe, {"checkpoints": rule, "evaluate.select": "last"}, out=run)
    entry = next(entry for entry in checkpoints_api.list_checkpoints(run) if entry["step"] == 8)
    assert (entry["holds"], entry["archived"]) == (None, [f"{store}/run/8"])
    assert (run / "checkpoints/6").exists()
    assert f"{store}/run/8" in CliRunner().invoke(app, ["checkpoints", "list", str(run)]).stdout
    expected = weights_bytes(run, 12)
    checkpoints_api.restore(run, 8)
    checkpoints_api.rewind(run, 8)
    spanloom.run(run, ["checkpoints.archive=null"])
    assert weights_bytes(run, 12) == expected


def test_a_failing_archive_stops_nothing_loses_nothing_and_is_caught_up(store, recipe, tmp_path, monkeypatch, log_text):
    run = tmp_path / "run"
    rule = {"every": 4, "keep": {"last": 1, "optimizer": 1}, "archive": {"to": store, "move": True}}
    with monkeypatch.context() as patch:
        fail_uploads(patch, lambda name: True)
        spanloom.run(recipe, {"checkpoints": rule, "evaluate.select": "last"}, out=run)
    assert log_text().count("over quota") == 1
    assert "spanloom checkpoints archive" in log_text()
    assert [entry["holds"] for entry in checkpoints_api.list_checkpoints(run)] == ["all"] * 3

    with monkeypatch.context() as patch, pytest.raises(SpanloomError, match=r"the copy of .* differs"):
        patch.setattr(Bucket, "put", lambda self, path, name: self.write_json(name, {}))
        checkpoints_api.archive(run)
    assert checkpoints_api.archive(run) == [4, 8, 12]
    assert [entry["holds"] for entry in checkpoints_api.list_checkpoints(run)] == ["all"] * 3
    assert checkpoints_api.archive(run, move=True) == []
    assert [entry["holds"] for entry in checkpoints_api.list_checkpoints(run)] == [None, None, "all"]

    (tmp_path / "store/run/4/weights/rank-0.safetensors").write_bytes(b"rot")
    with pytest.raises(SpanloomError, match="No copy of checkpoint 4"):
        checkpoints_api.restore(run, 4)
    assert not (run / "checkpoints/4").exists()
    other = tmp_path / "other/run"  # has the same name as the first run
    spanloom.run(recipe, ["seed=1"], out=other)
    checkpoints_api.archive(other, store, every=8)
    checkpoints_api.restore(run, 8)
    assert weights_bytes(run, 8) != weights_bytes(other, 8)


def test_weights_that_have_lost_their_optimizer_are_not_archived_twice(store, recipe, tmp_path):
    rule = {"every": 4, "keep": {"optimizer": 1}, "archive": {"to": store}}
    run = tmp_path / "run"
    spanloom.run(recipe, {"checkpoints": rule, "evaluate.select": "last"}, out=run)
    assert [entry["holds"] for entry in checkpoints_api.list_checkpoints(run)] == ["weights", "weights", "all"]
    (tmp_path / "store/run/8/weights/rank-0.safetensors").write_bytes(b"rot")
    checkpoints_api.archive(run, move=True)
    assert [len(entry["archived"]) for entry in checkpoints_api.list_checkpoints(run)] == [1, 2, 1]
    checkpoints_api.restore(run, 8)


def test_only_the_needed_tensors_of_a_remote_run_are_fetched(store, recipe, switch_machine):
    url = f"{store}/run"
    spanloom.run(recipe, ["evaluate.select=last"], out=url)
    switch_machine()

    def fetched_steps():
        return {path.parents[1].name for path in local_model(url).rglob("*.safetensors")}

    assert [entry["holds"] for entry in checkpoints_api.list_checkpoints(url)] == ["all"] * 3
    assert find_tokenizer(url)
    assert not fetched_steps()
    assert spanloom.load(url, checkpoint=8).predict("fox") is not None
    assert fetched_steps() == {"8"}
    assert len({score["step"] for score in spanloom.evaluate(url, checkpoint="all")["scores"]}) == 3


def test_a_recipe_and_a_run_can_be_under_the_home_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert spanloom.run("~/recipe.yaml", out="~/run") == spanloom.run("~/run")
    spanloom.run("~/recipe.yaml", ["train.steps=4"], out="~/short")
    expected = spanloom.compare([tmp_path / "short"], baseline=str(tmp_path / "run"))
    assert spanloom.compare(["~/short"], baseline="~/run") == expected
    assert CliRunner().invoke(app, ["init", "~/row*.csv", "--out", "~/first.yaml"]).exit_code == 0
    assert load_recipe(tmp_path / "first.yaml")[0].tasks


def test_a_copy_that_has_lost_its_listing_is_fetched_again(store, tmp_path):
    write_files(tmp_path, {"store/a.txt": "old"})
    (local_copy(store).parent / "listing.json").unlink()
    write_files(tmp_path, {"store/a.txt": "newer"})
    assert (local_copy(store) / "a.txt").read_text() == "newer"


def test_a_report_leaves_the_cached_model_usable_offline(store, recipe, tmp_path):
    spanloom.run(recipe, out=tmp_path / "store")
    before = spanloom.load(store).predict("fox")
    spanloom.run(recipe, ["train.steps=16", "evaluate.select=last"], out=tmp_path / "store")
    spanloom.compare([store])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "listing", Mock(side_effect=StoreError("unreachable")))
        assert spanloom.load(store).predict("fox") == before


def test_archiving_to_another_destination_keeps_the_interval_of_the_recipe(store, recipe, tmp_path):
    spanloom.run(recipe, {"checkpoints.archive": {"to": store, "every": 8}}, out=tmp_path / "run")
    assert checkpoints_api.archive(tmp_path / "run", str(tmp_path / "elsewhere")) == [8]


def test_verify_names_the_damage(recipe, tmp_path):
    spanloom.run(recipe, out=tmp_path / "run")
    manifest = tmp_path / "run/checkpoints/8/manifest.json"
    config_entry = json.loads(manifest.read_text())["files"]["config.json"]
    manifest.write_text(json.dumps({"files": {"../4/config.json": config_entry}}))
    result = CliRunner().invoke(app, ["checkpoints", "verify", str(tmp_path / "run")])
    assert result.exit_code
    assert "damaged: ../4/config.json is missing" in result.stdout


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a", "https://127.0.0.1/a.csv?X-Amz-Signature=hunter2"])
def test_an_address_with_a_secret_is_refused_without_being_quoted(url, recipe, tmp_path):
    for overrides, out in [
        ([], url),
        ([f"tasks.kinds.train={url}"], tmp_path / "a"),
        ({"checkpoints.archive.to": url}, tmp_path / "a"),
    ]:
        with pytest.raises(InputError, match="holds a password") as caught:
            spanloom.run(recipe, overrides, out=out)
        assert "hunter2" not in str(caught.value)


def intact_steps(run):
    return [
        entry["step"]
        for entry in checkpoints_api.list_checkpoints(run, verify=True)
        if entry["holds"] and not entry["damage"]
    ]


@pytest.fixture
def working_copy(store, recipe, monkeypatch):
    """The working copy of a remote run that was stopped with checkpoints 4 and 8."""
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 8)
        spanloom.run(recipe, out=store)
    return Mirror(store).folder.path


def test_the_store_keeps_what_the_working_copy_lacks_or_has_damaged(working_copy, store, tmp_path, log_text):
    user_files = ["NOTES.md", "model/LICENSE", "archive/run/4/manifest.json"]
    write_files(tmp_path / "store", dict.fromkeys(user_files, "mine"))
    (working_copy / "checkpoints/8/state.json").write_text("{")
    spanloom.run(tmp_path / "store", ["train.steps=16"])  # This bypasses the mirror, as a mounted bucket does.
    spanloom.run(store, ["train.steps=20"])
    assert "Resuming from step 16" in log_text()
    assert intact_steps(store) == [4, 8, 12, 16, 20]
    (working_copy / "checkpoints/20/state.json").write_text("{")
    spanloom.run(store, ["train.steps=21"])
    assert "Resuming from step 20" in log_text()
    assert all((tmp_path / "store" / name).exists() for name in user_files)


def test_deleting_the_working_copy_stops_the_run_and_leaves_the_store_intact(working_copy, store, monkeypatch):
    monkeypatch.setattr(stages, "_log_step", lambda *_: shutil.rmtree(working_copy.parent, ignore_errors=True))
    with pytest.raises(SpanloomError, match="was deleted"):
        spanloom.run(store)
    assert intact_steps(store) == [4, 8]
    assert "recipe.yaml" in Bucket(store).listing()


def test_a_refused_command_elsewhere_does_not_discard_pending_uploads(
    working_copy, store, tmp_path, monkeypatch, log_text
):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        fail_uploads(patch, lambda name: True)
        spanloom.run(store)
    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setenv("SPANLOOM_CACHE", str(tmp_path / "laptop"))
        checkpoints_api.restore(store, 99)
    spanloom.run(store)
    assert "is finished" in log_text()
    assert intact_steps(store) == [4, 8, 12]


def test_a_rewind_during_an_outage_never_leaves_rewound_checkpoints_in_the_store(
    working_copy, store, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Mirror, "_send", lambda *_: None)
        checkpoints_api.rewind(store, 4, 3)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Mirror, "_send", lambda *_: None)
        stop_at(patch, 8)
        spanloom.run(store)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        fail_uploads(patch, lambda name: name.startswith("checkpoints/"))
        spanloom.run(store)
    assert Bucket(store).read_json("run.json")["skips"] == {"4": 3}
    assert intact_steps(store) == [4]
    spanloom.run(store)
    assert intact_steps(store) == [4, 8, 12]
    assert (tmp_path / "store/rewound/1/checkpoints/8/manifest.json").exists()
