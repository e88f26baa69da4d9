"""Implements `spanloom jobs`: lists, follows and cancels the jobs that were submitted from this machine."""

import logging

from spanloom.errors import InputError, SpanloomError, suggest
from spanloom.launch.jobs import JobRecord, JobStatus, Launcher, read_records, require_program
from spanloom.launch.settings import SECTIONS, Cluster
from spanloom.storage.files import expand_user

log = logging.getLogger(__name__)


def launcher_of(record: JobRecord) -> Launcher:
    return Cluster(**record["cluster"]).launcher


def list_jobs() -> list[JobRecord]:
    """Return each job with its current state. If its cluster does not answer, it is `unknown` and counts as live."""
    jobs = []
    for record in read_records():
        try:
            status = launcher_of(record).status(record)
        except SpanloomError as error:
            log.warning("%s: %s", record["name"], error)
            status = JobStatus("unknown", is_live=True)
        section = next(key for key in SECTIONS if key in record["cluster"])
        summary = {key: record[key] for key in ("name", "ids", "submitted", "out")}
        jobs.append(summary | {"on": section, "state": status.state, "live": status.is_live})
    return jobs


def logs_command(name: str, follow: bool) -> list[str]:
    """Return the command that prints a job's logs."""
    record, *others = _find_records(name)
    if others:
        raise InputError(f"{name} has {len(others) + 1} jobs. Name one, such as {record['name']}.")
    command = launcher_of(record).logs_command(record, follow)
    require_program(command[0])
    return command


def cancel_jobs(names: list[str]) -> list[str]:
    """Cancel the named jobs, or else all live ones, and return their names. One failure does not stop the rest."""
    names = names or [job["name"] for job in list_jobs() if job["live"]]
    records = {record["name"]: record for name in names for record in _find_records(name)}
    failures = []
    for record in reversed(records.values()):
        try:
            launcher_of(record).cancel(record)
        except SpanloomError as error:
            failures.append(f"{record['name']} may still be running: {error}")
    if failures:
        raise SpanloomError("\n".join(failures))
    return list(records)


def _find_records(name: str) -> list[JobRecord]:
    """Return the jobs that have `name` as their name, their id, their --out or their sweep's --out."""
    paths = {name.rstrip("/"), str(expand_user(name).absolute())}
    jobs = read_records()
    matches = [job for job in jobs if name in (job["name"], *job["ids"]) or paths & {job["out"], job["sweep"]}]
    if not matches:
        hint = suggest(name, [job["name"] for job in jobs])
        raise InputError(f"No job {name!r} was submitted from here. {hint}".strip())
    return matches
