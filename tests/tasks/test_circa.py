"""Circa's splits and task variants, against those that Li, Neely and Nolte (2021) published."""

import csv
from collections import Counter

import pytest

from spanloom.errors import InputError
from spanloom.tasks import builtin
from spanloom.tasks.benchmarks.circa import CONTEXTS
from spanloom.tasks.template import Template
from tests.helpers import builtin_splits, write_files


def circa_splits(kind, seed):
    name = f"circa_v100_0_expln_nli_relaxed_{kind}{seed}"
    return {split: list(rows) for split, rows in builtin_splits(name).items()}


@pytest.mark.parametrize(
    ("seed", "train", "test", "validation"),
    [
        (13, [14783, 31714, 18678, 16915, 33013], [6, 7, 23, 26, 27], [5, 11, 17, 25, 28]),
        (948, [12380, 26385, 26466, 16097, 12351], [8, 9, 11, 12, 14], [10, 17, 21, 24, 27]),
        (2756, [5907, 22510, 24097, 31349, 16484], [3, 7, 12, 14, 22], [0, 5, 10, 11, 18]),
    ],
)
@pytest.mark.slow
def test_matched_splits_are_the_published_ones(public_data, seed, train, test, validation):
    records = circa_splits("matched", seed)
    ids = {split: [int(record.cells["id"]) for record in rows] for split, rows in records.items()}
    assert {split: len(rows) for split, rows in ids.items()} == {"train": 20_560, "validation": 6855, "test": 6853}
    assert (ids["test"][:5], ids["validation"][:5]) == (test, validation)
    assert set(train) <= set(ids["train"])
    labels = Counter(record.target for rows in records.values() for record in rows)
    assert labels == {"entailment": 16_628, "contradiction": 12_833, "none": 3858, "neutral": 949}
    cells = records["test"][0].cells
    assert records["test"][0].input.string == f"nli hypothesis: {cells['canquestion-X']} premise: {cells['answer-Y']}"


@pytest.mark.parametrize(
    ("seed", "test", "validation", "sizes"),
    [
        (13, {2, 9}, {4, 0}, [20_682, 6924, 6662]),
        (948, {7, 6}, {9, 0}, [20_701, 6878, 6689]),
        (2756, {5, 1}, {7, 2}, [20_484, 6948, 6836]),
    ],
)
@pytest.mark.slow
def test_unmatched_splits_are_the_published_ones(public_data, seed, test, validation, sizes):
    records = circa_splits("unmatched", seed)
    contexts = {split: {CONTEXTS.index(row.cells["context"]) for row in rows} for split, rows in records.items()}
    assert contexts == {"train": set(range(10)) - test - validation, "test": test, "validation": validation}
    assert [len(records[split]) for split in ("train", "test", "validation")] == sizes
    first = records["train"][0]
    assert first.input.string.startswith(f"nli context: {first.cells['context']} hypothesis: ")


def test_a_partial_file_is_refused(data):
    write_files(data, {"circa/circa-data.tsv": "id\tcontext\tcanquestion-X\tanswer-Y\tgoldstandard2\n0\ta\tb\tc\tNo\n"})
    with pytest.raises(InputError, match="need all 34,268"):
        circa_splits("matched", 13)


@pytest.mark.parametrize(
    ("names", "template"),
    [
        (("circa/explain", "circa_eval_v100_nli_relaxed_matched13"), "explain nli hypothesis: Q premise: A"),
        (("circa/premise_only/7", "circa_nli_baseline_premise_only_relaxed_matched7"), "nli hypothesis: . premise: A"),
        (
            ("circa/hypothesis_only/unmatched", "circa_nli_baseline_hypothesis_only_relaxed_unmatched13"),
            "nli context: C hypothesis: Q premise: .",
        ),
        (("circa/strict", "circa_v100_0_expln_nli_strict_matched13"), "nli hypothesis: Q premise: A"),
    ],
)
def test_variants_have_the_published_templates_under_both_names(names, template):
    short, registered = map(builtin.find_task, names)
    assert short == {key: value for key, value in registered.items() if key != "splits"}
    assert Template(short["input"]).render({"canquestion-X": "Q", "answer-Y": "A", "context": "C"}).string == template


def test_names_with_conflicting_options_are_not_tasks():
    for name in ("circa/strict/relaxed", "circa/hypothesis_only/premise_only", "circa/1/2", "circa/"):
        assert not builtin.find_task(name)


@pytest.mark.slow
def test_strict_labels_and_the_hub_layout(public_data, data):
    """The hub's copy has no ids, and stores its labels as numbers."""
    strict = ["Yes", "No", "In the middle, neither yes nor no", "Probably yes / sometimes yes", "Probably no"]
    strict += ["Yes, subject to some conditions", "Other", "I am not sure how X will interpret Y’s answer"]
    orders = {"goldstandard1": strict, "goldstandard2": [*strict[:3], *strict[5:7]]}
    content = (public_data / "circa/circa-data.tsv").read_text()
    rows = list(csv.DictReader(content.splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE))
    for row in rows:
        row |= {key: order.index(row[key]) if row[key] != "NA" else -1 for key, order in orders.items()}
        del row["id"]
    test_records = []
    for files in ({"circa/data/train-00000-of-00001.parquet": rows}, {"circa/circa-data.tsv": content}):
        write_files(data, files)
        test_records.append(
            [[record[:3] for record in builtin_splits(name, ["test"])["test"]] for name in ("circa", "circa/strict")]
        )
    assert test_records[0] == test_records[1]
    labels = Counter(record.target for split in builtin_splits("circa/strict").values() for record in split)
    assert labels == {"entailment": 14_504, "contradiction": 10_829, "neutral": 638, "none": 8297}
