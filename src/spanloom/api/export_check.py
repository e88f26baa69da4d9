"""Checks an export in its runtime against the model that it was made from, before the folder is committed."""

import logging
import math
import pkgutil
import tempfile
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path

from spanloom.api.evaluate import load_tasks
from spanloom.api.scorer import Request
from spanloom.errors import InputError, SpanloomError
from spanloom.evaluation.scoring import Evaluation
from spanloom.exporters.check_results import CHECK_FILE, ExportCheck, ScoreChange, TaskCheck
from spanloom.exporters.comparison import Comparison, EncoderComparison, Seq2SeqComparison
from spanloom.exporters.formats import RUNTIMES, Export
from spanloom.exporters.model_card import check_section
from spanloom.exporters.sample_check import agreement, check_on_samples
from spanloom.exporters.snippets import untrained_task
from spanloom.models.architectures import architecture_of
from spanloom.models.encoder import EncoderModel
from spanloom.planning.task_data import TaskData
from spanloom.progress import Progress
from spanloom.recipe.loading import load_recipe
from spanloom.runs.provenance import TrainedTask
from spanloom.runs.scores import ScoreFiles
from spanloom.runs.thresholds import TUNED_KEYS, with_thresholds
from spanloom.sources.model_source import ModelSource
from spanloom.storage.files import write_json
from spanloom.tasks.settings import TaskSettings

log = logging.getLogger(__name__)
FP32_TOLERANCE = 1e-3  # of `Comparison.difference`. Rounding gave under 1e-5 with released models.
_LOW_AGREEMENT = 0.9


def check_export(
    folder: Path, format: str, export: Export, source: ModelSource, rows: int, progress: Progress
) -> ExportCheck:
    """Compare the export in `folder` with its source on up to `rows` rows of each task, and record the result there.

    Raise SpanloomError if they differ by more than rounding in fp32, or if the export's outputs are not finite.
    """
    package = RUNTIMES[format].packages[0]
    runtime = pkgutil.resolve_name(RUNTIMES[format].open)(folder, source.config)
    model = export.load()
    comparison: Comparison
    if isinstance(model, EncoderModel):
        comparison = EncoderComparison(model, source.tokenizer, runtime)
    else:
        comparison = Seq2SeqComparison(model, source.tokenizer, runtime)
    comparison.probe()
    _require_close(comparison, package, export.precision)

    results = []
    for name, task in with_thresholds(export.provenance, export.scores).tasks.items():
        if evaluation := _find_evaluation(source, name, task, rows, progress):
            results.append(_check_on_rows(comparison, evaluation, progress))
        else:
            results.append(check_on_samples(comparison, name, task, rows))
    results = results or [check_on_samples(comparison, None, untrained_task(source.config), rows)]
    _require_close(comparison, package, export.precision)
    if export.precision != "fp32" and (lowest := min(result.agreement for result in results)) < _LOW_AGREEMENT:
        log.warning("In %s, only %.0f%% of the predictions stay the same.", export.precision, 100 * lowest)

    runtime_name = f"{package} {import_module(package).__version__}"
    check = ExportCheck(runtime_name, export.precision, comparison.difference, results)
    write_json(folder / CHECK_FILE, asdict(check))
    with (folder / "README.md").open("a", encoding="utf-8", newline="\n") as card:
        card.writelines(f"{line}\n" for line in check_section(check))
    return check


def _require_close(comparison: Comparison, package: str, precision: str) -> None:
    if not math.isfinite(comparison.difference):
        raise SpanloomError(f"In {package}, the export's outputs are not finite. Nothing was written.")
    if precision == "fp32" and comparison.difference > FP32_TOLERANCE:
        raise SpanloomError(
            f"In {package}, the export disagrees with the model: their outputs differ by {comparison.difference:.2g} "
            f"of the largest, and rounding explains at most {FP32_TOLERANCE:g}. Nothing was written."
        )


def _find_evaluation(
    source: ModelSource, name: str, trained: TrainedTask, rows: int, progress: Progress
) -> Evaluation | None:
    """Return the task's evaluation on its validation rows, or else on its training rows, or None if there are none."""
    if not source.run:
        log.info("%s: the model is not in a run's folder, so the export is checked on sample texts.", name)
        return None
    try:
        recipe, _ = load_recipe(source.run.path)
        if name not in recipe.tasks:
            raise InputError("The run's recipe does not have this task.")
        split = "validation" if "validation" in recipe.tasks[name].available_splits else "train"
        request = Request(source.folder, [name], {split: rows})
        recipe, splits = load_tasks(request, recipe, source.config, progress, source.provenance)
        settings = recipe.tasks[name]
        records = splits[split, name]
        if not records or not isinstance(settings, TaskSettings):
            raise InputError(f"The {split} split has no rows.")
        # A runtime generates, even for a task whose run compared the likelihood of labels.
        changes = {"scoring": "generate", "target_length": trained.prompt.target_length, "allow_unknown": True}
        settings = settings.model_copy(update=changes | {key: getattr(trained.prompt, key) for key in TUNED_KEYS})
        data = TaskData.encode(name, settings, {split: records}, source.config, source.tokenizer, progress)
        if not architecture_of(source.config).generates:
            data = replace(data, classes=tuple(trained.labels))
        evaluation = data.evaluation(split, rows, 1)
        _ = evaluation.metrics  # The file of a user's own metric may be gone too.
    except SpanloomError as error:
        log.warning("%s: its rows can't be read, so the export is checked on sample texts. %s", name, error)
        return None
    return evaluation


def _check_on_rows(comparison: Comparison, evaluation: Evaluation, progress: Progress) -> TaskCheck:
    task = evaluation.task
    scores = []
    predictions = []
    for side, runner in (("original", comparison.original), ("export", comparison.exported)):
        with tempfile.TemporaryDirectory() as scratch, progress.bar(f"{task}, {side}", len(evaluation.rows)) as bar:
            files = ScoreFiles(Path(scratch))
            scores.append(evaluation.run(runner, 0, side, files, bar).metrics)
            predictions.append([line["output"] for line in files.read_predictions(task, evaluation.split, 0)])
    changes = []
    for metric in scores[0]:
        original, exported = (score[metric]["value"] for score in scores)
        changes.append(ScoreChange(metric, original, exported, exported - original))
    share = agreement(predictions[0], predictions[1], evaluation.task_settings)
    return TaskCheck(task, evaluation.split, len(evaluation.rows), share, changes)
