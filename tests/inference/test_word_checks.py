"""A tagger warns of text that has not been split into words, in any script."""

import pytest

import spanloom
from spanloom.inference.word_checks import warn_of_unsplit_words
from spanloom.readers.files import TextFile
from tests.sample_runs import train_task, write_tasks


@pytest.mark.parametrize(
    "word",
    ["دبي،", "القاهرة.", "لماذا؟", "نعم،لا", "كتابٌ؛", "है।", "「東京", "北京，上海", "¿Qué", "(Paris", "Paris,", "„Ja"],
)
def test_attached_punctuation_is_named(word, log_text):
    warn_of_unsplit_words(["a b", f"in {word} b"])
    assert "separate the punctuation" in log_text() and word in log_text()


def test_a_sentence_without_spaces_is_named(log_text):
    warn_of_unsplit_words(["我们明天早上去北京大学"])
    assert "put spaces between the words" in log_text()


def test_split_text_passes(log_text):
    warn_of_unsplit_words(
        ["في دبي ، ثم القاهرة .", "a well-known don't 3.5 1,000 example.org ... ( x )", "北京 ， 上海"]
    )
    assert not log_text()


def test_a_tagger_checks_the_users_words_but_not_its_template_or_a_conll_file(tiny_bert, tmp_path, log_text):
    task = write_tasks(tmp_path)["tags"] | {"input": "tag: {words}"}
    train_task(tiny_bert, task, tmp_path / "run", train={"steps": 1})
    model = spanloom.load(tmp_path / "run")
    (tmp_path / "new.conll").write_text("Mr. O\nfox O\n\nold O\n")
    model.predict_file(TextFile(tmp_path / "new.conll"))
    assert len(model.predict("دبي ، القاهرة .").split()) == 4 and "punctuation" not in log_text()
    assert len(model.predict("دبي، القاهرة.").split()) == 2 and "separate the punctuation" in log_text()
