"""The examples that every contender trains on, from the public data under $SPANLOOM_DATA."""

from pathlib import Path

import numpy as np

import spanloom
from spanloom.batching.order import DataOrder
from spanloom.models.architectures import PRESETS
from spanloom.recipe.families import adapt_tasks
from spanloom.recipe.loading import load_recipe
from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks import builtin
from spanloom.tasks.benchmarks.fetching import data_folder
from spanloom.tasks.corpus_settings import MaskedLmSettings
from spanloom.tasks.encoder_examples import encode_encoder_split
from spanloom.tasks.encoding import encode_split
from spanloom.tasks.examples import Example, Examples, ExampleSource
from spanloom.tasks.loading import load_splits
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.tokenization.tokenizer import Tokenizer

T5, BERT = "google-t5/t5-small", "google-bert/bert-base-uncased"
# transformers' LengthGroupedSampler sorts this many batches at a time.
BATCHES_SORTED_TOGETHER = 50


def circa(tokenizer: Tokenizer) -> dict[str, Examples]:
    return {"circa": examples_of("circa", tokenizer)}


def mixture(tokenizer: Tokenizer) -> dict[str, Examples]:
    """The four tasks of the WT5 mixture for Circa. e-SNLI's development set stands in for its training set."""
    return circa(tokenizer) | {
        "esnli": examples_of("esnli/labels", tokenizer, "validation"),
        "esnli_explained": examples_of("esnli", tokenizer, "validation"),
        "cos_e": examples_of("cos_e/nli", tokenizer),
    }


def from_wikipedia(model: str, batch_size: int, steps: int, folder: Path) -> list[list[Example]]:
    """Pre-training examples for T5 or for BERT. Long articles fill most rows."""
    spanloom.build_corpus(
        data_folder() / "wikipedia_en/wiki_00", tokenizer=model, out=(corpus := folder / Path(model).name)
    )
    if model == BERT:
        settings = MaskedLmSettings(corpus=str(corpus), next_sentence=True, max_predictions=20)
        examples = MaskedLmExamples(settings.open(), "train", settings)
    else:
        settings = load_recipe({"tasks": {"text": {"corpus": corpus, "objective": "span_corruption"}}})[0].tasks["text"]
        examples = SpanCorruptionExamples(settings.open(), "train", settings)
    return grouped_batches({"text": examples}, batch_size, steps, together=steps)


def sst2(batch_size: int, steps: int) -> list[list[Example]]:
    settings = adapt_tasks(load_recipe({}, also=["glue/sst2"])[0], ["glue/sst2"], PRESETS["bert-base"]).tasks[
        "glue/sst2"
    ]
    split = encode_encoder_split(load_splits("sst2", settings, ["train"])["train"], settings, find_tokenizer(BERT))
    return grouped_batches({"sst2": split.examples.for_head(settings.label_names)}, batch_size, steps)


def grouped_batches(
    tasks: dict[str, ExampleSource], batch_size: int, steps: int, together: int = BATCHES_SORTED_TOGETHER
) -> list[list[Example]]:
    """Batches grouped by input length, from equal shares of `tasks`.

    Sorting just a few batches would group them worse than a real run does. So 50 at a time are sorted, and those
    kept are spread evenly from short to long.
    """
    order, pool = DataOrder(tasks, dict.fromkeys(tasks, 1.0), seed=0), together * batch_size
    batches = []
    for start in range(0, steps * batch_size, pool):
        examples = sorted(order.examples(start, pool), key=lambda example: len(example.input))
        batches += [examples[first : first + batch_size] for first in range(0, pool, batch_size)]
    return [batches[int(index)] for index in (np.arange(steps) + 0.5) * len(batches) / steps]


class Listed(list[Example]):
    """Examples that were drawn before, as a task."""

    @property
    def longest(self) -> tuple[int, int]:
        return max(len(example.input) for example in self), max(example.output_length for example in self)

    def example(self, row: int, noise: int) -> Example:
        return self[row]


def examples_of(name: str, tokenizer: Tokenizer, split: str = "train") -> Examples:
    settings = TaskSettings(**builtin.find_task(name) | {"splits": {"train": split}})
    return encode_split(load_splits(name, settings, ["train"])["train"], settings, tokenizer).examples
