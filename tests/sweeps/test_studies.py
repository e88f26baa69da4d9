"""The shipped studies of pre-training at toy size: a variant's own sweep, and the table of models by tasks."""

from statistics import fmean

import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe
from spanloom.reports.tables import model_table, to_latex, to_markdown
from spanloom.sweeps.members import find_members
from tests.helpers import sentences, write_csv
from tests.sample_runs import conll_text


def sweep_of(variants, **axes):
    task = {"train": "rows.csv", "input": "{text}", "target": "{label}"}
    return {"model": "a/b", "tasks": {"task": task}, "train": {}, "sweep": axes | {"variants": variants}}


def test_a_variants_own_sweep_multiplies_only_it_and_those_after_it():
    variants = {"base": {}, "tuned": {"after": "base", "sweep": {"seed": [1, 2]}}, "last": {"after": "tuned"}}
    recipe = sweep_of(variants, **{"train.steps": [5]})
    assert [(member.name, member.after) for member in find_members(recipe, [])] == [
        ("base_steps-5", None),
        ("tuned_steps-5_seed-1", "base_steps-5"),
        ("tuned_steps-5_seed-2", "base_steps-5"),
        ("last_steps-5_seed-1", "tuned_steps-5_seed-1"),
        ("last_steps-5_seed-2", "tuned_steps-5_seed-2"),
    ]
    assert [member.document.values["seed"] for member in find_members(recipe, ["seed=7"])] == ["7"] * 3


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (sweep_of({"a": {"sweep": [1]}}), "list values under keys"),
        (sweep_of({"a": {"sweep": {"seed": [1]}}}, seed=[2]), "swept for all variants"),
        (sweep_of({"a": {"sweep": {"seed": [1]}}, "b": {"after": "a", "sweep": {"seed": [2]}}}), "a sweeps one"),
    ],
)
def test_a_variants_sweep_that_is_ambiguous_is_refused(recipe, message):
    with pytest.raises(InputError, match=message):
        find_members(recipe, [])


@pytest.fixture
def labelled(tmp_path):
    rows = sentences(90)
    parts = {"train": rows[:50], "one": rows[50:70], "two": rows[70:]}
    return {name: write_csv(tmp_path / f"{name}.csv", ["text", "label"], part) for name, part in parts.items()}


@pytest.mark.slow
def test_the_fractions_study_gives_models_by_tasks_with_a_mean(bert_corpus, labelled, tmp_path):
    (tmp_path / "rows.conll").write_text(conll_text(sentences(40)))
    overrides = {"tasks.text.corpus": bert_corpus, "sweep.vars.fraction": [1, "1/2"], "train.steps": 2}
    overrides |= {"tasks.pos.train": tmp_path / "rows.conll", "tasks.pos.target": "{tags}"}
    overrides |= {"tasks.sentiment.train": labelled.pop("train"), "tasks.sentiment.test_sets": labelled}
    overrides |= {f"sweep.variants.{name}.sweep.seed": [1, 2] for name in ("pos", "sentiment")}
    results = spanloom.run("fractions-small", overrides, out=tmp_path / "study")
    assert len(results["members"]) == 2 * (1 + 2 + 2)
    comparison = results["comparison"]
    table = model_table(comparison)
    assert table.header == ["model", "pos", "sentiment, test-one", "sentiment, test-two", "mean", "95% interval"]
    for fraction, row in zip(("1", "1-2"), comparison["by_model"]["rows"], strict=True):
        assert row["model"] == f"pretrain_fraction-{fraction}"
        expected = []
        for task in ("pos", "sentiment"):
            runs = [tmp_path / f"study/{task}_fraction-{fraction}_seed-{seed}" for seed in (1, 2)]
            by_seed = [[score["value"] for score in spanloom.run(run)["scores"]] for run in runs]
            expected += map(fmean, zip(*by_seed, strict=True))
        assert row["values"] == pytest.approx(expected)
        assert row["mean"]["low"] < row["mean"]["value"] == pytest.approx(fmean(expected))
    assert "| model | pos |" in to_markdown(comparison) and "model & pos" in to_latex(comparison)
    assert "Models by tasks" in (tmp_path / "study/report.html").read_text()

    names = ("pos_fraction-1_seed-1", "sentiment_fraction-1_seed-1", "pos_fraction-1-2_seed-1")
    incomplete = spanloom.compare([tmp_path / "study" / name for name in names])
    assert [row["mean"] is None for row in incomplete["by_model"]["rows"]] == [False, True]


def test_continued_pretraining_is_paired_with_direct_fine_tuning(tiny_bert, bert_corpus, labelled, tmp_path):
    overrides = {"vars.model": tiny_bert, "vars.steps": 2, "tasks.text.corpus": bert_corpus}
    overrides |= {"tasks.labelled.train": labelled["train"], "tasks.labelled.test": labelled["one"]}
    overrides |= {f"tasks.{name}.input_length": 32 for name in ("text", "labelled")}
    spanloom.run("continue-pretraining", overrides, out=tmp_path / "study")
    assert load_recipe(tmp_path / "study/continued")[0].model.source == str(tmp_path / "study/pretrain")
    comparison = spanloom.compare(tmp_path / "study", baseline="direct")
    assert [score["run"] for score in comparison["scores"] if score["difference"]] == ["continued"]
    assert comparison["by_model"] is None


@pytest.mark.slow
def test_the_small_encoder_leaves_the_plateau_with_its_defaults(bert_corpus, tmp_path, log_text):
    overrides = {"tasks.text.corpus": bert_corpus, "train.steps": 60, "train.batch_size": 8, "checkpoints.every": 60}
    score = spanloom.run("pretrain-small-encoder", overrides, out=tmp_path / "run")["scores"][0]
    assert score["hidden_token_loss"] < score["unigram_entropy"] - 1
    assert load_recipe(tmp_path / "run")[0].train[0].optimizer.name == "muon"
    assert "plateau" not in log_text() and "far from" not in log_text()
