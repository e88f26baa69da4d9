"""Runs a job on Slurm: srun starts a task per device, and the job saves and requeues itself before its time limit."""

import math
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from spanloom.errors import InputError, SpanloomError
from spanloom.launch.jobs import RECIPE_FILE, Job, JobRecord, JobStatus, Launcher, jobs_folder, run_program
from spanloom.launch.settings import Slurm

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


@dataclass(frozen=True)
class SlurmLauncher(Launcher):
    settings: Slurm
    JOB_FILE = "job.sh"
    SUPPORTS_DEPENDENCIES = True

    def check(self, job: Job) -> None:
        if not f"{job.out}{job.folder}".isprintable():
            raise InputError("--out must be one line of text.")
        for path in job.outputs.values():
            # If the job's folder is node-local too, the cluster is a single machine and nothing is lost.
            if path.startswith("memory://") or (_is_node_local(Path(path)) and not _is_node_local(job.folder)):
                raise InputError(f"{path} is local to one node, and would vanish with the job. Choose a shared disk.")

    def render(self, job: Job) -> str:
        slurm = self.settings
        env = ({"HF_HUB_OFFLINE": "1"} if slurm.offline and job.recipe else {}) | slurm.env
        srun = ["srun", "--kill-on-bad-exit=1"]
        if slurm.cpus_per_process:
            env.setdefault("OMP_NUM_THREADS", str(slurm.cpus_per_process))
            srun.append(f"--cpus-per-task={slurm.cpus_per_process}")
        arguments = job.python_arguments(job.folder / RECIPE_FILE)
        command = shlex.join([*srun, *shlex.split(slurm.container or ""), slurm.python, *arguments])
        job_id = "$SLURM_JOB_ID"
        if not job.recipe:
            command += f' --shard="$SLURM_ARRAY_TASK_ID/{job.parts}"'
            # In an array's last task, $SLURM_JOB_ID is the id of the whole array.
            job_id = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
        lines = ["#!/bin/bash", *(f"#SBATCH {flag}" for flag in self._sbatch_flags(job)), "", "trap 'warned=1' USR1"]
        if slurm.setup:
            lines += ["set -e", *slurm.setup, "set +e"]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
        requeue = "" if slurm.chain else _REQUEUE_SCRIPT.format(restarts=slurm.restarts, job_id=job_id)
        return "\n".join([*lines, f"{command} &", f'{_WAIT_SCRIPT}{requeue}exit "$code"'])

    def _sbatch_flags(self, job: Job) -> list[str]:
        slurm = self.settings
        is_array = job.recipe is None  # A corpus is built by a job array.
        options = {
            "job-name": job.name,
            "partition": slurm.partition,
            "account": slurm.account,
            "time": math.ceil(slurm.time_seconds / 60),
            "nodes": 1 if is_array else slurm.nodes,
            "ntasks-per-node": 1 if is_array else slurm.processes_per_node,
            "cpus-per-task": slurm.cpus_per_process,
            "mem": slurm.memory,
            "gres": f"gpu:{slurm.gpus}" if slurm.gpu_count and not is_array else None,
            "array": f"0-{job.parts - 1}" if is_array else None,
            "output": str(job.folder).replace("%", "%%") + ("/log-%a.txt" if is_array else "/log.txt"),
            "open-mode": "append",
            "signal": f"B:USR1@{slurm.warning_seconds}",
        }
        flags = [f"--{key}={shlex.quote(str(value))}" for key, value in options.items() if value is not None]
        flags.append("--no-requeue" if slurm.chain else "--requeue")
        return flags + [shlex.join(shlex.split(option)) for option in slurm.options]

    def submit(self, job: Job, job_file: Path) -> list[str]:
        """Submit the job, or a chain of copies. A copy is dropped from the queue if the one before it succeeds."""
        ids: list[str] = []
        dependency = "?".join(f"afterok:{job_id}" for job_id in job.after_ids)
        try:
            for _ in range(self.settings.chain or 1):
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
        files = sorted(map(str, (jobs_folder() / record["name"]).glob("log*.txt")))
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
