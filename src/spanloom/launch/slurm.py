"""Runs a job on Slurm: srun starts a task per device, and the job saves and requeues itself before its time limit."""

import math
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from spanloom.errors import InputError, SpanloomError
from spanloom.launch import jobs
from spanloom.launch.jobs import Job, JobRecord, JobStatus, Launcher, Line, OneOrMore, run_program
from spanloom.settings import Count, Natural, invalid_key, parse_duration

_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")  # M, M:S, H:M:S, D-H, D-H:M or D-H:M:S
# sbatch's ways to ask for one GPU or more, such as --gpus-per-node=a100:2, -G 1 and --gres=gpu:4.
_GPU_OPTION = re.compile(r"(^|\s)(-G|--gpus(-per-\w+)?[= ]|--gres[= ](\S*,)?gpu\b)(?!\s*(\S*:)?0(\s|,|$))")
_ERROR_STATES = ("FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE")
_ENDED_STATES = ("COMPLETED", "CANCELLED", "PREEMPTED", *_ERROR_STATES)
# Forward the warning signal to srun. bash runs a trap only while it waits, and the signal ends that wait.
_WAIT_SCRIPT = """\
step=$!
trap 'warned=1; kill -USR1 "$step"' USR1
while wait "$step"; code=$?; kill -0 "$step" 2>/dev/null; do :; done
"""
# Exit code 75 means "saved and stopped". A cancelled job exits that way too, so requeue only if it is still RUNNING.
_REQUEUE_SCRIPT = """\
if [ "$code" = 75 ] || {{ [ -n "${{warned:-}}" ] && [ "$code" -gt 128 ]; }}; then
  state=$(squeue --noheader --jobs="{job_id}" --format=%T)
  if [ "$state" = RUNNING ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {restarts} ]; then
    scontrol requeue "{job_id}" || echo "This cluster forbids requeueing. Set slurm.chain, and submit again." >&2
  fi
fi
"""


