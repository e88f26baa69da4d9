import re

import pytest
import torch

from spanloom.devices import cpu_precision, hardware
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryEstimator
from spanloom.devices.settings import HardwareSettings
from spanloom.models.architectures import PRESETS


@pytest.mark.parametrize(
    ("flags", "gain", "expected"),
    [
        ("avx2 f16c", 2, "fp32"),
        ("avx512f", 2, "fp32"),
        ("avx512f avx512_bf16 amx_bf16", 2, "bf16"),
        ("avx512f avx512_bf16", 2, "bf16"),
        ("avx512f avx512_bf16", 1.05, "fp32"),
    ],
)
def test_bf16_is_chosen_only_where_it_is_native_and_faster(monkeypatch, tmp_path, flags, gain, expected):
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu_precision, "kernels_available", lambda: False)
    monkeypatch.setattr(hardware, "cpu_info", lambda field: flags)
    monkeypatch.setattr(hardware, "faster_cpu_precision", cpu_precision.faster_cpu_precision.__wrapped__)
    monkeypatch.setattr(cpu_precision, "time_precisions", lambda: {"fp32": gain, "bf16": 1})
    assert Hardware.choose(HardwareSettings(device="cpu")).precision == expected
    monkeypatch.setattr(cpu_precision, "time_precisions", None)  # A later process reads the answer from the cache.
    assert Hardware.choose(HardwareSettings(device="cpu")).precision == expected


@torch.inference_mode()
def test_timing_the_precisions_works_in_inference_and_draws_no_random_numbers(monkeypatch):
    monkeypatch.setattr(cpu_precision, "_WIDTH", 16)
    state = torch.get_rng_state()
    assert cpu_precision.time_precisions().keys() == {"fp32", "bf16"}
    assert torch.equal(state, torch.get_rng_state())


def test_asking_for_emulated_bf16_warns(monkeypatch, log_text):
    monkeypatch.setattr(hardware, "cpu_info", lambda field: "avx2")
    assert Hardware.choose(HardwareSettings(device="cpu", precision="bf16")).precision == "bf16"
    assert "only emulates bf16" in log_text()


def plan(preset, gibibytes, state_copies=0, kind="cpu", devices=1, **settings):
    capacity = DeviceCapacity(kind, gibibytes * 2**30, devices, "fp32" if kind == "cpu" else "bf16", kind != "cpu")
    return MemoryEstimator(PRESETS[preset], 512, state_copies).plan_memory(capacity, HardwareSettings(**settings))


def test_micro_batches_shrink_to_fit_the_memory():
    assert plan("t5-small", 24) == plan("t5-small", 512) == (2048, False, False)
    assert (
        512 <= plan("t5-large", 16, state_copies=2).micro_batch_tokens < plan("t5-large", 16).micro_batch_tokens < 2048
    )


def test_sharding_and_activation_checkpointing_are_used_only_when_needed_or_requested():
    base, xl, xxl = (plan(f"t5-1.1-{size}", 40, 2, "cuda", 8) for size in ("base", "xl", "xxl"))
    assert not base.shard and not base.activation_checkpointing
    assert xl.shard
    assert xxl.shard and xxl.activation_checkpointing
    assert plan("t5-small", 40, kind="cuda", devices=8, shard=True, activation_checkpointing=True)[1:] == (True, True)
    assert not plan("t5-small", 40, kind="cuda", shard=True).shard


def test_the_advice_for_a_model_that_does_not_fit_lists_what_would_help():
    advice = MemoryEstimator(PRESETS["t5-1.1-xl"], 512, 2).advice(DeviceCapacity("cuda", 40 * 2**30, 1, "bf16", True))
    assert re.fullmatch(
        r"It would fit with train.optimizer=adafactor; or 2 such devices; or 5\d\.\d GiB on each device.", advice
    )


def test_a_tpu_computes_in_bf16(monkeypatch):
    monkeypatch.setattr(hardware, "device_kind", lambda settings: "tpu")
    monkeypatch.setattr(hardware, "_select_device", lambda *_: torch.device("meta"))
    assert Hardware.choose(HardwareSettings()).precision == "bf16"
    assert Hardware.choose(HardwareSettings(precision="fp32")).precision == "fp32"


def test_a_gpu_compiles_only_if_python_has_its_headers(monkeypatch, tmp_path, log_text):
    (tmp_path / "triton.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(hardware.sysconfig, "get_path", lambda name: str(tmp_path))
    assert not hardware._gpu_can_compile() and f"Compiling needs {tmp_path}/Python.h" in log_text()
    (tmp_path / "Python.h").touch()
    assert hardware._gpu_can_compile()
    monkeypatch.setenv("CC", "no-such-compiler")  # Triton then tries no other.
    assert not hardware._gpu_can_compile()
