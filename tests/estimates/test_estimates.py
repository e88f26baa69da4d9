"""`spanloom.plan`: its FLOP counts, its timing, and the table of accelerators."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import spanloom
from spanloom import InputError
from spanloom.batching.ragged import Ragged
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import DeviceCapacity, MemoryPlan
from spanloom.estimates import shallow, speeds, timing
from spanloom.estimates.accelerators import chips, find_machine
from spanloom.estimates.workload import Search
from spanloom.evaluation.encoder_runner import make_runner
from spanloom.models.architectures import PRESETS
from spanloom.models.t5.decoder import StaticState, TorchDecoder
from spanloom.models.weights import fresh_model
from spanloom.planning.flops import training_flops
from spanloom.tasks.examples import Example, HeadTargets
from tests.helpers import CPU, PLAIN, TINY, TINY_1_1, TINY_BERT, random_examples

MASKED_EXAMPLE = Example(np.arange(5, 45), head_targets={"masked_lm": HeadTargets(np.arange(6), np.arange(6))})


@pytest.fixture(autouse=True)
def _time_briefly(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.05)


@pytest.mark.parametrize("config", [TINY, TINY_1_1, TINY_BERT.changed(heads={"masked_lm": True})], ids=range(3))
def test_flop_counts_match_torch(config, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    example = MASKED_EXAMPLE if config.model_type == "bert" else random_examples([(40, 9)])[0]
    model = fresh_model(config, 0, CPU)
    with FlopCounterMode(display=False) as counter:
        sum(model(Ragged(100)([example])[0]).values()).backward()
    assert training_flops(config.shape, example) == counter.get_total_flops()


@pytest.mark.slow
def test_a_plan_matches_the_run_and_writes_nothing(recipe, tmp_path):
    files_before = set(tmp_path.rglob("*"))
    plan = spanloom.plan(recipe, ["hardware.price_per_hour=7200", "train.steps=42"])
    assert set(tmp_path.rglob("*")) == files_before
    assert json.dumps(plan)
    results = spanloom.run(recipe, ["train.steps=42"], out=tmp_path / "run")
    assert (plan["parameters"], plan["train"]["steps"]) == (results["parameters"], 42)
    assert plan["train"]["tokens"] == pytest.approx(results["train"]["tokens"], rel=0.03)
    assert plan["validation"]["times"] == len(list((tmp_path / "run").glob("eval/validation/*.json"))) == 11
    assert plan["cost"] == pytest.approx(2 * sum(plan[stage]["seconds"] for stage in ("train", "validation", "test")))
    bases = [plan["basis"][key][0] for key in ("train.seconds", "memory.bytes", "test.seconds")]
    assert bases == ["measured", "measured", "extrapolated"]

    from_run = spanloom.plan(recipe, ["train.steps=42"], utilization=tmp_path / "run")
    assert from_run["train"]["seconds"] == pytest.approx(results["train"]["seconds"], rel=0.05)
    with pytest.raises(InputError, match="does not carry over"):
        spanloom.plan(recipe, utilization=tmp_path / "run", on="H100")

    record = json.loads((tmp_path / "run/run.json").read_text())
    record["hardware"] |= {"device": "cuda", "processor": "NVIDIA A100-SXM4-80GB", "precision": "bf16"}
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    overrides = ["train.steps=42", "hardware.precision=bf16"]
    on_two_h100s = spanloom.plan(recipe, overrides, utilization=tmp_path / "run", on="2xH100")
    assert on_two_h100s["train"]["seconds"] == pytest.approx(from_run["train"]["seconds"] * 312 / 989 / 2)


def test_a_plan_makes_the_same_checks_as_a_run(recipe):
    with pytest.raises(InputError, match="no column 'txt'"):
        spanloom.plan(recipe, ["tasks.kinds.input={txt}"], measure=False)


def test_no_measure_builds_no_model_and_one_that_is_too_large_is_timed_on_two_layers(recipe, tiny_bert, monkeypatch):
    built_configs = []

    def record_model(config, *arguments):
        built_configs.append(config)
        return shallow.model_to_time(config, *arguments)

    monkeypatch.setattr(speeds, "model_from_tensors", None)
    monkeypatch.setattr(speeds, "model_to_time", record_model)
    assert spanloom.plan(recipe, measure=False)["basis"]["train.seconds"][0] == "extrapolated"
    assert not built_configs

    monkeypatch.setattr(Hardware, "total_memory", 10**7)
    deep_model = ["model.preset=bert-tiny", f"model.tokenizer={tiny_bert}", "model.num_hidden_layers=60"]
    plan = spanloom.plan(recipe, [*deep_model, "train.optimizer=adafactor"])
    assert [config.num_hidden_layers for config in built_configs] == [2]
    assert plan["train"]["seconds"] > 0
    assert "on a few of the model's layers" in plan["basis"]["train.seconds"][1]
    assert not plan["memory"]["fits"]
    assert "GiB on each device" in plan["memory"]["advice"]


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
def test_hardware_is_found_by_its_usual_names(name, tflops, devices):
    machine = find_machine(name, chips())
    assert (machine.chip.tflops, machine.devices) == (tflops, devices)
    assert machine.chip.source and machine.chip.date


def test_the_table_and_the_utilization_can_be_overridden(recipe, tmp_path):
    (tmp_path / "mine.yaml").write_text("h100: {price: 2}\nmine: {tflops: 1e-6, precision: fp32, memory: 1}\n")
    assert spanloom.plan(recipe, on="4xH100", accelerators=tmp_path / "mine.yaml")["hardware"]["price_per_hour"] == 8
    plan = spanloom.plan(recipe, on="mine", accelerators=tmp_path / "mine.yaml", utilization="50%")
    assert plan["train"]["seconds"] == pytest.approx(plan["train"]["flops"] / 5e5)
    assert plan["cost"] is None
    for name in ("0xH100", "A100-80", "B9"):
        with pytest.raises(InputError, match="There is no hardware"):
            spanloom.plan(recipe, on=name)


@pytest.mark.parametrize(
    ("preset", "on", "batch_size", "published"),
    [("base", "A100-80GB", 128, 0.56), ("small", "8xA100-80GB", 2048, 2048 / 3168)],
)
def test_estimates_are_within_a_third_of_published_nanot5_and_t5x_runs(preset, on, batch_size, published):
    shape = PRESETS[f"t5-1.1-{preset}"].shape
    machine = find_machine(on, chips())
    flops = batch_size * training_flops(shape, random_examples([(512, 114)])[0])
    capacity = DeviceCapacity("cuda", 80 * 2**30, machine.devices, "bf16", True)
    scenario = speeds.Scenario([batch_size * (512 + 114)], [flops], capacity, MemoryPlan(0), machine.chip)
    (seconds,) = speeds.assume_speeds(shape, scenario, None, {}).step_seconds
    print(f"{preset} on {on}: {seconds:.3f} s a step, and {published:.3f} was published")
    assert seconds == pytest.approx(published, rel=1 / 3)


def test_a_recipe_in_fp32_is_planned_at_the_fp32_peak(recipe):
    auto = spanloom.plan(recipe, ["hardware.precision=auto"], on="A100")
    fp32 = spanloom.plan(recipe, ["hardware.precision=fp32"], on="A100")
    assert (auto["hardware"]["precision"], fp32["hardware"]["precision"]) == ("bf16", "fp32")
    assert fp32["train"]["seconds"] == pytest.approx(16 * auto["train"]["seconds"])
    with pytest.raises(InputError, match="no peak in fp32"):
        spanloom.plan(recipe, ["hardware.precision=fp32"], on="v5e-8")


@pytest.mark.parametrize("is_static", [False, True])
def test_the_decoder_that_is_timed_is_the_one_that_a_run_uses(tokenizer, is_static, monkeypatch):
    runner = make_runner(fresh_model(TINY.changed(d_kv=16), 0, CPU), tokenizer, replace(PLAIN, is_static=is_static))
    start = type(runner.decoder).start
    searches = []

    def record_start(decoder, inputs, limit, beams):
        state = start(decoder, inputs, limit, beams)
        searches.append((type(state), limit, beams))
        return state

    monkeypatch.setattr(type(runner.decoder), "start", record_start)
    runner.generate([np.arange(5, 9)], limit=20, beams=3)
    assert min(timing.time_evaluation(runner, TINY.shape, 10, Search(limit=20, beams=3))) > 0
    assert len(searches) > 1 and len(set(searches)) == 1
    assert (searches[0][0] is StaticState) == is_static


def test_a_plan_times_the_search_of_the_recipe(recipe, monkeypatch):
    searches = []
    start = TorchDecoder.start
    monkeypatch.setattr(TorchDecoder, "start", lambda *args: searches.append(args[2:]) or start(*args))
    spanloom.plan(recipe, ["evaluate.beams=2", "tasks.kinds.target_length=30"])
    assert searches[-1] == (30, 2)


def test_a_tiny_share_of_the_peak_is_not_rounded_to_zero(recipe):
    plan = spanloom.plan(recipe, on="H100")
    percent = float(re.search(r"([\d.]+)% of", plan["basis"]["train.seconds"][1])[1])
    assert 0 < percent < 0.5 and percent == pytest.approx(100 * plan["hardware"]["utilization"], rel=0.05)


@pytest.mark.parametrize("model", ["tiny_model", "tiny_bert"])
def test_a_model_that_is_slow_on_a_cpu_is_timed_without_its_weights(recipe, model, request, monkeypatch):
    monkeypatch.setattr(speeds, "_MAX_CPU_PARAMETERS", 0)
    monkeypatch.setattr(speeds, "model_from_tensors", None)
    for tuning in ([], ["model.lora=2"], ["model.freeze=body"]):
        if model == "tiny_bert" or "model.freeze=body" not in tuning:
            plan = spanloom.plan(recipe, [f"model={request.getfixturevalue(model)}", *tuning])
            assert plan["train"]["seconds"] > 0 and plan["validation"]["seconds"] > 0 and plan["memory"]["fits"]
            assert "on a few of the model's layers" in plan["basis"]["train.seconds"][1]
