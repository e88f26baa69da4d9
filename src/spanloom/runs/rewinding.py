"""Rewinds a run to one of its checkpoints. The files of later steps are moved to rewound/, not deleted."""

import shutil
from contextlib import suppress

from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.folder import RunFolder, RunRecord
from spanloom.runs.scores import ScoreFiles


def rewind(folder: RunFolder, record: RunRecord, step: int, skip: int | None, reason: str | None = None) -> None:
    """Rewind to `step`, and skip `skip` batches there (None: as many as before). Automatic rewinds have a `reason`."""
    skip = rewound_skips(record).get(step, 0) if skip is None else skip
    record.rewinds.append({"from": record.step, "to": step, "skipped": skip, "reason": reason})
    record.skips = {skip_step: count for skip_step, count in record.skips.items() if int(skip_step) < step}
    if skip:
        record.skips[str(step)] = skip
    record.changes = [change | {"step": min(change["step"], step)} for change in record.changes]
    record.selected = [selected_step for selected_step in record.selected if selected_step <= step]
    record.state = "stopped"
    record.step = step
    record.rewinding = step
    record.best_step = None
    folder.write_record(record)  # This commits the rewind: if the process dies now, the next start completes it.
    complete_rewind(folder, record)


def rewound_skips(record: RunRecord) -> dict[int, int]:
    """Return how many batches rewinds have skipped after each step, leaving out skips that a later rewind undid."""
    skips: dict[int, int] = {}
    for entry in record.rewinds:
        skips = {step: count for step, count in skips.items() if step < entry["to"]} | {entry["to"]: entry["skipped"]}
    return {step: count for step, count in skips.items() if count}


def complete_rewind(folder: RunFolder, record: RunRecord) -> None:
    """Move the files for a rewind that `record` marks as unfinished, if any. This is safe to repeat after a crash."""
    if (step := record.rewinding) is None:
        return
    backup = folder.rewound / str(len(record.rewinds))
    scores = ScoreFiles(folder.path)
    exported = [folder.model / name for name in record.exported]
    checkpoints = [checkpoint.path for checkpoint in Checkpoints(folder.checkpoints).all() if checkpoint.step > step]
    for path in (folder.results, folder.report, *exported, *scores.files_after(step), *checkpoints):
        if path.exists():
            target = backup / path.relative_to(folder.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
    if not (backup / folder.train_log.name).exists():
        backup.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copyfile(folder.train_log, backup / folder.train_log.name)
    scores.truncate_summaries(step)
    Archive(folder).mark_rewound_after(step)
    record.rewinding = None
    folder.write_record(record)
