"""`predicts: entities`: typed character spans of a text. They are learned as a B-, I- or O tag for each word."""

from collections.abc import Sequence

import numpy as np

from spanloom.metrics.entities import Entity, join_entities, split_entities
from spanloom.metrics.label_sets import NO_LABELS
from spanloom.metrics.tagging import find_entities, is_entity_tag
from spanloom.readers.annotations import locate_entities, parse_entities
from spanloom.readers.objects import MISSING, lookup, original_text
from spanloom.readers.offsets import CellOffsets
from spanloom.readers.rows import Row
from spanloom.tasks.answer import Answer
from spanloom.tasks.encodings import EncoderInputs, Encoding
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
from spanloom.tasks.template import Text
from spanloom.tasks.word_inputs import running_text_inputs
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


class Entities(SpanOutputType):
    default_metrics = ("entity_f1", "entity_precision", "entity_recall")
    raw_input = "{text}"
    head = "tags"
    single_field = True
    needs_encoder = True
    target_is_list = True
    empty_target = NO_LABELS
    span_noun = "entities"

    def read_answer(self, row: Row, columns: SpanColumns, labels: Labels) -> Answer:
        value = lookup(row.cells, columns.targets[0])  # Some tools leave the key out of a row that has no entities.
        cell = CellOffsets(original_text(row, columns.text))
        annotations, notes = locate_entities(
            parse_entities(None if value is MISSING else value), cell.original, columns.unit
        )
        typed = [(annotation, labels.target(annotation.type, row)) for annotation in annotations]
        entities = {Entity(*cell.to_cleaned(span.start, span.end), type_) for span, type_ in typed if type_}
        target = join_entities(entities, cell.cleaned)
        return Answer(target, (target,), notes=tuple(notes))

    def labels_in(self, target: str) -> list[str]:
        return [entity.type for entity in split_entities(target)]

    def mistaken_labels(self, target: str, prediction: str) -> list[tuple[str, str]]:
        """An entity with wrong offsets counts as one that is missed and one that is added."""
        true = {entity[:2]: entity.type for entity in split_entities(target)}
        predicted = {entity[:2]: entity.type for entity in split_entities(prediction)}
        pairs = [(true.get(span, NO_LABELS), predicted.get(span, NO_LABELS)) for span in sorted({*true, *predicted})]
        return [pair for pair in pairs if pair[0] != pair[1]]

    def classes(self, labels: Sequence[str]) -> list[str]:
        return ["O", *(f"{prefix}-{label}" for label in labels for prefix in "BI")] if labels else []

    def inputs(self, texts: Sequence[Text], limits: Limits, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
        return running_text_inputs(texts, limits, tokenizer)

    def targets(self, answer: Answer, encoding: Encoding, label_ids: dict[str, int]) -> Targets:
        starts, ends = encoding.offsets.T
        outside = label_ids.setdefault("O", len(label_ids))
        tags = np.full(len(starts), outside)
        notes = []
        for start, end, type_ in sorted(split_entities(answer.target), key=lambda entity: entity.start - entity.end):
            begin, inside = (label_ids.setdefault(f"{prefix}-{type_}", len(label_ids)) for prefix in "BI")
            first = int(np.searchsorted(ends, start, "right"))
            after = int(np.searchsorted(starts, end))
            if first >= after:
                notes.append("have no token, or lie past the cut, and can't be found")
            elif (tags[first:after] != outside).any():
                notes.append("overlap another that is at least as long, and are scored but not learned")
            else:
                tags[first:after] = inside
                tags[first] = begin
                if starts[first] < start or ends[after - 1] > end:
                    notes.append("split a token or a word. They are learned with all of it, and scored as they are")
        return Targets(tags.tolist(), notes)

    def decode(self, logits: Logits, encoding: Encoding, decoding: Decoding) -> Prediction:
        """Join the words' tags into entities. A tag without a prefix, such as PER, counts as I-PER."""
        names = [tag if tag == "O" or is_entity_tag(tag) else f"I-{tag}" for tag in decoding.labels]
        probabilities = softmax(logits).max(1)
        offsets = encoding.offsets.tolist()
        spans = sorted(
            ScoredSpan(offsets[first][0], offsets[after - 1][1], float(probabilities[first:after].mean()), type_)
            for type_, first, after in find_entities([names[index] for index in logits.argmax(1).tolist()])
            if offsets[after - 1][1]
        )
        entities = [Entity(span.start, span.end, span.type) for span in spans]
        return Prediction(join_entities(entities, encoding.text), spans=spans)

    def as_json(self, prediction: Prediction, cell: CellOffsets) -> object:
        entities = []
        for span in prediction.spans or ():
            start, end = cell.to_original(span.start, span.end)
            text = cell.original[start:end]
            entities.append(
                {"type": span.type, "text": text, "start": start, "end": end, "score": round(span.score, 6)}
            )
        return entities
