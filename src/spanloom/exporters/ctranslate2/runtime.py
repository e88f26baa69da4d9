"""Runs an exported folder in CTranslate2, for its check."""

import json
from collections.abc import Sequence
from pathlib import Path

import ctranslate2
import numpy as np
import torch

from spanloom.exporters.ctranslate2.usage import CLASSIFIER_FILE, VOCABULARY_FILE
from spanloom.exporters.runtimes import EncoderRuntime, Floats, Seq2SeqRuntime
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.tasks.examples import CLASSIFIER, Ids


def open_folder(folder: Path, config: ModelConfig) -> EncoderRuntime | Seq2SeqRuntime:
    return Translator(folder) if architecture_of(config).generates else Encoder(folder, config)


class Encoder:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        classifier = config.heads.classifier
        self.head = CLASSIFIER if classifier else None
        self._is_pooled = classifier is not None and CLASSIFIER_HEADS[classifier.kind].pooled
        self._output_layer = dict(np.load(folder / CLASSIFIER_FILE)) if classifier else None
        self._encoder = ctranslate2.Encoder(str(folder), intra_threads=torch.get_num_threads())

    def run(self, ids: Ids, mask: Ids, types: Ids) -> Floats:
        id_lists, type_lists = (
            [row[:length].tolist() for row, length in zip(rows, mask.sum(1), strict=True)] for rows in (ids, types)
        )
        result = self._encoder.forward_batch(id_lists, token_type_ids=type_lists if types.any() else None)
        states = np.array(result.pooler_output if self._is_pooled else result.last_hidden_state)
        if self._output_layer is None:
            return states
        return np.asarray(states @ self._output_layer["weight"].T + self._output_layer["bias"])


class Translator:
    """By default CTranslate2 cuts inputs at 1,024 tokens, and forbids an empty output. Neither is wanted here."""

    def __init__(self, folder: Path) -> None:
        self._translator = ctranslate2.Translator(str(folder), intra_threads=torch.get_num_threads())
        self._vocabulary: list[str] = json.loads((folder / VOCABULARY_FILE).read_bytes())
        self._ids = {token: id_ for id_, token in enumerate(self._vocabulary)}

    def generate(self, inputs: Sequence[Ids], limit: int, banned: list[int]) -> list[list[int]]:
        results = self._translator.translate_batch(
            self._tokens(inputs),
            beam_size=1,
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=limit,
            suppress_sequences=[[self._vocabulary[id_]] for id_ in banned],
            return_end_token=True,
        )
        return [[self._ids[token] for token in result.hypotheses[0]] for result in results]

    def log_probs(self, inputs: Sequence[Ids], targets: Sequence[Ids]) -> list[Floats]:
        without_end = self._tokens([target[:-1] for target in targets])  # CTranslate2 appends that token itself.
        results = self._translator.score_batch(self._tokens(inputs), without_end, max_input_length=0)
        return [np.array(result.log_probs, np.float32) for result in results]

    def _tokens(self, sequences: Sequence[Ids]) -> list[list[str]]:
        return [[self._vocabulary[id_] for id_ in ids.tolist()] for ids in sequences]
