"""Runs, inputs and archives behind URLs, on real servers."""

import json
import shutil
import threading
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import spanloom
from spanloom.api import checkpoints as care
from spanloom.cli.app import app
from spanloom.corpus import building
from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.recipe.loading import load_recipe
from spanloom.runs.mirror import Mirror
from spanloom.sources.lookup import find_tokenizer
from spanloom.storage.copies import local_copy, upload
from spanloom.storage.lease import LEASE, Lease
from spanloom.storage.stores import Bucket, StoreError
from spanloom.trainer import stages
from tests import services
from tests.helpers import json_lines, stop_at, weights_bytes, write_files

pytestmark = pytest.mark.slow

on_servers = pytest.mark.parametrize("store", ["s3", "gs"], indirect=True)


@pytest.fixture
def bare_machine(tmp_path_factory, monkeypatch):
    return lambda: monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))


def failing(monkeypatch, when):
    put = Bucket.put

    def put_or_fail(self, path, name):
        if when(name):
            raise StoreError("over quota")
        put(self, path, name)

    monkeypatch.setattr(Bucket, "put", put_or_fail)


@on_servers
def test_a_run_resumes_on_a_bare_machine_from_its_url_alone(
    store, recipe, tiny_model, tmp_path, monkeypatch, bare_machine, said
):
    expected = spanloom.run(recipe, out=tmp_path / "local")
    upload(tiny_model, Bucket(f"{store}/model"))
    Bucket(store).put(tmp_path / "rows.csv", "data/rows.csv")
    remote = [f"model={store}/model", f"tasks.kinds.train={store}/data/*.csv", "checkpoints.keep.last=1"]
    stop_at(monkeypatch, 6)
    with pytest.raises(Stopped):
        spanloom.run(recipe, remote, out=f"{store}/run")
    bare_machine()
    results = spanloom.run(f"{store}/run")
    assert "Resuming from step 6" in said()
    assert [own["value"] for own in results["scores"]] == [own["value"] for own in expected["scores"]]

    bare_machine()
    shutil.copytree(care.local_model(f"{store}/run", "checkpoints"), run := tmp_path / "fetched")
    assert weights_bytes(run, 12) == weights_bytes(tmp_path / "local", 12)
    assert [line["step"] for line in json_lines(run / "train.jsonl")] == list(range(1, 13))
    assert {own["step"] for own in care.listing(f"{store}/run", verify=True) if not own["damage"]} == {
        12,
        results["best_step"],
    }
    assert spanloom.load(f"{store}/run").predict("fox") == spanloom.load(tmp_path / "local").predict("fox")
    assert LEASE not in Bucket(f"{store}/run").listing()
    secret = services.CLIENT_SETTINGS["AWS_SECRET_ACCESS_KEY"]
    assert secret not in said() and not any(secret.encode() in own.read_bytes() for own in run.rglob("*.*"))


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_vocabularies_corpora_exports_and_scores_go_to_urls(store, corpus, tmp_path, monkeypatch, bare_machine):
    monkeypatch.setattr(building, "SMALLEST_SHARD", 30_000)
    text = corpus.parent / "text.jsonl"
    spanloom.train_tokenizer(text, kind="wordpiece", size=100, out=f"{store}/v")
    for part in ("0/2", "1/2"):
        bare_machine()
        result = spanloom.build_corpus(text, tokenizer=f"{store}/v", out=f"{store}/c", shard=part, workers=1)
        assert bool(result["missing"]) == (part == "0/2")
    recipe = {"model": {"preset": "bert-tiny", "num_hidden_layers": 1}, "tasks": {"text": {"corpus": f"{store}/c"}}}
    spanloom.run(recipe | {"train": {"steps": 1}, "evaluate": {"limit": 2}}, out=tmp_path / "run")
    spanloom.export(tmp_path / "run", out=f"{store}/m")
    scores = spanloom.evaluate(f"{store}/m", recipe=recipe, limit=2, out=f"{store}/e")
    assert Bucket(f"{store}/e").read("results.json") == scores
    with pytest.raises(InputError, match="already holds other files"):
        spanloom.run(tmp_path / "run", out=f"{store}/m")


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_live_lease_keeps_others_out_and_a_dead_one_does_not(store):
    with Lease(Bucket(store), "first") as first:
        with pytest.raises(InputError, match="is in use by process"), Lease(Bucket(store), "second"):
            pass
        first._done.set()  # It falls silent.
        first._renewing.join()
        with Lease(Bucket(store), "second") as second:
            assert second.is_held() and not first.is_held()


