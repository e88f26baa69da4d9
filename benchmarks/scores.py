"""Scores released models on every benchmark under $SPANLOOM_DATA, and compares their outputs with transformers'.

    SPANLOOM_DATA=DIR python -m benchmarks.scores --out DIR

The models are not fine-tuned, and Flan-T5 gets instructions. Run the same command again to resume.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import spanloom
from benchmarks.tables import print_row
from spanloom.runs.scores import file_stem
from spanloom.tasks.benchmarks.fetching import data_folder

MODELS = ["google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base"]
TASKS = [
    *(f"superglue/{name}" for name in ("boolq", "cb", "copa", "multirc", "record", "rte", "wic", "wsc", "axb")),
    *(f"glue/{name}" for name in ("cola", "sst2", "mrpc", "stsb", "rte")),
    *("squad", "xquad_ar", "cnn_dailymail", "wmt_en_de", "esnli", "cos_e", "circa"),
]
ROWS_TO_COMPARE = 8  # for each task
INPUT_LENGTH = 512
BANNED_IDS = list(range(32_000, 32_128))  # the sentinels and the embedding's spare rows

JsonObjects = list[dict[str, Any]]


def evaluate(model: str, task: str, out: Path, limit: int) -> tuple[JsonObjects, JsonObjects]:
    """Return the model's scores and predictions on a task."""
    split = "test" if task == "superglue/axb" else "validation"
    xquad = {"like": "squad", "validation": data_folder() / "xquad" / "xquad.ar.json", "metrics": ["qa_em", "qa_f1"]}
    recipe = {"tasks": {"xquad_ar": xquad, "wmt_en_de": {"target_length": 256}}}
    scores = spanloom.evaluate(model, task, split=split, limit=limit, recipe=recipe, out=out)["scores"]
    lines = (out / "eval" / split / f"{file_stem(task)}--00001.jsonl").read_bytes().splitlines()
    return scores, [json.loads(line) for line in lines]


class ReferenceModel:
    """A model and its tokenizer in transformers, which decode one row at a time."""

    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32).eval()

    def count_matches(self, predictions: JsonObjects, max_tokens: int) -> tuple[int, int]:
        """Decode a sample of Spanloom's predictions again. Return how many are equal, and how many were compared.

        Long inputs are skipped, since the two libraries truncate them differently.
        """
        rows = []
        for prediction in predictions:
            ids = self.tokenizer(prediction["input"]["inputs_pretokenized"]).input_ids
            if len(ids) <= INPUT_LENGTH:
                rows.append((ids, prediction["output"]))
        stride = max(1, len(rows) // ROWS_TO_COMPARE)
        sample = rows[::stride][:ROWS_TO_COMPARE]
        return sum(self._generate(ids, max_tokens) == output for ids, output in sample), len(sample)

    def _generate(self, ids: list[int], max_tokens: int) -> str:
        output = self.model.generate(torch.tensor([ids]), max_new_tokens=max_tokens, suppress_tokens=BANNED_IDS)[0]
        return self.tokenizer.decode(output, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--limit", type=int, default=500, help="rows of each task; CNN/DailyMail gets at most 200")
    options = parser.parse_args()

    titles = (title for model in options.models for title in (model, "No label", "Equal"))
    print_row("Task", "Rows", "Metrics", *titles)
    references = {model: ReferenceModel(model) for model in options.models}
    for task in options.tasks:
        limit = min(200, options.limit) if task == "cnn_dailymail" else options.limit
        cells = []
        for model, reference in references.items():
            scores, predictions = evaluate(model, task, options.out / Path(model).name, limit)
            settings = scores[0]["settings"]
            generated = predictions if settings["scoring"] == "generate" else []
            equal, compared = reference.count_matches(generated, settings["target_length"])
            values = " / ".join(f"{score['value']:.1f}" for score in scores)
            cells += [values, scores[0].get("outputs_not_labels", ""), f"{equal}/{compared}"]
        print_row(task, len(predictions), " / ".join(score["metric"] for score in scores), *cells)


if __name__ == "__main__":
    main()
