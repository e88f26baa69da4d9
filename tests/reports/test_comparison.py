"""Tests of `spanloom.compare`."""

import csv
import io
import json
import re
import shutil
import statistics

import pytest
from scipy import stats

import spanloom
from spanloom import InputError
from spanloom.reports.formats import format_comparison
from tests.helpers import json_lines, sentences, write_csv

pytestmark = pytest.mark.slow

LOW_RATE = "learning_rate-1e-4"
HIGH_RATE = "learning_rate-1e-2"


def accuracy_entry(results):
    return next(score for score in results["scores"] if (score["split"], score["metric"]) == ("test", "accuracy"))


def accuracy_by_example(run):
    rows = json_lines(next(run.glob("eval/test/*-0*.jsonl")))
    return [100.0 if row["target"] == row["prediction"] else 0.0 for row in rows]


def test_seeds_are_averaged_and_cost_follows_from_measured_time(grid, read_results):
    comparison = spanloom.compare(grid)
    score = comparison["scores"][1]
    run = comparison["runs"][1]
    seed_results = [read_results(grid / f"{HIGH_RATE}_seed-{seed}") for seed in (1, 2)]
    values = [accuracy_entry(results)["value"] for results in seed_results]
    assert [row["run"] for row in comparison["scores"]] == [LOW_RATE, HIGH_RATE]
    assert (score["value"], score["sd"]) == pytest.approx((statistics.mean(values), statistics.stdev(values)))
    assert 0 <= score["low"] < score["value"] <= score["high"] <= 100
    mean_seconds = statistics.mean(results["wall_seconds"] for results in seed_results)
    assert run["cost"] == pytest.approx(mean_seconds, abs=0.01)  # The price is 3600 an hour.
    assert spanloom.compare(grid, price_per_hour=1800)["runs"][1]["cost"] == pytest.approx(run["cost"] / 2, abs=0.01)
    assert spanloom.compare(sorted(grid.iterdir(), reverse=True))["scores"] == comparison["scores"]
    assert len(spanloom.compare(grid, metrics="all", split="validation")["scores"]) == 4


def test_the_paired_difference_agrees_with_a_paired_t_test(grid):
    run = grid / f"{HIGH_RATE}_seed-1"
    baseline = grid / f"{LOW_RATE}_seed-1"
    difference = spanloom.compare(run, baseline=baseline)["scores"][0]["difference"]
    expected = stats.ttest_rel(accuracy_by_example(run), accuracy_by_example(baseline))
    assert difference["value"] > 20 and difference["p"] < 0.01
    assert (difference["low"], difference["high"]) == pytest.approx(tuple(expected.confidence_interval()), abs=2)


def test_only_the_same_examples_are_paired_whatever_their_order_and_template(grid, tmp_path):
    run = grid / f"{HIGH_RATE}_seed-1"
    rows = list(csv.reader((grid.parent / "test.csv").open(encoding="utf-8")))[1:]
    for name, test_rows in (("reversed", rows[::-1]), ("other", [*rows[1:], *sentences(1, 9)])):
        file = write_csv(tmp_path / f"{name}.csv", ["text", "kind"], test_rows)
        overrides = [f"tasks.kinds.test={file}", "tasks.kinds.input=kind:  {text}"]
        spanloom.evaluate(run, "kinds", overrides, split="test", out=tmp_path / name)
    difference = spanloom.compare(tmp_path / "reversed", baseline=run)["scores"][0]["difference"]
    assert difference == {"value": 0, "low": 0, "high": 0, "p": 1}
    with pytest.raises(InputError, match=r"different examples of kinds, test \(42 and 42 rows\)"):
        spanloom.compare(tmp_path / "other", baseline=run)


