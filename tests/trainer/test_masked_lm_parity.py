"""Masked-LM pre-training follows transformers step by step, from the same weights and batches."""

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import spanloom
from spanloom.planning.plan import make_plan
from spanloom.progress import SILENT
from spanloom.recipe.loading import load_recipe
from tests.helpers import json_lines, write_tiny_bert

STEPS = 200
BATCH_SIZE = 8
RATE = 2e-3
WARMUP = 20


def reference_losses(folder, order):
    """Train on padded batches with torch's AdamW and transformers' schedule."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).train()
    groups = [
        {"params": [tensor for tensor in model.parameters() if tensor.ndim > 1], "weight_decay": 0.01},
        {"params": [tensor for tensor in model.parameters() if tensor.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, RATE)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, WARMUP, STEPS)
    for step in range(STEPS):
        examples = order.examples(step * BATCH_SIZE, BATCH_SIZE)
        ids = pad_sequence([torch.tensor(example.input) for example in examples], True, -1)
        labels = torch.full_like(ids, -100)
        for row, example in zip(labels, examples, strict=True):
            positions, tokens, _ = example.head_targets["masked_lm"]
            row[positions] = torch.tensor(tokens)
        loss = model(ids.clamp(min=0), attention_mask=ids >= 0, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_200_steps_have_the_losses_of_transformers(family, bert_corpus, tmp_path):
    model = write_tiny_bert(tmp_path / "model", family)
    task = {"corpus": bert_corpus, "input_length": 32, "next_sentence": False}
    rate = {"schedule": "linear", "peak": RATE, "warmup": WARMUP}
    train = {"steps": STEPS, "batch_size": BATCH_SIZE, "optimizer": "adamw", "learning_rate": rate, "clip_norm": 1}
    recipe = {"model": {"from": model, "dropout_rate": 0}, "tasks": {"text": task}, "train": train}
    recipe |= {"log": {"every": 1}, "checkpoints": {"every": STEPS}, "hardware": {"device": "cpu", "precision": "fp32"}}
    spanloom.run(recipe, out=tmp_path / "run")

    plan = make_plan(load_recipe(recipe)[0], None, {}, None, SILENT)
    expected = list(reference_losses(model, plan.order(plan.recipe.train[0])))
    actual = [line["loss"] for line in json_lines(tmp_path / "run/train.jsonl")]
    assert actual == pytest.approx(expected, abs=1e-3)
    assert sum(actual[-20:]) < 0.9 * sum(actual[:20])
