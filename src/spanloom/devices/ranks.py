"""Reads this process's rank from the environment that torchrun or srun sets. This module does not import torch."""

import os
import re
from typing import NamedTuple

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Ranks(NamedTuple):
    """This process's rank in the job and on its machine, and the address of the rendezvous."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: str = ""
    port: int = 0

    def environment(self) -> dict[str, str]:
        return dict(zip(_VARIABLES, map(str, self), strict=True))


def ranks_from_launcher() -> Ranks | None:
    """Return the ranks that a launcher has assigned, or None if this process runs alone."""
    env = os.environ
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        rank = int(env["RANK"] or 0)
        size = int(env["WORLD_SIZE"] or 1)
        local_rank = int(env.get("LOCAL_RANK") or 0)
        local_size = int(env.get("LOCAL_WORLD_SIZE") or 1)
        host = env["MASTER_ADDR"]
        port = int(env["MASTER_PORT"])
    elif {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"} <= env.keys() and not _was_typed_in_srun_shell():
        rank = int(env["SLURM_PROCID"])
        size = int(env["SLURM_STEP_NUM_TASKS"])
        local_rank = int(env["SLURM_LOCALID"])
        local_size = int(re.findall(r"\d+", env["SLURM_STEP_TASKS_PER_NODE"])[0])
        host = env.get("MASTER_ADDR") or ("127.0.0.1" if local_size == size else _first_slurm_node())
        port = int(env.get("MASTER_PORT") or _slurm_port())
    else:
        return None
    return Ranks(rank, size, local_rank, local_size, host, port) if size > 1 else None


def _was_typed_in_srun_shell() -> bool:
    """Return whether this command comes from the shell of `srun --pty bash`, whose other tasks will never run it.

    An srun that is typed in that shell passes SLURM_PTY_PORT on to its tasks, so the variable alone does not tell.
    But task 0 leads its process group, and an interactive shell gives each command a new one.
    """
    is_first_task = os.environ["SLURM_PROCID"] == "0"
    return "SLURM_PTY_PORT" in os.environ and is_first_task and os.environ.get("SLURM_TASK_PID") != str(os.getpgrp())


def _first_slurm_node() -> str:
    """Return the first name in a node list such as gpu[07-09,12],big3. A container has no scontrol to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).partition(",")[0]


def _slurm_port() -> int:
    """Return a port below the ephemeral range that differs between job steps, since they may share a node."""
    return 20_000 + (97 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])) % 12_000
