"""WMT's news translation from English, with the validation and test sets that T5 used."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from spanloom.errors import InputError
from spanloom.readers.aligned import read_aligned
from spanloom.readers.files import TextFile
from spanloom.readers.rows import Row, Wanted
from spanloom.tasks.benchmarks.dataset import Cells, Copy, Dataset, ModelSource, OnHub, Tables

_PAIRS = {
    "de": ("wmt14", {"validation": ["newstest2013"], "test": ["newstest2014"]}),
    "fr": ("wmt15", {"validation": ["newsdiscussdev2015", "newstest2014"], "test": ["newsdiscusstest2015"]}),
    "ro": ("wmt16", {"validation": ["newsdev2016"], "test": ["newstest2016"]}),
}
_SEGMENT = re.compile(r'<seg id="\d+">(.*)</seg>')


def _read(files: Sequence[TextFile], tables: Tables, language: str) -> Iterator[Row]:
    """The publisher's files come in pairs, with the language as their last or last but one ending."""
    sides = {code: [file for file in files if f".{code}" in file.path.suffixes] for code in ("en", language)}
    if len(sides["en"]) != len(sides[language]):
        raise InputError(f"{files[0].path}: each .en file needs its .{language} file, and the other way round.")
    for pair in zip(*sides.values(), strict=True):
        yield from read_aligned(dict(zip(sides, map(_plain, pair), strict=True)), Wanted([]))
    yield from tables([file for file in files if not any(file in side for side in sides.values())])


def _plain(file: TextFile) -> TextFile:
    if file.suffix != ".sgm":
        return file
    segments = (found[1] for line in file.lines() if (found := _SEGMENT.match(line)))
    return TextFile(file.path, "utf-8", "".join(f"{segment}\n" for segment in segments).encode())


def _convert(cells: Cells, language: str) -> Iterable[Cells]:
    """The training corpora have pairs with an empty side."""
    pair = {code: cells.get("translation", cells)[code] for code in ("en", language)}
    return [pair] if all(text and text.strip() for text in pair.values()) else []


def _dataset(language: str) -> Dataset:
    year, sets = _PAIRS[language]
    copies = {"train": [Copy([f"wmt/train.en-{language}.en", f"wmt/train.en-{language}.{language}"])]}
    for split, names in sets.items():
        endings = ((".en", f".{language}"), (f"-{language}en-ref.en.sgm", f"-{language}en-src.{language}.sgm"))
        copies[split] = [
            Copy([f"{folder}/{name}{ending}" for name in names for ending in pair])
            for folder in ("wmt", "wmt/dev")
            for pair in endings
        ]
    splits = {
        split: ModelSource(own, [], OnHub(f"wmt/{year}", f"{language}-en/{split}-*.parquet", "wmt"))
        for split, own in copies.items()
    }
    title = f"WMT 20{year[-2:]}, en-{language} (Bojar et al.)"
    return Dataset(title, splits, partial(_convert, language=language), partial(_read, language=language))


DATASETS = {f"wmt/en-{language}": _dataset(language) for language in _PAIRS}
