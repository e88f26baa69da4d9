import sys

import pytest

from spanloom.devices.ranks import Ranks, ranks_from_launcher
from tests.helpers import started
from tests.services import free_port

JOIN = """
from spanloom.devices import group, ranks
group._REPORT_SECONDS = 0.5
with group.join_group(ranks.ranks_from_launcher()):
    pass
"""


@pytest.mark.slow
def test_a_rank_says_whom_it_waits_for(monkeypatch):
    lone_ranks = [Ranks(rank, 3, rank, 3, "127.0.0.1", free_port()) for rank in (0, 2)]
    commands = [
        ([sys.executable, "-c", JOIN], rank.environment() | {"GLOO_SOCKET_IFNAME": "lo"}) for rank in lone_ranks
    ]
    with started(commands) as processes:
        leader, follower = (next(line for line in process.stderr if "is waiting" in line) for process in processes)
    assert f"Rank 0 of 3 is waiting at 127.0.0.1:{lone_ranks[0].port} for rank 1, 2 to" in leader
    assert "Rank 2 of 3" in follower and "for rank 0 to" in follower

    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "3"}
    for name, value in (lone_ranks[0].environment() | slurm).items():
        if name not in leader:  # Follow the advice on how to run alone.
            monkeypatch.setenv(name, value)
    assert ranks_from_launcher() is None
