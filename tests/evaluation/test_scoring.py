"""Tests of how outputs become scores. A fake generator returns the outputs that each test needs."""

import pytest
import torch

from spanloom.batching.ragged import ragged_batch
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.models.weights import fresh_model
from spanloom.planning.task_data import TaskData
from spanloom.recipe.loading import load_recipe
from spanloom.runs.averages import average_entry
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.tasks.examples import Example
from spanloom.tasks.explanations import matches_referent
from spanloom.tasks.loading import load_splits
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import CPU, PLAIN, TINY, TINY_1_1, mixed_examples, write_files


class FakeGenerator:
    hardware = PLAIN

    def __init__(self, tokenizer, outputs):
        self.tokenizer = tokenizer
        self.outputs = outputs

    def search(self, inputs, limit, options, on_progress):
        assert len(inputs) == len(self.outputs)
        return [[[*encoding.ids, 1][:limit]] for encoding in self.tokenizer.encode(self.outputs)]


@pytest.fixture
def score_outputs(tmp_path, t5_small):
    def score_outputs(rows, outputs, **keys):
        """Return the metrics' values, the counts of faulty outputs, and the saved predictions."""
        write_files(tmp_path, {"rows.jsonl": rows})
        settings = load_recipe({"tasks": {"t": {"validation": tmp_path / "rows.jsonl"} | keys}})[0].tasks["t"]
        tokenizer = Tokenizer.load(t5_small)
        files = ScoreFiles(tmp_path)
        data = TaskData.encode("t", settings, load_splits("t", settings), TINY, tokenizer)
        score = data.evaluation("validation", None, 1).run(FakeGenerator(tokenizer, outputs), 0, "", files)
        values = {name: estimate["value"] for name, estimate in score.metrics.items()}
        return values, score.counts, list(files.read_predictions("t", "validation", 0))

    return score_outputs


def test_a_label_is_scored_separately_from_its_explanation_and_faulty_outputs_are_counted(score_outputs):
    row = {
        "premise": "p",
        "hypothesis": "h",
        "label": 1,
        "explanation_1": "one",
        "explanation_3": "not all dogs are big",
    }
    outputs = [
        "neutral explanation: not all dogs are big explanation: no",
        "neutral",
        "Neutral explanation: x",
        "neutral: so",
    ]
    values, counts, lines = score_outputs([row] * 4, outputs, like="esnli")
    assert (values["accuracy"], values["explanation_length"]) == (50, 21 / 4) and values["bleu"] > 50
    assert counts == {"outputs_at_limit": 0, "outputs_not_labels": 2, "outputs_without_explanation": 2}
    assert (lines[0]["prediction"], lines[0]["explanations"]) == ("neutral", ["not all dogs are big", "no"])
    assert lines[0]["target_explanations"] == ["one", "not all dogs are big"] and lines[0]["output"] == outputs[0]


def test_only_a_task_that_explains_has_its_outputs_parsed(score_outputs):
    keys = {"input": "{x}", "target": "{y}", "labels": ["yes", "no"]}
    for explains, expected in ((False, 0), (True, 100)):
        assert (
            score_outputs([{"x": "a", "y": "no"}], ["no explanation: so"], explains=explains, **keys)[0]["accuracy"]
            == expected
        )


