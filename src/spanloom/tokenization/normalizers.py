"""The steps that `--normalizer` names. Those on characters live in the tokenizer, and so go wherever it goes."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Regex, normalizers

from spanloom.errors import InputError, suggest
from spanloom.tokenization import sentences

_BASMALA = "بسم الله الرحمن الرحيم"
_ARABIC = re.compile("[\u0621-\u063a\u0640-\u0652\u0670\u0671\u067e\u0686\u06a4\u06af]")


def _replace(pattern: str, content: str = "") -> Any:
    return normalizers.Replace(Regex(pattern), content)


# In the order in which they are applied. The first four are CAMeLBERT's (Inoue et al., 2021).
CHARACTER_RULES: dict[str, Callable[[], list[Any]]] = {
    "controls": lambda: [_replace(r"[\t\r\n\p{Zs}]", " "), _replace("[\\p{Cc}\\p{Cf}\ufffd]")],
    "nfkc": lambda: [_replace("\ufdfc", "ريال"), _replace("\ufdfd", _BASMALA), normalizers.NFKC()],
    "diacritics": lambda: [_replace("[\u064b-\u0652\u0670]")],
    "tatweel": lambda: [_replace("\u0640")],
    "alef": lambda: [_replace("[\u0622\u0623\u0625\u0671]", "\u0627")],
}
_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "arabic-sentences": sentences.arabic,
    "english-sentences": sentences.english,
    "line-sentences": lambda line: [line],
}
_STEPS = (*CHARACTER_RULES, "arabic-lines", *_SPLITTERS)
_NAMED = {
    "arabic": ("controls", "arabic-lines", "nfkc", "diacritics", "tatweel", "arabic-sentences"),
    "english": ("english-sentences",),
}


def rules_named(names: Iterable[str]) -> list[Any]:
    return [rule for name in names for rule in CHARACTER_RULES[name]()]


def stored_rules(name: str) -> list[dict[str, Any]]:
    """As they stand in tokenizer.json."""
    return [json.loads(rule.__getstate__()) for rule in CHARACTER_RULES[name]()]


@dataclass(frozen=True)
class Normalizer:
    steps: tuple[str, ...] = ()

    @classmethod
    def named(cls, text: str | None) -> "Normalizer":
        """From names and steps with commas between them. `no-` takes a step out, as in `arabic,no-diacritics`."""
        chosen = set[str]()
        for word in re.findall(r"[^,\s]+", (text or "").lower()):
            name = word.removeprefix("no-")
            if name not in (*_NAMED, *_STEPS):
                raise InputError(f"--normalizer has no step {name!r}. {suggest(name, [*_NAMED, *_STEPS])}")
            steps = set(_NAMED.get(name, [name]))
            if name != word:
                chosen -= steps
            else:  # Sentences are split in one way.
                chosen = steps | (chosen - _SPLITTERS.keys() if steps & _SPLITTERS.keys() else chosen)
        return cls(tuple(step for step in _STEPS if step in chosen))

    @property
    def character_rules(self) -> list[str]:
        return [step for step in self.steps if step in CHARACTER_RULES]

    @property
    def splits_sentences(self) -> bool:
        return any(step in _SPLITTERS for step in self.steps)

    def characters(self, text: str) -> str:
        return str(self._rules.normalize_str(text)) if self.character_rules else text

    def document(self, text: str) -> str:
        """What is left of it; with a sentence to a line, if any step splits them."""
        if not self.steps:
            return text
        lines = [line for line in text.split("\n") if "arabic-lines" not in self.steps or _ARABIC.search(line)]
        split = next((_SPLITTERS[step] for step in self.steps if step in _SPLITTERS), _SPLITTERS["line-sentences"])
        return "\n".join(filter(None, (own.strip() for line in lines for own in split(self.characters(line)))))

    @cached_property
    def _rules(self) -> Any:
        return normalizers.Sequence(rules_named(self.character_rules))
