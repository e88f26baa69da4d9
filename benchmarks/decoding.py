"""The contenders in the decoding rows of `speed.py`. Each is a generator that yields its outputs after every pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import spanloom
from benchmarks.training import pad
from benchmarks.workloads import T5, load_examples
from spanloom.devices.settings import HardwareSettings
from spanloom.evaluation.generation import Seq2SeqRunner, banned_ids
from spanloom.inference.precisions import find_loader
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model
from spanloom.tasks.examples import Ids

PAD_ID = 0
END_ID = 1
Outputs = list[list[int]]  # the ids of each output, without the end token


class Sample(NamedTuple):
    task: str
    rows: int  # for greedy decoding with t5-small; beam search gets half as many, and so does a larger model
    max_tokens: int  # of an output


SAMPLES = {
    "WMT": Sample("wmt_en_de", 256, 128),
    "CNN/DailyMail": Sample("cnn_dailymail", 48, 128),
    "RTE": Sample("superglue/rte", 128, 8),
}
# The (workers, batch size) that CTranslate2 tries. The best size depends on the model and the processor.
# On two cores, one worker is slower.
CTRANSLATE2_SETTINGS = {
    "wmt": [(2, 16), (2, 32), (2, 64)],
    "cnn": [(2, 1), (2, 2), (2, 4), (2, 12), (2, 24)],
    "rte": [(2, 4), (2, 8), (2, 16), (2, 32)],
    "beam": [(2, 4), (2, 8), (2, 16), (2, 32)],
}


@dataclass(frozen=True)
class DecodingWorkload:
    """The inputs and settings that all contenders get."""

    model: str
    arithmetic: str  # "fp32" or "int8"
    inputs: list[Ids]
    max_tokens: int
    beams: int
    ctranslate2_model: Path
    device: str = "cpu"
    precision: str = "fp32"
    steps: int = 1  # One step decodes all the inputs.

    def passes(self) -> Iterator[list[Ids]]:
        """Return the inputs of each pass, without end. The first pass is a short warm-up."""
        return chain([self.inputs[:2]], repeat(self.inputs))


def make_workload(model: str, arithmetic: str, dataset: str, beams: int, folder: Path) -> DecodingWorkload:
    """Draw a seeded sample of the validation split, and convert Spanloom's export of the model for CTranslate2."""
    from ctranslate2.converters import TransformersConverter

    converted = folder / f"{Path(model).name}-ctranslate2"
    if not converted.exists():
        TransformersConverter(str(spanloom.export(model, out=folder / Path(model).name))).convert(str(converted))
    sample = SAMPLES[dataset]
    examples = load_examples(sample.task, find_tokenizer(model), "validation")
    count = sample.rows // (2 if beams > 1 else 1) // (1 if model == T5 else 2)
    rows = np.random.default_rng(0).permutation(len(examples))[:count]
    inputs = [np.array(examples.example(row, 0).input) for row in rows]
    return DecodingWorkload(model, arithmetic, inputs, sample.max_tokens, beams, converted)


def decode_spanloom(workload: DecodingWorkload) -> Iterator[Outputs]:
    generator = find_loader(workload.arithmetic)(find_model(workload.model), HardwareSettings(device="cpu"))
    assert isinstance(generator, Seq2SeqRunner)
    for inputs in workload.passes():
        outputs = generator.generate(inputs, workload.max_tokens, workload.beams)
        yield [[token for token in ids if token != END_ID] for ids in outputs]


def decode_ctranslate2(workload: DecodingWorkload, batch_size: int, workers: int) -> Iterator[Outputs]:
    """Decode with the threads divided among the `workers`. CTranslate2 sorts the inputs by length itself."""
    from ctranslate2 import Translator
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    translator = Translator(
        str(workload.ctranslate2_model),
        compute_type="int8" if workload.arithmetic == "int8" else "float32",
        inter_threads=workers,
        intra_threads=max(1, torch.get_num_threads() // workers),
    )
    for inputs in workload.passes():
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids.tolist()) for ids in inputs],
            beam_size=workload.beams,
            max_decoding_length=workload.max_tokens,
            min_decoding_length=0,
            max_batch_size=batch_size,
            length_penalty=0.6 if workload.beams > 1 else 0.0,
        )
        yield [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]


def decode_transformers(workload: DecodingWorkload) -> Iterator[Outputs]:
    """Call `generate` on batches of up to 32 inputs of similar length."""
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained(workload.model).eval()
    source = find_model(workload.model)
    banned = banned_ids(source.tokenizer, source.config.vocab_size, allow_sentinels=False)
    options = {"max_new_tokens": workload.max_tokens, "num_beams": workload.beams, "suppress_tokens": banned}
    for inputs in workload.passes():
        outputs: dict[int, list[int]] = {}
        rows_by_length = np.argsort([len(ids) for ids in inputs])
        for rows in np.array_split(rows_by_length, math.ceil(len(inputs) / 32)):
            ids = pad([inputs[row] for row in rows])
            generated = model.generate(ids, attention_mask=ids != PAD_ID, **options)
            outputs.update(zip(rows, generated.tolist(), strict=True))
        yield [[token for token in outputs[row] if token not in (PAD_ID, END_ID)] for row in range(len(inputs))]
