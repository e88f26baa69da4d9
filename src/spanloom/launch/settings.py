"""Reads the cluster file that `submit --to` names. Each launcher's module declares the keys of its section."""

import os
import sys
from typing import Any

from pydantic import model_validator

from spanloom.launch.cloud import Cloud
from spanloom.launch.jobs import Launcher, Line
from spanloom.launch.kubernetes import Kubernetes
from spanloom.launch.slurm import Slurm
from spanloom.recipe.document import read_document
from spanloom.recipe.loading import validate_settings
from spanloom.settings import NonNegative, Settings
from spanloom.storage.files import expand_user

SECTIONS = ("slurm", "kubernetes", "cloud")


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
    def launcher(self) -> Launcher:
        """The one section that the file has."""
        return next(section for section in (self.slurm, self.kubernetes, self.cloud) if section)

    @property
    def devices(self) -> int:
        return self.launcher.nodes * self.launcher.processes_per_node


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
