"""How the training rows are divided into folds, and how a fraction of them is taken."""

import random
from collections import Counter

import pytest

from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe
from spanloom.tasks import folds
from spanloom.tasks.fold_settings import FoldSettings
from spanloom.tasks.folds import fold_splits
from spanloom.tasks.loading import load_splits
from spanloom.tasks.settings import TaskSettings
from tests.helpers import write_csv

SIZES = {"common": 140, "some": 50, "rare": 10}
ROWS = [(f"text {label} {n}", label, f"author {n // 2} {label}") for label in SIZES for n in range(SIZES[label])]


@pytest.fixture
def task(tmp_path):
    def make(rows=ROWS, name="rows.csv", **keys):
        path = write_csv(tmp_path / name, ["text", "label", "author"], rows)
        return TaskSettings(**{"train": str(path), "input": "{text}", "target": "{label}"} | keys)

    return make


def divide(task, k=5, repeats=1):
    return list(fold_splits(load_splits("task", task)["train"], task, FoldSettings(k=k, repeats=repeats)))


def cells(split, column="text"):
    return [record.cells[column] for record in split]


def partition(task, **options):
    return [sorted(cells(fold.held_out)) for fold in divide(task, **options)]


@pytest.mark.parametrize("group_by", [None, "author"])
def test_each_row_is_held_out_once_and_each_fold_has_its_share_of_each_label(task, group_by):
    parts = divide(task(group_by=group_by))
    assert sorted(text for fold in parts for text in cells(fold.held_out)) == sorted(text for text, _, _ in ROWS)
    for _, train, held_out in parts:
        assert Counter(cells(held_out, "label")) == {label: size // 5 for label, size in SIZES.items()}
        assert sorted(cells(train) + cells(held_out)) == sorted(text for text, _, _ in ROWS)


@pytest.mark.parametrize("max_balanced", [5000, 10])
def test_duplicates_and_groups_stay_together_even_through_each_other(task, monkeypatch, max_balanced):
    monkeypatch.setattr(folds, "_MAX_BALANCED_CLUSTERS", max_balanced)
    copies = [(f" {text.upper()}", "rare", f"copier {n // 2}") for n, (text, _, _) in enumerate(ROWS[::5])]
    for _, train, held_out in divide(task(ROWS + copies, group_by="author", split_seed=max_balanced), repeats=2):
        assert 25 < len(held_out) < 75
        assert not {*cells(train, "author")} & {*cells(held_out, "author")}
        assert not {text.strip().lower() for text in cells(train)} & {text.strip().lower() for text in cells(held_out)}


def test_the_folds_follow_split_seed_and_the_repeat_and_nothing_else(task):
    expected = partition(task())
    assert partition(task(random.Random(0).sample(ROWS, len(ROWS)), "shuffled.csv")) == expected
    assert partition(task(input="by {author}: {text}", labels={"common": "z", "some": "y", "rare": "x"})) == expected
    assert partition(task(fraction="1/4")) == expected
    assert partition(task(split_seed=1)) != expected
    repeated = partition(task(), repeats=2)
    assert repeated[:5] == expected and not any(fold in expected for fold in repeated[5:])


def test_held_out_shares_and_rows_that_are_not_taken_are_in_no_fold(task):
    settings = task(validation=0.1, test=0.2, skip=5, take=100)
    held_out = [text for fold in divide(settings) for text in cells(fold.held_out)]
    assert sorted(held_out) == sorted(cells(load_splits("task", settings)["train"])) and len(held_out) == 100


def test_a_row_that_can_only_be_scored_is_held_out_too(task):
    rows = [(f"text {n}", ["no", "yes"][n % 2], "someone") for n in range(20)]
    parts = divide(task(rows, labels=["no", "yes"], candidate="{author}"), k=2)
    assert [Counter(cells(fold.held_out, "label")) for fold in parts] == [{"no": 5, "yes": 5}] * 2
    assert [cells(fold.train, "label") for fold in parts] == [["yes"] * 5] * 2


def test_free_text_and_labels_rarer_than_the_folds_are_divided_evenly(task):
    for targets in (range(40), [n // 3 for n in range(40)]):
        rows = [(f"text {n}", f"target {target}", "") for n, target in enumerate(targets)]
        assert [len(fold.held_out) for fold in divide(task(rows))] == [8] * 5


def test_a_task_with_a_fold_tests_on_it_and_never_validates_on_it(task, tmp_path):
    validation = write_csv(tmp_path / "dev.csv", ["text", "label", "author"], [*ROWS[::2], ("new", "rare", "")])
    splits = load_splits("task", task(validation=str(validation), fold={"number": 2, "k": 5}))
    expected = divide(task())[1]
    assert (cells(splits["train"]), cells(splits["test"])) == (cells(expected.train), cells(expected.held_out))
    assert {*cells(splits["validation"])} == {"new", *(row[0] for row in ROWS[::2])} - {*cells(splits["test"])}
    assert len(splits["validation"]) < 101


def test_more_folds_than_groups_are_refused(task):
    with pytest.raises(InputError, match="5 folds need as many groups of rows, and the 200 training rows make 3"):
        divide(task(group_by="label"))


def test_fractions_are_nested_and_stratified_and_leave_the_held_out_rows_alone(task):
    everything = load_splits("task", task(test=0.2))
    larger = {*cells(everything["train"])}
    for fraction, expected in (("1/2", (56, 20, 4)), ("25%", (28, 10, 2)), (0.125, (14, 5, 1)), (0.01, (1, 1, 1))):
        splits = load_splits("task", task(test=0.2, fraction=fraction))
        assert Counter(cells(splits["train"], "label")) == dict(zip(SIZES, expected, strict=True))
        assert {*cells(splits["train"])} < larger
        assert cells(splits["test"]) == cells(everything["test"])
        larger = {*cells(splits["train"])}
    halves = [cells(load_splits("task", task(fraction=0.5, split_seed=seed))["train"]) for seed in (0, 1)]
    assert halves[0] != halves[1]


def test_a_fraction_takes_whole_groups_and_is_taken_within_each_fold(task):
    assert {
        *Counter(cells(load_splits("task", task(fraction=0.3, group_by="author"))["train"], "author")).values()
    } == {2}
    for half, whole in zip(divide(task(fraction=0.5)), divide(task()), strict=True):
        assert len(half.train) == 80 and {*cells(half.train)} < {*cells(whole.train)}


def test_a_row_is_numbered_within_its_file_whatever_is_filtered_out_or_spans_lines(task, tmp_path):
    task([("two\nlines", "a", "x"), ("left out", "a", "y"), ("third", "b", "x")], "a.csv")
    task([("first", "b", "x")], "b.csv")
    train = load_splits("task", task(train=str(tmp_path / "?.csv"), where={"author": "x"}))["train"]
    assert [(path.name, number) for path, number in train.store.origins(train.rows)] == [
        ("a.csv", 1),
        ("a.csv", 3),
        ("b.csv", 1),
    ]


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["folds=1"], "folds.*greater than or equal to 2"),
        (["folds=true"], "folds.*integer"),
        (["folds={k: 100, repeats: 11}"], "1,100 runs, and the limit is 1,000"),
        (["folds=5", "train=null"], "Add a `train` section"),
        (["folds=5", "tasks.kinds.fold={number: 1, k: 5}"], "Remove one of the two"),
        (["tasks.kinds.fold={number: 6, k: 5}"], "only 5 folds"),
        (["tasks.kinds.fraction=2"], "a share above 0 and up to 1"),
    ],
)
def test_invalid_keys_are_refused(recipe, overrides, problem):
    with pytest.raises(InputError, match=problem):
        load_recipe(recipe, overrides)


def test_a_number_is_short_for_k(recipe):
    assert load_recipe(recipe, ["folds=3", "folds.repeats=2"])[0].folds == FoldSettings(k=3, repeats=2)
