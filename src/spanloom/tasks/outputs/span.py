"""`predicts: span`: a stretch of the input's last cell that answers a question, or nothing."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from spanloom.metrics.answers import NO_ANSWER, best_f1, multilingual_tokenize
from spanloom.readers.annotations import MOVED, Annotation, nearest_occurrence, parse_answers
from spanloom.readers.objects import MISSING, lookup, original_text
from spanloom.readers.offsets import CellOffsets, whole_characters
from spanloom.readers.rows import Row, clean_cell
from spanloom.tasks.answer import Answer
from spanloom.tasks.encodings import EncoderInputs, Encoding
from spanloom.tasks.examples import HeadTargets, Ids
from spanloom.tasks.labels import Labels
from spanloom.tasks.long_inputs import Limits
from spanloom.tasks.outputs.base import (
    Decoding,
    Logits,
    Prediction,
    ScoredSpan,
    SpanColumns,
    SpanOutputType,
    Targets,
    softmax,
)
from spanloom.tasks.pair_inputs import every_token_inputs
from spanloom.tasks.template import Text
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache

MAX_ANSWER_TOKENS = 30
# The bits of a token's label.
BEGINS_WINDOW = 1
STARTS_ANSWER = 2
ENDS_ANSWER = 4


class AnswerSpan(SpanOutputType):
    default_metrics = ("squad_f1", "squad_em")
    raw_input = ("{question}", "{context}")
    fixed_outputs = ("start", "end")
    empty_target = NO_ANSWER
    per_token = True
    may_abstain = True
    span_noun = "answers"

    def read_answer(self, row: Row, columns: SpanColumns, labels: Labels) -> Answer:
        values = [lookup(row.cells, name) for name in columns.targets]
        if values[0] is MISSING:
            return Answer("", ())
        start = lookup(row.cells, "answer_start")
        answers = parse_answers(values[0], None if start is MISSING else start)
        answers += [answer for value in values[1:] if value is not MISSING for answer in parse_answers(value)]
        references = tuple(dict.fromkeys(clean_cell(answer.text or "") for answer in answers))
        if not references:
            return Answer(NO_ANSWER, (NO_ANSWER,))
        cell = CellOffsets(original_text(row, columns.text))
        start, is_moved = _locate(answers[0], cell)
        is_trained = start >= 0 or references[0] == NO_ANSWER
        return Answer(references[0], references, is_trained=is_trained, start=start, notes=(MOVED,) * is_moved)

    def labels_in(self, target: str) -> list[str]:
        return []

    def inputs(self, texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
        return every_token_inputs(texts, limits, tokenizer)

    def targets(self, answer: Answer, encoding: Encoding, label_ids: dict[str, int]) -> Targets:
        """A window that lacks any of the answer has both of its ends at the first token."""
        starts, ends = encoding.offsets.T
        end = answer.start + len(answer.target)
        is_inside = (ends > answer.start) & (starts < end) & (ends > starts) & (answer.start >= 0)
        covered = (starts[is_inside].min(), ends[is_inside].max()) if is_inside.any() else None
        is_cut_off = end > ends.max() + 1 and any(map(str.isalnum, encoding.text[ends.max() : end]))
        labels = np.zeros(len(starts), np.int64)
        is_found = False
        for window in encoding.windows():
            tokens = window.start + np.flatnonzero(is_inside[window])
            has_answer = len(tokens) > 0 and (starts[tokens[0]], ends[tokens[-1]]) == covered and not is_cut_off
            labels[window.start] = BEGINS_WINDOW
            labels[tokens[0] if has_answer else window.start] |= STARTS_ANSWER
            labels[tokens[-1] if has_answer else window.start] |= ENDS_ANSWER
            is_found |= has_answer
        if answer.start < 0:
            return Targets(labels.tolist(), ["are not in their text, and can't be found"] * (not answer.is_trained))
        notes = [] if is_found else ["are whole in no window. See `input_length` and `long_inputs`"]
        if covered and (covered[0] < answer.start or covered[1] > end):
            notes.append("begin or end inside a token, and are learned with all of it")
        if is_found and len(np.unique(starts[is_inside])) > MAX_ANSWER_TOKENS:
            notes.append(f"have over {MAX_ANSWER_TOKENS} tokens, which no prediction has")
        return Targets(labels.tolist(), notes)

    def head_targets(self, positions: Ids, cached: Ids, classes: Ids, label_mask: NDArray[np.float32]) -> HeadTargets:
        return HeadTargets(positions, cached, predictions=1)

    def decode(self, logits: Logits, encoding: Encoding, decoding: Decoding) -> Prediction:
        """Return the span of any window whose start and end logits have the largest sum."""
        is_in_text = encoding.offsets[:, 1] > encoding.offsets[:, 0]
        null_score = min(logits[window.start].sum() for window in encoding.windows())
        best_score = -np.inf
        prediction = Prediction("", spans=[])
        for window in encoding.windows():
            masked = np.where(is_in_text[window, None], logits[window], -np.inf)
            end_logits = np.pad(masked[:, 1], (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
            scores = masked[:, :1] + sliding_window_view(end_logits, MAX_ANSWER_TOKENS)  # by start and length
            if scores.max() > best_score:
                best_score = scores.max()
                first, extra = divmod(int(scores.argmax()), MAX_ANSWER_TOKENS)
                masked[0] = logits[window.start]
                probability = float(softmax(masked[:, 0])[first] * softmax(masked[:, 1])[first + extra])
                offsets = encoding.offsets[window].tolist()
                start, end = whole_characters(encoding.text, offsets[first][0], offsets[first + extra][1])
                spans = [ScoredSpan(start, end, probability)]
                prediction = Prediction(encoding.text[start:end], None, spans, float(null_score - best_score))
        return prediction

    def as_json(self, prediction: Prediction, cell: CellOffsets) -> object:
        (span,) = prediction.spans or [ScoredSpan(0, 0, 0.0)]
        start, end = cell.to_original(span.start, span.end) if prediction.output else (0, 0)
        return {"answer": cell.original[start:end], "start": start, "end": end, "score": round(span.score, 6)}

    def error(self, references: Sequence[str], prediction: str) -> float:
        return best_f1(multilingual_tokenize, references, prediction) < 1


def _locate(answer: Annotation, cell: CellOffsets) -> tuple[int, bool]:
    """Return where the answer begins in the cleaned cell, or -1, and whether the file names another place."""
    text = clean_cell(answer.text or "")
    if answer.start < 0:  # Prefer "12" to the same digits in "2012".
        whole_words = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", cell.cleaned)
        return whole_words.start() if whole_words else cell.cleaned.find(text), False
    given, _ = cell.to_cleaned(answer.start, answer.end)
    start = nearest_occurrence(text, cell.cleaned, given)
    return start, start not in (given, -1)
