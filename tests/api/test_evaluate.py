"""`eval` on benchmarks and on live runs, likelihood, patience, and the user's own metrics and characters."""

import json
import shutil
import subprocess
import sys
import time

import pytest
import transformers

import spanloom
from spanloom.api import checkpoint_polling
from spanloom.errors import InputError
from spanloom.evaluation.scoring import Evaluation
from spanloom.models.released import hub_name
from spanloom.readers.files import TextFile
from tests.helpers import json_lines, load_transformers, sentences, snapshot, weights_bytes, write_csv, write_files

LABELS = "tasks.kinds.labels=[animal, fruit, tool]"


@pytest.fixture
def decoded(monkeypatch):
    """The step of each evaluation that is really made."""
    steps, run = [], Evaluation.run
    monkeypatch.setattr(
        Evaluation, "run", lambda self, model, step, *rest: steps.append(step) or run(self, model, step, *rest)
    )
    return steps


def test_all_checkpoints_are_scored_once_and_the_run_is_left_alone(recipe, tmp_path, decoded, log_text):
    run = tmp_path / "run"
    spanloom.run(recipe, out=run)
    before = snapshot(run)
    for keys, expected in (({}, []), ({"limit": 5}, [4, 8, 12]), ({"limit": 5}, []), ({"split": "test"}, [4, 8])):
        decoded.clear()
        results = spanloom.evaluate(run, checkpoint="all", **keys)
        assert [score["step"] for score in results["scores"]] == [4, 8, 12] and len(decoded) == len(expected)
        assert all(score["seconds"] > 0 for score in results["scores"])
    spanloom.evaluate(run, checkpoint="all", out=tmp_path / "out")
    assert snapshot(run) == before
    assert (tmp_path / "out/eval/validation/kinds-metrics.jsonl").read_text() == (
        run / "eval/validation/kinds-metrics.jsonl"
    ).read_text()

    (run / "checkpoints/8/weights/rank-0.safetensors").write_bytes(weights_bytes(run, 4))
    shutil.rmtree(run / "checkpoints/4/weights")
    assert [score["step"] for score in spanloom.evaluate(run, checkpoint="all", limit=3)["scores"]] == [12]
    assert "Skipping checkpoint 8: weights/rank-0.safetensors does not match" in log_text()


@pytest.mark.slow
def test_eval_follows_a_live_run_to_its_end_and_not_a_dead_one(recipe, tmp_path, monkeypatch, log_text):
    monkeypatch.setattr(checkpoint_polling, "SECONDS_BETWEEN_LOOKS", 0.05)
    run = tmp_path / "run"
    arguments = ["run", recipe, "train.steps=300", "checkpoints.every=100", "--out", run]
    with subprocess.Popen([sys.executable, "-m", "spanloom", *arguments], stderr=subprocess.DEVNULL) as child:
        while not (run / "recipe.yaml").exists() and child.poll() is None:
            time.sleep(0.01)
        results = spanloom.evaluate(run, follow=True, split="test")
    assert child.returncode == 0 and "Waiting for the next checkpoint" in log_text()
    assert [score["step"] for score in results["scores"]] == [100, 200, 300]

    (run / "run.json").write_text((run / "run.json").read_text().replace('"finished"', '"running"'))
    assert spanloom.evaluate(run, follow=True, split="test")["scores"] == results["scores"]
    assert "no process is training it" in log_text()


def test_patience_ends_training_at_the_same_step_however_it_is_resumed(recipe, tmp_path, log_text):
    keys = ["train.steps=40", "train.learning_rate=1e-9", "evaluate.patience=2", "checkpoints.keep.last=1"]
    assert spanloom.run(recipe, keys, out=tmp_path / "run")["train"]["steps"] == 12
    assert "Training ends at step 12" in log_text()
    (tmp_path / "run/results.json").unlink()
    assert spanloom.run(tmp_path / "run")["train"]["steps"] == 12
    assert spanloom.run(tmp_path / "run", ["evaluate.patience=4"])["train"]["steps"] == 20
    with pytest.raises(InputError, match="needs a validation score"):
        spanloom.run(recipe, [*keys, "tasks.kinds.validation=null"], out=tmp_path / "other")


