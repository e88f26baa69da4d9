"""`load`: open a model for prediction."""

from spanloom.api.notebook import choose_progress
from spanloom.inference.predictor import Predictor
from spanloom.progress import SILENT, Progress
from spanloom.sources.lookup import ModelName
from spanloom.sources.model_source import find_model


def load(
    model: ModelName,
    *,
    checkpoint: str | int | None = None,
    task: str | None = None,
    long_inputs: str | None = None,
    precision: str | None = None,
    progress: Progress = SILENT,
) -> Predictor:
    """Open a model, and return an object with the methods `predict`, `probabilities` and `predict_file`.

    Args:
        model: The folder of a run, a checkpoint, a model or a LoRA adapter; or a name on the Hugging Face hub.
        checkpoint: Which of a run's checkpoints to take: "best" (the default), "last" or a step.
        task: The task whose input template and labels to use, for a model that was trained on several.
        long_inputs: How an encoder reads long texts: "cut", "windows" or "head_and_tail". By default, as trained.
        precision: The arithmetic: "fp32", "bf16" or "int8". By default fp32, or bf16 on an accelerator that has it.
        progress: Draws progress bars. By default there are none, except in a notebook.
    """
    return Predictor(find_model(model, checkpoint), task, choose_progress(progress), long_inputs, precision)
