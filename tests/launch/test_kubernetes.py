"""Tests against a real Kubernetes API server. It starts no pods, so the tests run the pods' commands themselves."""

import json
import re
import sys

import pytest

import spanloom
from spanloom import InputError, SpanloomError
from spanloom.launch.job_control import cancel_jobs, list_jobs
from spanloom.launch.jobs import MASTER_PORT
from spanloom.launch.kubernetes import RECIPE_MOUNT
from spanloom.launch.submission import submit_corpus
from tests.helpers import started
from tests.launch.clusters import kubernetes_api, run_command
from tests.services import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _api_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, kubernetes_api(tmp_path_factory.mktemp("api"), patch):
        yield


@pytest.fixture
def settings(tmp_path_factory):
    volumes = {str(tmp_path_factory.getbasetemp()): "work"}
    return {"image": "example.org/spanloom:1", "context": "local", "volumes": volumes, "python": sys.executable}


def get_resource(kind, name):
    return json.loads(run_command("kubectl", "--context=local", "get", kind, name, "--output=json"))


def test_the_pods_of_a_submitted_job_finish_the_run(recipe, cluster, settings, tmp_path):
    out = tmp_path / "$(HOME) $$ Run_1"
    environment = {"GLOO_SOCKET_IFNAME": "lo"}
    (job,) = spanloom.submit(recipe, to=cluster(kubernetes=settings | {"nodes": 2, "env": environment}), out=out)
    name = job["name"]
    port = free_port()
    spec = get_resource("job", name)["spec"]
    service = get_resource("service", name)["spec"]
    pod = spec["template"]["spec"]
    labels = spec["template"]["metadata"]["labels"]
    assert (spec["completionMode"], spec["completions"], service["clusterIP"]) == ("Indexed", 2, "None")
    assert pod["subdomain"] == name and service["selector"].items() <= labels.items()

    # Imitate the kubelet and the cluster's DNS.
    (tmp_path / "mounted").mkdir()
    for file, text in get_resource("configmap", name)["data"].items():
        (tmp_path / "mounted" / file).write_text(text)
    substitutions = {
        str(RECIPE_MOUNT): str(tmp_path / "mounted"),
        f"{name}-0.{name}": "127.0.0.1",
        f"={MASTER_PORT}": f"={port}",
    }

    def expand(word, pod_index):
        word = re.sub("|".join(map(re.escape, substitutions)), lambda match: substitutions[match[0]], word)
        expansions = {"$$": "$", "$(JOB_COMPLETION_INDEX)": str(pod_index)}
        return re.sub(r"\$\$|\$\(\w+\)", lambda match: expansions[match[0]], word)

    (container,) = pod["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    commands = [[expand(word, pod_index) for word in container["command"]] for pod_index in (0, 1)]
    with started([(command, env) for command in commands]) as processes:
        _, stderr = processes[0].communicate(timeout=200)
        assert [process.wait(30) for process in processes] == [0, 0], stderr
    assert json.loads((out / "results.json").read_text())["devices"] == 2

    assert [entry["state"] for entry in list_jobs()] == ["pending"]
    assert cancel_jobs([]) == [name] and [entry["state"] for entry in list_jobs()] == ["ended"]
    assert name not in run_command("kubectl", "--context=local", "get", "job,service,configmap")


def test_every_setting_and_a_corpus_job_pass_strict_validation(recipe, cluster, settings, tiny_model, tmp_path):
    settings |= {"gpus": 8, "cpus": 4, "memory": "64Gi", "secrets": ["hub"], "service_account": "trainer"}
    settings |= {"node_selector": {"spot": "true"}, "env": {"A": "on", "B": "1e3", "C": "010"}, "namespace": "default"}
    (job,) = spanloom.submit(recipe, to=cluster(kubernetes=settings), out=tmp_path / "عربي")
    (container,) = get_resource("job", job["name"])["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"cpu": "4", "memory": "64Gi", "nvidia.com/gpu": "8"}
    assert [variable["value"] for variable in container["env"]][-3:] == ["on", "1e3", "010"]
    assert "devices: 8" in get_resource("configmap", job["name"])["data"]["recipe.yaml"]

    files = [str(tmp_path / "rows.csv")]
    to = cluster(kubernetes=settings)
    job = submit_corpus(to, parts=3, files=files, tokenizer=str(tiny_model), out=tmp_path / "corpus")
    assert get_resource("job", job["name"])["spec"]["completions"] == 3
    with pytest.raises(SpanloomError, match=r"kubectl failed.*quantities must match"):
        spanloom.submit(recipe, to=cluster(kubernetes=settings | {"memory": "much"}), out=tmp_path / "run")
    with pytest.raises(InputError, match="would vanish with its pod"):
        spanloom.submit(recipe, to=cluster(kubernetes=settings), out="/scratch/run")


def test_a_job_is_found_after_the_kubectl_namespace_changes(recipe, cluster, settings, tmp_path):
    run_command("kubectl", "config", "use-context", "local")
    (job,) = spanloom.submit(recipe, to=cluster(kubernetes=settings | {"context": None}), out=tmp_path / "run")
    run_command("kubectl", "config", "set-context", "local", "--namespace=elsewhere")
    try:
        assert cancel_jobs([]) == [job["name"]]
    finally:
        run_command("kubectl", "config", "set-context", "local", "--namespace=default")
    assert job["name"] not in run_command("kubectl", "get", "job")
