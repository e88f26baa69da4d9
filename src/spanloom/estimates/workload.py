"""Estimates how much an evaluation computes, from a sample of its rows."""

from typing import NamedTuple

import numpy as np

from spanloom.evaluation.generation import INPUT_SLOTS, generation_batches
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.evaluation.scoring import Evaluation
from spanloom.models.config import Shape
from spanloom.planning.flops import decoder_flops, encoder_flops, forward_flops
from spanloom.tasks.seq2seq_examples import Seq2SeqSplit


class Workload(NamedTuple):
    parallel_flops: float = 0.0  # in forward passes over whole texts
    decoding_flops: float = 0.0  # in decoding, a token at a time
    decoder_steps: float = 0.0  # Each reads all of the decoder's weights, however few rows it has.


class Search(NamedTuple):
    """The settings of decoding that decide which code runs, and on how many rows."""

    limit: int = 1  # tokens of an output
    beams: int = 1  # or the number of labels that are compared


def search_of(evaluation: Evaluation | CorpusEvaluation) -> Search:
    if isinstance(evaluation, CorpusEvaluation):
        return Search()
    task = evaluation.task_settings
    return Search(task.target_length or 1, len(task.label_names) if task.scoring == "likelihood" else evaluation.beams)


def evaluation_workload(
    evaluation: Evaluation | CorpusEvaluation, shape: Shape, input_slots: int = INPUT_SLOTS
) -> Workload:
    """Return the work of one evaluation, assuming that outputs are as long as their targets."""
    sample_size = 2048 if isinstance(evaluation, Evaluation) else 64
    rows = np.asarray(evaluation.rows)[:: max(1, len(evaluation.rows) // sample_size)].tolist()
    scale = len(evaluation.rows) / len(rows)
    if isinstance(evaluation, CorpusEvaluation):
        return Workload(scale * sum(forward_flops(shape, evaluation.data.example(row, 0)) for row in rows))
    data = evaluation.data
    input_lengths = data.examples.input_lengths(np.array(rows), noise_seeds=np.zeros(len(rows), np.int64)).tolist()
    parallel_flops = scale * sum(encoder_flops(shape, length) for length in input_lengths)
    if not isinstance(data, Seq2SeqSplit):  # The model has no decoder.
        return Workload(parallel_flops * len(data.examples) / len(data.split))  # A row may have several windows.
    task = evaluation.task_settings
    limit, beams = search_of(evaluation)
    has_targets = data.split.labelled and not (task.explains and not task.explanation)
    output_lengths = [len(data.examples.targets[row]) if has_targets else limit // 4 + 1 for row in rows]
    flops = sum(decoder_flops(shape, *lengths) for lengths in zip(input_lengths, output_lengths, strict=True))
    batches = generation_batches(np.arange(len(rows)), np.array(input_lengths), limit, beams, input_slots)
    steps = sum(max(output_lengths[index] for index in batch) for batch in batches)
    return Workload(parallel_flops, scale * beams * flops, scale * steps)