def test_a_process_that_has_lost_its_lease_uploads_no_more(store, recipe, monkeypatch):
    log_step = stages._log_step

    def taken_over(logs, result, speed):
        log_step(logs, result, speed)
        Bucket(store).write(LEASE, {"id": "another"})

    monkeypatch.setattr(stages, "_log_step", taken_over)
    with pytest.raises(SpanloomError, match="Another process has taken"):
        spanloom.run(recipe, ["train.steps=400", "log.every=1"], out=store)
    assert not any(name.endswith("manifest.json") for name in Bucket(store).listing())


def test_training_goes_on_while_the_store_is_away_and_all_is_caught_up(store, recipe, tmp_path, monkeypatch, said):
    away = threading.Event()
    away.set()
    failing(monkeypatch, lambda name: away.is_set())
    with pytest.raises(Stopped, match="not all of it is uploaded: over quota"):
        spanloom.run(recipe, out=store)
    assert "Selected step" in said()
    away.clear()
    spanloom.run(recipe, out=store)
    assert "is finished" in said() and (tmp_path / "store/results.json").is_file()
    assert not any(own["damage"] for own in care.listing(tmp_path / "store", verify=True))


def test_an_upload_that_is_cut_off_anywhere_leaves_a_run_that_resumes(
    store, recipe, tmp_path, monkeypatch, bare_machine
):
    states, put, remove = [], Bucket.put, Bucket.remove

    def then_copied(act):
        def both(self, *arguments):
            act(self, *arguments)
            states.append(
                shutil.copytree(
                    tmp_path / "store", tmp_path / f"state-{len(states)}", ignore=shutil.ignore_patterns(LEASE)
                )
            )

        return both

    settings = ["checkpoints.keep.last=1", "evaluate.select=last"]
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "put", then_copied(put))
        patch.setattr(Bucket, "remove", then_copied(remove))
        spanloom.run(recipe, settings, out=store)
    for state in states[:: len(states) // 7]:
        spanloom.run(recipe, settings, out=f"file://{state}")
        assert weights_bytes(state, 12) == weights_bytes(tmp_path / "store", 12)
        assert [own["step"] for own in care.listing(state) if not own["damage"]] == [12]
        assert (
            len(json_lines(state / "train.jsonl")) == 12
            and len(json_lines(state / "eval/validation/kinds-metrics.jsonl")) == 3
        )


def test_a_rewind_reaches_the_store_and_a_stale_copy_gives_way(store, recipe, tmp_path, monkeypatch, bare_machine):
    spanloom.run(recipe, out=store)
    with monkeypatch.context() as patch:
        patch.setenv("SPANLOOM_CACHE", str(tmp_path / "elsewhere"))
        care.rewind(store, 4, 2)
    assert [own["step"] for own in care.listing(store)] == [4] and "results.json" not in Bucket(store).listing()
    with Mirror(store) as mirror:
        assert mirror.folder.read_record().skips == {"4": 2}


@pytest.mark.parametrize("store", ["s3", "rclone"], indirect=True)
def test_a_rule_moves_checkpoints_to_the_archive_and_restore_brings_one_back(store, recipe, tmp_path):
    run = tmp_path / "run"
    rule = {"every": 2, "keep": {"last": 1, "every": 2}, "archive": {"to": store, "every": 8, "move": True}}
    spanloom.run(recipe, {"checkpoints": rule, "evaluate.select": "last"}, out=run)
    entry = next(own for own in care.listing(run) if own["step"] == 8)
    assert (entry["holds"], entry["archived"]) == (None, [f"{store}/run/8"]) and (run / "checkpoints/6").exists()
    assert f"{store}/run/8" in CliRunner().invoke(app, ["checkpoints", "list", str(run)]).stdout
    expected = weights_bytes(run, 12)
    care.restore(run, 8)
    care.rewind(run, 8)
    spanloom.run(run, ["checkpoints.archive=null"])
    assert weights_bytes(run, 12) == expected


def test_a_failing_archive_stops_nothing_loses_nothing_and_is_caught_up(store, recipe, tmp_path, monkeypatch, said):
    run, rule = (
        tmp_path / "run",
        {"every": 4, "keep": {"last": 1, "optimizer": 1}, "archive": {"to": store, "move": True}},
    )
    with monkeypatch.context() as patch:
        failing(patch, lambda name: True)
        spanloom.run(recipe, {"checkpoints": rule, "evaluate.select": "last"}, out=run)
    assert said().count("over quota") == 1 and "spanloom checkpoints archive" in said()
    assert [own["holds"] for own in care.listing(run)] == ["all"] * 3

    with monkeypatch.context() as patch, pytest.raises(SpanloomError, match=r"the copy of .* differs"):
        patch.setattr(Bucket, "put", lambda self, path, name: self.write(name, {}))
        care.archive(run)
    assert care.archive(run) == [4, 8, 12] and [own["holds"] for own in care.listing(run)] == ["all"] * 3
    assert care.archive(run, move=True) == [] and [own["holds"] for own in care.listing(run)] == [None, None, "all"]

    (tmp_path / "store/run/4/weights/rank-0.safetensors").write_bytes(b"rot")
    with pytest.raises(SpanloomError, match="No copy of checkpoint 4"):
        care.restore(run, 4)
    assert not (run / "checkpoints/4").exists()
    spanloom.run(recipe, ["seed=1"], out=(other := tmp_path / "other/run"))
    care.archive(other, store, every=8)
    care.restore(run, 8)
    assert weights_bytes(run, 8) != weights_bytes(other, 8)


def test_weights_that_have_lost_their_optimizer_are_not_archived_twice(store, recipe, tmp_path):
    rule = {"every": 4, "keep": {"optimizer": 1}, "archive": {"to": store}}
    spanloom.run(recipe, {"checkpoints": rule, "evaluate.select": "last"}, out=(run := tmp_path / "run"))
    assert [own["holds"] for own in care.listing(run)] == ["weights", "weights", "all"]
    (tmp_path / "store/run/8/weights/rank-0.safetensors").write_bytes(b"rot")
    care.archive(run, move=True)
    assert [len(own["archived"]) for own in care.listing(run)] == [1, 2, 1]
    care.restore(run, 8)


def test_of_a_run_at_a_url_only_the_tensors_that_are_needed_are_fetched(store, recipe, bare_machine):
    spanloom.run(recipe, ["evaluate.select=last"], out=(url := f"{store}/run"))
    bare_machine()

    def fetched():
        return {path.parents[1].name for path in care.local_model(url).rglob("*.safetensors")}

    assert [own["holds"] for own in care.listing(url)] == ["all"] * 3 and find_tokenizer(url) and not fetched()
    assert spanloom.load(url, checkpoint=8).predict("fox") is not None and fetched() == {"8"}
    assert len({own["step"] for own in spanloom.evaluate(url, checkpoint="all")["scores"]}) == 3


def test_a_recipe_and_a_run_may_lie_under_the_home_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert spanloom.run("~/recipe.yaml", out="~/run") == spanloom.run("~/run")
    spanloom.run("~/recipe.yaml", ["train.steps=4"], out="~/short")
    assert spanloom.compare(["~/short"], baseline="~/run") == spanloom.compare(
        [tmp_path / "short"], baseline=str(tmp_path / "run")
    )
    assert CliRunner().invoke(app, ["init", "~/row*.csv", "--out", "~/first.yaml"]).exit_code == 0
    assert load_recipe(tmp_path / "first.yaml")[0].tasks


def test_a_copy_that_has_lost_its_listing_is_fetched_anew(store, tmp_path):
    write_files(tmp_path, {"store/a.txt": "old"})
    (local_copy(store).parent / "listing.json").unlink()
    write_files(tmp_path, {"store/a.txt": "newer"})
    assert (local_copy(store) / "a.txt").read_text() == "newer"


def test_a_report_leaves_the_copy_of_a_model_fit_for_offline_use(store, recipe, tmp_path):
    spanloom.run(recipe, out=tmp_path / "store")
    before = spanloom.load(store).predict("fox")
    spanloom.run(recipe, ["train.steps=16", "evaluate.select=last"], out=tmp_path / "store")
    spanloom.compare([store])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "listing", Mock(side_effect=StoreError("away")))
        assert spanloom.load(store).predict("fox") == before


