"""Property tests: a random table gives the same records through `init` and the loader, however it is saved."""

import random

import pytest

from tests import tables
from tests.tables import CONTAINERS, LABEL_SPELLINGS, NUMBER_SPELLINGS, TAG_FILES, TOPICS


def some_containers(rng):
    return rng.sample(sorted(CONTAINERS), 3)


@pytest.mark.parametrize("name", CONTAINERS)
def test_classes_and_pairs(init, name):
    rng = random.Random(name)
    rows = [(f"r{n}", tables.text(rng), tables.text(rng), rng.choice(TOPICS)) for n in range(50)]
    starter = init(name, CONTAINERS[name](["id", "subject", "body", "queue"], rows))
    assert (starter.task.input, starter.task.predicts) == (["{subject}", "{body}"], "label")
    assert starter.records == sorted((f"{subject} {body}", queue) for _, subject, body, queue in rows)


@pytest.mark.parametrize("spelling", LABEL_SPELLINGS)
def test_label_sets(init, spelling):
    rng = random.Random(spelling)
    for name in some_containers(rng):
        rows = [(tables.text(rng), labels) for labels in tables.label_sets(rng)]
        cells = [(text, LABEL_SPELLINGS[spelling](labels)) for text, labels in rows]
        starter = init(name, CONTAINERS[name](["text", "topics"], cells))
        assert (starter.task.predicts, starter.task.labels) == ("labels", sorted(TOPICS)), name
        assert starter.records == sorted((text, ", ".join(labels)) for text, labels in rows), name


@pytest.mark.parametrize(
    "flags", [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("no", "Yes"), ("", "x"), ("", "1"), ("FALSCH", "WAHR")]
)
def test_a_column_for_each_label(init, flags):
    rng = random.Random(str(flags))
    for name in some_containers(rng):
        rows = [(tables.text(rng), labels) for labels in [*tables.label_sets(rng), []]]
        cells = [(text, *(flags[topic in labels] for topic in TOPICS)) for text, labels in rows]
        starter = init(name, CONTAINERS[name](["comment", *TOPICS], cells))
        assert starter.records == sorted((text, ", ".join(labels) or "-") for text, labels in rows), name


@pytest.mark.parametrize(
    ("name", "write"),
    [
        (
            "a.txt",
            lambda rows: "".join(f"{' '.join('__label__' + x for x in labels)} {text}\n" for text, labels in rows),
        ),
        ("a.jsonl", lambda rows: tables.json_lines(["text", "label"], rows)),
        (
            "a.jsonl",
            lambda rows: tables.json_lines(["text", "is"], [(t, {x: x in s for x in TOPICS}) for t, s in rows]),
        ),
        (
            "a.csv",
            lambda rows: tables.delimited(["text", "tag1", "tag2", "tag3"], [[t, *s, "", ""][:4] for t, s in rows]),
        ),
        ("a.tsv", lambda rows: "".join(f"{t}\t{','.join(s)}\tc{n:03}z\n" for n, (t, s) in enumerate(rows))),
    ],
    ids=["fasttext", "lists", "objects", "numbered columns", "no header"],
)
def test_label_sets_in_other_layouts(init, name, write):
    rng = random.Random(0)
    rows = [(tables.text(rng), labels) for labels in tables.label_sets(rng)]
    records = [(text, target.replace("is.", "")) for text, target in init(name, write(rows)).records]
    assert records == sorted((text, ", ".join(labels)) for text, labels in rows)


@pytest.mark.parametrize("spelling", NUMBER_SPELLINGS)
def test_numbers(init, spelling):
    rng = random.Random(spelling)
    for name in some_containers(rng):
        rows = [(tables.text(rng), rng.uniform(-1, 3) * 10 ** rng.randint(0, 6)) for _ in range(50)]
        cells = [(text, NUMBER_SPELLINGS[spelling](number)) for text, number in rows]
        starter = init(name, CONTAINERS[name](["description", "worth"], cells))
        assert starter.task.predicts == "number"
        assert starter.records == sorted((text, f"{number:.2f}") for text, number in rows), name


@pytest.mark.parametrize("name", TAG_FILES)
def test_tagged_words(init, name):
    sentences = tables.tagged_sentences(random.Random(name))
    starter = init(name, TAG_FILES[name](sentences))
    assert (starter.task.predicts, starter.task.metrics[0]) == ("tags", "entity_f1")
    assert starter.records == sorted((" ".join(words), " ".join(tags)) for words, tags in sentences)


@pytest.mark.parametrize("name", ["a.conll", "lists.jsonl", "python.csv", "numpy.csv", "spaces.csv", "ids.csv"])
def test_tags_that_are_numbers(init, name):
    ids = {"O": 0, "B-ORG": 1, "B-LOC": 3}
    sentences = [(words, [ids[tag] for tag in tags]) for words, tags in tables.tagged_sentences(random.Random(1))]
    as_saved = [(words, list(map(str, tags))) for words, tags in sentences] if name == "spaces.csv" else sentences
    starter = init(name, TAG_FILES[name](as_saved))
    assert starter.records == sorted((" ".join(words), " ".join(map(str, tags))) for words, tags in sentences)
