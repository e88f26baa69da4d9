"""Runs a job on Kubernetes: an Indexed Job with a pod per node, a headless Service, and a ConfigMap for the recipe."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.launch import jobs
from spanloom.launch.jobs import RECIPE_FILE, Job, JobRecord, JobStatus, Line, drop_empty, escape_dollars
from spanloom.recipe.loading import to_yaml
from spanloom.settings import Natural
from spanloom.storage.cache import cache_folder
from spanloom.tasks.benchmarks.fetching import data_folder

RECIPE_MOUNT = Path("/etc/spanloom")


class Kubernetes(jobs.Launcher):
    JOB_FILE = "job.yaml"
    image: Line
    namespace: Line | None = None
    context: Line | None = None
    gpus: Natural = 0  # Per pod.
    cpus: Line | None = None
    memory: Line | None = None
    volumes: dict[Annotated[Line, Field(pattern=r"^/.")], Line] = Field(default_factory=dict)  # Mount path: claim name.
    secrets: jobs.OneOrMore = Field(default_factory=list)  # Secrets whose keys become environment variables.
    service_account: Line | None = None
    node_selector: dict[Line, Line] = Field(default_factory=dict)
    restarts: Natural = 20

    @property
    def processes_per_node(self) -> int:
        return self.gpus or 1

    @property
    def device(self) -> str | None:
        return "cuda" if self.gpus else None

    def pin_context(self) -> Self:
        """Return a copy with kubectl's current context and namespace, to find the job after those change."""
        try:
            (current,) = json.loads(self._kubectl("config", "view", "--minify", "--output=json"))["contexts"]
        except SpanloomError:  # Inside a cluster there is no context.
            return self
        namespace = self.namespace or current["context"].get("namespace", "default")
        return self.model_copy(update={"context": current["name"], "namespace": namespace})

    def check(self, job: Job) -> None:
        for option, path in job.outputs.items():
            if not self._pods_can_reach(path):
                raise InputError(f"{path} would vanish with its pod. Put {option} in kubernetes.volumes or a bucket.")
        for path in job.inputs:
            if not self._pods_can_reach(path):
                raise InputError(f"No pod can read {path}. Put it under one of kubernetes.volumes, or in a bucket.")

    def render(self, job: Job) -> str:
        labels = {"spanloom/job": job.name}
        metadata = drop_empty({"name": job.name, "labels": labels, "namespace": self.namespace})
        ports = [{"name": "ranks", "port": jobs.MASTER_PORT}]
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels, "ports": ports}
        pod_count = self.nodes if job.recipe else job.parts
        failure_rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [Stopped.exit_code]}},
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [InputError.exit_code]}},
        ]
        job_spec = {
            "completionMode": "Indexed",
            "completions": pod_count,
            "parallelism": pod_count,
            "backoffLimit": self.restarts * pod_count,
            "podFailurePolicy": {"rules": failure_rules},
            "template": {"metadata": {"labels": labels}, "spec": self._pod_spec(job)},
        }
        manifests = [
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {RECIPE_FILE: job.recipe or ""}},
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job_spec},
        ]
        return "\n---\n".join(to_yaml(manifest, yaml_1_1=True) for manifest in manifests)

    def submit(self, job: Job, job_file: Path) -> list[str]:
        self._kubectl("delete", "job", job.name, "--ignore-not-found")  # An ended job may still have this name.
        self._kubectl("apply", "--validate=strict", f"--filename={job_file}")
        return [job.name]

    def status(self, record: JobRecord) -> JobStatus:
        output = self._kubectl("get", "job", record["name"], "--ignore-not-found", "--output=json")
        if not output.strip():
            return JobStatus("ended")
        status = json.loads(output).get("status", {})
        conditions = {entry["type"] for entry in status.get("conditions", ()) if entry["status"] == "True"}
        if conditions & {"Complete", "Failed"}:
            return JobStatus("completed" if "Complete" in conditions else "failed")
        return JobStatus("running" if status.get("ready") else "pending", is_live=True)

    def logs_command(self, record: JobRecord, follow: bool) -> list[str]:
        options = [f"--selector=spanloom/job={record['name']}", "--tail=-1", "--prefix", "--max-log-requests=256"]
        return self._kubectl_command("logs", *options, *(["--follow"] if follow else []))

    def cancel(self, record: JobRecord) -> None:
        self._kubectl("delete", "job,service,configmap", record["name"], "--ignore-not-found", "--wait=false")

    def _kubectl(self, *arguments: str) -> str:
        return jobs.run_program(*self._kubectl_command(*arguments))

    def _kubectl_command(self, *arguments: str) -> list[str]:
        scope = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{key}={value}" for key, value in scope.items() if value), *arguments]

    def _pods_can_reach(self, location: str) -> bool:
        path = Path(os.path.normpath(location.removeprefix("file://")))
        return jobs.is_in_bucket(location) or any(path.is_relative_to(mount) for mount in self.volumes)

    def _pod_spec(self, job: Job) -> dict[str, Any]:
        pod_index = "$(JOB_COMPLETION_INDEX)"
        arguments = list(map(escape_dollars, job.python_arguments(RECIPE_MOUNT / RECIPE_FILE)))
        if not job.recipe:
            arguments.append(f"--shard={pod_index}/{job.parts}")
        elif self.nodes > 1:
            options = [f"--nnodes={self.nodes}", f"--nproc-per-node={self.processes_per_node}"]
            options += [f"--master-addr={job.name}-0.{job.name}", f"--master-port={jobs.MASTER_PORT}"]
            torchrun = ["-m", jobs.TORCHRUN, *options, f"--node-rank={pod_index}"]
            arguments = [*torchrun, *map(escape_dollars, arguments)]  # Escape again: torchrun expands them too.
        env = jobs.SHUTDOWN_ENV | self._cache_env(job) | self.env
        limits = {"cpu": self.cpus, "memory": self.memory, "nvidia.com/gpu": self.gpus if job.recipe else 0}
        volumes: dict[str, dict[str, Any]] = {
            str(RECIPE_MOUNT): {"configMap": {"name": job.name}},
            "/dev/shm": {"emptyDir": {"medium": "Memory"}},  # NCCL needs more shared memory than a container gets.
            **{path: {"persistentVolumeClaim": {"claimName": claim}} for path, claim in self.volumes.items()},
        }
        container = {
            "name": "spanloom",
            "image": self.image,
            "command": [escape_dollars(self.python), *arguments],
            "env": [{"name": name, "value": escape_dollars(value)} for name, value in env.items()],
            "envFrom": [{"secretRef": {"name": name}} for name in self.secrets],
            "resources": {"limits": drop_empty(limits)},
            "volumeMounts": [{"name": f"volume-{i}", "mountPath": path} for i, path in enumerate(volumes)],
        }
        pod = {
            "restartPolicy": "Never",
            "subdomain": job.name,  # With the headless Service, this lets the pods find each other by name.
            "terminationGracePeriodSeconds": jobs.GRACE_SECONDS,
            "serviceAccountName": self.service_account,
            "nodeSelector": self.node_selector,
            "containers": [container],
            "volumes": [{"name": f"volume-{i}"} | source for i, source in enumerate(volumes.values())],
        }
        return drop_empty(pod)

    def _cache_env(self, job: Job) -> dict[str, str]:
        """Point the pods at the caches that `submit` filled, if those are on a volume. Otherwise the pods download."""
        from huggingface_hub.constants import HF_HUB_CACHE

        caches = {"HF_HUB_CACHE": str(HF_HUB_CACHE), "SPANLOOM_DATA": str(data_folder().absolute())}
        caches["SPANLOOM_CACHE"] = str(cache_folder().absolute())  # It records the files that match each hf:// pattern.
        shared = {name: path for name, path in caches.items() if self._pods_can_reach(path)}
        return shared | ({"HF_HUB_OFFLINE": "1"} if shared == caches and job.recipe else {})