@pytest.mark.slow
def test_a_better_score_renews_the_patience(recipe, tmp_path):
    results = spanloom.run(
        recipe, ["train.steps=900", "checkpoints.every=30", "evaluate.patience=3"], out=tmp_path / "run"
    )
    values = [line["accuracy"] for line in json_lines(tmp_path / "run/eval/validation/kinds-metrics.jsonl")]
    assert values.index(max(values)) == len(values) - 4 > 0 and results["train"]["steps"] == 30 * len(values) < 900


@pytest.mark.slow
def test_likelihood_gives_probabilities_in_eval_and_predict(recipe, tmp_path):
    run = tmp_path / "run"
    results = spanloom.run(recipe, [LABELS, "tasks.kinds.scoring=likelihood", "train.steps=60"], out=run)
    lines, predictor = json_lines(next(run.glob("eval/test/kinds-0*.jsonl"))), spanloom.load(run / "model")
    texts = [line["input"]["text"] for line in lines]
    assert results["scores"][-1]["settings"]["scoring"] == "likelihood"
    assert predictor.predict(texts) == [line["prediction"] for line in lines]
    for line, shares in zip(lines, predictor.probabilities(texts), strict=True):
        assert shares == pytest.approx(line["probabilities"], abs=1e-5) and sum(shares.values()) == pytest.approx(1)

    header, row = predictor.predict_file(TextFile(write_csv(tmp_path / "new.csv", ["text"], [texts[:1]])))[1]
    assert header == "text,prediction,probability:animal,probability:fruit,probability:tool"
    assert list(map(float, row.split(",")[2:])) == pytest.approx(list(lines[0]["probabilities"].values()), abs=1e-5)
    plain = TextFile(tmp_path / "x.txt", content=b"old fox\n\n")
    assert [len(line.split("\t")) for line in predictor.predict_file(plain)[1]] == [1, 1]
    assert [len(line.split("\t")) for line in predictor.predict_file(plain, labels=["fox", "pear"])[1]] == [3, 1]

    generated = spanloom.evaluate(run, overrides=["tasks.kinds.scoring=generate"], likelihood=True, split="test")
    assert generated["scores"] == results["scores"][-1:]
    with pytest.raises(InputError, match="List them as `labels`"):
        spanloom.run(recipe, ["tasks.kinds.scoring=likelihood"], out=tmp_path / "other")


def test_an_unlabelled_split_gives_predictions_and_no_score(recipe, tiny_model, tmp_path):
    path = write_csv(tmp_path / "new.csv", ["text"], [("old fox",), ("a pear",)])
    results = spanloom.evaluate(
        tiny_model, "kinds", [f"tasks.kinds.validation={path}", LABELS], recipe=recipe, out=tmp_path / "out"
    )
    assert results["scores"] == [] and len(json_lines(next(tmp_path.glob("out/eval/validation/kinds-*.jsonl")))) == 2


@pytest.mark.slow
def test_a_benchmark_gives_its_average_only_when_every_task_is_there(public_data, tiny_model, log_text):
    results = spanloom.evaluate(tiny_model, ["superglue", "glue"], limit=3)
    (line,) = [score for score in results["scores"] if score["metric"] == "average"]
    assert (line["task"], line["note"]) == ("superglue", "see the note on superglue/record")
    assert len({score["task"] for score in results["scores"]}) == 8 + 5 + 1
    assert "glue/qqp is left out of glue" in log_text()
    with pytest.raises(InputError, match=r"QQP-clean\.zip"):
        spanloom.evaluate(tiny_model, "glue/qqp")


