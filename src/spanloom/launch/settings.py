"""The schema of the cluster file that `submit --to` names."""

import os
import re
import shlex
import sys
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from spanloom.recipe.document import read_document
from spanloom.recipe.loading import validate_settings
from spanloom.settings import Count, Natural, NonNegative, Settings, invalid_key, parse_duration
from spanloom.storage.files import expand_user

SECTIONS = ("slurm", "kubernetes", "cloud")
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")  # M, M:S, H:M:S, D-H, D-H:M or D-H:M:S


def _check_one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("this must be one line of text.")
    return text


def _check_shell_quoting(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError:
        raise ValueError("this is split into words like a shell command, and a quote is not closed.") from None
    return text


Line = Annotated[str, AfterValidator(_check_one_line)]
ShellWords = Annotated[Line, AfterValidator(_check_shell_quoting)]
OneOrMore = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
EnvName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class LauncherSettings(Settings):
    nodes: Count = 1
    env: dict[EnvName, str] = Field(default_factory=dict)
    python: Line = "python"


class Slurm(LauncherSettings):
    partition: Line | None = None
    account: Line | None = None
    time: Line = "24h"
    gpus: Annotated[str, Field(pattern=r"^([\w.-]+:)?\d+$")] = "0"  # COUNT or TYPE:COUNT, per node.
    processes: Count | None = None  # Per node. The default is one per GPU.
    cpus_per_process: Count | None = None
    memory: Line | None = None  # Per node.
    setup: OneOrMore = Field(default_factory=list)  # Shell lines that run first.
    container: ShellWords | None = None  # A prefix for the job's command, such as `apptainer exec image.sif`.
    options: list[Annotated[ShellWords, Field(pattern=r"^-")]] = Field(default_factory=list)  # Passed to sbatch.
    warning: Line = "5m"  # How long before the time limit the run is told to save.
    chain: Annotated[Count, Field(le=200)] | None = None  # Submit this many dependent jobs instead of requeueing.
    restarts: Natural = 200
    offline: bool = True

    @field_validator("time", "warning")
    @classmethod
    def _check_duration(cls, text: str, info: ValidationInfo) -> str:
        if info.field_name == "warning" or not _SLURM_TIME.fullmatch(text):
            parse_duration(text)  # This raises ValueError for a malformed duration.
        return text

    @model_validator(mode="after")
    def _check_warning_fits(self) -> Self:
        if self.warning_seconds >= min(self.time_seconds, 65_536):
            raise invalid_key("warning", "this must be shorter than `time`, and under 18 hours.")
        return self

    @property
    def time_seconds(self) -> int:
        """The time limit, from one of Slurm's formats or from a duration such as 24h."""
        if match := _SLURM_TIME.fullmatch(self.time):
            units = (86400, 3600, 60, 1) if match[1] or match[4] else (0, 60, 1, 0)
            return sum(int(number or 0) * unit for number, unit in zip(match.groups(), units, strict=True))
        return round(parse_duration(self.time))

    @property
    def warning_seconds(self) -> int:
        return round(parse_duration(self.warning))

    @property
    def gpu_count(self) -> int:
        return int(self.gpus.rpartition(":")[2])

    @property
    def processes_per_node(self) -> int:
        return self.processes or self.gpu_count or 1


class Kubernetes(LauncherSettings):
    image: Line
    namespace: Line | None = None
    context: Line | None = None
    gpus: Natural = 0  # Per pod.
    cpus: Line | None = None
    memory: Line | None = None
    volumes: dict[Annotated[Line, Field(pattern=r"^/.")], Line] = Field(default_factory=dict)  # Mount path: claim name.
    secrets: OneOrMore = Field(default_factory=list)  # Secrets whose keys become environment variables.
    service_account: Line | None = None
    node_selector: dict[Line, Line] = Field(default_factory=dict)
    restarts: Natural = 20

    @property
    def processes_per_node(self) -> int:
        return self.gpus or 1


class Cloud(LauncherSettings):
    install: Line  # Where pip gets Spanloom: a URL, or a local wheel or folder.
    infra: Line | None = None  # For example gcp or aws/us-east-1.
    accelerators: Line | None = None  # Per node, for example H100:8 or tpu-v6e-8.
    cpus: Line | None = None
    memory: Line | None = None
    disk_gb: Count | None = None
    spot: bool = False
    setup: OneOrMore = Field(default_factory=list)
    secrets: list[EnvName] = Field(default_factory=list)  # Local environment variables to pass to the job.
    restarts: Natural = 3  # This counts errors only. A pre-empted job always restarts.

    @field_validator("accelerators")
    @classmethod
    def _normalize_tpu_name(cls, name: str | None) -> str | None:
        """Spell a TPU type as SkyPilot does, and reject the generations that torch-tpu does not support."""
        tpu = (name or "").lower().removeprefix("tpu-")
        if match := re.fullmatch(r"(v[234])-(\d+)", tpu):
            generation, cores = match.groups()
            chips = max(1, int(cores) // 2)
            nearest = {"v2": f"v5litepod-{chips}", "v3": f"v6e-{chips}", "v4": f"v5p-{cores}"}[generation]
            raise ValueError(
                f"torch-tpu needs a v5e or newer. The nearest to {name}, with as many chips and no less memory, is "
                f"tpu-{nearest}. `spanloom plan --on {tpu}` still gives an estimate."
            )
        is_tpu = re.fullmatch(r"v\d\w*-\d+", tpu) and not tpu.startswith("v100")
        return f"tpu-{tpu.replace('v5e', 'v5litepod')}" if is_tpu else name

    @property
    def is_tpu(self) -> bool:
        return (self.accelerators or "").startswith("tpu-")

    @property
    def processes_per_node(self) -> int:
        count = (self.accelerators or "").partition(":")[2]
        return int(count) if count.isdecimal() and not self.is_tpu else 1


class Cluster(Settings):
    slurm: Slurm | None = None
    kubernetes: Kubernetes | None = None
    cloud: Cloud | None = None
    accelerator: Line | None = None  # The chip's name in the table of `spanloom plan`, for time and cost estimates.
    price_per_hour: NonNegative | None = None  # For the whole job, not per device.

    @model_validator(mode="before")
    @classmethod
    def _require_one_section(cls, values: Any) -> Any:
        sections = [key for key in SECTIONS if key in values]
        if len(sections) != 1:
            raise ValueError("a cluster file must have exactly one of the sections `slurm`, `kubernetes` and `cloud`.")
        return values | {sections[0]: values[sections[0]] or {}}

    @property
    def launcher_settings(self) -> Slurm | Kubernetes | Cloud:
        """The one section that the file has."""
        return next(section for section in (self.slurm, self.kubernetes, self.cloud) if section)

    @property
    def devices(self) -> int:
        return self.launcher_settings.nodes * self.launcher_settings.processes_per_node


def read_cluster(file: str | os.PathLike[str]) -> Cluster:
    """Read a cluster file. `cloud.install` is relative to it, and Slurm uses this interpreter by default."""
    path = expand_user(file)
    document = read_document(path)
    cloud = document.values.get("cloud")
    if isinstance(cloud, dict) and isinstance(cloud.get("install"), str):
        local = path.absolute().parent / expand_user(cloud["install"])
        if os.path.exists(local):  # noqa: PTH110  (unlike Path.exists, it never raises)
            cloud["install"] = str(local.resolve())
    cluster = validate_settings(Cluster, document.values, document)
    if cluster.slurm and not cluster.slurm.container and "python" not in cluster.slurm.model_fields_set:
        return cluster.model_copy(update={"slurm": cluster.slurm.model_copy(update={"python": sys.executable})})
    return cluster
