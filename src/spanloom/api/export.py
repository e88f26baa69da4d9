"""`export`: a plain Hugging Face folder that needs nothing of Spanloom."""

import os
from pathlib import Path

from spanloom.exporters.huggingface import write_export
from spanloom.models.tensor_files import SHARD_BYTES
from spanloom.recipe.document import read_document
from spanloom.runs.folder import require_unused
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.lookup import ModelName
from spanloom.sources.model_source import check_vocabulary, find_model
from spanloom.storage.copies import written_to
from spanloom.storage.files import filled_folder
from spanloom.storage.stores import is_url


def export(
    model: ModelName,
    *,
    out: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    shard_gb: float = SHARD_BYTES / 1e9,
) -> Path | str:
    """Write a run's selected checkpoint, or the one named `last` or by its step, to the new folder `out`."""
    source = find_model(model, checkpoint)
    scores = results["scores"] if (results := source.run and source.run.read_results()) else []
    scores = [score for score in scores if score["step"] == source.provenance.step]
    check_vocabulary(source.config, source.tokenizer, str(source.folder))
    recipe = read_document(source.run.recipe).values if source.run and source.run.recipe.is_file() else {}
    with written_to(out) as path:
        require_unused(path)
        with filled_folder(path) as folder:
            start = InitialModel(source, source.config, source.tokenizer)
            write_export(folder, start, source.provenance, scores, recipe, int(shard_gb * 1e9))
    return str(out) if is_url(out) else path
