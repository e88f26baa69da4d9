"""Decides which spellings are one label, and which character separates several labels in a cell."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from spanloom.metrics.label_sets import split_labels
from spanloom.readers.numbers import read_number

# A multi-label cell is always split at the characters of `split_labels`. These also occur inside single labels.
WEAK_SEPARATORS = ("><", "#", "+", "/", "&", "、", "，", " ")
_INTEGER = re.compile(r"(-?\d{1,9})(\.|[.,]0+)")
_GENERATED_TOKENS = re.compile(r"</s>|<pad>")
_ENTITY_TAGS_WITH_COMMAS = re.compile(r"(?:(?:O|[BIES]-[\w.-]+), ?)+(?:O|[BIES]-[\w.-]+)")
_MAX_COMPARED_LABELS = 200


class Separator(NamedTuple):
    text: str
    is_certain: bool


@lru_cache(2**16)
def fold_label(value: str) -> str:
    """Undo what people and tools do to a label: change its case or spacing, or turn 1 into 1.0."""
    if integer := _INTEGER.fullmatch(value):
        return integer[1]
    return " ".join(_GENERATED_TOKENS.sub("", value).casefold().replace("’", "'").split())


def loosely_fold_label(value: str) -> str:
    """Also equate 0.5 with 0,50, 7 with 007, and a_b with a b. One file may use those for different labels."""
    if number := read_number(value):
        return f"{Decimal(number).normalize():f}"
    return re.sub(r"(?<=\w)[ _-](?=\w)", " ", fold_label(value))


class LabelMatcher:
    """Finds the label that a value spells. An exact match comes first, and a match with several labels is none."""

    def __init__(self, labels_by_value: dict[str, str]) -> None:
        self._exact = labels_by_value
        self._folded: defaultdict[str, set[str]] = defaultdict(set)
        self._loosely_folded: defaultdict[str, set[str]] = defaultdict(set)
        for value, label in labels_by_value.items():
            self._folded[fold_label(value)].add(label)
            self._loosely_folded[loosely_fold_label(value)].add(label)

    def find(self, value: str) -> str | None:
        if not self._exact or value in self._exact:
            return self._exact.get(value)
        found = self._folded.get(fold_label(value)) or self._loosely_folded.get(loosely_fold_label(value))
        return next(iter(found)) if found and len(found) == 1 else None


def find_respellings(counts_by_file: Iterable[Counter[str]], known: Collection[str] = ()) -> list[dict[str, str]]:
    """For each file, map every value that is another spelling of a label to that label.

    A label is spelled as in `known`, or else in its commonest way in the first file that has it.
    """
    labels = {label: label for label in known}
    respellings = []
    for counts in counts_by_file:
        matcher = LabelMatcher(dict(labels))
        spellings: dict[str, str] = {}
        changed = {}
        for value in sorted(counts, key=lambda value: (-counts[value], value)):
            label = matcher.find(value) or spellings.setdefault(fold_label(value), value)
            labels[label] = label
            if label != value:
                changed[value] = label
        respellings.append(changed)
    return respellings


def split_cell(cell: str, separator: str | None = None) -> list[str]:
    """Return the labels in a cell, with or without brackets around them. `separator` is one of `WEAK_SEPARATORS`."""
    is_bracketed = cell[:1] + cell[-1:] in ("[]", "{}")
    items = [item.strip("'\"") for item in split_labels(cell[1:-1])] if is_bracketed else split_labels(cell)
    return [part for item in items for part in split_at(item, separator)]


def without_tag_commas(cell: str) -> str:
    """Put spaces between entity tags that have commas between them, as in "O,B-PER". A comma may be another tag."""
    return " ".join(re.split(", ?", cell)) if _ENTITY_TAGS_WITH_COMMAS.fullmatch(cell) else cell


def split_at(item: str, separator: str | None) -> list[str]:
    if separator is None:
        return [item]
    parts = (item.strip("<>") if separator == "><" else item).split(separator)
    return [part.strip() for part in parts if part.strip()]


def find_weak_separator(items: Collection[str]) -> Separator | None:
    """Return the one of `WEAK_SEPARATORS` at which these distinct items seem to hold several labels each."""
    found = []
    for separator in WEAK_SEPARATORS:
        if any(separator in item for item in items):
            cells = [split_at(item, separator) for item in items]
            if (is_list := are_label_sets(cells, is_weak=True)) is not False:
                found.append((len(set(chain(*cells))), Separator(separator, is_certain=bool(is_list))))
    return min(found, key=itemgetter(0))[1] if found else None  # The right one leaves the fewest labels.


def are_label_sets(cells: list[list[str]], is_weak: bool) -> bool | None:
    """Return whether the parts of these distinct cells are labels that combine freely. None means that they may be.

    The parts of a single label, such as "very good" or "yes, if it rains", don't all stand alone or combine anew.
    """
    combinations = [parts for parts in cells if len(parts) > 1]
    if not combinations:
        return False
    uses = Counter(part for parts in cells for part in set(parts))
    alone = {parts[0] for parts in cells if len(parts) == 1}
    share_alone = sum(alone.issuperset(parts) for parts in combinations) / len(combinations)
    share_reused = sum(all(uses[part] > 1 for part in parts) for parts in combinations) / len(combinations)
    sizes = {len(parts) for parts in cells}
    if not is_weak:
        return share_reused >= 0.5 and (len(sizes) > 1 or None)
    if share_alone >= 0.5:
        return len(combinations) > 1 or None
    return None if share_reused >= 0.5 and len(sizes) > 2 and len(cells) >= 2 * len(uses) else False


def find_likely_typos(counts: Counter[str]) -> dict[str, str]:
    """Map each rare label that is spelled almost like a much commoner one to that label."""
    ranked = [label for label, _ in counts.most_common() if not read_number(label)]
    typos = {}
    for rare in ranked[::-1][:_MAX_COMPARED_LABELS]:
        common = {
            _letters(label): label for label in ranked[:_MAX_COMPARED_LABELS] if counts[label] >= 5 * counts[rare]
        }
        for match in difflib.get_close_matches(_letters(rare), common, n=1, cutoff=0.8):
            # Tags such as B-ORG and I-ORG, and numbered classes, differ slightly on purpose.
            is_systematic = re.match(r"[A-Z]-", rare) or re.findall(r"\d+", rare) != re.findall(r"\d+", match)
            is_negation = _letters(rare) != match and _letters(rare).endswith(match)
            if not (is_systematic or is_negation):
                typos[rare] = common[match]
    return typos


def _letters(label: str) -> str:
    return re.sub(r"[\W_]+", "", label.casefold())[:100] or label