def test_runs_whose_split_depends_on_the_seed_are_paired_seed_by_seed(grid, tiny_model, tmp_path):
    task = {
        "train": grid.parent / "rows.csv",
        "validation": 0.3,
        "split_seed": "${seed}",
        "input": "kind: {text}",
        "target": "{kind}",
    }
    sweep = {
        "variants": {"fresh": {"model": tiny_model}, "tuned": {"model": grid / f"{HIGH_RATE}_seed-1"}},
        "seed": [1, 2],
    }
    spanloom.run({"tasks": {"kinds": task}, "sweep": sweep}, out=tmp_path / "sweep")
    fresh, tuned = spanloom.compare(tmp_path / "sweep", baseline="fresh")["scores"]
    assert tuned["difference"]["value"] == pytest.approx(tuned["value"] - fresh["value"])
    assert tuned["difference"]["low"] > 0
    with pytest.raises(InputError, match="can't be paired"):
        spanloom.compare(tmp_path / "sweep/tuned_seed-2", baseline=tmp_path / "sweep/fresh_seed-1")


def test_best_of_chooses_by_validation_and_ignores_test_scores(grid, read_results, tmp_path):
    copy = shutil.copytree(grid, tmp_path / "sweep")
    for run in copy.glob(f"{LOW_RATE}*"):
        results = read_results(run)
        accuracy_entry(results)["value"] = 100.0
        (run / "results.json").write_text(json.dumps(results))
    comparison = spanloom.compare(copy, best_of="train.learning_rate")
    assert [(row["run"], row["split"]) for row in comparison["scores"]] == [(HIGH_RATE, "test")]
    assert comparison["choices"][0]["validation"].keys() == {LOW_RATE, HIGH_RATE}
    (copy / "sweep.json").unlink()  # Runs that belong to no sweep are told apart by their recipes.
    standalone = spanloom.compare(list(copy.glob("learning*")), best_of="train.learning_rate")
    assert [row["run"] for row in standalone["scores"]] == [f"{HIGH_RATE}_seed-1+{HIGH_RATE}_seed-2"]
    for key, message in (("seed", "would report luck"), ("train.steps", "no such key")):
        with pytest.raises(InputError, match=message):
            spanloom.compare(grid, best_of=key)


def test_a_benchmark_average_is_paired_from_its_tasks(grid, tiny_model, tmp_path):
    task = {"train": grid.parent / "rows.csv", "validation": 0.3, "input": "kind: {text}", "target": "{kind}"}
    recipe = {
        "tasks": {"a": task, "b": task | {"split_seed": 1}},
        "mixtures": {"both": {"tasks": ["a", "b"], "average": ["a", "b"]}},
    }
    spanloom.run(recipe | {"sweep": {"model": [tiny_model, grid / f"{HIGH_RATE}_seed-1"]}}, out=tmp_path / "sweep")
    scores = spanloom.compare(tmp_path / "sweep", baseline=f"model={tiny_model}")["scores"]
    a, b, both = (row["difference"] for row in scores if row["difference"])
    assert both["value"] == pytest.approx((a["value"] + b["value"]) / 2)
    assert both["high"] - both["low"] < 0.85 * max(a["high"] - a["low"], b["high"] - b["low"])


def test_every_format_escapes_user_text(grid, tmp_path):
    name = "=1+1|<b>_x_&\\input{y}$%"
    run = shutil.copytree(grid / f"{HIGH_RATE}_seed-1", tmp_path / name)
    comparison = spanloom.compare(run, baseline=grid / f"{LOW_RATE}_seed-1")
    header, first, _ = csv.reader(io.StringIO(format_comparison(comparison, "csv")))
    assert first[0] == f"'{name}" and float(first[header.index("difference")]) > 0
    assert r"=1+1\|\<b\>\_x\_\&\\input{y}\$%" in format_comparison(comparison, "markdown")
    latex = format_comparison(comparison, "latex")
    assert re.findall(r"\\(\w+rule|hline)", latex) == ["toprule", "midrule", "bottomrule"]
    assert r"=1+1\textbar{}\textless{}b\textgreater{}\_x\_\&\textbackslash{}input\{y\}\$\%" in latex
    assert "<b>" not in format_comparison(comparison, "html")
    assert json.loads(format_comparison(comparison, "json")) == comparison
    spanloom.compare(grid, out=tmp_path / "all")
    assert {path.suffix for path in (tmp_path / "all").iterdir()} == {".md", ".csv", ".tex", ".json", ".html"}


