"""The classifier head for each value of a task's `predicts`."""

from spanloom.models.heads import label, labels, number, tags
from spanloom.models.heads.base import ClassifierHead

CLASSIFIER_HEADS: dict[str, type[ClassifierHead]] = {
    "label": label.LabelHead,
    "labels": labels.MultiLabelHead,
    "number": number.RegressionHead,
    "tags": tags.TagsHead,
}
