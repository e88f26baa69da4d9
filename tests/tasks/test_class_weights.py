"""`class_weights`: the loss is torch's weighted one, however a batch is divided."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_class_weight

from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged, ragged_batch
from spanloom.errors import InputError
from spanloom.models.loss import DEFAULT_LOSS
from spanloom.models.weights import model_from_tensors
from spanloom.planning.plan import make_plan
from spanloom.progress import SILENT
from spanloom.recipe.loading import load_recipe
from tests.helpers import CPU, json_lines, sentences, write_csv
from tests.sample_runs import TRAIN, train_task, write_tasks

WEIGHTS = {"fruit": 0.01, "tool": 0.05}


def plan_for(model, task, class_weights):
    recipe = {
        "model": {"from": str(model), "dropout_rate": 0},
        "tasks": {"task": task | {"class_weights": class_weights}},
    }
    return make_plan(load_recipe(recipe | {"train": {"steps": 1}})[0], None, {}, None, SILENT)


def plain_loss(model, plan, kind, rows):
    """Return torch's weighted mean loss of the first rows, from examples that have no weights."""
    train = plan.tasks["task"].splits["train"]
    examples = [train.examples.example(row, 0) for row in range(rows)]
    batch = ragged_batch(examples)
    ((head, features),) = model.features(batch).items()
    logits = model.head(head)(features)
    labels = batch.targets[head].labels
    if kind == "text":
        by_row = torch.tensor([WEIGHTS.get(train.split[row].target, 1) for row in range(rows)])
        weights = by_row.repeat_interleave(torch.tensor([len(example.target) for example in examples]))
        return (F.cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()
    names = model.config.heads.classifier.labels
    if kind == "labels":
        return F.binary_cross_entropy_with_logits(logits, labels, pos_weight=torch.tensor([1.0, 7.0]))
    return F.cross_entropy(logits, labels, torch.tensor([WEIGHTS.get(name.removeprefix("B-"), 1.0) for name in names]))


@pytest.mark.parametrize("kind", ["label", "labels", "tags", "text"])
def test_the_loss_and_its_gradient_are_torchs_in_any_layout(kind, tiny_bert, tiny_model, tmp_path):
    task = write_tasks(tmp_path)["label" if kind == "text" else kind]
    plan = plan_for(tiny_model if kind == "text" else tiny_bert, task, {"old": 7} if kind == "labels" else WEIGHTS)
    model = model_from_tensors(plan.initial_model.config, plan.initial_model.tensors(0), CPU)
    parameter = next(model.parameters())
    expected = plain_loss(model, plan, kind, 24)
    (expected_gradient,) = torch.autograd.grad(expected, parameter)

    examples = [plan.tasks["task"].examples.example(row, 0) for row in range(24)]
    (count,) = DEFAULT_LOSS.counts(examples).values()
    for layout in (Ragged(40), Packed(2, 64, 24, tuple(examples[:1]))):
        batches = layout(examples)
        loss = sum(sum(model(batch).values()) for batch in batches) / count
        assert len(batches) > 1 and loss.item() == pytest.approx(expected.item(), rel=1e-5)
        torch.testing.assert_close(torch.autograd.grad(loss, parameter)[0], expected_gradient, rtol=1e-3, atol=1e-6)


@pytest.fixture
def skewed(tmp_path):
    rows = [(text, "rare" if "fox" in text else "usual") for text, _ in sentences(400)]
    task = {"train": str(write_csv(tmp_path / "skewed.csv", ["text", "kind"], rows)), "validation": 0.3}
    return task | {"input": "{text}", "target": "{kind}"}


def test_balanced_weights_are_those_of_scikit_learn(skewed, tiny_bert, tiny_model):
    for model in (tiny_bert, tiny_model):
        task = plan_for(model, skewed, "balanced").tasks["task"]
        targets = [record.target for record in task.splits["train"].split]
        expected = compute_class_weight("balanced", classes=np.array(["rare", "usual"]), y=targets)
        weights = [task.examples.example(targets.index(label), 0).weights[0] for label in ("rare", "usual")]
        assert weights == pytest.approx(expected)


def test_a_heavy_weight_makes_a_model_predict_a_rare_class(skewed, tiny_bert, tmp_path):
    def recall(name, **keys):
        results = train_task(tiny_bert, skewed | keys, tmp_path / name, train=TRAIN | {"steps": 8, "batch_size": 64})
        return next(row["recall"] for row in results["classes"] if row["label"] == "rare")

    assert recall("plain") == 0 and recall("weighted", class_weights={"rare": 200}) == 100


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
def test_only_the_ratio_of_the_weights_matters_on_any_number_of_ranks(devices, skewed, tiny_bert, tmp_path):
    def losses(name, weights, **hardware):
        sections = {"train": TRAIN | {"steps": 4}, "hardware": {"device": "cpu", "precision": "fp32"} | hardware}
        sections["model"] = {"from": str(tiny_bert), "dropout_rate": 0}
        train_task(tiny_bert, skewed | {"class_weights": weights}, tmp_path / name, **sections)
        return [line["loss"] for line in json_lines(tmp_path / name / "train.jsonl")]

    small = losses("small", {"rare": 0.009, "usual": 0.001}, devices=devices, micro_batch_tokens=64)
    assert small == pytest.approx(losses("large", {"rare": 9}), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "weights", "message"),
    [
        ("label", {"fruits": 2}, "no training row has the label 'fruits'. Did you mean 'fruit'"),
        ("label", {"fruit": 0}, "class_weights"),
        ("label", "auto", "write `balanced`"),
        ("number", "balanced", "no classes to weight"),
    ],
)
def test_weights_that_cannot_apply_are_refused(kind, weights, message, tiny_bert, tmp_path):
    with pytest.raises(InputError, match=message):
        plan_for(tiny_bert, write_tasks(tmp_path)[kind], weights)
