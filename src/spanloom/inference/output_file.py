"""`predict --out`: collect all predictions in a journal, then write the file, and give it its name last of all."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.inference.file_input import FileName
from spanloom.inference.file_job import FileJob
from spanloom.inference.journal import Journal, open_journal
from spanloom.inference.table_writers import WRITERS, records_of
from spanloom.progress import Bar
from spanloom.readers.files import TextFile
from spanloom.storage.cache import cache_path
from spanloom.storage.files import expand_user, read_json, sync, write_json
from spanloom.storage.manifest import file_hash
from spanloom.storage.stores import is_url
from spanloom.tokenization.tokenizer import FILES
from spanloom.version import __version__

log = logging.getLogger(__name__)


class WrittenFile(NamedTuple):
    path: Path
    rows: int  # of the input; a sentence to tag is one row
    unreadable: int  # how many of them got an empty prediction because they could not be read


def output_path(out: FileName) -> Path:
    """Return the path for `--out`. Raise InputError unless it is that of a local file in a known format."""
    path = expand_user(out)
    if is_url(out):
        raise InputError(f"--out must be a local file, and {out} is a URL. Copy the file there when it is complete.")
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise InputError(f"--out must be a file whose name ends in one of {', '.join(WRITERS)}, and {path} is none.")
    return path


def write_output(job: FileJob, out: Path, overwrite: bool) -> WrittenFile:
    """Write the job's rows with their predictions to `out`, or finish doing so."""
    file = job.source.file
    if file.stored_at and out.exists() and out.samefile(file.stored_at):
        raise InputError(f"{out} is the input. Choose another --out.")
    suffix = out.suffix.lower()
    target = out.resolve()  # A link keeps pointing to it.
    stamp = _stamp(file)
    identity = _identity(job)
    # The receipt tells this job's own finished output from a file that must not be lost.
    receipt_path = cache_path("predictions", str(target)) / "receipt.json"
    with open_journal(target) as journal:
        receipt = read_json(receipt_path) if out.exists() and receipt_path.exists() else {}
        if receipt.get("identity") == identity and receipt["sha256"] == file_hash(out):
            log.info("%s is complete already.", out)
            if journal.state.get("identity") == identity:
                journal.clear()
            return WrittenFile(out, receipt["rows"], receipt["unreadable"])
        _check_is_free(out, overwrite)
        _resume(job, journal, identity, overwrite)
        WRITERS[suffix].check(job)

        for _, results in job.run(job.source.read(), adds_columns=True, skip=journal.rows):
            _check_is_unchanged(file, stamp)
            tally = {"counts": job.tally.counts, "first_problem": job.tally.first_problem}
            journal.append(map(job.new_cells, results), identity=identity, **tally)

        draft = _write_draft(job, journal, suffix)
        _check_is_unchanged(file, stamp)
        written = WrittenFile(out, journal.rows, job.tally.counts["unreadable"])
        counts = {"rows": written.rows, "unreadable": written.unreadable}
        write_json(receipt_path, {"identity": identity, "sha256": file_hash(draft)} | counts)
        sync(draft)
        _check_is_free(out, overwrite)
        draft.replace(target)
        sync(target.parent)
        journal.clear()
    return written


def _identity(job: FileJob) -> dict[str, Any]:
    """Return all that the predictions depend on, under the names that an error gives it."""
    source = job.predictor.source
    request = job.request
    paths = [source.folder / name for name in ("config.json", *FILES)]
    settings = [request.prompt.model_dump(mode="json"), request.generation.given(), request.calibration]
    outputs = [job.predictor.chooser.trained_labels, job.new_columns]
    identity = {
        "the input": job.source.file.fingerprint,
        "the model": [source.fingerprint, *(file_hash(path) for path in paths if path.is_file())],
        "an option": [*settings, *outputs, job.predictor.precision, job.source.file.named_encoding],
        "Spanloom's version": __version__,
    }
    return dict(json.loads(json.dumps(identity)))


def _resume(job: FileJob, journal: Journal, identity: dict[str, Any], overwrite: bool) -> None:
    if not journal.rows:
        return
    if changed := " and ".join(name for name in identity if journal.state["identity"].get(name) != identity[name]):
        problem = f"{journal.folder} holds {journal.rows:,} predictions, and since then there is a change in {changed}."
        if not overwrite:
            raise InputError(f"{problem} Repeat the first command to go on, or add --overwrite to start again.")
        log.info("%s Starting again.", problem)
        journal.clear()
        return
    log.info("Going on after row %s.", f"{journal.rows:,}")
    job.tally.counts.update(journal.state["counts"])
    job.tally.first_problem = journal.state["first_problem"]


def _write_draft(job: FileJob, journal: Journal, suffix: str) -> Path:
    """Read the input again, and write its rows with the journal's cells."""
    draft = journal.draft(suffix)
    table = job.source.read()
    with job.predictor.progress.bar("write", journal.rows) as bar:
        WRITERS[suffix].write(draft, job, table, records_of(job, table.rows, _reported(journal.read(), bar)))
    return draft


def _reported(rows: Iterator[list[Any]], bar: Bar) -> Iterator[list[Any]]:
    for count, row in enumerate(rows):
        if count % 4096 == 0:
            bar(count)
        yield row


def _check_is_free(out: Path, overwrite: bool) -> None:
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists already. Choose another --out, or add --overwrite to replace it.")


def _stamp(file: TextFile) -> tuple[int, int, int] | None:
    status = file.stored_at.stat() if file.stored_at else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None


def _check_is_unchanged(file: TextFile, stamp: tuple[int, int, int] | None) -> None:
    if _stamp(file) != stamp:
        raise InputError(f"{file.path} was changed while it was being read. Run the command again when it is complete.")
