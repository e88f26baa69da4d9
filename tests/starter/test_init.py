"""Tests of what `spanloom init` takes a table's columns for, and of the recipe that it writes."""

import json
import random
import re
import shlex

import openpyxl
import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.models import released
from tests import tables
from tests.tables import TOPICS, delimited, json_lines, texts, workbook

TEXTS = texts()
OTHER_TEXTS = texts(seed=1)


def table(count=60, /, **columns):
    """Return a CSV of `count` rows. A column's values repeat as often as needed."""
    return delimited(list(columns), [[values[n % len(values)] for values in columns.values()] for n in range(count)])


def squad(impossible=False):
    paragraphs = []
    for n, text in enumerate(TEXTS[:30]):
        answers = [{"text": f"n{n}", "answer_start": 0}, {"text": f"n{n} the", "answer_start": 0}]
        other = {"answers": [], "plausible_answers": answers[:1]} if impossible else {"answers": answers}
        questions = [{"id": f"{n}a", "question": "what is it?", "answers": answers}]
        questions.append({"id": f"{n}b", "question": "when was it?"} | other)
        paragraphs.append({"context": f"n{n} {text}", "qas": questions})
    return json.dumps({"data": [{"title": "Things", "paragraphs": paragraphs}]})


TASKS = {
    "label": table(ID=range(60), date=["2020-01-01"], kind=TOPICS, text=TEXTS, lang=["en"]),
    "labels": table(text=TEXTS, tags=["billing", "quality", "billing quality", "account", "account billing"]),
    "number": table(a=TEXTS, b=OTHER_TEXTS, score=[f"{n / 7:.2f}".replace(".", ",") for n in range(59)] + [""]),
    "tags": tables.TAG_FILES["python.csv"](tables.tagged_sentences(random.Random(0))),
    None: table(article=TEXTS, summary=[*OTHER_TEXTS[:59], ""]),
}


@pytest.mark.slow
@pytest.mark.parametrize("predicts", TASKS)
def test_the_recipe_runs_as_it_stands_with_any_model_that_can_do_the_task(
    init, predicts, tiny_model, tiny_bert, tmp_path
):
    starter = init("My rows.csv", TASKS[predicts])
    assert starter.task.predicts == predicts
    expected = {None: released.STARTER_MODEL, "tags": released.MULTILINGUAL_ENCODER}
    expected["label"] = released.ENGLISH_SENTENCE_ENCODER
    assert starter.recipe.model.source == expected.get(predicts, released.ENGLISH_ENCODER)
    models = [tiny_model] * (predicts != "tags") + [tiny_bert] * bool(predicts)
    for index, model in enumerate(models):
        overrides = {"model": model, "train.steps": 1, "folds": 2, "tasks.my_rows.allow_unknown": True}
        results = spanloom.run(starter.path, overrides, out=tmp_path / f"run{index}")
        assert {score["metric"] for score in results["scores"]} == set(starter.task.metrics)


def test_few_rows_with_two_texts_get_the_small_encoder_too(init):
    starter = init("rows.csv", table(subject=TEXTS, body=OTHER_TEXTS, queue=TOPICS))
    assert starter.recipe.model.source == released.ENGLISH_SENTENCE_ENCODER


def test_it_says_what_it_took_each_column_for_and_why(init):
    starter = init("rows.csv", TASKS["label"])
    found = {name: (column["role"], column["kind"]) for name, column in starter.columns.items()}
    assert found == {
        "ID": ("unused", "an identifier"),
        "date": ("unused", "an identifier"),
        "kind": ("target", "a class"),
        "text": ("input", "text"),
        "lang": ("unused", "a class"),
    }
    assert re.search(r"#   kind +target +a class: 4 different values in 60 rows", starter.text)


