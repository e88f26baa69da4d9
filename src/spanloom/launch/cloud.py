"""Runs a job on cloud machines or TPUs as a SkyPilot managed job, which survives pre-emption and always tears down."""

import glob
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.launch import jobs
from spanloom.launch.jobs import Job, JobRecord, JobStatus, Line, drop_empty, run_program
from spanloom.recipe.loading import to_yaml
from spanloom.settings import Count, Natural
from spanloom.storage.stores import is_url

_REMOTE_RECIPE = Path("/tmp/spanloom", jobs.RECIPE_FILE)
# A job that mentions a key needs that extra of Spanloom installed.
_EXTRAS = {"s3://": "s3", "gs://": "gcs", "gcs://": "gcs", "wandb:": "wandb", "https://": "http", "http://": "http"}
# The largest slice that is a single host, in the unit of the type's name: chips, or for a v5p cores.
_SINGLE_HOST_SIZE = 8
# The machine's Python may be too old, so make an environment with uv, which SkyPilot installs.
_CREATE_VENV = "uv venv --seed --allow-existing --python 3.12 ~/spanloom-venv"
_ACTIVATE_VENV = "source ~/spanloom-venv/bin/activate"


class Cloud(jobs.Launcher):
    JOB_FILE = "task.yaml"
    install: Line  # Where pip gets Spanloom: a URL, or a local wheel or folder.
    infra: Line | None = None  # For example gcp or aws/us-east-1.
    accelerators: Line | None = None  # Per node, for example H100:8 or tpu-v6e-8.
    cpus: Line | None = None
    memory: Line | None = None
    disk_gb: Count | None = None
    spot: bool = False
    setup: jobs.OneOrMore = Field(default_factory=list)
    secrets: list[jobs.EnvName] = Field(default_factory=list)  # Local environment variables to pass to the job.
    restarts: Natural = 3  # This counts errors only. A job that is pre-empted or stopped always restarts.

    @field_validator("accelerators")
    @classmethod
    def _normalize_tpu_name(cls, name: str | None) -> str | None:
        """Spell a TPU type as SkyPilot does, and reject the generations that torch-tpu does not support."""
        tpu = (name or "").lower().removeprefix("tpu-")
        if match := re.fullmatch(r"(v[234])-(\d+)", tpu):
            generation, cores = match.groups()
            chips = min(max(1, int(cores) // 2), _SINGLE_HOST_SIZE)
            nearest = {"v2": f"v5litepod-{chips}", "v3": f"v6e-{chips}", "v4": f"v5p-{_SINGLE_HOST_SIZE}"}[generation]
            raise ValueError(
                f"torch-tpu needs a v5e or newer. The nearest to {name} on one host, with no less memory in a chip, is "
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

    @property
    def device(self) -> str | None:
        if self.is_tpu:
            return "tpu"
        return "cuda" if self.accelerators else None

    def check(self, job: Job) -> None:
        tpu_type, _, size = (self.accelerators or "").rpartition("-")
        is_multi_host = self.nodes > 1 or (size.isdecimal() and int(size) > _SINGLE_HOST_SIZE)
        if self.is_tpu and is_multi_host and not job.corpus_arguments:
            raise InputError(
                "A TPU job must fit on one host, as torch-tpu can't find the other hosts of a slice under SkyPilot. "
                f"Set cloud.accelerators to {tpu_type}-{_SINGLE_HOST_SIZE} or a smaller one, and cloud.nodes to 1."
            )
        for option, path in job.outputs.items():
            if not jobs.is_in_bucket(path):
                raise InputError(f"{path} would vanish with its machine. Put {option} in a bucket: gs://BUCKET/runs/a.")
        if not is_url(self.install) and not Path(self.install).exists():
            raise InputError(f"cloud.install is {self.install!r}, which is neither a URL nor a wheel or a folder here.")
        for folder in filter(Path.is_dir, map(Path, job.inputs)):
            if ignored := _first_git_ignored(folder):
                advice = f"Put an empty file named .skyignore in {folder}."
                raise InputError(f"SkyPilot would not upload {folder / ignored}, because git ignores it. {advice}")
        for name in self.secrets:
            if name not in os.environ:
                raise InputError(f"cloud.secrets names {name}, which is not set here.")

    def render(self, job: Job) -> str:
        uses_tpu = self.is_tpu and job.recipe is not None
        resources: dict[str, Any] = {
            "infra": self.infra or ("gcp" if uses_tpu else None),
            "accelerators": self.accelerators if job.recipe else None,
            "cpus": self.cpus,
            "memory": self.memory,
            "disk_size": self.disk_gb,
            "use_spot": self.spot,
            "job_recovery": {"max_restarts_on_errors": self.restarts, "recover_on_exit_codes": [Stopped.exit_code]},
        }
        if uses_tpu and "v5litepod" in str(self.accelerators):
            resources["accelerator_args"] = {"runtime_version": "v2-alpha-tpuv5-lite"}
        # Each input is uploaded to the path that it has here, so the recipe needs no change.
        matches = [sorted(glob.glob(pattern, recursive=True)) or [pattern] for pattern in job.inputs]  # noqa: PTH207
        mounts = {path: path for paths in matches for path in paths}
        if job.recipe:
            mounts[str(_REMOTE_RECIPE)] = str(job.folder / jobs.RECIPE_FILE)
        source = self.install
        if source.startswith("/"):
            source = str(_REMOTE_RECIPE.parent / Path(source).name)
            mounts[source] = self.install
        job_text = " ".join([job.out, job.recipe or "", *job.corpus_arguments])
        extras = ",".join(sorted({extra for marker, extra in _EXTRAS.items() if marker in job_text}))
        requirement = f"spanloom[{extras}] @ {source if is_url(source) else f'file://{source}'}"
        install = f"uv pip install {shlex.quote(requirement)}{' torch-tpu' if uses_tpu else ''}"
        task = {
            "name": job.name,
            "resources": drop_empty(resources),
            "num_nodes": self.nodes if job.recipe else job.parts,
            "file_mounts": mounts,
            "envs": jobs.SHUTDOWN_ENV | self.env,
            "secrets": dict.fromkeys(self.secrets),
            "setup": "\n".join(["set -e", _CREATE_VENV, _ACTIVATE_VENV, *self.setup, install, ""]),
            "run": "\n".join(["set -e", _ACTIVATE_VENV, *self._run_script(job), ""]),
        }
        return to_yaml(drop_empty(task), yaml_1_1=True)

    def submit(self, job: Job, job_file: Path) -> list[str]:
        secrets = [f"--secret={name}" for name in self.secrets]
        run_program("sky", "jobs", "launch", "--yes", "--detach-run", f"--name={job.name}", *secrets, str(job_file))
        return [job.name]

    def status(self, record: JobRecord) -> JobStatus:
        entries = _queue_entries(record["name"])
        newest = max(entries, key=lambda entry: (_is_live(entry), entry["job_id"]), default=None)
        return JobStatus(newest["status"].lower(), _is_live(newest)) if newest else JobStatus("ended")

    def logs_command(self, record: JobRecord, follow: bool) -> list[str]:
        return ["sky", "jobs", "logs", f"--name={record['name']}", "--follow" if follow else "--no-follow"]

    def cancel(self, record: JobRecord) -> None:
        # Cancel by id: given a name that two live jobs share, SkyPilot cancels neither.
        if ids := [str(entry["job_id"]) for entry in _queue_entries(record["name"]) if _is_live(entry)]:
            run_program("sky", "jobs", "cancel", "--yes", *ids)

    def _run_script(self, job: Job) -> list[str]:
        """Return the shell lines that start the job on each node."""
        python = shlex.quote(self.python)
        arguments = shlex.join(job.python_arguments(_REMOTE_RECIPE))
        if not job.recipe:
            return [f'{python} {arguments} --shard="$SKYPILOT_NODE_RANK/{job.parts}"']
        if self.nodes == 1 and not self.is_tpu:
            return [f"{python} {arguments}"]
        lines = ['nodes=$(echo "$SKYPILOT_NODE_IPS" | wc -l); leader=$(echo "$SKYPILOT_NODE_IPS" | head -n 1)']
        if self.is_tpu:  # Export the host's topology and WORLD_SIZE. The assignment fails if torch-tpu does.
            lines += [f"tpu_env=$({python} -m torch.tpu.distributed)", 'set -a; eval "$tpu_env"; set +a']
        processes = '"$WORLD_SIZE"' if self.is_tpu else self.processes_per_node
        options = '--nnodes="$nodes" --node-rank="$SKYPILOT_NODE_RANK" --master-addr="$leader"'
        options += f" --master-port={jobs.MASTER_PORT} --nproc-per-node={processes}"
        return [*lines, f"{python} -m {jobs.TORCHRUN} {options} {jobs.escape_dollars(arguments)}"]


def _queue_entries(name: str) -> list[dict[str, Any]]:
    try:
        output = run_program("sky", "jobs", "queue", "--all", "--output=json")
    except SpanloomError as error:
        if "No in-progress managed jobs" not in str(error):  # SkyPilot's controller stops when it has no jobs.
            raise
        return []
    array = re.search(r"^\[.*", output, re.MULTILINE | re.DOTALL)  # Log lines may come before the JSON.
    return [entry for entry in json.loads(array[0]) if entry["job_name"] == name] if array else []


def _is_live(entry: dict[str, Any]) -> bool:
    return not re.fullmatch("SUCCEEDED|CANCELLED|FAILED.*", entry["status"])


def _first_git_ignored(folder: Path) -> str | None:
    """Return a file that SkyPilot would skip because git ignores it. A wholly ignored folder is still uploaded."""
    if (folder / ".skyignore").exists():
        return None
    options = ["-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        names = run_program("git", "-C", str(folder), "ls-files", *options)
    except SpanloomError:  # There is no repository, or no git.
        return None
    return next((name for name in names.split("\0") if name not in ("", "./")), None)
