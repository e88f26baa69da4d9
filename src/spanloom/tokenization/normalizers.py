"""The text cleaning steps of `--normalizer`. Character-level steps are saved in the tokenizer, and travel with it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from spanloom.errors import InputError, suggest
from spanloom.tokenization import sentences
from spanloom.tokenization.backends import NormalizerStep
from spanloom.tokenization.pipelines import Step, replace_regex, sequence

_BASMALA = "بسم الله الرحمن الرحيم"
_ARABIC_LETTER = re.compile("[\u0621-\u063a\u0640-\u0652\u0670\u0671\u067e\u0686\u06a4\u06af]")

# The character-level steps, in the order of application. The first four are CAMeLBERT's (Inoue et al., 2021).
CHARACTER_RULES: dict[str, list[Step]] = {
    "controls": [replace_regex(r"[\t\r\n\p{Zs}]", " "), replace_regex("[\\p{Cc}\\p{Cf}\ufffd]")],
    "nfkc": [replace_regex("\ufdfc", "ريال"), replace_regex("\ufdfd", _BASMALA), {"type": "NFKC"}],
    "diacritics": [replace_regex("[\u064b-\u0652\u0670]")],
    "tatweel": [replace_regex("\u0640")],
    "alef": [replace_regex("[\u0622\u0623\u0625\u0671]", "\u0627")],
}
_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "arabic-sentences": sentences.split_arabic,
    "english-sentences": sentences.split_english,
    "line-sentences": lambda line: [line],
}
_STEPS = (*CHARACTER_RULES, "arabic-lines", *_SPLITTERS)
_PRESETS = {
    "arabic": ("controls", "arabic-lines", "nfkc", "diacritics", "tatweel", "arabic-sentences"),
    "english": ("english-sentences",),
}


def steps_of_rules(names: Iterable[str]) -> list[Step]:
    """Return the normalizers of these character-level rules, as they are written in tokenizer.json."""
    return [step for name in names for step in CHARACTER_RULES[name]]


@dataclass(frozen=True)
class Normalizer:
    steps: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> "Normalizer":
        """Parse comma-separated presets and steps. The prefix `no-` removes one, as in `arabic,no-diacritics`."""
        chosen: set[str] = set()
        for word in re.findall(r"[^,\s]+", (text or "").lower()):
            name = word.removeprefix("no-")
            if name not in (*_PRESETS, *_STEPS):
                raise InputError(f"--normalizer has no step {name!r}. {suggest(name, [*_PRESETS, *_STEPS])}")
            steps = set(_PRESETS.get(name, [name]))
            if word.startswith("no-"):
                chosen -= steps
            elif steps & _SPLITTERS.keys():  # A sentence splitter replaces any earlier one.
                chosen = steps | (chosen - _SPLITTERS.keys())
            else:
                chosen |= steps
        return cls(tuple(step for step in _STEPS if step in chosen))

    @property
    def character_rules(self) -> list[str]:
        return [step for step in self.steps if step in CHARACTER_RULES]

    @property
    def splits_sentences(self) -> bool:
        return any(step in _SPLITTERS for step in self.steps)

    def normalize_characters(self, text: str) -> str:
        return self._character_step(text) if self.character_rules else text

    def normalize(self, text: str) -> str:
        """Apply all the steps. If one of them splits sentences, the result has one sentence per line."""
        if not self.steps:
            return text
        lines = [line for line in text.split("\n") if "arabic-lines" not in self.steps or _ARABIC_LETTER.search(line)]
        split = _SPLITTERS[next((step for step in self.steps if step in _SPLITTERS), "line-sentences")]
        stripped = (sentence.strip() for line in lines for sentence in split(self.normalize_characters(line)))
        return "\n".join(filter(None, stripped))

    @cached_property
    def _character_step(self) -> NormalizerStep:
        return NormalizerStep(sequence("normalizer", steps_of_rules(self.character_rules)))