def test_another_destination_keeps_the_recipe_s_rule(store, recipe, tmp_path):
    spanloom.run(recipe, {"checkpoints.archive": {"to": store, "every": 8}}, out=tmp_path / "run")
    assert care.archive(tmp_path / "run", str(tmp_path / "shelf")) == [8]


def test_verify_names_the_damage(recipe, tmp_path):
    spanloom.run(recipe, out=tmp_path / "run")
    manifest = tmp_path / "run/checkpoints/8/manifest.json"
    manifest.write_text(
        json.dumps({"files": {"../4/config.json": json.loads(manifest.read_text())["files"]["config.json"]}})
    )
    result = CliRunner().invoke(app, ["checkpoints", "verify", str(tmp_path / "run")])
    assert result.exit_code and "damaged: ../4/config.json is missing" in result.stdout


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a", "https://127.0.0.1/a.csv?X-Amz-Signature=hunter2"])
def test_an_address_with_a_secret_is_refused_unseen(url, recipe, tmp_path):
    for overrides, out in [
        ([], url),
        ([f"tasks.kinds.train={url}"], tmp_path / "a"),
        ({"checkpoints.archive.to": url}, tmp_path / "a"),
    ]:
        with pytest.raises(InputError, match="holds a password") as caught:
            spanloom.run(recipe, overrides, out=out)
        assert "hunter2" not in str(caught.value)


