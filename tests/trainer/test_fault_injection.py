import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_short_fault_campaign(s3):
    command = [sys.executable, "-m", "benchmarks.faults", "--local", "8", "--s3", "2", "--others", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert (counts["kills"], counts["full disks"], counts["outages"]) == (10, 1, 1)
