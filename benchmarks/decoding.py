"""Decoding with Spanloom, CTranslate2 and transformers. Each yields its outputs after every pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import spanloom as product
from benchmarks.workloads import T5, examples_of
from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.evaluation.generation import Generator, banned_ids
from spanloom.models.huggingface import load_model
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model

TASKS = {"WMT": ("wmt_en_de", 256, 128), "CNN/DailyMail": ("cnn_dailymail", 48, 128), "RTE": ("superglue/rte", 128, 8)}
# CTranslate2's workers and batch size: on two cores, one worker and larger batches were slower.
BEST_SETTINGS = {
    "wmt": [(2, 16), (2, 32)],
    "cnn": [(2, 4), (2, 8)],
    "rte": [(2, 8), (2, 16)],
    "beam": [(2, 16), (2, 32)],
}
Outputs = list[list[int]]  # without the end token


@dataclass(frozen=True)
class Decoding:
    inputs: list[np.ndarray]
    limit: int
    beams: int
    converted: Path
    device: str = "cpu"
    precision: str = "fp32"
    steps: int = 1

    @property
    def passes(self) -> Iterator[list[np.ndarray]]:
        """The first only warms up."""
        return chain([self.inputs[:2]], repeat(self.inputs))

    @property
    def banned(self) -> list[int]:
        return banned_ids(find_tokenizer(T5), find_model(T5).config.vocab_size, False)


def decoding_job(task: str, beams: int, folder: Path) -> Decoding:
    """A seeded sample of the validation split. CTranslate2 gets the model by way of Spanloom's export."""
    from ctranslate2.converters import TransformersConverter

    if not (folder / "converted").exists():
        TransformersConverter(str(product.export(T5, out=folder / "export"))).convert(str(folder / "converted"))
    name, count, limit = TASKS[task]
    examples = examples_of(name, find_tokenizer(T5), "validation")
    rows = np.random.default_rng(0).permutation(len(examples))[: count // (2 if beams > 1 else 1)]
    return Decoding([np.array(examples.example(row, 0).input) for row in rows], limit, beams, folder / "converted")


def spanloom(job: Decoding) -> Iterator[Outputs]:
    hardware, source = Hardware.choose(HardwareSettings(device="cpu", precision="fp32")), find_model(T5)
    generator = Generator(load_model(source.folder, source.config, hardware.device), find_tokenizer(T5), hardware)
    for inputs in job.passes:
        yield [[own for own in ids if own != 1] for ids in generator.generate(inputs, job.limit, job.beams)]


def ctranslate2(job: Decoding, batch_size: int, workers: int) -> Iterator[Outputs]:
    """It sorts the inputs by length itself. The threads are shared among the `workers`."""
    from ctranslate2 import Translator
    from transformers import AutoTokenizer

    threads, tokenizer = max(1, torch.get_num_threads() // workers), AutoTokenizer.from_pretrained(T5)
    translator = Translator(str(job.converted), compute_type="float32", inter_threads=workers, intra_threads=threads)
    options = {"beam_size": job.beams, "max_decoding_length": job.limit, "min_decoding_length": 0}
    options |= {"max_batch_size": batch_size, "length_penalty": 0.6 * (job.beams > 1)}
    for inputs in job.passes:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(own.tolist()) for own in inputs], **options
        )
        yield [tokenizer.convert_tokens_to_ids(own.hypotheses[0]) for own in results]


def transformers(job: Decoding) -> Iterator[Outputs]:
    """`generate`, on batches of 32 inputs of like length."""
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained(T5).eval()
    options = {"max_new_tokens": job.limit, "num_beams": job.beams, "suppress_tokens": job.banned}
    for inputs in job.passes:
        outputs, order = {}, np.argsort(list(map(len, inputs)))
        for rows in np.array_split(order, -(-len(order) // 32)):
            ids = pad_sequence([torch.as_tensor(inputs[row], dtype=torch.int64) for row in rows], True)
            outputs.update(zip(rows, model.generate(ids, attention_mask=ids != 0, **options).tolist(), strict=True))
        yield [[own for own in outputs[row] if own > 1] for row in range(len(order))]
