"""The head for `predicts: tags`."""

from spanloom.models.heads.base import ClassifierHead


class TagsHead(ClassifierHead):
    """Picks one class for the first token of each word."""

    pooled = False
    hf_class = "ForTokenClassification"
    pipeline = "token-classification"
    pipeline_arguments = ", ignore_labels=[]"
