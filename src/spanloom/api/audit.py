"""`spanloom.audit`, which lists a cross-validated run's likely label errors. It loads no model and reads no data."""

import logging
import shlex
from typing import Any

from spanloom.errors import InputError
from spanloom.reports.audit_files import audit_table, check_audit_path, write_audit
from spanloom.reports.comparison import Address, local_out_path
from spanloom.reports.label_errors import audit_tasks
from spanloom.reports.stored_runs import open_without_weights
from spanloom.runs.folder import RunFolder
from spanloom.runs.sweeps import SweepFolder
from spanloom.tasks.fold_settings import DEFAULT_FOLDS, FOLDS

log = logging.getLogger(__name__)


def audit(run: Address, *, out: Address | None = None) -> dict[str, Any]:
    """Find the training rows that are most likely to be mislabelled. The files that they come from are never changed.

    Returns a dictionary of "columns" and "rows". The rows are dictionaries, worst first. They have `row` (1 is the
    first data row of its file), `given`, `suggested` and `score`, then the row's own cells, and then the `reason`.

    Args:
        run: The folder or URL of a finished run whose recipe has `folds`.
        out: A local .csv or .xlsx file to write the rows to. Only an earlier audit is replaced.
    """
    path = local_out_path(out)
    if path:
        check_audit_path(path)
    folder = open_without_weights(run)
    audits = audit_tasks(folder, _fold_entries(folder))
    if not audits:
        raise InputError(f"{folder.address} lacks its predictions in eval/{FOLDS}/, which are needed.")
    table = audit_table(audits)
    if path:
        write_audit(table, path, [file for task in audits for file in task.files])
    for task in audits:
        log.info(
            "%s: %s of %s training rows may be mislabelled.", task.task, f"{len(task.suspects):,}", f"{task.examples:,}"
        )
        if task.note:
            log.warning("%s: %s.", task.task, task.note)
    return table._asdict()


def _fold_entries(folder: RunFolder) -> list[dict[str, Any]]:
    """Return the run's cross-validated scores, or say how to get them."""
    if members := SweepFolder(folder.path).members():
        raise InputError(
            f"{folder.address} is a sweep. Name one of its runs, such as {folder.address}/{members[0]['name']}."
        )
    if not folder.exists:
        raise InputError(f"{folder.address} is not the folder of a run.")
    command = shlex.join(["spanloom", "run", folder.address])
    results = folder.read_results()
    if results is None:
        raise InputError(f"{folder.address} has not finished. To finish it: {command}")
    entries = [entry for entry in results["scores"] if entry["split"] == FOLDS]
    if not entries:
        raise InputError(
            f"An audit needs each row predicted by a model that has not trained on it, and {folder.address} has no "
            f"`folds`. To add them, keeping its model: {command} folds={DEFAULT_FOLDS}"
        )
    return entries
