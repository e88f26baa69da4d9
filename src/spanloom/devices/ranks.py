"""Where this process stands among those that torchrun or srun has started. This needs no torch."""

import os
import re
from typing import NamedTuple

_KEYS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # the processes on this machine
    host: str = ""  # where they meet
    port: int = 0

    def environment(self) -> dict[str, str]:
        return dict(zip(_KEYS, map(str, self), strict=True))


def ranks_from_launcher() -> Ranks | None:
    """None for a process that is on its own."""
    given = os.environ
    if all(key in given for key in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        numbers = (int(given.get(key) or default) for key, default in zip(_KEYS, (0, 1, 0, 1), strict=False))
        rank, size, local_rank, local_size = numbers
        ranks = Ranks(rank, size, local_rank, local_size, given["MASTER_ADDR"], int(given["MASTER_PORT"]))
    elif "SLURM_STEP_NUM_TASKS" in given and "SLURM_PROCID" in given:
        size, here = int(given["SLURM_STEP_NUM_TASKS"]), int(re.findall(r"\d+", given["SLURM_STEP_TASKS_PER_NODE"])[0])
        host = given.get("MASTER_ADDR") or ("127.0.0.1" if here == size else _first_node(given["SLURM_STEP_NODELIST"]))
        # Below the ports that the system hands out, and another for each step that may share the node.
        port = (
            given.get("MASTER_PORT")
            or 20_000 + (97 * int(given["SLURM_JOB_ID"]) + int(given["SLURM_STEP_ID"])) % 12_000
        )
        ranks = Ranks(int(given["SLURM_PROCID"]), size, int(given["SLURM_LOCALID"]), here, host, int(port))
    else:
        return None
    return ranks if ranks.size > 1 else None


def _first_node(nodes: str) -> str:
    """Of a list such as gpu[07-09,12],big3. A container has no scontrol to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
