"""Answers and entities, from a recipe to predictions."""

import json
import random

import pytest
import torch
import transformers

import spanloom
from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from tests.helpers import FILLER, json_lines, stop_at, write_files
from tests.sample_runs import TRAIN, run_card_example, train_task, write_tasks

TYPES = {"fox": "animal", "saw": "hand tool"}
UNCLEAN = " \xa0the e\u0301 😀\r\nis a very old fox here"


def texts(count):
    """Yield a text with a word of `TYPES` or with none, that word, and its offset."""
    generator = random.Random(0)
    for _ in range(count):
        before, after = (" ".join(generator.choices(FILLER, k=generator.randint(1, 8))) for _ in range(2))
        word = generator.choice([*TYPES, "here"])
        yield f"{before} {word} {after}", word, len(before) + 1


def question_task(folder):
    rows = []
    for text, word, start in texts(200):
        answers = [{"text": word, "answer_start": start}] * (word in TYPES)
        rows.append({"context": text, "qas": [{"question": "a", "answers": answers}]})
    (folder / "qa.json").write_text(json.dumps({"data": [{"paragraphs": rows}]}))
    keys = {"train": str(folder / "qa.json"), "validation": 0.15, "test": 0.15, "predicts": "span"}
    return keys | {"input": ["{question}", "{context}"], "target": "{answers}", "input_length": 24}


@pytest.mark.slow
def test_answers_are_learned_and_their_threshold_goes_with_the_model(tiny_bert, tmp_path, monkeypatch):
    run = tmp_path / "run"
    scores = train_task(tiny_bert, question_task(tmp_path), run)["scores"]
    assert all(score["value"] > 90 for score in scores)
    (threshold,) = {score["no_answer_threshold"] for score in scores}
    assert 0 < abs(threshold) < 100
    stored = json.loads((run / "model/spanloom.json").read_text())
    assert stored["tasks"]["task"]["prompt"]["no_answer_threshold"] == threshold
    assert spanloom.evaluate(run, split="test", limit=20)["scores"][0]["no_answer_threshold"] == threshold
    never = spanloom.evaluate(run, split="test", overrides=["tasks.task.no_answer_threshold=-99"])["scores"][0]
    assert never["value"] < 60

    rows = [{"question": "a", "context": text} for text in (UNCLEAN, "the old here is", "")]
    answers = spanloom.load(run).predict(rows)
    assert answers == spanloom.load(run / "model").predict(rows)
    start = UNCLEAN.index("fox")
    assert [[*answer.values()][:3] for answer in answers] == [["fox", start, start + 3], ["", 0, 0], ["", 0, 0]]
    write_files(tmp_path, {"new.jsonl": rows})
    assert list(map(json.loads, spanloom.load(run).predict_file(TextFile(tmp_path / "new.jsonl"))[1])) == answers

    inputs = transformers.AutoTokenizer.from_pretrained(run / "model")("a", "the old here is", return_tensors="pt")
    with torch.no_grad():
        output = transformers.AutoModelForQuestionAnswering.from_pretrained(run / "model")(**inputs)
    sums = output.start_logits[0, :, None] + output.end_logits[0]
    context = inputs.token_type_ids[0].nonzero()[:-1, 0].tolist()
    margin = sums[0, 0] - max(sums[first, last] for first in context for last in context if first <= last)
    assert answers[1]["score"] == pytest.approx(torch.sigmoid(margin - threshold).item(), abs=1e-4)
    assert isinstance(run_card_example(run / "model", monkeypatch), str)


def test_an_encoder_decoder_writes_answers_and_keeps_unanswerable_questions(tiny_model, tmp_path):
    task = question_task(tmp_path) | {"allow_unknown": True, "validation": None}
    train_task(tiny_model, task, tmp_path / "run", train={"steps": 1})
    lines = json_lines(tmp_path / "run/eval/test/task-000001.jsonl")
    assert {line["target"] for line in lines} == {"fox", "saw", "unanswerable"}
    assert isinstance(spanloom.load(tmp_path / "run").predict({"question": "a", "context": "fox"}), str)


