"""Validates task files against SkyPilot's schema. No SkyPilot server is started, and no cloud is contacted."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from torch.distributed.elastic.agent.server.local_elastic_agent import macros

import spanloom
from spanloom import InputError
from spanloom.launch.submission import submit_corpus
from tests.conftest import require_program
from tests.helpers import write_files

pytestmark = pytest.mark.slow

VALIDATE_SCRIPT = """
import json, sys, yaml
def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("offline")
sys.addaudithook(refuse)
from sky.utils import common_utils, schemas
def is_valid(task):
    try:
        common_utils.validate_schema(task, schemas.get_task_schema(), "")
        common_utils.validate_schema(task["resources"], schemas.get_resources_schema(), "")
    except ValueError as error:
        return str(error)
    return True
print(json.dumps([is_valid(yaml.safe_load(text)) for text in json.load(sys.stdin)]))
"""
OUT = "gs://bucket/runs/it's $(x)"


def dry_run(recipe, cluster, **settings):
    to = cluster(cloud={"install": "git+https://example.org/spanloom"} | settings)
    return spanloom.submit(recipe, to=to, out=OUT, dry_run=True)[0]


def test_the_skypilot_schema_accepts_the_task_files(recipe, cluster, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "not-to-be-seen")
    settings = {
        "infra": "aws/us-east-1",
        "accelerators": "H100:8",
        "nodes": 2,
        "spot": True,
        "disk_gb": 500,
        "cpus": "8+",
    }
    settings |= {"secrets": ["HF_TOKEN"], "env": {"A": "on"}, "setup": "echo ready", "install": tmp_path}
    files = [dry_run(recipe, cluster, **case)["file"] for case in ({"accelerators": "tpu-v6e-8"}, {}, settings)]
    to = tmp_path / "cluster.yaml"
    corpus_job = submit_corpus(to, parts=4, dry_run=True, files=["gs://b/*.gz"], tokenizer=str(tiny_model), out=OUT)
    files.append(corpus_job["file"])
    assert not any("not-to-be-seen" in file for file in files)
    files.append(files[2].replace("use_spot", "spot"))
    python = Path(require_program("sky")).with_name("python")
    environment = os.environ | {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    process = subprocess.run(
        [python, "-c", VALIDATE_SCRIPT], input=json.dumps(files), capture_output=True, text=True, env=environment
    )
    assert not process.returncode, process.stderr
    *verdicts, misspelt_verdict = json.loads(process.stdout.splitlines()[-1])
    assert verdicts == [True] * 4 and "spot" in misspelt_verdict


def test_the_run_script_passes_each_node_its_rank_and_does_not_expand_the_output_path(recipe, cluster, tmp_path):
    (tmp_path / "spanloom-venv/bin").mkdir(parents=True)
    (tmp_path / "spanloom-venv/bin/activate").write_text('python() { printf "%s\\n" "$@"; }')
    job = dry_run(recipe, cluster, accelerators="A100:4", nodes=2)
    task_file = YAML(typ="safe").load(job["file"])
    node_env = {"HOME": str(tmp_path), "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2", "SKYPILOT_NODE_RANK": "1"}
    arguments = subprocess.check_output(
        ["bash", "-c", task_file["run"]], env=os.environ | node_env, text=True
    ).splitlines()
    assert {"--nnodes=2", "--node-rank=1", "--master-addr=10.0.0.1", "--nproc-per-node=4"} <= set(arguments)
    assert macros.substitute(arguments[-1:], "0") == [f"--out={OUT}"]
    assert str(tmp_path / "rows.csv") in task_file["file_mounts"] and "spanloom[gcs]" in task_file["setup"]
    assert job["plan"]["hardware"]["price_per_hour"] == pytest.approx(8 * 1.48) and job["plan"]["cost"] > 0


def test_jobs_that_cannot_work_in_a_cloud_are_rejected(recipe, cluster, tmp_path):
    with pytest.raises(InputError, match="would vanish with its machine"):
        spanloom.submit(recipe, to=cluster(cloud={"install": "."}), out=tmp_path / "run", dry_run=True)
    for old, nearest in (("v2-8", "tpu-v5litepod-4"), ("tpu-v3-8", "tpu-v6e-4")):
        with pytest.raises(InputError, match=f"v5e or newer.*{nearest}"):
            dry_run(recipe, cluster, accelerators=old)
    archived = ["checkpoints.archive.to=/home/me/archive"]
    with pytest.raises(InputError, match=r"vanish with its machine\. Put checkpoints\.archive\.to"):
        spanloom.submit(recipe, archived, to=cluster(cloud={"install": "."}), out=OUT, dry_run=True)
    with pytest.raises(InputError, match="neither a URL nor a wheel"):
        dry_run(recipe, cluster, install="./spanlom")


def test_every_input_is_uploaded_or_the_job_is_rejected(recipe, cluster, tiny_model, tmp_path):
    rows = (tmp_path / "rows.csv").read_text()
    write_files(tmp_path, {"x/a.csv": rows, "x/y/z/b.csv": rows})
    recipe.write_text(recipe.read_text().replace("rows.csv", "x/**/*.csv").replace(str(tiny_model), "./model"))
    shutil.copytree(tiny_model, tmp_path / "model")
    mounts = YAML().load(dry_run(recipe, cluster)["file"])["file_mounts"]
    assert {f"{tmp_path}/x/a.csv", f"{tmp_path}/x/y/z/b.csv"} <= set(mounts)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text("*.safetensors\n")
    with pytest.raises(InputError, match=r"would not upload .*model\.safetensors"):
        dry_run(recipe, cluster)


def test_a_tpu_job_starts_a_rank_for_each_chip_and_a_stop_is_not_an_error(recipe, cluster, tmp_path):
    (tmp_path / "spanloom-venv/bin").mkdir(parents=True)
    (tmp_path / "spanloom-venv/bin/activate").write_text(
        "python() {\n"
        '  if [ "$2" = torch.tpu.distributed ]; then printf \'TORCH_TPU_TOPOLOGY="2,4,1"\\nWORLD_SIZE=8\\n\'\n'
        '  else printenv TORCH_TPU_TOPOLOGY; printf "%s\\n" "$@"; return 75; fi\n'
        "}"
    )
    task_file = YAML(typ="safe").load(dry_run(recipe, cluster, accelerators="tpu-v6e-8")["file"])
    node_env = {"HOME": str(tmp_path), "SKYPILOT_NODE_IPS": "127.0.0.1", "SKYPILOT_NODE_RANK": "0"}
    process = subprocess.run(
        ["bash", "-c", task_file["run"]], env=os.environ | node_env, capture_output=True, text=True
    )
    assert {"2,4,1", "spanloom.launch.torchrun", "--nnodes=1", "--nproc-per-node=8"} <= set(process.stdout.split())
    assert [process.returncode] == task_file["resources"]["job_recovery"]["recover_on_exit_codes"]


@pytest.mark.parametrize(
    ("accelerators", "nodes"),
    [("tpu-v6e-16", 1), ("v5e-256", 1), ("v5p-16", 1), ("v6e-8", 2), ("v3-32", 1), ("v4-32", 1)],
)
def test_a_tpu_job_on_several_hosts_is_refused_with_a_type_that_works(recipe, cluster, accelerators, nodes):
    with pytest.raises(InputError, match="one host") as refusal:
        dry_run(recipe, cluster, accelerators=accelerators, nodes=nodes)
    advised = re.findall(r"tpu-v\w+-\d+", str(refusal.value))[-1]
    assert f"accelerators: {advised}" in dry_run(recipe, cluster, accelerators=advised)["file"].replace('"', "")
