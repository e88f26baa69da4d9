"""Builds the examples that all contenders get, from the public data under $SPANLOOM_DATA."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

import spanloom
from spanloom.batching.order import DataOrder
from spanloom.models.architectures import PRESETS
from spanloom.recipe.loading import load_recipe
from spanloom.recipe.task_adaptation import adapt_tasks
from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks import builtin
from spanloom.tasks.benchmarks.fetching import data_folder
from spanloom.tasks.corpus_settings import MaskedLmSettings, SpanCorruptionSettings
from spanloom.tasks.encoder_examples import encode_encoder_split
from spanloom.tasks.examples import Example, ExampleSource, Ids, Seq2SeqExamples
from spanloom.tasks.loading import load_splits
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.seq2seq_examples import encode_seq2seq_split
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.tokenization.tokenizer import Tokenizer

T5 = "google-t5/t5-small"
T5_BASE = "google-t5/t5-base"
BERT = "google-bert/bert-base-uncased"
MODERNBERT = "answerdotai/ModernBERT-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FLAN_T5_BASE = "google/flan-t5-base"
TARGET_LENGTH_BANDS = 5
BATCHES_PER_POOL = 50  # transformers' LengthGroupedSampler sorts this many batches at a time.


class ExampleList(list[Example]):
    """A fixed list of examples that a `DataOrder` can draw from."""

    @property
    def longest(self) -> tuple[int, int]:
        return max(len(example.input) for example in self), max(example.output_length for example in self)

    def input_lengths(self, rows: Ids, noise_seeds: Ids) -> Ids:
        return np.array([len(self[row].input) for row in rows])

    def example(self, row: int, noise_seed: int) -> Example:
        return self[row]


def load_examples(task: str, tokenizer: Tokenizer, split: str = "train") -> Seq2SeqExamples:
    """Tokenize a split of a built-in task as training examples for an encoder-decoder."""
    settings = TaskSettings(**builtin.find_task(task) | {"splits": {"train": split}})
    return encode_seq2seq_split(load_splits(task, settings, ["train"])["train"], settings, tokenizer).examples


def circa_tasks(tokenizer: Tokenizer) -> dict[str, Seq2SeqExamples]:
    return {"circa": load_examples("circa", tokenizer)}


def mixture_tasks(tokenizer: Tokenizer) -> dict[str, Seq2SeqExamples]:
    """Return the four tasks of the WT5 mixture for Circa. e-SNLI's development set replaces its training set."""
    return circa_tasks(tokenizer) | {
        "esnli": load_examples("esnli/labels", tokenizer, "validation"),
        "esnli_explained": load_examples("esnli", tokenizer, "validation"),
        "cos_e": load_examples("cos_e/nli", tokenizer),
    }


def wikipedia_batches(model: str, batch_size: int, steps: int, folder: Path) -> list[list[Example]]:
    """Return pre-training batches for T5 or BERT. The articles are long, so most examples have the full length."""
    corpus = folder / f"{Path(model).name}-corpus"
    spanloom.build_corpus(data_folder() / "wikipedia_en/wiki_00", tokenizer=model, out=corpus)
    examples: ExampleSource
    if model == BERT:
        masked_lm = MaskedLmSettings(corpus=str(corpus), next_sentence=True, max_predictions=20)
        examples = MaskedLmExamples(masked_lm.open(), "train", masked_lm)
    else:
        span_corruption = SpanCorruptionSettings(corpus=str(corpus))
        examples = SpanCorruptionExamples(span_corruption.open(), "train", span_corruption)
    return length_grouped_batches({"text": examples}, batch_size, steps, batches_per_pool=steps)


def encoder_examples(task: str, model: str, split: str) -> ExampleSource:
    """Tokenize a split of a built-in task as training examples for an encoder."""
    recipe, _ = load_recipe({"tasks": {task: {"splits": {"train": split}, "input_length": 512}}})
    settings = adapt_tasks(recipe, [task], PRESETS["bert-base"]).tasks[task]
    assert isinstance(settings, TaskSettings)
    encoded = encode_encoder_split(load_splits(task, settings, ["train"])["train"], settings, find_tokenizer(model))
    return encoded.examples.for_head(settings.label_names)


def length_grouped_batches(
    tasks: Mapping[str, ExampleSource], batch_size: int, steps: int, batches_per_pool: int = BATCHES_PER_POOL
) -> list[list[Example]]:
    """Return `steps` batches grouped by the lengths of both inputs and targets, drawn from `tasks` at equal rates.

    Sorting only a few batches would group them worse than a real run does. So whole pools of batches are sorted, and
    the batches that are kept are spread evenly from short to long.
    """
    order = DataOrder(tasks, dict.fromkeys(tasks, 1.0), seed=0)
    pool_size = batches_per_pool * batch_size
    batches = []
    for start in range(0, steps * batch_size, pool_size):
        pool = sorted(order.examples(start, pool_size), key=lambda example: (len(example.target), len(example.input)))
        band_size = max(1, batches_per_pool // TARGET_LENGTH_BANDS) * batch_size
        for band_start in range(0, pool_size, band_size):
            band = sorted(pool[band_start : band_start + band_size], key=lambda example: len(example.input))
            batches += [band[first : first + batch_size] for first in range(0, len(band), batch_size)]
    batches.sort(key=lambda batch: sum(len(example.input) + len(example.target) for example in batch))
    return [batches[int(index)] for index in (np.arange(steps) + 0.5) * len(batches) / steps]
