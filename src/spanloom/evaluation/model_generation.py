"""Reads a model's generation_config.json, whose settings are the defaults of the options of generation."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from spanloom.errors import InputError
from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.settings import MAX_TOKENS
from spanloom.storage.files import read_json

log = logging.getLogger(__name__)
GENERATION_FILE = "generation_config.json"
# Each key's option, and the value at which it has no effect.
_OPTIONS = {
    "num_beams": ("beams", 1),
    "no_repeat_ngram_size": ("no_repeat_ngram", 0),
    "repetition_penalty": ("repetition_penalty", 1),
    "length_penalty": ("length_penalty", 1),
    "early_stopping": ("early_stopping", False),
}
_UNSUPPORTED: dict[str, Any] = dict.fromkeys(["typical_p", "encoder_repetition_penalty", "num_beam_groups"], 1)
_UNSUPPORTED |= dict.fromkeys(["encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_p"], 0)
_UNSUPPORTED |= dict.fromkeys(["bad_words_ids", "force_words_ids", "begin_suppress_tokens", "sequence_bias"])
_UNSUPPORTED |= dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"])
_UNSUPPORTED |= {"penalty_alpha": 0, "renormalize_logits": False, "num_return_sequences": 1}


@dataclass(frozen=True)
class ModelGeneration:
    """How a model's authors want it to generate."""

    options: GenerationOptions = field(default_factory=GenerationOptions)
    sampling: GenerationOptions = field(default_factory=GenerationOptions)  # applies whenever the model samples
    max_tokens: int | None = None

    @classmethod
    def read(cls, folder: Path, ordinary_ids: Collection[int]) -> Self:
        """Read the folder's file, if it has one. Of the ids that it suppresses, only `ordinary_ids` count."""
        path = folder / GENERATION_FILE
        if not path.is_file():
            return cls()
        keys = {key: value for key, value in read_json(path).items() if value not in (None, [])}
        ignored = [key for key, neutral in _UNSUPPORTED.items() if keys.get(key, neutral) != neutral]
        if keys.get("do_sample") and keys.get("num_beams", 1) != 1:
            ignored.append("do_sample together with num_beams")
            del keys["do_sample"]
        if ignored:
            log.warning("%s sets %s, which Spanloom does not apply.", path, ", ".join(ignored))
        try:
            return cls._parse(keys, ordinary_ids)
        except (InputError, TypeError) as error:
            raise InputError(f"{path} has a setting that can't be used: {error}") from None

    @classmethod
    def _parse(cls, keys: dict[str, Any], ordinary_ids: Collection[int]) -> Self:
        values = {name: keys[key] for key, (name, neutral) in _OPTIONS.items() if keys.get(key, neutral) != neutral}
        if "beams" in values:  # This selects the beam search of `transformers`, which the file was written for.
            values.setdefault("length_penalty", 1.0)
        # The older keys min_length and max_length count the start token.
        values["min_tokens"] = keys.get("min_new_tokens", max(0, keys.get("min_length", 0) - 1)) or None
        values["suppress_tokens"] = tuple(id_ for id_ in keys.get("suppress_tokens", ()) if id_ in ordinary_ids) or None
        sampling = {name: keys[name] for name in ("temperature", "top_p", "top_k") if keys.get(name) is not None}
        if keys.get("do_sample"):
            values |= {"temperature": 1.0} | sampling
        max_tokens = keys.get("max_new_tokens", keys["max_length"] - 1 if "max_length" in keys else None)
        if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
            raise InputError("the maximum length must leave room for one token or more.")
        return cls(
            GenerationOptions(**values), GenerationOptions(**sampling), max_tokens and min(max_tokens, MAX_TOKENS)
        )

    def resolve(self, options: GenerationOptions) -> GenerationOptions:
        """Return `options`, with the model's settings for those that are unset."""
        defaults = self.options
        if options.samples and self.sampling.samples:
            defaults = replace(defaults, beams=None, **self.sampling.given())
        resolved = options.over(defaults)
        resolved.check_n_best()
        return resolved
