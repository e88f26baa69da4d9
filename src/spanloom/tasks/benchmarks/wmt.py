"""WMT's news translation from English, with the validation and test sets that T5 used."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from spanloom.errors import InputError
from spanloom.readers.aligned import read_aligned
from spanloom.readers.files import TextFile
from spanloom.readers.rows import ColumnSpec, Row
from spanloom.tasks.benchmarks.dataset import Cells, Dataset, FileLayout, HubFiles, SplitSource, TableReader

_EDITIONS = {  # For each target language, the edition of WMT and the names of its evaluation sets.
    "de": ("wmt14", {"validation": ["newstest2013"], "test": ["newstest2014"]}),
    "fr": ("wmt15", {"validation": ["newsdiscussdev2015", "newstest2014"], "test": ["newsdiscusstest2015"]}),
    "ro": ("wmt16", {"validation": ["newsdev2016"], "test": ["newstest2016"]}),
}
_SEGMENT = re.compile(r'<seg id="\d+">(.*)</seg>')


def _read(files: Sequence[TextFile], read_tables: TableReader, language: str) -> Iterator[Row]:
    """Read tables, or the publisher's pairs of aligned files, whose last or second-last suffix is the language."""
    english = [file for file in files if ".en" in file.path.suffixes]
    foreign = [file for file in files if f".{language}" in file.path.suffixes]
    if len(english) != len(foreign):
        raise InputError(f"{files[0].path}: each .en file needs a matching .{language} file, and vice versa.")
    for source, target in zip(english, foreign, strict=True):
        yield from read_aligned({"en": _strip_sgml(source), language: _strip_sgml(target)}, ColumnSpec([]))
    yield from read_tables([file for file in files if file not in english + foreign])


def _strip_sgml(file: TextFile) -> TextFile:
    if file.suffix != ".sgm":
        return file
    segments = filter(None, map(_SEGMENT.match, file.lines()))
    return TextFile(file.path, "utf-8", "".join(f"{segment[1]}\n" for segment in segments).encode())


def _convert(cells: Cells, language: str) -> Iterable[Cells]:
    """Return the sentence pair, or nothing if one side is empty, as happens in the training corpora."""
    pair = {code: cells.get("translation", cells)[code] for code in ("en", language)}
    return [pair] if all(text and text.strip() for text in pair.values()) else []


def _dataset(language: str) -> Dataset:
    edition, evaluation_sets = _EDITIONS[language]
    layouts = {"train": [FileLayout([f"wmt/train.en-{language}.en", f"wmt/train.en-{language}.{language}"])]}
    suffix_pairs = ((".en", f".{language}"), (f"-{language}en-ref.en.sgm", f"-{language}en-src.{language}.sgm"))
    for split, names in evaluation_sets.items():
        layouts[split] = [
            FileLayout([f"{folder}/{name}{suffix}" for name in names for suffix in suffixes])
            for folder in ("wmt", "wmt/dev")
            for suffixes in suffix_pairs
        ]
    splits = {
        split: SplitSource(HubFiles(f"wmt/{edition}", f"{language}-en/{split}-*.parquet", "wmt"), [], layouts[split])
        for split in layouts
    }
    title = f"WMT 20{edition[-2:]}, en-{language} (Bojar et al.)"
    return Dataset(title, splits, partial(_convert, language=language), partial(_read, language=language))


DATASETS = {f"wmt/en-{language}": _dataset(language) for language in _EDITIONS}
