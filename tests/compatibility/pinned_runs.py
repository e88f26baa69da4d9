"""Tiny runs that cover T5, every BERT head and both pre-training objectives.

This file uses only the public API, so that it also runs on the source of an earlier release:

    python pinned_runs.py FOLDER    trains each run there, and prints what the tests pin
"""

import csv
import json
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import spanloom

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
KERNELS = {"plain": "0", "kernels": "1"}  # the value of SPANLOOM_KERNELS
STEPS = 8
HALFWAY = 4
INPUTS = [{"text": "the old tiger is here", "other": "a saw"}, {"text": "plum", "other": "very new horse today"}]

# Widths are multiples of 16, which the C decoder needs.
T5 = {
    "preset": "t5-small",
    "tokenizer": str(FIXTURES / "tokenizer.json"),
    "dropout_rate": 0.1,
    "d_model": 32,
    "d_ff": 48,
    "d_kv": 16,
    "num_heads": 2,
    "num_layers": 2,
}
T5_1_1 = T5 | {"preset": "t5-1.1-small"}
BERT = {
    "preset": "bert-tiny",
    "tokenizer": str(FIXTURES / "corpus"),
    "hidden_size": 32,
    "intermediate_size": 48,
    "max_position_embeddings": 40,
    "initializer_range": 0.2,
}
ROBERTA = BERT | {"model_type": "roberta", "type_vocab_size": 1}
TABLE = {"train": "rows.csv", "validation": 0.2, "test": 0.2, "input": "{text}", "target": "{kind}"}
KINDS = ["animal", "fruit", "tool"]
RUNS = {  # name: (model, task)
    "t5-text": (T5_1_1, TABLE | {"target": "{text}", "metrics": ["chrf"]}),
    "t5-likelihood": (T5, TABLE | {"labels": KINDS, "scoring": "likelihood"}),
    "t5-span-corruption": (T5_1_1, {"corpus": "t5-corpus", "input_length": 24}),
    "bert-label": (BERT, TABLE | {"input": ["{text}", "{other}"], "metrics": ["accuracy", "f1_macro"]}),
    "bert-labels": (BERT, TABLE | {"target": "{kinds}", "predicts": "labels"}),
    "bert-number": (BERT, TABLE | {"target": "{size}", "predicts": "number"}),
    "bert-tags": (BERT, TABLE | {"target": "{tags}", "predicts": "tags", "metrics": ["accuracy", "entity_f1"]}),
    "bert-masked-lm": (BERT, {"corpus": str(FIXTURES / "corpus"), "input_length": 32}),
    "roberta-label": (ROBERTA, TABLE),
    "roberta-masked-lm": (ROBERTA, {"corpus": str(FIXTURES / "corpus"), "input_length": 32}),
}


def write_data(folder):
    """The fixture's rows with a column for each kind of target, and a T5 corpus of their text."""
    with (FIXTURES / "rows.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row, following in zip(rows, [*rows[1:], rows[0]], strict=True):
        words = row["text"].split()
        row["other"] = following["text"]
        row["kinds"] = ",".join(sorted({row["kind"], following["kind"]}))
        row["size"] = len(row["text"]) / 10
        row["tags"] = " ".join("B-LONG" if len(word) > 4 else "O" for word in words)
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    (folder / "text.txt").write_text("".join(f"{row['text']} {row['other']}\n" for row in rows))
    spanloom.build_corpus(
        folder / "text.txt", tokenizer=T5["tokenizer"], out=folder / "t5-corpus", held_out=0.2, workers=1
    )


def recipe_for(name, folder):
    model, task = RUNS[name]
    paths = {key: str(folder / task[key]) for key in ("train", "corpus") if key in task}
    return {
        "model": model,
        "tasks": {"pinned": task | paths},
        "train": {"steps": STEPS, "batch_size": 6, "learning_rate": 3e-3},
        "evaluate": {"limit": 8, "select": "last"},
        "checkpoints": {"every": HALFWAY},
        "hardware": {"device": "cpu", "precision": "fp32", "micro_batch_tokens": 96},
    }


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def predictions(name, model):
    """What the model says of INPUTS: its outputs, and the probabilities of its labels."""
    task = RUNS[name][1]
    predictor = spanloom.load(model)
    if "corpus" in task:
        gap = "<extra_id_0>" if name.startswith("t5") else "[MASK]"
        return {"outputs": predictor.predict([f"the {gap} is here"], max_tokens=6)}
    if name == "t5-text":
        return {"outputs": predictor.predict(INPUTS) + predictor.predict(INPUTS, beams=3)}
    if name == "bert-number":
        return {"numbers": [float(output) for output in predictor.predict(INPUTS)]}
    if name == "bert-tags":
        return {"outputs": predictor.predict(INPUTS)}
    probabilities = [value for row in predictor.probabilities(INPUTS) for value in row.values()]
    return {"outputs": predictor.predict(INPUTS), "numbers": probabilities}


def outcome(name, run):
    """The losses, scores and predictions of a finished run."""
    scores = json.loads((run / "results.json").read_text())["scores"]
    return {
        "losses": [line["loss"] for line in json_lines(run / "train.jsonl")],
        "scores": {f"{score['split']} {score['metric']}": score["value"] for score in scores},
    } | predictions(name, run)


class StopHalfway(spanloom.Progress):
    """Sends this process SIGTERM at step HALFWAY, as a scheduler would."""

    @contextmanager
    def bar(self, label, total, done=0):
        def update(done, detail=""):
            if label == "train" and done == HALFWAY:
                signal.raise_signal(signal.SIGTERM)

        yield update


def main(folder):
    write_data(folder)
    outcomes = {}
    for path, switch in KERNELS.items():
        os.environ["SPANLOOM_KERNELS"] = switch
        for name in RUNS:
            spanloom.run(recipe_for(name, folder), out=folder / path / name / "finished")
            outcomes[f"{name} {path}"] = outcome(name, folder / path / name / "finished")
            spanloom.export(folder / path / name / "finished", out=folder / path / name / "export")
            with suppress(spanloom.Stopped):
                spanloom.run(recipe_for(name, folder), out=folder / path / name / "halfway", progress=StopHalfway())
    print(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
