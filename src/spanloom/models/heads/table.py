"""The classifier head for each value of a task's `predicts`. Entities use that of tags."""

from spanloom.models.heads import label, labels, number, span, tags
from spanloom.models.heads.base import ClassifierHead

CLASSIFIER_HEADS: dict[str, type[ClassifierHead]] = {
    "label": label.LabelHead,
    "labels": labels.MultiLabelHead,
    "number": number.RegressionHead,
    "tags": tags.TagsHead,
    "span": span.SpanHead,
}