def test_multirc_is_scored_by_question_and_record_by_its_best_answer(score_outputs):
    row = {"paragraph": "p", "question": "q", "answer": "a"}
    rows = [row | {"label": n % 2, "idx": {"paragraph": 0, "question": n // 3, "answer": n}} for n in range(6)]
    values = score_outputs(rows, ["False", "True", "False", "True", "False", "maybe"], like="superglue/multirc")[0]
    assert values == {"f1": 80, "exact_match": 50}
    row = {"passage": "p", "query": "q", "entities": ["Al", "Bo"], "answers": ["Al", "Bo"], "idx": {"passage": 0}}
    assert score_outputs([row], ["Bo"], like="superglue/record")[0] == {"em": 100, "f1": 100}


@pytest.mark.parametrize(
    ("output", "candidate", "expected"),
    [
        ("cat", "The cat", True),
        ("the big cat", "cat", True),
        ("dog", "cat", False),
        ("Bob's hat", "hat", False),
        ("", "cat", None),
    ],
)
def test_a_phrase_matches_a_candidate_by_the_rule_of_t5(output, candidate, expected):
    assert matches_referent(output, candidate) is expected


def test_wsc_keeps_its_false_rows_and_an_empty_output_is_wrong(score_outputs):
    row = {
        "text": "Ann fed the cat as it cried",
        "span1_text": "the cat",
        "span1_index": 2,
        "span2_text": "it",
        "span2_index": 5,
    }
    rows = [row | {"label": label} for label in (1, 0, 0, 0)]
    values, counts, lines = score_outputs(rows, ["cat", "Ann", "a cat", ""], like="superglue/wsc")
    assert [line["prediction"] for line in lines] == ["True", "False", "True", ""]
    assert (values["accuracy"], counts["outputs_not_labels"]) == (50, 1)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        (
            "glue",
            [[53.84], [92.68], [92.07, 88.92], [88.67, 91.56], [88.02, 87.94], [84.24], [84.57], [90.48], [76.28]],
            83.28,
        ),
        (
            "superglue",
            [[76.62], [91.22, 91.96], [66.2], [66.13, 25.78], [69.05, 68.16], [75.34], [68.04], [78.56]],
            71.36,
        ),
    ],
)
def test_averages_equal_the_published_ones(name, values, expected):
    groups = load_recipe({}, also=[name])[0].mixtures[name].average
    metrics = [{str(n): {"value": x, "low": x - 4, "high": x + 2} for n, x in enumerate(row)} for row in values]
    scores = [
        Score(task, "validation", 0, "", {}, 1, 0, {}, task_metrics, "")
        for task, task_metrics in zip((task for group in groups for task in group), metrics, strict=True)
    ]
    entry = average_entry(name, groups, scores)
    assert entry["value"] == pytest.approx(expected, abs=0.006)
    margins = entry["value"] - entry["low"], entry["high"] - entry["value"]
    assert margins == pytest.approx((4 / 8**0.5, 2 / 8**0.5), rel=0.04)
    metrics[0]["0"] |= {"low": None, "high": None}
    assert average_entry(name, groups, scores)["low"] is None
    assert average_entry(name, groups, scores[1:]) is None


@pytest.mark.parametrize("explains", [False, True])
@torch.no_grad()
def test_probabilities_equal_those_of_the_training_loss(tokenizer, explains, monkeypatch):
    monkeypatch.setattr("spanloom.evaluation.generation._MAX_ROWS", 12)
    monkeypatch.setattr("spanloom.evaluation.generation._MAX_CONTINUATIONS", 2)
    model = fresh_model(TINY_1_1, 0, CPU)
    labels = ["a", "a fox", "is"]
    inputs = [example.input for example in mixed_examples(9)]

    def likelihood(ids, text, end):
        target = torch.tensor([*tokenizer.encode([text])[0].ids, *end]).numpy()
        return (-model(ragged_batch([Example(ids, target)]))["text"]).double().exp()

    probabilities = Seq2SeqRunner(model, tokenizer, PLAIN).probabilities(inputs, labels, explains)
    for ids, by_label in zip(inputs, probabilities, strict=True):
        likelihoods = torch.stack([likelihood(ids, label, [1]) for label in labels])
        if explains:
            likelihoods += torch.stack([likelihood(ids, f"{label} explanation:", []) for label in labels])
        assert list(by_label.values()) == pytest.approx((likelihoods / likelihoods.sum()).tolist(), rel=1e-3)


def test_outputs_that_are_not_numbers_are_counted_and_likelihood_scores_no_explanation(score_outputs):
    rows = [{"sentence1": "a", "sentence2": "b", "score": score} for score in (1, 2, 3)]
    assert score_outputs(rows, ["1.0", "high", "3.0"], like="glue/stsb")[1]["outputs_not_numbers"] == 1
    assert list(load_recipe({}, ["tasks.esnli.scoring=likelihood"])[0].tasks["esnli"].named_metrics) == ["accuracy"]
