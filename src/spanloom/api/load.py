"""`load`: open a model for prediction."""

from spanloom.inference.predictor import Predictor
from spanloom.progress import SILENT, Progress
from spanloom.sources.lookup import ModelName
from spanloom.sources.model_source import find_model


def load(
    model: ModelName, *, checkpoint: str | int | None = None, task: str | None = None, progress: Progress = SILENT
) -> Predictor:
    """Open a hub model, a Hugging Face folder, a run (its selected checkpoint) or a checkpoint, to `predict` with."""
    return Predictor(find_model(model, checkpoint), task, progress)
