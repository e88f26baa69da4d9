"""`predicts: tags`: one class for each word."""

from collections.abc import Sequence

from spanloom.errors import InputError
from spanloom.readers.rows import Row, word_spans
from spanloom.tasks.encodings import EncoderInputs, Encoding
from spanloom.tasks.label_spelling import without_tag_commas
from spanloom.tasks.labels import Labels
from spanloom.tasks.long_inputs import Limits
from spanloom.tasks.outputs.base import Decoding, Logits, OutputType, Prediction, render_all
from spanloom.tasks.template import Template, Text
from spanloom.tasks.word_inputs import spaced_word_inputs
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


class Tags(OutputType):
    raw_input = "{words}"
    long_input_methods = ("windows",)  # Every word needs a tag.
    default_long_input_method = None
    single_answer = False
    single_field = True
    per_word = True
    per_token = True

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

    def inputs(self, texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
        return spaced_word_inputs(texts, limits, tokenizer)

    def decode(self, logits: Logits, encoding: Encoding, decoding: Decoding) -> Prediction:
        return Prediction(" ".join(decoding.labels[index] for index in logits.argmax(1).tolist()))
