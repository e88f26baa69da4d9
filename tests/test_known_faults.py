"""Mistakes that are common in training tools, and that no test of a single part would notice."""

import json
import random
import re
import shutil
import tracemalloc

import pytest
import torch

import spanloom
from spanloom import InputError, Stopped
from spanloom.api import evaluate
from spanloom.batching.order import DataOrder
from spanloom.batching.ragged import Ragged
from spanloom.corpus import building
from spanloom.devices.engines import Engine
from spanloom.devices.hardware import Hardware
from spanloom.evaluation.batch_runner import BatchRunner
from spanloom.models.weights import fresh_model, named_tensors
from spanloom.readers.corpus_files import CorpusFile
from spanloom.runs.position import Position
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.training.batches import Phase
from spanloom.training.loop import train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import TrainSettings
from tests.helpers import CPU, TINY, as_examples, mixed_examples, prose, sentences, stop_at, write_csv, write_files


def two_task_recipe(folder, model, small_rows):
    """Return a recipe that mixes, at equal rates, a task with `small_rows` rows and a task with 200."""
    tasks = {}
    for name, rows in {"small": sentences(small_rows), "large": sentences(200, 1)}.items():
        file = write_csv(folder / f"{name}.csv", ["text", "kind"], rows)
        tasks[name] = {"train": file, "input": "kind: {text}", "target": "{kind}"}
    train = {"task": "both", "steps": 100, "batch_size": 8}
    return {"model": model, "tasks": tasks, "mixtures": {"both": {"rates": {"small": 1, "large": 1}}}, "train": train}


def test_the_plan_reports_how_often_each_task_of_a_mixture_repeats(tiny_model, tmp_path, log_text):
    spanloom.plan(two_task_recipe(tmp_path, tiny_model, 5), measure=False)
    assert "50.0% from small: 80 epochs" in log_text() and "50.0% from large: 2 epochs" in log_text()


def test_a_mixture_refuses_a_task_without_rows(tiny_model, tmp_path):
    with pytest.raises(InputError, match="small"):
        spanloom.run(two_task_recipe(tmp_path, tiny_model, 0), out=tmp_path / "run")


def test_updates_too_small_for_bf16_still_add_up():
    model = fresh_model(TINY, 0, CPU)
    settings = TrainSettings(task="t", steps=3, batch_size=4, learning_rate=1e-4, optimizer="adam")
    phase = Phase(settings, DataOrder({"t": as_examples(mixed_examples(4))}, {"t": 1}, 0), Ragged(10**6))
    optimizer = new_optimizer(named_tensors(model), settings.optimizer)
    norm = model.encoder.norm.weight
    assert (norm == 1).all()
    list(train(model, optimizer, phase, Engine(Hardware(CPU, "bf16", compile=False)), 0, Position()))
    assert (norm != 1).all() and (norm.bfloat16() == 1).all()


def test_a_tied_model_has_one_embedding_matrix_on_any_device():
    model = fresh_model(TINY, 0, CPU)
    names = [name for name, _ in model.named_parameters()]
    assert names == [name for name, _ in model.named_parameters(remove_duplicate=False)]
    assert names == [name for name, _ in model.to(torch.device("meta")).named_parameters()]


@pytest.mark.parametrize(("name", "warns"), [("google/mt5-small", True), ("google/flan-t5-small", False)])
def test_scoring_a_model_that_was_only_pretrained_warns(recipe, tiny_model, monkeypatch, log_text, name, warns):
    source = evaluate.find_model(tiny_model)
    monkeypatch.setattr(evaluate, "find_model", lambda *_: source)
    task = {"validation": recipe.with_name("rows.csv"), "input": "kind: {text}", "target": "{kind}"}
    spanloom.evaluate(name, "kinds", {"tasks.kinds": task}, limit=2)
    assert ("has only been pre-trained" in log_text()) == warns


def test_a_run_never_resumes_with_another_vocabulary_of_the_same_size(recipe, tiny_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 2)
        spanloom.run(recipe, out=tmp_path / "run")
    other = shutil.copytree(tiny_model, tmp_path / "other")
    (other / "spiece.model").unlink()
    content = json.loads((other / "tokenizer.json").read_text())
    pieces = content["model"]["vocab"]
    pieces[10], pieces[11] = pieces[11], pieces[10]
    (other / "tokenizer.json").write_text(json.dumps(content))
    assert Tokenizer.load(other).size == Tokenizer.load(tiny_model).size
    with pytest.raises(InputError, match="can't be replaced"):
        spanloom.run(tmp_path / "run", {"model.tokenizer": other}, allow_change=["model"])
    # A folder with the same weights counts as the same model, moved. The run keeps the checkpoint's vocabulary.
    spanloom.run(tmp_path / "run", {"model.from": other})
    assert Tokenizer.load(tmp_path / "run/model").pieces == Tokenizer.load(tiny_model).pieces


def test_a_rouge_score_is_stored_with_its_variant(recipe, tmp_path):
    spanloom.run(recipe, ["train.steps=1", "tasks.kinds.metrics=[rougeLsum]", "evaluate.limit=2"], out=tmp_path / "run")
    stored = (tmp_path / "run/eval/test/kinds-000001.json").read_text()
    assert "no stemming" in stored and "sentences split at" in stored and "kind: {text}" in stored


def test_building_a_larger_corpus_takes_no_more_memory(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "MIN_SHARD_BYTES", 50_000)
    monkeypatch.setattr(CorpusFile, "sample_size", 50_000)  # Memory grows with a file until it fills the sample.
    texts = prose(300)
    generator = random.Random(0)
    peaks = []
    for count in (10, 600, 3000):  # The first build's peak includes the imports.
        write_files(tmp_path, {"a.jsonl": [{"text": f"{n} {generator.choice(texts)}"} for n in range(count)]})
        tracemalloc.start()
        try:
            spanloom.build_corpus(tmp_path / "a.jsonl", tokenizer=tiny_model, out=tmp_path / str(count), workers=1)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_training_a_vocabulary_logs_its_sample_size_and_memory_use(tmp_path, log_text):
    write_files(tmp_path, {"a.txt": "\n".join(prose(100))})
    spanloom.train_tokenizer(tmp_path / "a.txt", kind="wordpiece", size=100, out=tmp_path / "vocabulary")
    assert re.search(r"Training on [\d.]+ MB of the [\d.]+ MB read, which takes about [\d.]+ GB", log_text())


def test_no_logits_are_kept_while_a_corpus_is_scored(tiny_bert, bert_corpus, monkeypatch):
    def largest_array(value):
        """Return the length of the longest vector nested in `value`, or infinity if it holds a matrix."""
        if hasattr(value, "shape"):
            return max(value.shape, default=1) if len(value.shape) < 2 else float("inf")
        if isinstance(value, dict):
            value = list(value.values())
        return max(map(largest_array, value), default=0) if isinstance(value, list | tuple) else 0

    results = []

    def record_results(*args, map_batches=BatchRunner.map_batches):
        for result in map_batches(*args):
            results.append(result)
            yield result

    monkeypatch.setattr(BatchRunner, "map_batches", record_results)
    task = {"tasks.text": {"corpus": bert_corpus, "objective": "masked_lm", "input_length": 48}}
    first, second = (spanloom.evaluate(tiny_bert, "text", task, limit=8)["scores"] for _ in range(2))
    assert [score["value"] for score in first] == [score["value"] for score in second]
    assert results and largest_array(results) <= 8 * 48
