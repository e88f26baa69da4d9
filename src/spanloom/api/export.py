"""`export`: save a model in a format that other tools load."""

import os
from pathlib import Path

from spanloom.errors import InputError
from spanloom.exporters.formats import Export, check_format
from spanloom.models.tensor_files import SHARD_BYTES
from spanloom.recipe.document import read_document
from spanloom.runs.corrections import corrected_results
from spanloom.runs.folder import require_unused
from spanloom.runs.temperature import with_run_temperature
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.lookup import ModelName
from spanloom.sources.model_source import check_vocabulary, find_model
from spanloom.storage.copies import output_folder
from spanloom.storage.files import fill_folder
from spanloom.storage.stores import is_url


def export(
    model: ModelName,
    *,
    out: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    shard_gb: float = SHARD_BYTES / 1e9,
    format: str = "hf",
) -> Path | str:
    """Save a model to a new folder, and return that folder's path or URL.

    Args:
        model: The folder of a run, a checkpoint or a model; or a name on the Hugging Face hub.
        out: Where to write. A folder must not exist yet, or be empty.
        checkpoint: Which of a run's checkpoints to take: "best" (the default), "last" or a step.
        shard_gb: The largest size of one weight file, in gigabytes.
        format: "hf" writes a plain Hugging Face folder, with any adapters merged. "adapter" writes only those of a
            LoRA run, with its head, for the peft library.
    """
    check_format(format)
    if not 0 < shard_gb <= 1e6:
        raise InputError("--shard-gb must be above 0, and at most 1,000,000.")
    source = find_model(model, checkpoint)
    check_vocabulary(source.config, source.tokenizer, str(source.folder))
    results = source.run and source.run.read_results()
    if source.run and results:
        results = corrected_results(source.run, results)
    scores = [score for score in results["scores"] if score["step"] == source.provenance.step] if results else []
    recipe = read_document(source.run.recipe).values if source.run and source.run.recipe.is_file() else {}
    weights = InitialModel(source, source.config, source.tokenizer)
    with output_folder(out) as path:
        require_unused(path)
        with fill_folder(path) as folder:
            Export(
                weights, with_run_temperature(source.provenance, source.run), scores, recipe, int(shard_gb * 1e9)
            ).write(folder, format)
    return str(out) if is_url(out) else path
