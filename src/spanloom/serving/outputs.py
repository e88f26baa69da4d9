"""Readings of a head's logits that clients can ask for and `predict` has no use for: scored tags, and more answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spanloom.readers.offsets import CellOffsets, whole_characters
from spanloom.tasks.encodings import EncoderInputs, Encoding
from spanloom.tasks.long_inputs import Limits
from spanloom.tasks.outputs.base import Decoding, Logits, OutputType, Prediction, ScoredSpan, softmax
from spanloom.tasks.outputs.entities import Entities
from spanloom.tasks.outputs.span import AnswerSpan
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.template import Text
from spanloom.tasks.word_inputs import spaced_word_inputs
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


class _PromptWithOutput(Prompt):
    _output: OutputType

    @property
    def output(self) -> OutputType:
        return self._output


def with_output(prompt: Prompt, output: OutputType) -> Prompt:
    """Return the prompt with an output type that no recipe can name."""
    changed = _PromptWithOutput.model_construct(**dict(prompt))
    changed._output = output
    return changed


@dataclass(frozen=True)
class WordTags(Entities):
    """Each word of running text as a span of its own, whose type is its tag."""

    def decode(self, logits: Logits, encoding: Encoding, decoding: Decoding) -> Prediction:
        words = zip(encoding.offsets.tolist(), softmax(logits).max(1).tolist(), logits.argmax(1).tolist(), strict=True)
        spans = [ScoredSpan(start, end, score, decoding.labels[tag]) for (start, end), score, tag in words if end]
        return Prediction("", spans=spans)


@dataclass(frozen=True)
class SpacedWordTags(WordTags):
    """The same for words that stand between spaces, read as `predicts: tags` reads them."""

    default_long_input_method = None  # type: ignore[assignment]

    def inputs(self, texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
        return spaced_word_inputs(texts, limits, tokenizer)


@dataclass(frozen=True)
class RankedAnswers(AnswerSpan):
    """The best `count` answers of at most `max_tokens`, ranked and scored as `AnswerSpan` does for the best one."""

    count: int
    max_tokens: int

    def decode(self, logits: Logits, encoding: Encoding, decoding: Decoding) -> Prediction:
        candidates = [found for window in encoding.windows() for found in self._candidates(logits, encoding, window)]
        if not candidates:
            return Prediction("", spans=[])
        candidates.sort(key=lambda candidate: -candidate[0])
        spans: dict[tuple[int, int], ScoredSpan] = {}  # Windows overlap, so one answer can be found twice.
        for _, span in candidates:
            start, end = whole_characters(encoding.text, span.start, span.end)
            spans.setdefault((start, end), span._replace(start=start, end=end))
            if len(spans) == self.count:
                break
        null_score = min(logits[window.start].sum() for window in encoding.windows())
        start, end = next(iter(spans))
        return Prediction(encoding.text[start:end], None, list(spans.values()), float(null_score - candidates[0][0]))

    def _candidates(self, logits: Logits, encoding: Encoding, window: slice) -> list[tuple[float, ScoredSpan]]:
        """Return a window's best spans, each after the sum of its start and end logits."""
        offsets = encoding.offsets[window]
        masked = np.where(offsets[:, 1:] > offsets[:, :1], logits[window], -np.inf)
        end_logits = np.pad(masked[:, 1], (0, self.max_tokens - 1), constant_values=-np.inf)
        sums = masked[:, :1] + sliding_window_view(end_logits, self.max_tokens)  # by start and length
        best = np.argsort(-sums, axis=None, kind="stable")[: min(self.count, np.isfinite(sums).sum())]
        masked[0] = logits[window.start]
        starts, ends = softmax(masked.T)
        candidates = []
        for first, extra in (divmod(index, self.max_tokens) for index in best.tolist()):
            last = first + extra
            span = ScoredSpan(int(offsets[first, 0]), int(offsets[last, 1]), float(starts[first] * ends[last]))
            candidates.append((float(sums[first, extra]), span))
        return candidates

    def as_json(self, prediction: Prediction, cell: CellOffsets) -> object:
        alone = [prediction._replace(spans=[span]) for span in prediction.spans or ()] or [prediction]
        return [AnswerSpan.as_json(self, answer, cell) for answer in alone]
