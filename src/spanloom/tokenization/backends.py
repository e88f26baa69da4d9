"""Runs a pipeline with whichever `tokenizers` is installed. No other module imports that library.

`transformers` needs 0.x, and an installation without it gets 1.x. Both give the same ids.
"""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import tokenizers

from spanloom.tokenization.offsets import OffsetFinder, Offsets
from spanloom.tokenization.pipelines import BYTE_PIECES, Step, bpe_model, byte_level, new_pipeline, to_json

_IS_VERSION_1 = hasattr(tokenizers, "CompiledTokenizer")


class EncodedText(Protocol):
    """A text's tokens, without special ones."""

    @property
    def ids(self) -> list[int]: ...
    @property
    def offsets(self) -> Offsets: ...
    def __len__(self) -> int: ...


class Backend(Protocol):
    def encode(self, texts: list[str]) -> Sequence[EncodedText]: ...
    def plain_ids(self, texts: list[str]) -> list[list[int]]: ...
    def decode(self, sequences: list[list[int]]) -> list[str]: ...


def load_backend(pipeline_json: str) -> Backend:
    return _Version1(pipeline_json) if _IS_VERSION_1 else _Version0(pipeline_json)


def limit_threads(count: int) -> None:
    """Set how many threads tokenize a batch. With 0.x, this must come before the process's first batch."""
    if _IS_VERSION_1:
        tokenizers.set_max_threads(count)
    else:
        os.environ["RAYON_NUM_THREADS"] = str(count)


class NormalizerStep:
    """Applies a pipeline's normalizer to a text."""

    def __init__(self, step: Step | None) -> None:
        self._step = step
        # Version 1.x can't run a normalizer alone. So it gets a vocabulary in which each byte is its own id.
        model = bpe_model({piece: byte for byte, piece in enumerate(BYTE_PIECES)}, [])
        pipeline = new_pipeline(model, normalizer=step, pre_tokenizer=byte_level(add_prefix_space=False))
        loaded = tokenizers.Tokenizer.from_str(to_json(pipeline))
        self._runner = loaded.compile() if _IS_VERSION_1 else loaded.normalizer

    def __call__(self, text: str) -> str:
        if not self._step:
            return text
        return bytes(self._runner.encode(text).ids).decode() if _IS_VERSION_1 else self._runner.normalize_str(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return NormalizerStep, (self._step,)


class _Version0:
    def __init__(self, pipeline_json: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(pipeline_json)

    def encode(self, texts: list[str]) -> Sequence[EncodedText]:
        return list(self._tokenizer.encode_batch(texts, add_special_tokens=False))

    def plain_ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return list(self._tokenizer.decode_batch(sequences, skip_special_tokens=False))


class _Version1:
    def __init__(self, pipeline_json: str) -> None:
        self._pipeline_json = pipeline_json
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(pipeline_json).compile()
        except ValueError as error:
            reason = str(error).partition(". ")[0]
            raise ValueError(f"{reason}. If the file is intact, run: pip install 'tokenizers<1'") from None

    def encode(self, texts: list[str]) -> Sequence[EncodedText]:
        return [_AlignedText(text, ids, self) for text, ids in zip(texts, self.plain_ids(texts), strict=True)]

    def plain_ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(texts, add_special_tokens=False)]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return [self._tokenizer.decode(ids, skip_special_tokens=False) for ids in sequences]

    @cached_property
    def offset_finder(self) -> OffsetFinder:
        pipeline = json.loads(self._pipeline_json)
        return OffsetFinder(pipeline, NormalizerStep(pipeline["normalizer"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Version1, (self._pipeline_json,)


class _AlignedText:
    """Version 1.x gives no offsets, so they are found when they are first asked for."""

    def __init__(self, text: str, ids: list[int], backend: _Version1) -> None:
        self.ids = ids
        self._text = text
        self._backend = backend

    @cached_property
    def offsets(self) -> Offsets:
        return self._backend.offset_finder(self._text, self.ids)

    def __len__(self) -> int:
        return len(self.ids)
