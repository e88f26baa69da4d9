"""The head for `predicts: label`."""

from spanloom.models.heads.base import ClassifierHead


class LabelHead(ClassifierHead):
    """Picks one class for a whole text."""

    problem_type = "single_label_classification"