@pytest.mark.slow
def test_entities_are_learned_and_point_into_the_text_as_it_was_given(tiny_roberta, tiny_model, tmp_path, log_text):
    rows = [
        {"text": text, "label": [[start, start + 3, TYPES[word]]] if word in TYPES else []}
        for text, word, start in texts(200)
    ]
    rows[0] = {"text": "the fox", "label": [[4, 7, "animal"], [4, 6, "animal"]]}
    write_files(tmp_path, {"a.jsonl": rows})
    task = {"train": str(tmp_path / "a.jsonl"), "validation": 0.2, "input": "{text}", "target": "{label}"}
    task |= {"predicts": "entities", "input_length": 16}
    scores = train_task(tiny_roberta, task, tmp_path / "run", train=TRAIN | {"steps": 180})["scores"]
    assert scores[0]["metric"] == "entity_f1" and scores[0]["value"] > 90
    assert "1 of the entities overlap another" in log_text() and "are read in windows of 16 tokens" in log_text()
    assert spanloom.evaluate(tmp_path / "run", limit=30)["scores"][0]["value"] > 90

    found, nothing = spanloom.load(tmp_path / "run/model").predict([UNCLEAN, " "])
    start = UNCLEAN.index("fox")
    assert ([*found[-1].values()][:4], nothing) == (["animal", "fox", start, start + 3], [])
    with pytest.raises(InputError, match="entities need an encoder"):
        train_task(tiny_model, task, tmp_path / "other")


@pytest.mark.slow
def test_a_tagger_gives_entities_when_asked(tiny_bert, tmp_path):
    train_task(tiny_bert, write_tasks(tmp_path)["tags"], tmp_path / "run")
    model = spanloom.load(tmp_path / "run")
    assert model.predict("the old fox") == "O O B-animal"
    lines = model.predict_file(TextFile(tmp_path / "a.txt", content=b"  the old fox\n\n"), entities=True)[1]
    (entity,), nothing = map(json.loads, lines)
    assert (entity["type"], entity["start"], entity["end"], nothing) == ("animal", 10, 13, [])
    with pytest.raises(InputError, match="needs an encoder that tags words"):
        spanloom.load(tiny_bert).predict("fox", entities=True)


def test_a_run_on_windows_of_answers_resumes_to_the_same_weights(tiny_bert, tmp_path, monkeypatch):
    task = question_task(tmp_path) | {"test": None, "long_inputs": {"windows": {"overlap": 4}}}
    train = TRAIN | {"steps": 4}
    train_task(tiny_bert, task, tmp_path / "whole", train=train, log={"every": 1})
    with monkeypatch.context() as patch, pytest.raises(spanloom.Stopped):
        stop_at(patch, 2)
        train_task(tiny_bert, task, tmp_path / "resumed", train=train, log={"every": 1})
    with pytest.raises(InputError, match=r"long_inputs\.windows\.overlap was 4 and is now 5"):
        spanloom.run(tmp_path / "resumed", ["tasks.task.long_inputs.windows.overlap=5"])
    spanloom.run(tmp_path / "resumed")
    whole, resumed = ((tmp_path / run / "model/model.safetensors").read_bytes() for run in ("whole", "resumed"))
    assert whole == resumed


def test_an_encoder_reads_the_built_in_squad_without_spaced_punctuation(tiny_bert, tmp_path, data):
    question = {"id": "1", "question": "a fox?", "answers": [{"text": "old-fox", "answer_start": 4}, {"text": "fox"}]}
    paragraph = {"context": "the old-fox, here.", "qas": [question]}
    write_files(data, {"squad/dev-v1.1.json": json.dumps({"data": [{"paragraphs": [paragraph]}]})})
    train_task(tiny_bert, question_task(tmp_path), tmp_path / "run", train={"steps": 1})
    scores = spanloom.evaluate(tmp_path / "run/model", "squad", out=tmp_path / "scores")["scores"]
    (line,) = json_lines(tmp_path / "scores/eval/validation/squad-000001.jsonl")
    assert [score["metric"] for score in scores] == ["em", "f1"]
    assert (line["input"]["context"], line["references"]) == ("the old-fox, here.", ["old-fox", "fox"])
    assert line["prediction"] and line["prediction"] in paragraph["context"]
