"""`predicts: label`: one class for each text."""

from spanloom.tasks.outputs.base import OutputType


class Label(OutputType):
    has_probabilities = True
