import json

import numpy as np
import pytest
import torch

import spanloom
from spanloom import SpanloomError
from spanloom.devices.failures import is_out_of_memory
from spanloom.devices.group import Group
from spanloom.devices.heartbeat import HeartbeatMonitor
from spanloom.devices.ranks import Ranks
from spanloom.devices.settings import HardwareSettings
from spanloom.distributed import worker_group
from spanloom.models.t5.model import T5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("MPS backend out of memory (MPS allocated: 17.1 GB, max allowed: 18.1 GB).", True),
        ("Invalid buffer size: 24.00 GB", True),
        ("to_copy(): the TPU ran out of memory while allocating tensor float32[4, 8]", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_each_device_has_its_own_words_for_a_failed_allocation(text, expected):
    assert is_out_of_memory(RuntimeError(text)) == expected


@pytest.mark.parametrize("allocate", [torch.empty, np.empty], ids=["torch", "numpy"])
def test_a_failed_allocation_on_the_cpu_halves_the_micro_batch(recipe, tmp_path, monkeypatch, log_text, allocate):
    forward = T5.forward

    def allocate_too_much_once(*_):
        monkeypatch.setattr(T5, "forward", forward)
        allocate(2**58)

    monkeypatch.setattr(T5, "forward", allocate_too_much_once)
    results = spanloom.run(recipe, ["train.steps=2", "evaluate.limit=2", "evaluate.test_limit=2"], out=tmp_path / "run")
    assert "Step 1 ran out of memory. The run resumes from step 0, with micro-batches of" in log_text()
    assert results["train"]["steps"] == 2 and json.loads((tmp_path / "run/run.json").read_text())["ran_out_of_memory"]


def test_a_failed_collective_is_reported_with_its_cause(monkeypatch):
    def fail(_worker):
        raise RuntimeError(
            "NCCL error in: NCCLUtils.cpp:77, invalid usage\nLast error:\nDuplicate GPU detected : rank 0 and rank 1\n"
            "Exception raised from create at NCCLUtils.cpp:77 (most recent call first):\nframe #0: c10::Error::Error"
        )

    heartbeat = HeartbeatMonitor(Ranks(), torch.distributed.HashStore())
    heartbeat.shut_down(0)
    monkeypatch.setattr(worker_group.time, "sleep", lambda _: None)
    workers = worker_group.WorkerGroup(Group(heartbeat=heartbeat), HardwareSettings(device="cpu"))
    with pytest.raises(SpanloomError, match=r"invalid usage .* Duplicate GPU detected : rank 0 and rank 1\. Run it"):
        workers.call(fail)
