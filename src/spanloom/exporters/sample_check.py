"""Compares a model and its export on texts that ship with Spanloom, where a task's own rows are not at hand."""

import csv
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from spanloom.evaluation.encoder_runner import EncoderRunner, Runner
from spanloom.exporters.check_results import SAMPLE_TEXTS, TaskCheck
from spanloom.exporters.comparison import STATES, Comparison, EncoderComparison
from spanloom.recipe.loading import SHIPPED
from spanloom.runs.provenance import TrainedTask
from spanloom.tasks.encoder_inputs import encode_for_encoder
from spanloom.tasks.examples import MASKED_LM, Example, HeadTargets
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.seq2seq_inputs import encode_seq2seq_inputs
from spanloom.tasks.template import Template, Text

_MAX_TEXTS = 64
_MAX_OUTPUT_TOKENS = 32
_NUMBER_TOLERANCE = 0.01  # Two numbers agree within this share of the range of the original's predictions.
_MIN_COSINE = 0.99  # of two embeddings that agree


def check_on_samples(comparison: Comparison, name: str | None, task: TrainedTask, rows: int) -> TaskCheck:
    """Put the tickets of the demo recipe into each field of the task's template, and compare the predictions."""
    with (SHIPPED / "demo-tickets.csv").open(encoding="utf-8", newline="") as file:
        tickets = [f"{row['subject']}. {row['body']}" for row in csv.DictReader(file)]
    template = Template(task.prompt.input)
    texts = [
        template.render({field: tickets[(row + index) % len(tickets)] for index, field in enumerate(template.fields)})
        for row in range(min(rows, _MAX_TEXTS))
    ]
    head = comparison.head if isinstance(comparison, EncoderComparison) else None
    if isinstance(comparison, EncoderComparison) and head == STATES:
        share = _embedding_agreement(comparison, texts, task.prompt)
    else:
        original, exported = (_predict(side, head, texts, task) for side in (comparison.original, comparison.exported))
        share = agreement(original, exported, task.prompt)
    return TaskCheck(name, SAMPLE_TEXTS, len(texts), share, [])


def agreement(original: Sequence[str], exported: Sequence[str], prompt: Prompt) -> float:
    """Return the share of predictions that are equal. An encoder's numbers need only be close."""
    if prompt.output.is_numeric and prompt.target_length is None:
        numbers, others = ([float(text) for text in side] for side in (original, exported))
        tolerance = _NUMBER_TOLERANCE * (max(numbers) - min(numbers))
        same = [math.isclose(*pair, rel_tol=1e-4, abs_tol=tolerance) for pair in zip(numbers, others, strict=True)]
    else:
        same = [first == second for first, second in zip(original, exported, strict=True)]
    return sum(same) / len(same)


def _predict(runner: Runner, head: str | None, texts: list[Text], task: TrainedTask) -> list[str]:
    prompt = task.prompt
    if not isinstance(runner, EncoderRunner):
        encoded, _, _ = encode_seq2seq_inputs(texts, prompt, runner.tokenizer)
        limit = min(prompt.target_length or _MAX_OUTPUT_TOKENS, _MAX_OUTPUT_TOKENS)
        return runner.tokenizer.decode(runner.generate([encoded[row] for row in range(len(encoded))], limit))
    if head == MASKED_LM:
        masked = ["[MASK] " + text.string.partition(" ")[2] for text in texts]
        predictions, _ = runner.fill_masks(masked, prompt, lambda _: None)
    else:
        predictions, _ = runner.classify(texts, prompt, task.labels)
    return [prediction.output for prediction in predictions]


def _embedding_agreement(comparison: EncoderComparison, texts: list[Text], prompt: Prompt) -> float:
    """For a model without a head, compare the mean hidden state of each text."""
    examples = []
    for (row,) in encode_for_encoder(texts, prompt, comparison.tokenizer):
        positions = np.arange(len(row.ids))
        examples.append(Example(np.array(row.ids), head_targets={STATES: HeadTargets(positions, positions)}))
    lengths = [len(example.input) for example in examples]
    original, exported = (
        torch.stack([states.mean(0) for states in runner.logits(examples)[STATES].split(lengths)])
        for runner in (comparison.original, comparison.exported)
    )
    return float((F.cosine_similarity(original, exported) >= _MIN_COSINE).double().mean())
