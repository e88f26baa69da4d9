"""Tests of `submit` and cluster files that need no cluster."""

import os
import re
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

import spanloom
from spanloom import InputError
from spanloom.launch.jobs import jobs_folder
from spanloom.launch.slurm import Slurm

pytestmark = pytest.mark.slow

MAIN_WITHOUT_NETWORK = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("It tried to connect to", arguments, file=sys.stderr)
        os._exit(9)
sys.addaudithook(refuse)
from spanloom.cli.app import main
main()
"""


def test_a_frozen_recipe_names_a_commit_and_runs_with_no_connection(recipe, cluster, tmp_path):
    overrides = ["model={preset: t5-1.1-small, tokenizer: google-t5/t5-small, d_model: 16, d_ff: 16, num_layers: 1}"]
    to = cluster(slurm={"gpus": "a100:1"}, price_per_hour=2)
    (job,) = spanloom.submit(recipe, [*overrides, "train.steps=1"], to=to, out=tmp_path / "run", dry_run=True)
    assert not jobs_folder().exists() and not (tmp_path / "run").exists()
    assert "export HF_HUB_OFFLINE=1" in job["file"]
    assert job["plan"]["cost"] == pytest.approx(job["plan"]["seconds"] / 1800)
    assert re.fullmatch("google-t5/t5-small@[0-9a-f]{40}", YAML().load(job["recipe"])["model"]["tokenizer"])
    (tmp_path / "frozen.yaml").write_text(job["recipe"])
    command = [sys.executable, "-c", MAIN_WITHOUT_NETWORK, "run", tmp_path / "frozen.yaml", "--out", tmp_path / "run"]
    environment = {key: value for key, value in os.environ.items() if key != "SPANLOOM_OFFLINE"}
    process = subprocess.run(command, env=environment | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("90", 5400), ("10:30", 630), ("2:00:00", 7200), ("1-2", 93_600), ("1-0:30", 88_200), ("23h", 82_800)],
)
def test_times_are_read_as_slurm_reads_them(time, seconds):
    assert Slurm(time=time).time_seconds == seconds


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({}, "one of the sections"),
        ({"slurm": {}, "cloud": {}}, "one of the sections"),
        ({"slurm": {"partiton": "a"}}, "partition"),
        ({"slurm": {"account": "a\ntouch hit"}}, "slurm.account.*one line"),
        ({"slurm": {"time": "soon"}}, "slurm.time"),
        ({"slurm": {"warning": "10:00"}}, "slurm.warning"),
        ({"slurm": {"time": "4m"}}, "slurm.warning.*shorter"),
        ({"slurm": {"env": {"A B": "1"}}}, "slurm.env"),
        ({"slurm": {"options": ["--comment=it's"]}}, "slurm.options.*quot"),
        ({"slurm": {"container": "apptainer exec 'a"}}, "slurm.container.*quot"),
        ({"kubernetes": {}}, "kubernetes.image"),
    ],
)
def test_an_invalid_cluster_file_is_rejected_with_the_key_named(recipe, cluster, tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        spanloom.submit(recipe, to=cluster(**sections), out=tmp_path / "run", dry_run=True)


def test_recipe_errors_are_raised_before_submitting(recipe, cluster, tmp_path):
    with pytest.raises(InputError, match="no column 'txt'"):
        spanloom.submit(recipe, ["tasks.kinds.input=a {txt}"], to=cluster(slurm={}), out=tmp_path / "run")
    with pytest.raises(InputError, match="won't fit on 1xT4"):
        overrides = ["model={preset: t5-1.1-xxl}"]
        spanloom.submit(recipe, overrides, to=cluster(slurm={"gpus": 1}, accelerator="T4"), out=tmp_path / "run")
    assert not jobs_folder().exists()
