import json

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import spanloom
from spanloom import InputError
from spanloom.batching.ragged import Ragged
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryPlan
from spanloom.estimates import speeds, timing
from spanloom.estimates.accelerators import chips, find_machine
from spanloom.models.architectures import PRESETS
from spanloom.models.weights import fresh_model
from spanloom.planning.flops import training_flops
from spanloom.tasks.examples import Example, HeadTargets
from tests.helpers import CPU, TINY, TINY_1_1, TINY_BERT, random_examples

MASKED = Example(np.arange(5, 45), head_targets={"masked_lm": HeadTargets(np.arange(6), np.arange(6))})


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.05)


@pytest.mark.parametrize("config", [TINY, TINY_1_1, TINY_BERT.changed(heads={"masked_lm": True})], ids=range(3))
def test_flops_are_those_that_torch_counts(config, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    example, model = (
        MASKED if config.model_type == "bert" else random_examples([(40, 9)])[0],
        fresh_model(config, 0, CPU),
    )
    with FlopCounterMode(display=False) as counter:
        sum(model(Ragged(100)([example])[0]).values()).backward()
    assert training_flops(config.shape, example) == counter.get_total_flops()


@pytest.mark.slow
def test_a_plan_counts_what_the_run_then_does_and_writes_nothing(recipe, tmp_path):
    before = {*tmp_path.rglob("*")}
    plan = spanloom.plan(recipe, ["hardware.price_per_hour=7200", "train.steps=42"])
    assert {*tmp_path.rglob("*")} == before and json.dumps(plan)
    results = spanloom.run(recipe, ["train.steps=42"], out=tmp_path / "run")
    assert (plan["parameters"], plan["train"]["steps"]) == (results["parameters"], 42)
    assert plan["train"]["tokens"] == pytest.approx(results["train"]["tokens"], rel=0.03)
    assert plan["validation"]["times"] == len(list((tmp_path / "run").glob("eval/validation/*.json"))) == 11
    assert plan["cost"] == pytest.approx(2 * sum(plan[stage]["seconds"] for stage in ("train", "validation", "test")))
    assert [plan["basis"][key][0] for key in ("train.seconds", "memory.bytes", "test.seconds")] == [
        "measured",
        "measured",
        "extrapolated",
    ]
    again = spanloom.plan(recipe, ["train.steps=42"], utilization=tmp_path / "run")
    assert again["train"]["seconds"] == pytest.approx(results["train"]["seconds"], rel=0.05)
    with pytest.raises(InputError, match="does not carry over"):
        spanloom.plan(recipe, utilization=tmp_path / "run", on="H100")

    record = json.loads((tmp_path / "run/run.json").read_text())
    record["hardware"] |= {"device": "cuda", "processor": "NVIDIA A100-SXM4-80GB", "precision": "bf16"}
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    faster = spanloom.plan(
        recipe, ["train.steps=42", "hardware.precision=bf16"], utilization=tmp_path / "run", on="2xH100"
    )
    assert faster["train"]["seconds"] == pytest.approx(again["train"]["seconds"] * 312 / 989 / 2)


def test_it_makes_the_checks_of_a_run(recipe):
    with pytest.raises(InputError, match="no column 'txt'"):
        spanloom.plan(recipe, ["tasks.kinds.input={txt}"], measure=False)


def test_no_measure_builds_no_model_and_a_model_too_large_is_timed_by_a_layer(recipe, tiny_bert, monkeypatch):
    built = []
    monkeypatch.setattr(speeds, "model_from_tensors", None)
    monkeypatch.setattr(speeds, "fresh_model", lambda config, *rest: built.append(config) or fresh_model(config, *rest))
    assert spanloom.plan(recipe, measure=False)["basis"]["train.seconds"][0] == "extrapolated" and not built
    monkeypatch.setattr(Hardware, "total_memory", 10**7)
    keys = [
        "model.preset=bert-tiny",
        f"model.tokenizer={tiny_bert}",
        "model.num_hidden_layers=60",
        "train.optimizer=adafactor",
    ]
    plan = spanloom.plan(recipe, keys)
    assert [config.num_hidden_layers for config in built] == [2] and plan["train"]["seconds"] > 0
    assert "on one layer" in plan["basis"]["train.seconds"][1]
    assert not plan["memory"]["fits"] and "GiB on each device" in plan["memory"]["advice"]


@pytest.mark.parametrize(
    ("name", "tflops", "devices"),
    [
        ("8xH100", 989, 8),
        ("h100:4", 989, 4),
        ("A100-80GB", 312, 1),
        ("v3-8", 123, 4),
        ("tpu-v5litepod-8", 197, 8),
        ("2xv4", 275, 2),
    ],
)
def test_hardware_has_its_usual_names(name, tflops, devices):
    machine = find_machine(name, chips())
    assert (machine.chip.tflops, machine.devices) == (tflops, devices) and machine.chip.source and machine.chip.date


def test_the_table_and_the_share_of_the_peak_can_be_overridden(recipe, tmp_path):
    (tmp_path / "mine.yaml").write_text("h100: {price: 2}\nmine: {tflops: 1e-6, precision: fp32, memory: 1}\n")
    assert spanloom.plan(recipe, on="4xH100", accelerators=tmp_path / "mine.yaml")["hardware"]["price_per_hour"] == 8
    plan = spanloom.plan(recipe, on="mine", accelerators=tmp_path / "mine.yaml", utilization="50%")
    assert plan["train"]["seconds"] == pytest.approx(plan["train"]["flops"] / 5e5) and plan["cost"] is None
    for name in ("0xH100", "A100-80", "B9"):
        with pytest.raises(InputError, match="There is no hardware"):
            spanloom.plan(recipe, on=name)


@pytest.mark.parametrize(
    ("preset", "on", "batch", "published"),
    [("base", "A100-80GB", 128, 0.56), ("small", "8xA100-80GB", 2048, 2048 / 3168)],
)
def test_the_table_is_within_a_third_of_nanot5_s_and_t5x_s_runs(preset, on, batch, published):
    config, machine = PRESETS[f"t5-1.1-{preset}"], find_machine(on, chips())
    work = speeds.Work(batch * (512 + 114), batch * training_flops(config.shape, random_examples([(512, 114)])[0]))
    room = DeviceCapacity("cuda", 80 * 2**30, machine.devices, "bf16", True)
    (seconds,) = speeds.stated(config, [work], machine, room, MemoryPlan(0), None, {}).steps
    print(f"{preset} on {on}: {seconds:.3f} s a step, and {published:.3f} was published")
    assert seconds == pytest.approx(published, rel=1 / 3)


def test_a_recipe_in_fp32_is_planned_at_the_peak_for_that(recipe):
    half, full = (spanloom.plan(recipe, [f"hardware.precision={own}"], on="A100") for own in ("auto", "fp32"))
    assert (half["hardware"]["precision"], full["hardware"]["precision"]) == ("bf16", "fp32")
    assert full["train"]["seconds"] == pytest.approx(16 * half["train"]["seconds"])
    with pytest.raises(InputError, match="no peak in fp32"):
        spanloom.plan(recipe, ["hardware.precision=fp32"], on="v5e-8")
