"""From files to splits and tokens: templates, labels, filters, held-out shares, truncation and mixtures."""

import random
from collections import Counter

import pytest

from spanloom.errors import InputError
from spanloom.tasks.loading import load_splits
from spanloom.tasks.mixture_settings import MixtureSettings
from spanloom.tasks.mixtures import task_probabilities
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.records import Record
from spanloom.tasks.seq2seq_examples import encode_seq2seq_split
from spanloom.tasks.seq2seq_inputs import encode_seq2seq_inputs
from spanloom.tasks.seq2seq_lengths import default_target_length
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.splits import sample_groups
from spanloom.tasks.template import Template
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import sentences, write_csv, write_files


def load(tmp_path, rows, header=("text", "kind"), split_name="train", **keys):
    """Write `rows` as the file of one split, and load the splits of a task with these recipe `keys`."""
    path = write_csv(tmp_path / "rows.csv", header, rows)
    return load_splits("t", TaskSettings(**{split_name: str(path), "input": "{text}", "target": "{kind}"} | keys))


def texts(split):
    return [record.input.string for record in split]


def targets(split):
    return [record.target for record in split]


def test_a_template_takes_any_column_name_and_never_reads_a_value_as_a_template():
    template = Template(["q: {question-X} {{x}}", "{#1 String} {a.b[0]!r:>3}"])
    text = template.render({"question-X": "{a}", "#1 String": "${b}", "a.b[0]!r:>3": "c"})
    assert text.string == "q: {a} {x} ${b} c"
    assert [text.string[start:end] for _, start, end in text.spans] == ["{a}", "${b}", "c"]


@pytest.mark.parametrize("source", ["{a", "a}", "{}", "{a{b}}"])
def test_unpaired_braces_are_refused(source):
    with pytest.raises(ValueError, match="a brace as"):
        Template(source)


def test_labels_map_values_and_rows_without_one_are_counted(tmp_path):
    values = ["0", "1.0", "Maybe", "-1", "-", ""]
    split = load(tmp_path, list(enumerate(values)), labels=["no", "yes", "maybe"])["train"]
    assert (targets(split), split.dropped) == (["no", "yes", "maybe"], {"without a label": 3})
    split = load(tmp_path, [("a", "NA"), ("b", "-1"), ("c", "TRUE")], labels={"NA": "none", "-1": "bad", "True": "yes"})
    assert targets(split["train"]) == ["none", "bad", "yes"]


def test_numeric_labels_are_not_also_list_indices(tmp_path):
    with pytest.raises(InputError, match="line 3: '0' is not among"):
        load(tmp_path, [("a", "1"), ("b", "0")], labels=["1", "2"])


def test_an_unknown_label_or_an_empty_target_is_reported_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"rows.csv, line 3: 'yse' is not among .* Did you mean 'yes'"):
        load(tmp_path, [("a", "yes"), ("b", "yse")], labels=["no", "yes"])
    with pytest.raises(InputError, match="line 3: the target's column 'kind' is empty"):
        load(tmp_path, [("a", "yes"), ("b", "")])


def test_a_test_file_may_lack_its_labels(tmp_path):
    assert not load(tmp_path, [("a",)], ["text"], "test")["test"].labelled
    assert not load(tmp_path, [("a", "-1")], split_name="test", labels=["x", "y"])["test"].labelled


def test_where_keeps_only_the_named_rows(tmp_path):
    rows = [("a", "x", "en"), ("b", "x", "no"), ("c", "x", "de")]
    header = ("text", "kind", "lang")
    split = load(tmp_path, rows, header, where={"lang": ["en", "no"]})["train"]
    assert (texts(split), split.dropped) == (["a", "b"], {"by `where`": 1})
    with pytest.raises(InputError, match="no rows left: 3 were dropped by `where`"):
        load(tmp_path, rows, header, where={"lang": "fr"})


def test_shares_are_stratified_and_disjoint(tmp_path):
    rows = [(f"row {index}", kind) for index, kind in enumerate("a" * 700 + "b" * 280 + "c" * 20)]
    splits = load(tmp_path, rows, validation=0.1, test="20%")
    assert Counter(targets(splits["validation"])) == {"a": 70, "b": 28, "c": 2}
    assert Counter(targets(splits["test"])) == {"a": 140, "b": 56, "c": 4}
    assert sorted(text for split in splits.values() for text in texts(split)) == sorted(text for text, _ in rows)