def steps_in(run):
    return [own["step"] for own in care.listing(run, verify=True) if own["holds"] and not own["damage"]]


@pytest.fixture
def stopped(store, recipe, monkeypatch):
    """A remote run with checkpoints 4 and 8, and its working copy."""
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 8)
        spanloom.run(recipe, out=store)
    return Mirror(store).folder.path


def test_the_store_keeps_what_the_working_copy_lacks_or_has_damaged(stopped, store, tmp_path, said):
    write_files(
        tmp_path / "store", dict.fromkeys(own := ["NOTES.md", "model/LICENSE", "archive/run/4/manifest.json"], "mine")
    )
    (stopped / "checkpoints/8/state.json").write_text("{")
    spanloom.run(tmp_path / "store", ["train.steps=16"])  # around the URL
    spanloom.run(store, ["train.steps=20"])
    assert "Resuming from step 16" in said() and steps_in(store) == [4, 8, 12, 16, 20]
    (stopped / "checkpoints/20/state.json").write_text("{")
    spanloom.run(store, ["train.steps=21"])
    assert "Resuming from step 20" in said() and all((tmp_path / "store" / name).exists() for name in own)


def test_deleting_the_working_copy_stops_the_run_and_spares_the_store(stopped, store, monkeypatch):
    monkeypatch.setattr(stages, "_log_step", lambda *_: shutil.rmtree(stopped.parent, ignore_errors=True))
    with pytest.raises(SpanloomError, match="was deleted"):
        spanloom.run(store)
    assert steps_in(store) == [4, 8] and "recipe.yaml" in Bucket(store).listing()


def test_a_refused_command_elsewhere_costs_nothing_that_is_not_yet_uploaded(
    stopped, store, tmp_path, monkeypatch, said
):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        failing(patch, lambda name: True)
        spanloom.run(store)
    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setenv("SPANLOOM_CACHE", str(tmp_path / "laptop"))
        care.restore(store, 99)
    spanloom.run(store)
    assert "is finished" in said() and steps_in(store) == [4, 8, 12]


def test_a_rewind_during_an_outage_never_meets_the_old_checkpoints(stopped, store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Mirror, "_send", lambda *_: None)
        care.rewind(store, 4, 3)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Mirror, "_send", lambda *_: None)
        stop_at(patch, 8)
        spanloom.run(store)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        failing(patch, lambda name: name.startswith("checkpoints/"))
        spanloom.run(store)
    assert Bucket(store).read("run.json")["skips"] == {"4": 3} and steps_in(store) == [4]
    spanloom.run(store)
    assert steps_in(store) == [4, 8, 12] and (tmp_path / "store/rewound/1/checkpoints/8/manifest.json").exists()