@pytest.mark.parametrize(
    ("columns", "outcomes"),
    [
        ({"sentiment": ["good", "bad"], "urgency": ["high", "low", "none"]}, ["{sentiment}", "{urgency}"]),
        ({"gold 1": ["a", "b"], "gold 2": ["a", "b", "c"]}, ["{gold 1}", "{gold 2}"]),
        ({"stars": "12345"}, ["number", "label"]),
        ({"codes": ["0", "1", "2", "0,1", "1,2", "0,2"]}, ["labels", "number"]),
        ({"genre": ["science", "fiction", "science fiction"]}, ["labels", "label"]),
        ({"price": [f"{n},{250 + n}" for n in range(1, 61)]}, ["1251", "1.251"]),
    ],
    ids=range(6),
)
def test_two_plausible_readings_are_both_named_with_a_flag_that_works(init, tmp_path, columns, outcomes):
    content = table(text=TEXTS, **columns)
    with pytest.raises(InputError) as error:
        init("rows.csv", content)
    assert not (tmp_path / "recipes/first.yaml").exists()
    flags = re.findall(r"\n  (--.*?)  #|\((--decimal \w+)\)", str(error.value))
    starters = [init("rows.csv", content, *shlex.split("".join(flag))) for flag in flags]
    for starter, outcome in zip(starters, outcomes, strict=True):
        assert outcome in (starter.task.target, starter.task.predicts, dict(starter.records)[TEXTS[0]])


def test_the_direction_between_two_texts_needs_a_name_a_flag_or_a_difference_in_length(init):
    content = table(en=TEXTS, de=OTHER_TEXTS)
    with pytest.raises(InputError, match=r"(?s)--target (en|de) .*--target (en|de) "):
        init("rows.csv", content)
    assert init("rows.csv", content, "--target", "EN").task.input == "{de}"
    assert init("rows.csv", content, "--input", "de").task.target == "{en}"
    assert init("rows.csv", table(target=TEXTS, source=OTHER_TEXTS)).task.target == "{target}"
    assert init("rows.csv", table(kurz=TEXTS, lang=[f"{text} " * 9 for text in TEXTS])).task.target == "{kurz}"
    with pytest.raises(InputError, match="Did you mean 'de'"):
        init("rows.csv", content, "--target", "dee")


@pytest.mark.parametrize(
    "labels",
    [
        ["very negative", "negative", "neutral", "positive", "very positive"],
        ["Yes", "No", "Yes, subject to some conditions", "In the middle, neither yes nor no"],
        [f"{thing} {state}" for thing in ("card", "loan", "fee") for state in ("lost", "late", "wrong")],
        ["Sci/Tech", "Sports", "World", "R&D"],
        ["0", "1", "2"],
        ["-1", "0", "1"],
        ["null", 'a: "b"\nmodel: x', "#1\x85\u2028z", "007", "No"],
    ],
    ids=range(7),
)
def test_classes_with_spaces_commas_or_yaml_syntax_stay_whole(init, labels):
    task = init("#a: [b].csv", table(**{"x\nseed: 5 #": TEXTS, "label: \\": labels})).task
    assert (task.predicts, sorted(task.labels), task.target) == ("label", sorted(labels), "{label: \\}")


def test_a_label_is_preferred_to_its_id_and_to_other_classes(init):
    assert init("a.csv", table(text=TEXTS, kind_id="0123", kind=TOPICS)).task.target == "{kind}"
    assert init("a.csv", table(text=TEXTS, topic=TOPICS, label="012", why=["a", "b"])).task.target == "{label}"
    assert init("a.csv", table(text=TEXTS, intent=TOPICS, split=["train", "test", "dev"])).task.target == "{intent}"
    task = init("a.csv", table(premise=TEXTS, hypothesis=OTHER_TEXTS, explanation=TEXTS[::-1], label="012")).task
    assert task.input == ["{premise}", "{hypothesis}"]


def test_thousands_of_classes_in_a_sorted_file_are_all_found(init, monkeypatch):
    monkeypatch.setattr("spanloom.starter.survey._MAX_SAMPLE_ROWS", 5000)
    rows = [(f"{TEXTS[n % 60]} {n}", f"item_{n // 5}") for n in range(7500)]
    starter = init("rows.csv", delimited(["text", "category"], [*rows, ("the last one", "")]))
    assert (starter.task.predicts, len(starter.task.labels)) == ("label", 1500)
    assert max(map(len, starter.text.splitlines()[1:])) < 160


def test_spellings_are_merged_and_likely_mistakes_are_named(init, log_text):
    labels = ["billing", "quality"] * 27 + ["Billing", "QUALITY", "billing.", "-1", "#N/A", "qualty"]
    task = init("rows.csv", table(text=TEXTS, label=labels)).task
    assert task.labels == ["#N/A", "billing", "billing.", "quality", "qualty"] and task.metrics[0] == "f1_macro"
    for part in ("several spellings", "error cells", "'billing.' (1) and 'billing' (28)", "'qualty' (1) and 'quality'"):
        assert part in log_text()


