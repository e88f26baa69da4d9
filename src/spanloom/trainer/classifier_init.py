"""Starts an encoder's classifier from a logistic regression on its features, for `model.classifier_init`.

A random classifier sends noise into the encoder for its first steps, and few rows give too few steps to recover from
that (Kumar et al., 2022).
"""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spanloom.batching.ragged import Ragged
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import check_weights_fit
from spanloom.models.encoder import EncoderModel
from spanloom.models.tuning import head_tensor_names
from spanloom.models.weights import model_from_tensors, named_tensors
from spanloom.planning.plan import Plan
from spanloom.planning.task_data import TaskData
from spanloom.sources.initial_model import InitialModel
from spanloom.tasks.examples import CLASSIFIER, Example

log = logging.getLogger(__name__)
MAX_ROWS = 8192  # of each task
_INVERSE_PENALTY = 1.0  # scikit-learn's C, for features that are centered and have a mean squared norm of 1
_UNSEEN_LOGIT = -20.0  # of a label that no row has


@torch.no_grad()
def with_fitted_classifier(plan: Plan, hardware: Hardware, micro_batch_tokens: int) -> InitialModel:
    """Return the plan's initial model, with its pooler and classifier fitted to the training rows."""
    initial = plan.initial_model
    check_weights_fit(initial.config, hardware)
    model = model_from_tensors(initial.config, initial.tensors(plan.recipe.seed), hardware.device)
    assert isinstance(model, EncoderModel) and model.pooler is not None
    examples = _sample(plan)
    states, labels, weights = _encode(model, examples, hardware, micro_batch_tokens)
    model.pooler.reset_for(states)
    weight, bias = model.head(CLASSIFIER).output_layer()
    assert bias is not None
    fitted_weight, fitted_bias = fit_logistic_regression(model.pooler(states, None).cpu(), labels, weights, len(bias))
    weight.copy_(fitted_weight)
    bias.copy_(fitted_bias)
    log.info("The classifier starts from a logistic regression on %s rows.", f"{len(examples):,}")
    tensors = named_tensors(model)
    return replace(initial, fitted={name: tensors[name].detach().cpu() for name in head_tensor_names(initial.config)})


def fit_logistic_regression(features: Tensor, labels: Tensor, weights: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the weight [classes, D] and bias [classes] for `features` [N, D], whose rows have these `weights` [N]."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    seen = labels.unique()
    weight = torch.zeros(classes, features.shape[1])
    bias = torch.full((classes,), _UNSEEN_LOGIT).index_fill(0, seen, 0.0)
    mean = features.mean(0)
    norm = (features - mean).square().sum(1).mean().sqrt()
    if len(seen) < 2 or not norm:
        return weight, bias
    regression = LogisticRegression(C=_INVERSE_PENALTY)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")  # It is usual here to have few rows for each.
        regression.fit(((features - mean) / norm).double().numpy(), labels.numpy(), weights.numpy())
    rows = torch.from_numpy(np.column_stack([regression.coef_, regression.intercept_])).float()
    if len(seen) == 2:  # scikit-learn gives only the log-odds of the second.
        rows = torch.cat([-rows, rows]) / 2
    weight[seen] = rows[:, :-1] / norm
    bias[seen] = rows[:, -1] - weight[seen] @ mean
    return weight, bias


def _sample(plan: Plan) -> list[Example]:
    """Return the labelled training examples, or evenly spaced ones of a large task."""
    examples = []
    for task in plan.tasks.values():
        if isinstance(task, TaskData) and (source := task.examples):
            count = min(len(source), MAX_ROWS)
            examples += [source.example(index * len(source) // count, 0) for index in range(count)]
    return examples


def _encode(
    model: EncoderModel, examples: Sequence[Example], hardware: Hardware, micro_batch_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pooler's inputs [N, D] on the device, and the labels [N] and their weights [N] on the CPU."""
    batches = Ragged(micro_batch_tokens)(examples)
    with hardware.autocast():
        states = [model.states(batch.to(hardware.device))[0].float() for batch in batches]
    targets = [batch.targets[CLASSIFIER] for batch in batches]
    labels = torch.cat([target.labels for target in targets])
    return torch.cat(states), labels, torch.cat([target.weights for target in targets])
