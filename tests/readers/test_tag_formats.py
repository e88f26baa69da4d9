"""Tests of the file formats that can hold tagged words."""

import json

import pytest

from tests.helpers import write_files
from tests.sample_runs import ROWS, conll_text, tags_of, train_task, write_tasks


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
