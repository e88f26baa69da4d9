"""`export`: save a model in a format that other tools load, and upload it to the hub."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from spanloom.api.export_check import check_export
from spanloom.errors import InputError, SpanloomError
from spanloom.exporters.check_results import DEFAULT_CHECK_ROWS, ExportCheck
from spanloom.exporters.formats import RUNTIMES, Export, check_format
from spanloom.models.tensor_files import SHARD_BYTES
from spanloom.progress import SILENT, Progress
from spanloom.recipe.document import read_document
from spanloom.runs.corrections import corrected_results
from spanloom.runs.folder import require_unused
from spanloom.runs.temperature import with_run_temperature
from spanloom.settings import MAX_COUNT
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.lookup import ModelName
from spanloom.sources.model_source import ModelSource, check_vocabulary, find_model
from spanloom.storage.copies import output_folder
from spanloom.storage.files import fill_folder
from spanloom.storage.hub_upload import check_destination, upload_model
from spanloom.storage.outages import OutageError
from spanloom.storage.stores import is_url


class Exported(NamedTuple):
    folder: Path | str  # its path or URL, or its address on the hub if there is no other
    check: ExportCheck | None  # for a format that has a runtime of its own
    hub_url: str | None


def export(
    model: ModelName,
    *,
    out: str | os.PathLike[str] | None = None,
    checkpoint: str | int | None = None,
    shard_gb: float = SHARD_BYTES / 1e9,
    format: str = "hf",
    precision: str = "fp32",
    check_rows: int = DEFAULT_CHECK_ROWS,
    to: str | None = None,
    public: bool = False,
    progress: Progress = SILENT,
) -> Path | str:
    """Save a model to a new folder, and return that folder's path or URL. Without `out`, return its hf:// address.

    An export for ONNX or CTranslate2 is first run there, and compared with the model. The folder's check.json has the
    agreement and the change in score. If they disagree in fp32, SpanloomError is raised and nothing is written.

    Args:
        model: The folder of a run, a checkpoint or a model; or a name on the Hugging Face hub.
        out: Where to write. A folder must not exist yet, or be empty. It may be left out if there is a `to`.
        checkpoint: Which of a run's checkpoints to take: "best" (the default), "last" or a step.
        shard_gb: The largest size of one safetensors file, in gigabytes.
        format: "hf" writes a plain Hugging Face folder, with any adapters merged. "adapter" writes only those of a
            LoRA run, with its head, for the peft library. "onnx" and "ctranslate2" write the model for those runtimes.
        precision: "fp32", or for ONNX and CTranslate2 "int8".
        check_rows: On how many validation rows of each task an export for ONNX or CTranslate2 is checked.
        to: A repository on the Hugging Face hub to upload to, as "hf://OWNER/NAME".
        public: Let everyone see that repository. By default it is private.
        progress: Draws progress bars. By default there are none.
    """
    return run_export(model, out, checkpoint, shard_gb, format, precision, check_rows, to, public, progress).folder


def run_export(
    model: ModelName,
    out: str | os.PathLike[str] | None,
    checkpoint: str | int | None,
    shard_gb: float,
    format: str,
    precision: str,
    check_rows: int,
    to: str | None,
    public: bool,
    progress: Progress,
) -> Exported:
    """Do what `export` does with these arguments, and return all that the command prints."""
    check_format(format, precision)
    if not 0 < shard_gb <= 1e6:
        raise InputError("--shard-gb must be above 0, and at most 1,000,000.")
    if not 1 <= check_rows <= MAX_COUNT:
        raise InputError(f"--check-rows must be 1 or more, and at most {MAX_COUNT:,}.")
    if to is not None:
        check_destination(to)
    elif out is None:
        raise InputError("Say where the model goes: --out DIR, --to hf://OWNER/NAME, or both.")
    elif public:
        raise InputError("--public is for an upload. Add --to hf://OWNER/NAME.")
    source = find_model(model, checkpoint)
    contents = _describe(source, int(shard_gb * 1e9), precision)

    check = None
    with ExitStack() as resources:
        destination = resources.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        path = resources.enter_context(output_folder(destination))
        require_unused(path)
        with fill_folder(path) as folder:
            contents.write(folder, format)
            if format in RUNTIMES:
                check = check_export(folder, format, contents, source, check_rows, progress)
        try:
            uploaded = None if to is None else upload_model(path, to, public)
        except SpanloomError as error:
            if out is None:
                raise
            resources.close()  # This completes an --out that is a URL.
            problem = error.problem + "." if isinstance(error, OutageError) else str(error)
            error_type = InputError if isinstance(error, InputError) else SpanloomError
            raise error_type(f"{problem} The export is complete in {out}, and `hf upload` can send it.") from None
    if uploaded and out is None:
        return Exported(uploaded.address, check, uploaded.url)
    return Exported(str(out) if is_url(out) else path, check, uploaded.url if uploaded else None)


def _describe(source: ModelSource, shard_bytes: int, precision: str) -> Export:
    """Collect the model, and the scores and the recipe of its run."""
    check_vocabulary(source.config, source.tokenizer, str(source.folder))
    results = source.run and source.run.read_results()
    if source.run and results:
        results = corrected_results(source.run, results)
    scores = [score for score in results["scores"] if score["step"] == source.provenance.step] if results else []
    recipe = read_document(source.run.recipe).values if source.run and source.run.recipe.is_file() else {}
    weights = InitialModel(source, source.config, source.tokenizer)
    provenance = with_run_temperature(source.provenance, source.run)
    return Export(weights, provenance, scores, recipe, shard_bytes, precision=precision)
