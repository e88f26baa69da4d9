"""Runs an exported folder in ONNX Runtime, for its check."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from spanloom.evaluation.search import greedy
from spanloom.exporters.onnx.names import DECODER_FILE, ENCODER_FILE, MODEL_FILE, USE_CACHE, cache_names
from spanloom.exporters.runtimes import EncoderRuntime, Floats, Seq2SeqRuntime, pad
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.padded import main_head
from spanloom.storage.files import read_json
from spanloom.tasks.examples import Ids


def open_folder(folder: Path, config: ModelConfig) -> EncoderRuntime | Seq2SeqRuntime:
    return OnnxSeq2Seq(folder, config) if architecture_of(config).generates else OnnxEncoder(folder, config)


def _session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OnnxEncoder:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.head = main_head(config)
        self._session = _session(folder / MODEL_FILE)

    def run(self, ids: Ids, mask: Ids, types: Ids) -> Floats:
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        outputs = self._session.run(None, {input_.name: arrays[input_.name] for input_ in self._session.get_inputs()})
        return np.asarray(np.stack(outputs, -1) if len(outputs) > 1 else outputs[0])


class OnnxSeq2Seq:
    """It is also a `Decoder`, so that Spanloom's own search drives it."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        settings = read_json(folder / "generation_config.json")
        self.start_id: int = settings["decoder_start_token_id"]
        self.end_id: int = settings["eos_token_id"]
        self._shape = config.shape
        self._encoder = _session(folder / ENCODER_FILE)
        self._decoder = _session(folder / DECODER_FILE)

    def generate(self, inputs: Sequence[Ids], limit: int, banned: list[int]) -> list[list[int]]:
        return greedy(self, inputs, limit, torch.tensor(banned, dtype=torch.int64))

    def log_probs(self, inputs: Sequence[Ids], targets: Sequence[Ids]) -> list[Floats]:
        padded = torch.from_numpy(pad(targets)[0])
        state = self.start(inputs, padded.shape[1])
        tokens = torch.full((len(inputs),), self.start_id)
        columns = []
        for next_tokens in padded.T:
            columns.append(state.step(tokens).log_softmax(1).gather(1, next_tokens[:, None]))
            tokens = next_tokens
        return [row[: len(target)] for row, target in zip(torch.cat(columns, 1).numpy(), targets, strict=True)]

    def start(self, inputs: Sequence[Ids], limit: int, beams: int = 1) -> "_State":
        assert beams == 1
        ids, mask = pad(inputs)
        (memory,) = self._encoder.run(None, {"input_ids": ids, "attention_mask": mask})
        shape = self._shape
        empty = np.zeros((len(inputs), shape.heads, 0, shape.attention_width // shape.heads), np.float32)
        past = dict.fromkeys(cache_names("past_key_values", shape.decoder_layers, "decoder", "encoder"), empty)
        return _State(self._decoder, {"encoder_hidden_states": memory, "encoder_attention_mask": mask} | past)

    def caches_cross_attention(self, limit: int, beams: int) -> bool:
        return True


class _State:
    """A `DecodeState` of one beam."""

    device = torch.device("cpu")

    def __init__(self, decoder: Any, arrays: dict[str, Any]) -> None:
        self._decoder = decoder
        self._arrays = arrays  # the decoder's inputs that have a row for each input
        self._has_cache = False

    def step(self, tokens: Tensor) -> Tensor:
        step_inputs = {"input_ids": tokens[:, None].contiguous().numpy(), USE_CACHE: np.array([self._has_cache])}
        logits, *present = self._decoder.run(None, self._arrays | step_inputs)
        for output, array in zip(self._decoder.get_outputs()[1:], present, strict=True):
            if len(array):  # Only the first step returns the cache of cross-attention.
                self._arrays[output.name.replace("present", "past_key_values")] = array
        self._has_cache = True
        return torch.from_numpy(logits[:, 0])

    def keep(self, rows: list[int]) -> None:
        self._arrays = {name: array[rows] for name, array in self._arrays.items()}

    def reorder_beams(self, parents: Tensor) -> None:
        """A single beam is its own parent."""