def test_rows_get_unique_names_and_a_sweep_folder_can_be_the_baseline(grid, tmp_path):
    nested = [shutil.copytree(grid / f"{rate}_seed-1", tmp_path / rate / "out/run") for rate in (LOW_RATE, HIGH_RATE)]
    assert [row["name"] for row in spanloom.compare(nested)["runs"]] == [f"{LOW_RATE}/out/run", f"{HIGH_RATE}/out/run"]
    other = shutil.copytree(grid, tmp_path / "other", ignore=shutil.ignore_patterns(f"{LOW_RATE}*"))
    halves = spanloom.compare([grid / f"{HIGH_RATE}_seed-1", other / f"{HIGH_RATE}_seed-2"])["runs"]
    assert [row["name"] for row in halves] == [f"{HIGH_RATE}_seed-1", f"{HIGH_RATE}_seed-2"]
    scores = spanloom.compare(grid, baseline=other)["scores"]
    assert [row["baseline"] for row in scores] == [f"other/{HIGH_RATE}", f"other/{HIGH_RATE}", None]


def test_sweep_members_are_grouped_only_if_they_differ_in_nothing_but_the_seed(grid, tiny_model, tmp_path):
    task = {"train": grid.parent / "rows.csv", "validation": 0.1, "input": "{text}", "target": "{kind}"}
    recipe = {"model": tiny_model, "seed": "${n}", "tasks": {"kinds": task}, "sweep": {"vars.n": [1, 2]}}
    spanloom.run(recipe, out=tmp_path / "sweep")
    results = spanloom.run(recipe, ["vars.n=3", f"model={grid / f'{HIGH_RATE}_seed-1'}"], out=tmp_path / "sweep")
    assert [(row["name"], row["seeds"]) for row in results["comparison"]["runs"]] == [("n-1+n-2", 2), ("n-3", 1)]


def test_columns_named_inputs_and_targets_still_identify_an_example(tiny_model, tmp_path):
    for seed in (1, 2):
        file = write_csv(
            tmp_path / f"{seed}.csv", ["inputs", "targets"], [(text, "x") for text, _ in sentences(5, seed)]
        )
        task = {"test": file, "input": "{inputs}", "target": "{targets}"}
        spanloom.run({"model": tiny_model, "tasks": {"kinds": task}}, out=tmp_path / str(seed))
    with pytest.raises(InputError, match="different examples"):
        spanloom.compare(tmp_path / "1", baseline=tmp_path / "2")


def test_best_of_pairs_unlike_winners_and_lets_steps_vary_with_batch_size(grid, tiny_model, read_results, tmp_path):
    task = {"train": grid.parent / "test.csv", "validation": 0.2, "input": "{text}", "target": "{kind}"}
    recipe = {"model": tiny_model, "tasks": {"kinds": task}, "train": {"epochs": 1}, "checkpoints": {"every": 99}}
    sweep = {"variants": {"a": {}, "b": {}}, "train.clip_norm": [1, 2], "train.batch_size": [20, 40]}
    spanloom.run(recipe | {"sweep": sweep}, out=tmp_path / "sweep")
    winner = tmp_path / "sweep/a_clip_norm-2_batch_size-40"
    results = read_results(winner)
    results["scores"] = [score | {"value": 101.0} for score in results["scores"]]
    (winner / "results.json").write_text(json.dumps(results))
    scores = spanloom.compare(tmp_path / "sweep", baseline="a", best_of="train.batch_size")["scores"]
    assert [row["baseline"] for row in scores] == [None, None, scores[0]["run"], winner.name]
    (tmp_path / "sweep/sweep.json").unlink()
    standalone = spanloom.compare(list(tmp_path.glob("sweep/a_clip_norm-2*")), best_of="train.batch_size")
    assert [row["run"] for row in standalone["scores"]] == [winner.name]
