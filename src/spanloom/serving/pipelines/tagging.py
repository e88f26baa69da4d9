"""token-classification: entities, or a tag for each word."""

from typing import Any, Literal

from spanloom.inference.rows import Fields, RowRequest, RowResult
from spanloom.metrics.tagging import is_entity_tag
from spanloom.serving.model import ServedModel
from spanloom.serving.outputs import SpacedWordTags, WordTags
from spanloom.serving.pipelines.base import Overlap, Pipeline


class TokenClassification(Pipeline):
    # A head reads the first token of each word, so every strategy but "none" is "first".
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] | None = None
    ignore_labels: frozenset[str] = frozenset({"O"})
    stride: Overlap | None = None

    def request(self, model: ServedModel, rows: list[Fields]) -> RowRequest:
        if self._groups(model):
            return model.request(overlap=self.stride)
        is_trained_on_words = model.plain_request.prompt.output.per_word and model.predictor.source.provenance.tasks
        return model.request(overlap=self.stride, output=SpacedWordTags() if is_trained_on_words else WordTags())

    def reply(self, model: ServedModel, row: Fields, result: RowResult) -> Any:
        key = "entity_group" if self._groups(model) else "entity"
        return [
            {
                key: span["type"],
                "score": span["score"],
                "word": span["text"],
                "start": span["start"],
                "end": span["end"],
            }
            for span in result.output
            if span["type"] not in self.ignore_labels
        ]

    def _groups(self, model: ServedModel) -> bool:
        """By default words are joined into entities, unless the tags are of another kind, such as parts of speech."""
        if self.aggregation_strategy:
            return self.aggregation_strategy != "none"
        classifier = model.predictor.chooser.classifier
        assert classifier
        return any(tag == "O" or is_entity_tag(tag) for tag in classifier.labels)