def _check_shell_quoting(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError:
        raise ValueError("this is split into words like a shell command, and a quote is not closed.") from None
    return text


ShellWords = Annotated[Line, AfterValidator(_check_shell_quoting)]


class Slurm(Launcher):
    JOB_FILE = "job.sh"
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
        if round(parse_duration(self.warning)) >= min(self.time_seconds, 65_536):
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
    def gpu_count(self) -> int:
        return int(self.gpus.rpartition(":")[2])

    @property
    def processes_per_node(self) -> int:
        return self.processes or self.gpu_count or 1

    @property
    def device(self) -> str | None:
        has_gpu_option = any(map(_GPU_OPTION.search, self.options))
        return "cuda" if self.gpu_count or has_gpu_option else None

    def check(self, job: Job) -> None:
        if not f"{job.out}{job.folder}".isprintable():
            raise InputError("--out must be one line of text.")
        for path in job.outputs.values():
            # If the job's folder is node-local too, the cluster is a single machine and nothing is lost.
            if path.startswith("memory://") or (_is_node_local(Path(path)) and not _is_node_local(job.folder)):
                raise InputError(f"{path} is local to one node, and would vanish with the job. Choose a shared disk.")

    def render(self, job: Job) -> str:
        env = ({"HF_HUB_OFFLINE": "1"} if self.offline and job.recipe else {}) | self.env
        srun = ["srun", "--kill-on-bad-exit=1"]
        if self.cpus_per_process:
            env.setdefault("OMP_NUM_THREADS", str(self.cpus_per_process))
            srun.append(f"--cpus-per-task={self.cpus_per_process}")
        arguments = job.python_arguments(job.folder / jobs.RECIPE_FILE)
        command = shlex.join([*srun, *shlex.split(self.container or ""), self.python, *arguments])
        job_id = "$SLURM_JOB_ID"
        if not job.recipe:
            command += f' --shard="$SLURM_ARRAY_TASK_ID/{job.parts}"'
            # In an array's last task, $SLURM_JOB_ID is the id of the whole array.
            job_id = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
        lines = ["#!/bin/bash", *(f"#SBATCH {flag}" for flag in self._sbatch_flags(job)), "", "trap 'warned=1' USR1"]
        if self.setup:
            lines += ["set -e", *self.setup, "set +e"]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
        requeue = "" if self.chain else _REQUEUE_SCRIPT.format(restarts=self.restarts, job_id=job_id)
        return "\n".join([*lines, f"{command} &", f'{_WAIT_SCRIPT}{requeue}exit "$code"'])

    def _sbatch_flags(self, job: Job) -> list[str]:
        is_array = job.recipe is None  # A corpus is built by a job array.
        options = {
            "job-name": job.name,
            "partition": self.partition,
            "account": self.account,
            "time": math.ceil(self.time_seconds / 60),
            "nodes": 1 if is_array else self.nodes,
            "ntasks-per-node": 1 if is_array else self.processes_per_node,
            "cpus-per-task": self.cpus_per_process,
            "mem": self.memory,
            "gres": f"gpu:{self.gpus}" if self.gpu_count and not is_array else None,
            "array": f"0-{job.parts - 1}" if is_array else None,
            "output": str(job.folder).replace("%", "%%") + ("/log-%a.txt" if is_array else "/log.txt"),
            "open-mode": "append",
            "signal": f"B:USR1@{round(parse_duration(self.warning))}",
        }
        flags = [f"--{key}={shlex.quote(str(value))}" for key, value in options.items() if value is not None]
        flags.append("--no-requeue" if self.chain else "--requeue")
        return flags + [shlex.join(shlex.split(option)) for option in self.options]

    def submit(self, job: Job, job_file: Path) -> list[str]:
        """Submit the job, or a chain of copies. A copy is dropped from the queue if the one before it succeeds."""
        ids: list[str] = []
        dependency = "?".join(f"afterok:{job_id}" for job_id in job.after_ids)
        try:
            for _ in range(self.chain or 1):
                flags = [f"--dependency={dependency}", "--kill-on-invalid-dep=yes"] if dependency else []
                ids.append(run_program("sbatch", "--parsable", *flags, str(job_file)).strip().partition(";")[0])
                dependency = f"afternotok:{ids[-1]}"
        except SpanloomError:
            if ids:
                run_program("scancel", *reversed(ids))
            raise
        return ids

    def status(self, record: JobRecord) -> JobStatus:
        output = run_program("squeue", "--noheader", "--states=all", f"--name={record['name']}", "--format=%F %T")
        rows = [line.partition(" ") for line in output.splitlines()]
        states = [state for job_id, _, state in rows if job_id in record["ids"]]
        if live := [state for state in states if state not in _ENDED_STATES]:
            return JobStatus("running" if "RUNNING" in live else live[0].lower(), is_live=True)
        is_chain = len(record["ids"]) > 1 and record["parts"] == 1
        failed = [state for state in states if state != "COMPLETED"]
        if failed and not (is_chain and "COMPLETED" in states):  # Only one job of a chain needs to complete.
            return JobStatus(failed[0].lower())
        return JobStatus("completed" if states else "ended")

    def logs_command(self, record: JobRecord, follow: bool) -> list[str]:
        files = sorted(map(str, (jobs.jobs_folder() / record["name"]).glob("log*.txt")))
        if not files:
            raise InputError(f"{record['name']} has not started, and has no log yet.")
        return ["tail", "--lines=+1", *(["--follow"] if follow else []), *files]

    def cancel(self, record: JobRecord) -> None:
        for job_id in reversed(record["ids"]):  # In forward order, cancelling a job of a chain would start the next.
            with suppress(SpanloomError):
                run_program("scancel", f"--name={record['name']}", job_id)
        run_program("scancel", "--state=PENDING", f"--name={record['name']}")


def _is_node_local(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in ("/tmp", "/var/tmp", "/dev/shm"))
