"""Runs short versions of benchmarks/faults.py and benchmarks/storage_faults.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_runs_survive_kills_a_full_disk_and_a_storage_outage(s3, monkeypatch):
    monkeypatch.delenv("SPANLOOM_OFFLINE")  # The store is a server on loopback.
    command = [sys.executable, "-m", "benchmarks.faults", "--local", "8", "--s3", "2", "--others", "1"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    counts = json.loads(process.stdout)
    assert (counts["kills"], counts["full disks"], counts["outages"]) == (10, 1, 1)


@pytest.mark.long
def test_runs_survive_a_sample_of_each_kind_of_storage_fault():
    command = [sys.executable, "-m", "benchmarks.storage_faults", "--trials", "15"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert [sum(endings.values()) for endings in json.loads(process.stdout).values()] == [3] * 5