def test_a_share_depends_on_the_split_seed_but_not_on_row_order_or_other_shares(tmp_path):
    rows = sentences(200)
    first = set(texts(load(tmp_path, rows, validation=0.1, test=0.1)["test"]))
    assert first == set(texts(load(tmp_path, rows[::-1], validation=0.3, test=0.1)["test"]))
    assert first != set(texts(load(tmp_path, rows, validation=0.1, test=0.1, split_seed=1)["test"]))


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_and_groups_never_cross_splits(tmp_path, seed):
    generator = random.Random(seed)
    rows = []
    for n in range(400):
        change_case = generator.choice([str.upper, str.lower])
        rows.append((change_case(f"row {generator.randrange(900)}"), f"free {n}", generator.randrange(400)))
    splits = load(tmp_path, rows, ("text", "kind", "user"), validation=0.2, test=0.2, group_by="user")
    for key in (lambda record: record.input.string.lower(), lambda record: record.group):
        sets = [set(map(key, split)) for split in splits.values()]
        assert sum(map(len, sets)) == len(set.union(*sets))
    assert [len(split) for split in splits.values()] == pytest.approx([240, 80, 80], abs=3)

    records = splits["train"]
    chosen = sample_groups(records.groups(), 50).tolist()
    groups = {records[index].group for index in chosen}
    assert 45 < len(chosen) <= 50 and chosen == [i for i, record in enumerate(records) if record.group in groups]


def test_a_long_chain_of_duplicates_and_groups_stays_in_one_split(tmp_path):
    chain = [(f"link {(n + 1) // 2}", "x", f"user {n // 2}") for n in range(60)]
    random.Random(0).shuffle(chain)
    rows = chain + [(f"row {n}", "x", "") for n in range(200)]
    for seed in range(4):
        splits = load(tmp_path, rows, ("text", "kind", "user"), test=0.5, group_by="user", split_seed=seed)
        assert sorted(sum("link" in text for text in texts(split)) for split in splits.values()) == [0, 60]


def test_references_and_explanations_come_from_columns_and_from_lists(tmp_path):
    row = {"text": "a", "kind": "x", "more": [{"t": "y"}, {"t": "x"}, {"t": ""}], "other": "z", "why": ["p", "q"]}
    write_files(tmp_path, {"rows.jsonl": [row]})
    keys = {"input": "{text}", "target": "{kind}", "references": ["{more.t}", "{other}"], "explanation": "{why}"}
    settings = TaskSettings(train=str(tmp_path / "rows.jsonl"), train_on_references=True, **keys)
    assert targets(load_splits("t", settings)["train"]) == [f"{label} explanation: p" for label in "xyz"]
    (record,) = load_splits("t", settings, training=False)["train"]
    assert (record.references, record.explanations) == (["x", "y", "z"], ["p", "q"])
    with pytest.raises(InputError, match="no column 'why'"):
        load(tmp_path, [("a", "b")], explanation="{why}")


def test_aligned_files_make_rows_and_must_agree_in_length(tmp_path):
    write_files(
        tmp_path,
        {"1.en": "one\r\n\r\ntwo\rtoo\r\n", "1.de": "eins\n\nzwei\n\n\n".encode("utf-16"), "2.en": "a", "2.de": "b"},
    )
    settings = TaskSettings(train={"en": f"{tmp_path}/*.en", "de": f"{tmp_path}/*.de"}, input="{en}", target="{de}")
    split = load_splits("t", settings)["train"]
    assert (texts(split), targets(split)) == (["one", "two\ntoo", "a"], ["eins", "zwei", "b"])
    assert split[1].location == f"{tmp_path}/1.en, line 3"
    write_files(tmp_path, {"2.en": "a\nc\n"})
    with pytest.raises(InputError, match=r"2\.en has 2 and .*2\.de has 1"):
        load_splits("t", settings)


def test_skip_and_take_divide_the_training_rows(tmp_path):
    rows = [(str(n), "x") for n in range(5)]
    assert texts(load(tmp_path, rows, take=2)["train"]) + texts(load(tmp_path, rows, skip=2)["train"]) == list("01234")


def test_too_few_rows_to_hold_out_is_an_error(tmp_path):
    with pytest.raises(InputError, match="too few"):
        load(tmp_path, [("same", "x")] * 9, validation=0.5)