@pytest.mark.parametrize(
    ("words", "rows", "target", "model"),
    [
        ("ذهب الولد إلى المدرسة", 1400, "label", released.MULTILINGUAL_ENCODER),
        ("der Junge ist nicht zur Schule gegangen", 1400, "label", released.MULTILINGUAL_ENCODER),
        ("the boy went to the school", 1400, "label", released.ENGLISH_ENCODER),
        ("ذهب الولد إلى المدرسة", 60, "label", released.MULTILINGUAL_SENTENCE_ENCODER),
        ("ልጁ ወደ ትምህርት ቤት ሄደ", 60, "label", released.WIDEST_ENCODER),
        ("ذهب الولد إلى المدرسة", 60, "summary", released.MULTILINGUAL_MODEL),
    ],
    ids=range(6),
)
def test_the_model_suits_the_script_the_task_and_the_number_of_rows(init, words, rows, target, model):
    inputs = [f"{words} {n}" for n in range(rows)]
    starter = init(
        "rows.csv", table(rows, text=inputs, **{target: ["نعم", "لا"] if target == "label" else inputs[::-1]})
    )
    assert (starter.recipe.model.source, starter.task.input) == (model, "{text}")
    assert bool(starter.recipe.tokenizer.add) == (target == "summary")


@pytest.mark.parametrize("impossible", [False, True])
def test_questions_keep_every_answer_and_their_paragraph(init, impossible):
    starter = init("qa.json", squad(impossible), "--predicts", "text")
    assert starter.task.input == "question: {question} context: {context}"
    assert len(starter.records) == 60
    assert sum(target == "unanswerable" for _, target in starter.records) == 30 * impossible
    for fold in starter.folds:
        assert max(len(record.references) for record in fold.held_out) == 2
        train, test = ({record.cells["context"] for record in split} for split in (fold.train, fold.held_out))
        assert train.isdisjoint(test)


@pytest.mark.parametrize(("rows", "folds"), [(4, 4), (999, 5), (1000, None)])
def test_a_small_file_gets_folds_in_place_of_held_out_shares(init, rows, folds):
    labelled = [(f"this is the text of row {row}", "ab"[row % 2]) for row in range(rows)]
    starter = init("rows.csv", "text,label\n" + "".join(f"{text},{label}\n" for text, label in labelled))
    assert (starter.recipe.folds and starter.recipe.folds.k) == folds
    sizes = {name: len(split) for name, split in starter.splits.items()}
    assert sizes == ({"train": rows} if folds else {"train": 800, "validation": 100, "test": 100})


def test_answers_that_pandas_wrote_into_a_cell(init):
    cell = "{{'text': array(['n{0}', 'n{0} the'], dtype=object), 'answer_start': array([0, 0], dtype=int32)}}"
    contexts = [f"n{n} {text}" for n, text in enumerate(TEXTS)]
    starter = init(
        "qa.csv",
        table(context=contexts, question=["what is it?"] * 59 + ["who?"], answers=[*map(cell.format, range(60))]),
    )
    assert {len(record.references) for record in starter.splits["train"]} == {2}


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.xlsx"])
def test_a_table_without_a_header_keeps_its_first_row(init, name):
    rows = [(TOPICS[n % 4], f"{text}, or so, {n}") for n, text in enumerate(TEXTS)]
    content = {"a.csv": delimited(None, rows), "a.txt": delimited(None, rows, delimiter="\t"), "a.xlsx": workbook(rows)}
    assert init(name, content[name]).records == sorted((text, label) for label, text in rows)
    assert len(init(name, content[name], "--header").records) == 59


def test_a_header_of_two_rows_gives_the_recipe_of_a_clean_file(init):
    rows = [(n, text, n % 7, TOPICS[n % 4]) for n, text in enumerate(TEXTS)]
    clean = init("a.csv", delimited(["id", "text", "score", "label"], rows))
    upper, lower = ["id", "text", "Values", ""], ["", "", "score", "label"]
    for name, content in {
        "a.csv": delimited(upper, [lower, *rows]),
        "b.csv": delimited(["Details", "Details", "Values", "Values"], [["id", "text", "score", "label"], *rows]),
        "a.xlsx": workbook([upper, lower, *rows], ["A1:A2", "B1:B2", "C1:D1"]),
    }.items():
        starter = init(name, content)
        assert (starter.columns, starter.records) == (clean.columns, clean.records), name


