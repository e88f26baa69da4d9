"""A job as every launcher sees it, and the record by which it is found again."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from spanloom.errors import InputError, SpanloomError, suggest
from spanloom.storage.files import expand_user, write_json
from spanloom.storage.formats import STAMP, read_versioned
from spanloom.storage.manifest import combined_hash
from spanloom.storage.stores import is_rclone, is_url

RECIPE = "recipe.yaml"
SECONDS_TO_SAVE = 300  # after SIGTERM
SHUTDOWN = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SECONDS_TO_SAVE)}  # A torchrun that predates this allows 30.
Record = dict[str, Any]


@dataclass(frozen=True)
class Job:
    out: str
    recipe: str | None = None  # frozen, as YAML; None for a corpus
    arguments: Sequence[str] = ()  # of `spanloom`, for a corpus
    parts: int = 1  # of a corpus, each made by a process of its own
    inputs: Sequence[str] = ()  # the files, globs and folders of this machine that it reads
    after: Sequence[str] = ()  # the ids of jobs, one of which must succeed first
    archive: str | None = None

    @property
    def outputs(self) -> dict[str, str]:
        """What must outlive the job, by the option that names it. A local path has no scheme here."""
        archive = {"checkpoints.archive.to": self.archive} if self.archive and not is_rclone(self.archive) else {}
        return {key: place.removeprefix("file://") for key, place in ({"--out": self.out} | archive).items()}

    @property
    def name(self) -> str:
        """Fit for Slurm, for DNS and for a cloud. One output has one name."""
        stem = re.sub(r"[^a-z0-9]+", "-", self.out.rstrip("/").rpartition("/")[2].lower())[:36].strip("-")
        return f"{stem if stem[:1].isalpha() else f'run-{stem}'.rstrip('-')}-{combined_hash([self.out])[:6]}"

    @property
    def folder(self) -> Path:
        return jobs_folder() / self.name

    def command(self, recipe: Path) -> list[str]:
        """What follows the interpreter. A corpus lacks its --shard."""
        return ["-m", "spanloom", *(["run", str(recipe)] if self.recipe else self.arguments), f"--out={self.out}"]

    def for_torchrun(self, recipe: Path) -> list[str]:
        return [literal(word) for word in self.command(recipe)]


def is_in_bucket(place: str) -> bool:
    return is_url(place) and not place.startswith(("file://", "memory://"))


def literal(text: str) -> str:
    """torchrun fills in ${local_rank}, and Kubernetes $(NAME). Both read $$ as $."""
    return text.replace("$", "$$")


@dataclass(frozen=True)
class Status:
    state: str
    is_live: bool = False


class Launcher(Protocol):
    FILE: ClassVar[str]
    CAN_WAIT: ClassVar[bool]  # for another job

    def check(self, job: Job) -> None:
        """Refuse what can't work there."""

    def job_file(self, job: Job) -> str: ...

    def submit(self, job: Job, file: Path) -> list[str]:
        """Returns the ids."""

    def status(self, record: Record) -> Status: ...

    def logs(self, record: Record, follow: bool) -> list[str]:
        """The command that prints them."""

    def cancel(self, record: Record) -> None: ...


def jobs_folder() -> Path:
    """On a cluster, the nodes must see it, as they see a home."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return expand_user(os.environ.get("SPANLOOM_JOBS") or state / "spanloom/jobs").absolute()


def write_record(record: Record) -> None:
    write_json(jobs_folder() / record["name"] / "job.json", STAMP | record)


def records() -> list[Record]:
    return sorted(map(read_versioned, jobs_folder().glob("*/job.json")), key=lambda record: record["submitted"])


def records_of(name: str) -> list[Record]:
    """By a job's name or id, by its output, or by that of its sweep."""
    places, every = {name.rstrip("/"), str(expand_user(name).absolute())}, records()
    found = [own for own in every if name in (own["name"], *own["ids"]) or places & {own["out"], own["sweep"]}]
    if not found:
        raise InputError(
            f"No job {name!r} was submitted from here. {suggest(name, [own['name'] for own in every])}".strip()
        )
    return found


def call(*command: str) -> str:
    """What a cluster's own program prints."""
    require_program(command[0])
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SpanloomError(f"{command[0]} failed: {(done.stderr.strip() or done.stdout.strip())[-1500:]}")
    return done.stdout


def require_program(name: str) -> None:
    if not shutil.which(name):
        advice = " Install spanloom[cloud], and SkyPilot's extra for your cloud." * (name == "sky")
        raise InputError(f"The program {name} is not installed here.{advice}")
