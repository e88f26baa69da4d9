"""A cluster's file."""

import os
import re
import shlex
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from spanloom.recipe.document import read_document
from spanloom.recipe.loading import validated
from spanloom.settings import Count, Natural, NonNegative, Settings, invalid, seconds_in
from spanloom.storage.files import expand_user

_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_OLD_TPU = re.compile(r"(?:tpu-)?(v[234])-(\d+)")


def _on_one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("this must be one line of text.")
    return text


def _splits(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError:
        raise ValueError("this is split into words as a shell would, and a quote is not closed.") from None
    return text


Line = Annotated[str, AfterValidator(_on_one_line)]
Words = Annotated[Line, AfterValidator(_splits)]
Lines = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Place(Settings):
    nodes: Count = 1
    env: dict[Variable, str] = Field(default_factory=dict)
    python: Line = "python"


class Slurm(Place):
    partition: Line | None = None
    account: Line | None = None
    time: Line = "24h"
    gpus: Annotated[str, Field(pattern=r"^([\w.-]+:)?\d+$")] = "0"  # of each node; or TYPE:COUNT
    processes: Count | None = None  # of each node. None: one for each GPU
    cpus_per_process: Count | None = None
    memory: Line | None = None  # of each node
    setup: Lines = Field(default_factory=list)  # lines of shell
    container: Words | None = None  # a command that the job's own is appended to
    options: list[Annotated[Words, Field(pattern=r"^-")]] = Field(default_factory=list)  # of sbatch
    warning: Line = "5m"  # before the time limit
    chain: Annotated[Count, Field(le=200)] | None = None  # so many dependent jobs, in place of requeueing
    restarts: Natural = 200
    offline: bool = True

    @model_validator(mode="after")
    def _times_can_be_read(self) -> Self:
        try:
            if not self.warning_seconds < min(self.seconds, 65_536):
                raise invalid("warning", "this must be shorter than `time`, and under 18 hours.")
        except ValueError as error:
            if "a time is" not in str(error):
                raise
            raise invalid("time" if repr(self.time.lower()) in str(error) else "warning", str(error)) from None
        return self

    @property
    def seconds(self) -> int:
        """Slurm's own forms are read as Slurm reads them."""
        if not (parts := _SLURM_TIME.fullmatch(self.time)):
            return round(seconds_in(self.time))
        units = (86400, 3600, 60, 1) if parts[1] or parts[4] else (0, 60, 1, 0)
        return sum(int(number or 0) * unit for number, unit in zip(parts.groups(), units, strict=True))

    @property
    def warning_seconds(self) -> int:
        return round(seconds_in(self.warning))

    @property
    def per_node(self) -> int:
        return self.processes or int(self.gpus.rpartition(":")[2]) or 1


class Kubernetes(Place):
    image: Line
    namespace: Line | None = None
    context: Line | None = None
    gpus: Natural = 0  # of each pod
    cpus: Line | None = None
    memory: Line | None = None
    volumes: dict[Annotated[Line, Field(pattern=r"^/.")], Line] = Field(default_factory=dict)  # a claim for each path
    secrets: Lines = Field(default_factory=list)  # whose keys become variables
    service_account: Line | None = None
    node_selector: dict[Line, Line] = Field(default_factory=dict)
    restarts: Natural = 20

    @property
    def per_node(self) -> int:
        return self.gpus or 1


class Cloud(Place):
    install: Line  # what pip is given: a URL of this project, or a wheel or folder here
    infra: Line | None = None  # such as gcp or aws/us-east-1
    accelerators: Line | None = None  # of each node, such as H100:8 or tpu-v6e-8
    cpus: Line | None = None
    memory: Line | None = None
    disk_gb: Count | None = None
    spot: bool = False
    setup: Lines = Field(default_factory=list)
    secrets: list[Variable] = Field(default_factory=list)  # variables that are passed on from here
    restarts: Natural = 3  # after an error; a pre-emption is always recovered from

    @field_validator("accelerators")
    @classmethod
    def _is_supported(cls, name: str | None) -> str | None:
        if old := _OLD_TPU.fullmatch((name or "").lower()):
            chips = max(1, int(old[2]) // 2)
            nearest = {"v2": f"v5litepod-{chips}", "v3": f"v6e-{chips}", "v4": f"v5p-{old[2]}"}[old[1]]
            raise ValueError(
                f"torch-tpu needs a v5e or newer. The nearest to {name}, with as many chips and no less memory, is "
                f"tpu-{nearest}. `spanloom plan --on {old[1]}-{old[2]}` still gives an estimate."
            )
        if re.match(r"(tpu-)?v\d\w*-\d+$", (name or "").lower()) and not (name or "").lower().startswith("v100"):
            return "tpu-" + (name or "").lower().removeprefix("tpu-").replace("v5e", "v5litepod")
        return name

    @property
    def is_tpu(self) -> bool:
        return (self.accelerators or "").startswith("tpu-")

    @property
    def per_node(self) -> int:
        count = (self.accelerators or "").partition(":")[2]
        return int(count) if count.isdecimal() and not self.is_tpu else 1


class Cluster(Settings):
    slurm: Slurm | None = None
    kubernetes: Kubernetes | None = None
    cloud: Cloud | None = None
    accelerator: Line | None = None  # its name in the table of `plan`, for the planned time and cost
    price_per_hour: NonNegative | None = None  # of the whole job

    @model_validator(mode="before")
    @classmethod
    def _has_one_section(cls, given: Any) -> Any:
        sections = [key for key in ("slurm", "kubernetes", "cloud") if key in given]
        if len(sections) != 1:
            raise ValueError("a cluster's file has one of the sections `slurm`, `kubernetes` and `cloud`.")
        return given | {sections[0]: given[sections[0]] or {}}

    @property
    def place(self) -> Slurm | Kubernetes | Cloud:
        place = self.slurm or self.kubernetes or self.cloud
        assert place is not None
        return place


def read_cluster(file: str | os.PathLike[str]) -> Cluster:
    document = read_document(path := expand_user(file))
    cloud = document.values.get("cloud")
    if isinstance(cloud, dict) and isinstance(own := cloud.get("install"), str):
        local = path.absolute().parent / expand_user(own)
        cloud["install"] = str(local.resolve()) if os.path.exists(local) else own  # noqa: PTH110  (never raises)
    return validated(Cluster, document.values, document)