@pytest.mark.parametrize("sheet", ["", "#Rows"])
def test_a_workbook_with_a_cover_note(init, tmp_path, sheet):
    book = openpyxl.Workbook()
    book.active.append(["Exported on Monday"])
    rows = book.create_sheet("Rows")
    for row in [
        ("text", "kind"),
        *((text, f"an{'  ' if n % 7 == 0 else ' '}{'ab'[n % 2]}") for n, text in enumerate(TEXTS)),
    ]:
        rows.append(row)
    book.save(tmp_path / "made.xlsx")
    assert init(f"book.xlsx{sheet}", (tmp_path / "made.xlsx").read_bytes()).task.labels == ["an a", "an b"]


def test_thousands_of_columns_are_not_all_listed(init):
    starter = init(
        "rows.csv", table(text=TEXTS, label=TOPICS, **{f"f{n}": ["0.5", "0.25", "2.5"] for n in range(1000)})
    )
    assert len(starter.text) < 4000 and "and 978 more" in starter.text


SENTIMENT = ["good", "bad", "fair"]
FLAGS = {"a": "0110", "b": "01001", "c": "100"}


@pytest.mark.parametrize(
    "others",
    [
        {"sentiment_gold": ["good", "bad"] + [""] * 28},
        {"label_confidence": ["0.5", "0.75", "0.9", "1"], "label_source": ["crowd", "model"]},
        {"predicted_label": SENTIMENT[:2], "retweet_count": [str(n * n) for n in range(60)]},
        {"Zeitstempel": [f"{n % 28 + 1:02}.03.2021 10:{n:02}:00" for n in range(60)]},
        {"posted": [f"Mon Apr 06 22:19:{n:02} PDT 2009" for n in range(60)], "day": ["16-03-2020", "17-03-2020"]},
        {"text_parse": [f"( {text} )" for text in TEXTS]},
    ],
    ids=range(6),
)
def test_columns_about_the_data_are_neither_the_target_nor_an_input(init, others):
    task = init("a.csv", table(text=TEXTS, **others, sentiment=SENTIMENT)).task
    assert (task.input, task.target) == ("{text}", "{sentiment}")


@pytest.mark.parametrize(
    ("columns", "option"),
    [
        ({"sentiment": SENTIMENT, **FLAGS}, "--target sentiment "),
        ({"has_logo": "0110", "remote": "01001", "fraud": "100"}, "--target fraud "),
        ({"Город": ["Омск", "Тула"], "Оценка": [str(n / 8) for n in range(60)]}, "--target 'Оценка' "),
    ],
    ids=range(3),
)
def test_flags_and_unnamed_classes_do_not_rule_out_other_targets(init, columns, option):
    with pytest.raises(InputError, match=f"\n  {option}"):
        init("a.csv", table(text=TEXTS, **columns))


def test_a_few_words_among_numbers_are_named(init):
    prices = [f"{n * 37} EUR" for n in range(58)]
    assert dict(init("a.csv", table(text=TEXTS, price=[*prices, "(5)", "n/a"])).records)[TEXTS[58]] == "-5"
    with pytest.raises(InputError, match="no number in 2 rows, such as 'on request'"):
        init("a.csv", table(text=TEXTS, price=[*prices, "on request", "on request"]))


def test_other_references_and_texts_that_hold_the_target_are_no_inputs(init):
    rows = [(text, [other, f"{other} too"], f"{text} {other}") for text, other in zip(TEXTS, OTHER_TEXTS, strict=True)]
    content = json_lines(["sentence", "corrections"], [row[:2] for row in rows])
    task = init("a.jsonl", content, "--target", "corrections").task
    assert (task.input, task.references) == ("{sentence}", "{corrections}")
    content = json_lines(["instruction", "output", "text"], [(text, others[0], both) for text, others, both in rows])
    assert init("a.jsonl", content).task.input == "{instruction}"


@pytest.mark.parametrize("flags", [["--predicts", "text"], ["--input", "tokens", "--input", "id"]])
def test_options_that_do_not_fit_a_list_of_tags_are_refused(init, flags):
    with pytest.raises(InputError, match=r"labels or tags|one --input"):
        init("a.jsonl", tables.TAG_FILES["lists.jsonl"](tables.tagged_sentences(random.Random(0))), *flags)


def test_a_sorted_list_of_words_is_no_text_to_tag(init):
    rows = [(1990 + n // 20, "".join("abcdefghij"[int(d)] for d in str(n)), "FM"[n % 2]) for n in range(200)]
    assert init("a.csv", delimited(["year", "word", "label"], rows)).task.predicts == "label"
