"""`predicts: tags`: one class for each word."""

from collections.abc import Sequence

from spanloom.errors import InputError
from spanloom.readers.rows import Row, word_spans
from spanloom.tasks.label_spelling import without_tag_commas
from spanloom.tasks.labels import Labels
from spanloom.tasks.outputs.base import Logits, OutputType, Prediction, render_all
from spanloom.tasks.template import Template


class Tags(OutputType):
    single_answer = False
    per_word = True

    def read_target(self, row: Row, input_: Template, target: Template, labels: Labels) -> str | None:
        text = without_tag_commas(next(render_all([target], row), ""))
        if not text:
            return labels.target(text, row)
        tags = [labels.target(text[start:end], row) for start, end in word_spans(text)]
        words = len(word_spans(row.fields[input_.fields[0]]))
        if len(tags) != words:
            raise InputError(f"{row.location}: there are {words} words and {len(tags)} tags, and each word needs one.")
        return " ".join("_".join(tag.split()) for tag in tags if tag) if all(tags) else None

    def labels_in(self, target: str) -> list[str]:
        return target.split()

    def decode(self, logits: Logits, labels: Sequence[str]) -> Prediction:
        return Prediction(" ".join(labels[index] for index in logits.argmax(1).tolist()))