def test_a_metric_beside_the_recipe_selects_and_its_failure_loses_nothing(recipe, tmp_path):
    source = "def late(targets, predictions):\n    assert len(targets) < 5, 'too many'\n    return 0.5\n"
    (tmp_path / "mine.py").write_text(source)
    recipe.write_text(recipe.read_text().replace("    test:", "    metrics: [mine:late, accuracy]\n    test:"))
    with pytest.raises(InputError, match="raised AssertionError: too many"):
        spanloom.run(recipe, out=tmp_path / "run")
    assert (tmp_path / "run/checkpoints/4").is_dir() and (tmp_path / "run/eval/validation/kinds-000004.jsonl").is_file()
    (tmp_path / "mine.py").write_text(source.replace("< 5", "> 0"))
    first = spanloom.run(tmp_path / "run")["scores"][0]
    assert (first["metric"], first["value"], first["step"]) == ("late", 0.5, 12)


@pytest.mark.slow
def test_added_characters_are_learnt_resumed_and_exported(recipe, tmp_path):
    words = {"animal": "{حيوان}", "fruit": "水果<", "tool": "инструмент"}
    write_csv(tmp_path / "rows.csv", ["text", "kind"], [(text, words[kind]) for text, kind in sentences(100)])
    with pytest.raises(InputError, match=r"tokenizer\.add=missing"):
        spanloom.run(recipe, out=tmp_path / "run")
    keys = ["tokenizer.add=missing", "checkpoints.every=100", "train.batch_size=16"]
    spanloom.run(recipe, [*keys, "train.steps=100"], out=tmp_path / "run")
    assert spanloom.run(tmp_path / "run", ["train.steps=300"])["scores"][-1]["value"] > 70
    with pytest.raises(InputError, match=r"can't be exchanged: tokenizer\.add"):
        spanloom.run(tmp_path / "run", ["tokenizer.add=é"])

    folder, lines = tmp_path / "run/model", json_lines(next(tmp_path.glob("run/eval/test/kinds-000[23]00.jsonl")))
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load_transformers(folder)
    batch = tokenizer([line["input"]["inputs_pretokenized"] for line in lines], padding=True, return_tensors="pt")
    assert tokenizer.batch_decode(model.generate(**batch), skip_special_tokens=True) == [x["output"] for x in lines]


def test_many_added_characters_grow_the_embedding_and_keep_the_old_rows(recipe, tiny_model, tokenizer, tmp_path):
    many = "".join(map(chr, range(0x4E00, 0x4E40)))
    spanloom.run(recipe, [f"tokenizer.add={many}", "train.steps=1", "train.learning_rate=1e-12"], out=tmp_path / "run")
    old, new = (load_transformers(folder).shared.weight for folder in (tiny_model, tmp_path / "run/model"))
    assert (len(old), len(new)) == (128, 256) and new[: tokenizer.size].allclose(old[: tokenizer.size])
    assert json.loads((tmp_path / "run/model/config.json").read_text())["vocab_size"] == 256


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("large", "google-t5/t5-large"),
        ("large/model.ckpt-1000700", "google-t5/t5-large"),
        ("3B/", "google-t5/t5-3b"),
        ("t5.1.1.xl", "google/t5-v1_1-xl"),
        ("t5x/t5_1_1_small/checkpoint_1000000", "google/t5-v1_1-small"),
        ("t5x/t5_1_1_lm100k_base", "google/t5-base-lm-adapt"),
        ("mt5/small", "google/mt5-small"),
        ("t5x/flan_t5_base/checkpoint_1184000", "google/flan-t5-base"),
    ],
)
def test_released_checkpoints_are_known_by_their_old_addresses(address, name):
    assert hub_name(f"gs://t5-data/pretrained_models/{address}") == name


def test_other_tensorflow_and_t5x_checkpoints_are_refused_with_the_way_to_convert_them(tmp_path, t5_small):
    assert spanloom.load("gs://t5-data/pretrained_models/small")._source.folder == t5_small
    write_files(tmp_path, {"tf/model.ckpt-5.index": "", "tf/checkpoint": "", "x/checkpoint_5/checkpoint": ""})
    addresses = [f"file://{tmp_path}/tf", "gs://t5-data/pretrained_models/large/model.ckpt-1020700"]
    for model in [*addresses, *(tmp_path / name for name in ("tf", "tf/model.ckpt-5", "x", "x/checkpoint_5"))]:
        with pytest.raises(InputError, match=r"convert_t5x_checkpoint_to_pytorch\.py"):
            spanloom.load(model)