def test_every_target_ends_in_exactly_one_end_token(tmp_path, t5_small):
    words = ["a </s>", "cat </s> dog", *(" ".join(["cat"] * count) for count in (7, 8, 13))]
    split = load(tmp_path, [(word, word) for word in words])["train"]
    examples = encode_seq2seq_split(split, Prompt(input="{text}", target_length=8), Tokenizer.load(t5_small)).examples
    assert examples.targets.lengths.tolist() == [3, 3, 8, 8, 8]
    assert all(examples[row].target.tolist().index(1) == len(examples[row].target) - 1 for row in range(5))
    assert examples[0].input.tolist().count(1) == 1 and targets(split)[0] == "a </s>"


def test_truncation_shortens_the_named_or_longest_field_before_the_fixed_text(t5_small):
    tokenizer = Tokenizer.load(t5_small)
    source = "text {passage} question {question} answer"
    text = Template(source).render({"passage": "one two three " + "cat " * 100, "question": "who what when where"})

    def truncate(length, field=None):
        prompt = Prompt(input=source, input_length=length, truncate=field)
        ids, full_lengths, _ = encode_seq2seq_inputs([text], prompt, tokenizer)
        assert (ids.lengths.tolist(), full_lengths, ids[0][-1]) == ([length], [111], 1)
        return tokenizer.decode([ids[0]])[0]

    assert truncate(13) == "text one two three cat cat question who what when where answer"
    assert truncate(8) == "text one two question who what answer"
    assert truncate(10, "passage") == "text one two question who what when where answer"
    assert truncate(109, "question").endswith("cat question who what answer")
    assert truncate(3) == "text question"


def test_the_default_target_length_has_headroom(tokenizer):
    lengths = [default_target_length(longest, tokenizer) for longest in (1, 6, 8, 45, 60, 5000, None)]
    assert lengths == [8, 8, 16, 64, 128, 512, 256]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"rates": "equal"}, 0.5),
        ({}, 0.01),
        ({"cap": 30}, 0.25),
        ({"cap": 90, "temperature": 2}, 0.25),
        ({"rates": {"small": 3, "large": 1, "scored": 5}}, 0.75),
    ],
)
def test_mixture_rates(keys, expected):
    mixtures = {"all": MixtureSettings(tasks=["small", "large", "scored"], **keys)}
    assert task_probabilities("all", mixtures, {"small": 10, "large": 990}) == pytest.approx(
        {"small": expected, "large": 1 - expected}
    )


def test_mixtures_nest():
    mixtures = {
        "inner": MixtureSettings(tasks=["a", "b"]),
        "outer": MixtureSettings(tasks=["inner", "a"], rates="equal"),
    }
    assert task_probabilities("outer", mixtures, {"a": 10, "b": 30}) == pytest.approx({"a": 0.625, "b": 0.375})


def test_a_where_value_that_no_row_has_is_logged_on_every_read(tmp_path, log_text):
    for times in (1, 2):
        split = load(tmp_path, [("a", "fruit"), ("b", "tool")], where={"kind": ["frut", "Tool"]})["train"]
        assert texts(split) == ["b"]
        assert log_text().count("no row has 'frut' as its 'kind'. Did you mean 'fruit'?") == times


def test_a_detected_encoding_is_logged_on_every_read(tmp_path, log_text):
    write_files(tmp_path, {"rows.csv": "text,kind\ncafé,x\n".encode("cp1252")})
    for times in (1, 2):
        load_splits("t", TaskSettings(train=str(tmp_path / "rows.csv"), input="{text}", target="{kind}"))
        assert log_text().count("read as Windows-1252") == times


@pytest.mark.parametrize("key", ["explanation", "references"])
def test_a_labelled_test_file_needs_all_its_columns(tmp_path, key):
    with pytest.raises(InputError, match="no column 'why'"):
        load(tmp_path, [("a", "x")], split_name="test", **{key: "{why}"})
    assert not load(tmp_path, [("a",)], ["text"], "test", **{key: "{why}"})["test"].labelled


def test_the_order_of_labels_is_part_of_the_cache_key(tmp_path):
    for labels, expected in (({"1": "yes", "0": "no"}, "b"), ({"0": "no", "1": "yes"}, "a")):
        split = load(tmp_path, [("a", "1"), ("b", "0")], labels=labels, candidate="{text}")["train"]
        assert targets(split) == [expected]


def test_the_store_returns_every_field_of_a_record(tmp_path):
    splits = load(tmp_path, [("a", "no"), ("b", "yes")], split_name="test", labels=["no", "yes"], candidate="{text}")
    text = Template("{text}").render({"text": "a"})
    location = f"{tmp_path}/rows.csv, line 2"
    assert splits["test"][0] == Record(text, "a", ["no"], [], None, {"text": "a", "kind": "no"}, location)
