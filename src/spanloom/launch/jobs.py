"""The job that a launcher submits, the launcher interface, and the stored records of submitted jobs."""

import os
import re
import shutil
import subprocess
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from spanloom.errors import InputError, SpanloomError
from spanloom.settings import Count, Settings
from spanloom.storage.files import expand_user
from spanloom.storage.formats import read_versioned
from spanloom.storage.manifest import combined_hash
from spanloom.storage.stores import is_rclone, is_url

RECIPE_FILE = "recipe.yaml"
RECORD_FILE = "job.json"
MASTER_PORT = 29500
TORCHRUN = "spanloom.launch.torchrun"  # the module that starts the ranks of a node
GRACE_SECONDS = 300  # A run has this long after SIGTERM to save a checkpoint.
SHUTDOWN_ENV = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(GRACE_SECONDS)}  # An older torchrun ignores this and allows 30.
JobRecord = dict[str, Any]  # Its keys are name, out, parts, ids, plan, sweep, submitted and cluster.


@dataclass(frozen=True)
class Job:
    """Either a run of `recipe`, or a corpus build that is split into `parts` processes."""

    out: str
    recipe: str | None = None  # The frozen recipe, as YAML.
    corpus_arguments: Sequence[str] = ()  # The command line after `spanloom`.
    parts: int = 1
    inputs: Sequence[str] = ()  # The local files, globs and folders that the job reads.
    after_ids: Sequence[str] = ()  # One of these jobs must succeed first. Only Slurm supports this.
    archive: str | None = None  # Where checkpoints are archived.

    @property
    def outputs(self) -> dict[str, str]:
        """The paths and URLs that must outlive the job, keyed by the option that sets each."""
        outputs = {"--out": self.out}
        if self.archive and not is_rclone(self.archive):
            outputs["checkpoints.archive.to"] = self.archive
        return {option: location.removeprefix("file://") for option, location in outputs.items()}

    @property
    def name(self) -> str:
        """A name that is valid for Slurm, DNS and clouds. The same `out` always gives the same name."""
        stem = re.sub(r"[^a-z0-9]+", "-", self.out.rstrip("/").rpartition("/")[2].lower())[:36].strip("-")
        if not stem[:1].isalpha():
            stem = f"run-{stem}".rstrip("-")
        return f"{stem}-{combined_hash([self.out])[:6]}"

    @property
    def folder(self) -> Path:
        return jobs_folder() / self.name

    def python_arguments(self, recipe_path: Path) -> list[str]:
        """Return the command line after `python`. For a corpus, the launcher must add --shard."""
        arguments = ["run", str(recipe_path)] if self.recipe else self.corpus_arguments
        return ["-m", "spanloom", *arguments, f"--out={self.out}"]


class JobStatus(NamedTuple):
    state: str
    is_live: bool = False  # The job is queued or running.


def _check_one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("this must be one line of text.")
    return text


Line = Annotated[str, AfterValidator(_check_one_line)]
OneOrMore = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
EnvName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Launcher(Settings):
    """A section of the cluster file, which submits and controls jobs on its kind of cluster."""

    JOB_FILE: ClassVar[str]
    nodes: Count = 1
    env: dict[EnvName, str] = Field(default_factory=dict)
    python: Line = "python"

    @property
    @abstractmethod
    def processes_per_node(self) -> int: ...

    @property
    @abstractmethod
    def device(self) -> str | None:
        """The `hardware.device` of the accelerators that the job asks for, if any."""

    @abstractmethod
    def check(self, job: Job) -> None:
        """Raise InputError if the job cannot work on this cluster."""

    @abstractmethod
    def render(self, job: Job) -> str:
        """Return the text of the job file."""

    @abstractmethod
    def submit(self, job: Job, job_file: Path) -> list[str]:
        """Submit the job file, and return the ids that the cluster gave it."""

    @abstractmethod
    def status(self, record: JobRecord) -> JobStatus: ...

    @abstractmethod
    def logs_command(self, record: JobRecord, follow: bool) -> list[str]: ...

    @abstractmethod
    def cancel(self, record: JobRecord) -> None: ...


def is_in_bucket(location: str) -> bool:
    return is_url(location) and not location.startswith(("file://", "memory://"))


def escape_dollars(text: str) -> str:
    """Stop torchrun from expanding ${local_rank}, or Kubernetes from expanding $(NAME). Both read $$ as $."""
    return text.replace("$", "$$")


def drop_empty(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def jobs_folder() -> Path:
    """Return the folder of job files and records. Slurm's nodes must see it, as they see a home folder."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return expand_user(os.environ.get("SPANLOOM_JOBS") or state / "spanloom/jobs").absolute()


def read_records() -> list[JobRecord]:
    return sorted(map(read_versioned, jobs_folder().glob(f"*/{RECORD_FILE}")), key=lambda record: record["submitted"])


def run_program(*command: str) -> str:
    """Run a program such as sbatch or kubectl, and return its standard output."""
    require_program(command[0])
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SpanloomError(f"{command[0]} failed: {(result.stderr.strip() or result.stdout.strip())[-1500:]}")
    return result.stdout


def require_program(name: str) -> None:
    if not shutil.which(name):
        advice = " Run pip install 'spanloom[cloud]', with SkyPilot's extra for your cloud." if name == "sky" else ""
        raise InputError(f"The program {name} is not installed here.{advice}")
