"""The options of generation, which mean what they do in `transformers`. This module does not import torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

from spanloom.errors import InputError
from spanloom.settings import MAX_COUNT, MAX_TOKENS

MAX_BEAMS = 64
DEFAULT_TOP_K = 50  # as in `transformers`


class _Range(NamedTuple):
    is_integer: bool
    contains: Callable[[float], bool]
    description: str


def _integers(low: int, high: int) -> _Range:
    return _Range(True, lambda value: low <= value <= high, f"between {low} and {high:,}")


_RANGES = {
    "beams": _integers(1, MAX_BEAMS),
    "temperature": _Range(False, lambda value: 0 <= value < math.inf, "0 or more"),
    "top_p": _Range(False, lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": _integers(0, MAX_COUNT),
    "seed": _integers(0, 2**64 - 1),
    "min_tokens": _integers(0, MAX_TOKENS),
    "no_repeat_ngram": _integers(0, MAX_TOKENS),
    "repetition_penalty": _Range(False, lambda value: 0.01 <= value <= 100, "between 0.01 and 100"),
    "length_penalty": _Range(False, lambda value: -8 <= value <= 8, "between -8 and 8"),
    "n_best": _integers(1, MAX_BEAMS),
}
OPTION_NAMES = tuple(_RANGES)
_SAMPLING = ("temperature", "top_p", "top_k")


def flag(name: str) -> str:
    """Return the command's flag for an option."""
    return "--" + name.replace("_", "-")


class GenerationKeywords(TypedDict, total=False):
    """The options that the public functions take as keywords, besides `beams`."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    min_tokens: int | None
    no_repeat_ngram: int | None
    repetition_penalty: float | None
    length_penalty: float | None
    n_best: int | None


@dataclass(frozen=True)
class GenerationOptions:
    """How an encoder-decoder chooses its output. None leaves an option to the model's generation_config.json.

    Args:
        beams: The beam search width; 1 is greedy.
        temperature: Sample, with the logits divided by this. 0 turns sampling off.
        top_p: Sample among the likeliest tokens that together have this probability.
        top_k: Sample among this many of the likeliest tokens: by default 50, and with 0 all.
        seed: A sample depends only on this and on the input. By default 0.
        min_tokens: The end token may only come after this many others.
        no_repeat_ngram: No sequence of this many tokens occurs twice in an output.
        repetition_penalty: Above 1, tokens that an output has already become less likely.
        length_penalty: Beam search divides an output's log-probability by its length to this power.
        n_best: Give this many outputs for each input: the best beams, or independent samples.
        early_stopping: When beam search ends, as in `transformers`. It comes from the model's file.
        suppress_tokens: Ids that are never generated. They come from the model's file.

    Raises:
        InputError: A value is out of range, or two contradict each other.
    """

    beams: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    min_tokens: int | None = None
    no_repeat_ngram: int | None = None
    repetition_penalty: float | None = None
    length_penalty: float | None = None
    n_best: int | None = None
    early_stopping: bool | str | None = None
    suppress_tokens: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name, allowed in _RANGES.items():
            if (value := getattr(self, name)) is None:
                continue
            kind: type = Integral if allowed.is_integer else Real
            if isinstance(value, bool) or not issubclass(type(value), kind):
                raise InputError(f"{flag(name)} must be a {'whole ' * allowed.is_integer}number, and is {value!r}.")
            if not allowed.contains(value):
                raise InputError(f"{flag(name)} must be {allowed.description}.")
            object.__setattr__(self, name, int(value) if allowed.is_integer else float(value))
        if self.samples and self.width > 1:
            raise InputError("Choose either --beams, or sampling with --temperature, --top-p and --top-k.")

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and any(getattr(self, name) is not None for name in _SAMPLING)

    @property
    def width(self) -> int:
        """The number of beams."""
        return self.beams or 1

    @property
    def is_plain(self) -> bool:
        """Whether nothing is asked for but greedy decoding or a number of beams. Beam search is then that of t5x."""
        return not self.samples and self.given().keys() <= {"beams", "seed", "suppress_tokens", *_SAMPLING}

    def given(self) -> dict[str, Any]:
        """Return the options that are set, by name."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    def over(self, defaults: "GenerationOptions") -> "GenerationOptions":
        """Return these options, with `defaults` for those that are unset. Asking for beams or for samples wins."""
        if self.samples:
            defaults = replace(defaults, beams=None)
        elif self.width > 1:
            defaults = replace(defaults, temperature=None, top_p=None, top_k=None)
        return replace(defaults, **self.given())

    def check_n_best(self) -> None:
        if not self.samples and (self.n_best or 1) > self.width:
            raise InputError(f"--n-best {self.n_best} needs at least as many --beams, or sampling (--temperature).")


DEFAULT_GENERATION = GenerationOptions()
