"""Tests of the file formats that can hold tagged words."""

import json

import pytest

from spanloom.readers.files import TextFile
from spanloom.readers.rows import ColumnSpec, TableFormat
from spanloom.readers.tables import append_columns, read_table
from tests.helpers import write_csv, write_files
from tests.sample_runs import ROWS, conll_text, tags_of, train_task, write_tasks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "-DOCSTART- -X- O\n\n" + conll_text(ROWS[:30])),
        ("a.txt", "\ufeff" + conll_text(ROWS[:30], "{word} {tag} ").replace("\n", "\r\n").rstrip()),
        ("a.txt", conll_text(ROWS[:30], "{word}\t{tag}").replace("\n\n", "\n\t\n\n")),
        (
            "a.conllu",
            "# a\n"
            + conll_text(ROWS[:30], "{number}\t{word}\t_\t{tag}" + "\t_" * 6).replace(
                "\n\n", "\n\n# text = x\n1-2\tx" + "\t_" * 8 + "\n", 9
            ),
        ),
        ("a.jsonl", [{"words": text.split(), "tags": tags_of(text)} for text, _ in ROWS[:30]]),
        ("a.csv", "words,tags\n" + "".join(f"{text},{' '.join(tags_of(text))}\n" for text, _ in ROWS[:30])),
    ],
    ids=range(6),
)
def test_tags_in_any_format_give_the_same_examples(name, content, tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    write_files(tmp_path, {name: content, "clean.conll": conll_text(ROWS[:30])})
    for file in (name, "clean.conll"):
        train_task(
            tiny_bert, tasks["tags"] | {"train": str(tmp_path / file)}, tmp_path / f"{file}-run", train={"steps": 1}
        )
    first, second = (
        json.loads((tmp_path / f"{file}-run/run.json").read_text())["fingerprints"] for file in (name, "clean.conll")
    )
    assert first["tasks.task.train"] == second["tasks.task.train"]


@pytest.mark.parametrize("count", [1, 3])
def test_a_table_with_a_word_in_each_row_comes_back_with_a_tag_in_each(tmp_path, count):
    path = write_csv(tmp_path / "a.csv", ["sentence_id", "word"], [(n, word) for n in range(count) for word in "abc"])
    table = read_table(TextFile(path), ColumnSpec(["word"], words=["word"]), TableFormat())
    rows = list(table.rows)
    assert [row.fields["word"] for row in rows] == ["a b c"] * count
    lines = list(append_columns(table, rows, ["prediction"], [["X Y Z"]] * count))
    assert lines[:4] == ["sentence_id,word,prediction", "0,a,X", "0,b,Y", "0,c,Z"] and len(lines) == 1 + 3 * count


def test_a_blank_word_is_a_word_and_words_without_sentences_are_reported(tmp_path, log_text):
    write_files(tmp_path, {"a.conll": "a\tO\n\xa0\tO\nb\tO\n", "a.csv": "words,tags\n" + "a,O\n" * 9})
    wanted = ColumnSpec(["words", "tags"], words=["words", "tags"])
    (row,) = read_table(TextFile(tmp_path / "a.conll"), wanted, TableFormat()).rows
    assert row.fields == {"words": "a \ufffd b", "tags": "O O O"}
    assert len(list(read_table(TextFile(tmp_path / "a.csv"), wanted, TableFormat()).rows)) == 9
    assert "each is taken for a sentence" in log_text()
