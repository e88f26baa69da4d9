"""What an evaluation has to compute, judged by a sample of its rows."""

from typing import NamedTuple

import numpy as np

from spanloom.evaluation.generation import generation_batches
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.evaluation.scoring import Evaluation
from spanloom.models.config import ModelConfig
from spanloom.planning.flops import decoder_flops, encoder_flops, forward_flops
from spanloom.tasks.encoding import EncodedSplit

_SAMPLE = 2048


class Workload(NamedTuple):
    parallel: float = 0.0  # FLOPs on whole texts
    decoded: float = 0.0  # FLOPs a token at a time
    passes: float = 0.0  # through the decoder, each of which reads all its weights


def workload(evaluations: list[Evaluation | CorpusEvaluation], config: ModelConfig) -> Workload:
    """Outputs are taken to be as long as their targets."""
    return Workload(*map(float, np.sum([Workload(), *(_of_one(own, config) for own in evaluations)], axis=0)))


def _of_one(evaluation: Evaluation | CorpusEvaluation, config: ModelConfig) -> Workload:
    every = np.asarray(evaluation.rows)
    rows = every[:: max(1, len(every) // (_SAMPLE if isinstance(evaluation, Evaluation) else 64))].tolist()
    scale = len(every) / len(rows)
    if isinstance(evaluation, CorpusEvaluation):
        return Workload(scale * sum(forward_flops(config.shape, evaluation.data.example(row, 0)) for row in rows))
    inputs = np.array(
        [len(evaluation.data.examples.inputs[row % len(evaluation.data.examples.inputs)]) for row in rows]
    )
    parallel = scale * sum(encoder_flops(config.shape, length) for length in inputs.tolist())
    if not isinstance(evaluation.data, EncodedSplit):
        return Workload(parallel)
    task, limit = evaluation.task_settings, evaluation.task_settings.target_length or 1
    ways = len(task.label_names) if task.scoring == "likelihood" else evaluation.beams
    is_known = evaluation.data.split.labelled and not (task.explains and not task.explanation)
    targets = np.array([len(evaluation.data.examples.targets[row]) if is_known else limit // 4 + 1 for row in rows])
    decoded = sum(decoder_flops(config.shape, *pair) for pair in zip(inputs.tolist(), targets.tolist(), strict=True))
    passes = sum(int(targets[batch].max()) for batch in generation_batches(np.arange(len(rows)), inputs, limit, ways))
    return Workload(parallel, scale * ways * decoded, scale * passes)
