"""Loads a task's splits from its files or its built-in data set. Both the records and each split's rows are cached."""

import logging
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spanloom.errors import InputError, SettingError, suggest
from spanloom.progress import SILENT, Progress
from spanloom.readers.aligned import read_aligned
from spanloom.readers.files import TextFile, find_files, log_encoding
from spanloom.readers.rows import ColumnSpec, Row, TableFormat
from spanloom.readers.tables import read_table
from spanloom.readers.xlsx import split_sheet
from spanloom.storage.arrays import append_array, map_array
from spanloom.storage.cache import CacheEntry, get_or_build
from spanloom.storage.manifest import combined_hash, file_hash
from spanloom.tasks.benchmarks.catalogue import DATASETS
from spanloom.tasks.benchmarks.fetching import MissingData, find_or_download
from spanloom.tasks.folds import split_at_fold, with_fraction, without_related_rows
from spanloom.tasks.labels import Spelling
from spanloom.tasks.record_store import LABELLED, SCORED, TRAINED, Population, RecordStore, Split, write_store
from spanloom.tasks.records import RecordMaker
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_names import SPLITS, matching_splits, split_role
from spanloom.tasks.splits import hold_out
from spanloom.tasks.target_spelling import FileTargets, find_spellings

log = logging.getLogger(__name__)
# All that a cached record or token depends on, besides the files and the settings.
FINGERPRINTED_PACKAGES = ("tasks", "readers", "tokenization", "metrics")
FINGERPRINTED_MODULES = ("storage/arrays.py", "storage/sequences.py", "storage/manifest.py", "settings.py", "errors.py")
FINGERPRINTED_LIBRARIES = (
    "tokenizers",
    "sentencepiece",
    "pyarrow",
    "openpyxl",
    "chardet",
    "numpy",
    "regex",
    "pydantic",
)


class PriorReading(NamedTuple):
    """How a task was read when a model trained on it. Resuming and scoring that model read it in the same way."""

    labels: Sequence[str] = ()  # They keep their spelling.
    strips_end_token: bool = False  # Version 0.1.0 always did what `format.strip_end_token` does.


class _Source(NamedTuple):
    files: list[TextFile]
    read: Callable[[ColumnSpec], Iterable[Row]]
    cache_key: object = None  # whatever decides the rows besides the files, such as sheet names
    note: str = ""  # a caveat that is shown with every score on these rows


class _Records(NamedTuple):
    source: _Source
    labels_optional: bool
    entry: CacheEntry


def load_splits(
    name: str,
    settings: TaskSettings,
    split_names: Collection[str] = SPLITS,
    progress: Progress = SILENT,
    training: bool = True,
    prior: PriorReading | None = None,
) -> dict[str, Split]:
    """Load those of `split_names` that the task has. Unless they are for `training`, any may lack its labels."""
    if prior and prior.strips_end_token and settings.format.strip_end_token is None:
        settings = settings.model_copy(update={"format": settings.format.model_copy(update={"strip_end_token": True})})
    available = matching_splits(settings.available_splits, split_names)
    if settings.fold:
        splits = _load_fold(name, settings, "validation" in available, progress, prior)
    else:
        splits = _load(name, settings, available, progress, training, prior)
        if "train" in splits:
            splits["train"] = with_fraction(splits["train"], settings)
    return {split: splits[split] for split in available if split in splits}


def _load_fold(
    name: str, settings: TaskSettings, with_validation: bool, progress: Progress, prior: PriorReading | None
) -> dict[str, Split]:
    """Return the splits of a task whose test split is a fold. No row that is related to that fold validates."""
    assert settings.fold is not None
    splits = _load(name, settings, ["train", "validation"] if with_validation else ["train"], progress, True, prior)
    _, splits["train"], splits["test"] = split_at_fold(splits["train"], settings, settings.fold)
    if with_validation:
        splits["validation"] = without_related_rows(splits["validation"], splits["test"])
        if not len(splits["validation"]):
            raise SettingError(f"tasks.{name}.validation", "all of its rows are in the held-out fold too.")
    return splits


def _load(
    name: str, settings: TaskSettings, wanted: list[str], progress: Progress, training: bool, prior: PriorReading | None
) -> dict[str, Split]:
    """Return the `wanted` splits, and any others that come from the same files."""
    records = {}
    for split in dict.fromkeys("train" if split in settings.shares else split for split in wanted):
        try:
            with _errors_at_split(name, settings, split):
                source = _find_source(settings, split, progress)
                is_test = split_role(split) == "test"
                labels_optional = is_test or not (training or (split == "train" and settings.shares))
                entry = _read_store(f"{name}, {split}", settings, source, labels_optional, {}, progress)
                records[split] = _Records(source, labels_optional, entry)
        except MissingData as error:
            if split != "test" or not training:
                raise
            log.warning("%s will not be tested. %s", name, error)
    splits: dict[str, Split] = {}
    for split, spellings in _find_spellings(name, settings, records, prior.labels if prior else ()).items():
        source, labels_optional, entry = records[split]
        with _errors_at_split(name, settings, split):
            if spellings:  # Few files need this second reading.
                entry = _read_store(f"{name}, {split}", settings, source, labels_optional, spellings, progress)
            splits |= _select_splits(name, settings, split, records[split]._replace(entry=entry), training)
    return splits


@cache
def code_fingerprint() -> str:
    """Hash the code and the libraries that turn files into tokens, so that a change to them invalidates the cache."""
    root = Path(__file__).parent.parent
    paths = [path for package in FINGERPRINTED_PACKAGES for path in sorted(root.glob(f"{package}/**/*.py"))]
    paths += [root / module for module in FINGERPRINTED_MODULES]
    versions = [f"{library} {metadata.version(library)}" for library in FINGERPRINTED_LIBRARIES]
    return combined_hash([*map(file_hash, paths), *versions, unicodedata.unidata_version, sys.version])


@contextmanager
def _errors_at_split(name: str, settings: TaskSettings, split: str) -> Iterator[None]:
    try:
        yield
    except (MissingData, SettingError):
        raise
    except InputError as error:
        key = "dataset" if split in settings.dataset_splits else settings.files_of(split)[0]
        raise SettingError(f"tasks.{name}.{key}", str(error)) from None


def _find_spellings(
    name: str, settings: TaskSettings, records: dict[str, _Records], known_labels: Collection[str]
) -> dict[str, dict[Path, Spelling]]:
    """Return, for each split, the spelling of those of its files that don't spell their targets plainly."""
    files = [
        (split, FileTargets(file.path, Counter(counts)))
        for split, (source, _, entry) in records.items()
        for file, counts in zip(source.files, entry.metadata["target_counts"], strict=True)
        if counts
    ]
    by_split: dict[str, dict[Path, Spelling]] = {split: {} for split in records}
    spellings = find_spellings(name, settings, [file for _, file in files], known_labels) if files else []
    for (split, file), spelling in zip(files, spellings, strict=True):
        if any(spelling):
            by_split[split][file.path] = spelling
    return by_split


def _select_splits(name: str, settings: TaskSettings, split: str, loaded: _Records, training: bool) -> dict[str, Split]:
    """Return a split that has its own files, and the shares (validation, test) that are held out of it."""
    source, labels_optional, records = loaded
    paths = [file.path for file in source.files]
    shares = settings.shares if split == "train" else {}
    store = RecordStore(records.folder, paths)
    summary = records.metadata

    def select_rows(folder: Path) -> dict[str, Any]:
        """Write the indices of each split's records, and count the records that were dropped."""
        flags = store.keys.flags
        rows = np.flatnonzero(flags & LABELLED)
        if settings.output.empty_target and not summary["has_labels"]:
            if settings.has_spans and len(rows) and not labels_optional:
                hint = suggest(settings.target.strip("{}"), store[0].cells)
                raise InputError(f"{paths[0]}: no row has anything in the target {settings.target}. {hint}".strip())
            rows = rows[:0]  # One row may have no labels, but a file with none at all is unlabelled.
        is_labelled = len(rows) > 0 or not labels_optional
        if not is_labelled:
            rows = np.arange(len(flags))
        unlabelled = len(flags) - len(rows)
        if unlabelled and not (settings.labels if settings.skip_unlabelled is None else settings.skip_unlabelled):
            location = store[int((flags & LABELLED).argmin())].location
            total = f" ({unlabelled:,} rows in all)" if unlabelled > 1 else ""
            raise InputError(
                f"{location}: the target's column {summary['empty_column']!r} is empty{total}. Fill it in, leave such "
                f"rows out with tasks.{name}.skip_unlabelled=true, or give them a target with "
                f"tasks.{name}.default_target=unanswerable. If a row may have any number of labels, set "
                "`predicts: labels`."
            )
        dropped = {"by `where`": summary["filtered"], "without a label": unlabelled}
        rows_by_split = {split: rows}
        if shares and len(rows):
            inputs, _, groups, labels, _ = store.keys
            held_out = hold_out(inputs[rows], groups[rows], labels[rows], shares, settings.split_seed)
            rows_by_split = {part: rows[indices] for part, indices in held_out.items()}
        for part, part_rows in rows_by_split.items():
            is_trained = training and part == "train"
            usable = part_rows[flags[part_rows] & (TRAINED if is_trained else SCORED) > 0]
            kept = usable
            if is_trained:
                reason = "candidate is wrong" if settings.candidate else "answer is not in their text"
                dropped[f"as their {reason}"] = len(part_rows) - len(usable)
            if part == "train":
                kept = usable[settings.skip or 0 :][: settings.take]
                dropped["by `skip` or `take`"] = len(usable) - len(kept)
                is_cut = 0 < len(kept) < len(usable)
                population = part_rows[(part_rows >= kept[0]) & (part_rows <= kept[-1])] if is_cut else part_rows
                append_array(folder / "population.i8", population)
            append_array(folder / f"{part}.i8", kept)
        return {"labelled": is_labelled, "dropped": {reason: count for reason, count in dropped.items() if count}}

    selection_key = records.folder.name, split, list(shares.items()), settings.skip, settings.take, training
    folder, selection = get_or_build("splits", selection_key, select_rows)
    characters = summary["characters"]
    content = summary["content"]
    splits = {}
    for part in (split, *shares):
        rows = map_array(folder / f"{part}.i8")
        read, dropped = (summary["read"], selection["dropped"]) if part == split else (None, {})
        if not len(rows):
            problem = _why_empty(paths[0], summary["read"], dropped, part in shares)
            raise SettingError(f"tasks.{name}.{settings.files_of(part)[0]}", problem)
        key = f"{folder.name}/{part}"
        splits[part] = Split(
            store,
            rows,
            key,
            selection["labelled"],
            read,
            dropped,
            characters,
            content,
            source.note,
            any(summary["encodings"]),
            Population(map_array(folder / "population.i8"), rows) if part == "train" else None,
        )
    return splits


def _read_store(
    name: str,
    task: TaskSettings,
    source: _Source,
    labels_optional: bool,
    spellings: dict[Path, Spelling],
    progress: Progress,
) -> CacheEntry:
    """Return the cache entry with the source's records. A cache hit logs the same warnings as the first read did."""
    maker = RecordMaker(task, spellings)

    def build(folder: Path) -> dict[str, Any]:
        with progress.bar(f"read {name}", 0) as bar:
            rows = source.read(maker.column_spec(labels_optional))
            summary = write_store(folder, rows, maker, [file.path for file in source.files], bar)
        encodings = [file.detected_encoding for file in source.files]
        counts = [maker.target_counts[file.path] for file in source.files]
        return summary | {"encodings": encodings, "unmatched": maker.filter_warnings(), "target_counts": counts}

    record_keys = {name for name, key in task.annotated_keys().items() if key.affects_records}
    derived = task.label_names, task.needs_numbers, task.has_implicit_spelling
    options = task.model_dump(include=record_keys), derived, labels_optional, source.cache_key
    files = [(file.fingerprint, spellings.get(file.path)) for file in source.files]
    records = get_or_build("splits", [code_fingerprint(), files, options], build)
    if spellings:  # The first reading has logged the warnings.
        return records
    for file, encoding in zip(source.files, records.metadata["encodings"], strict=True):
        if encoding and not file.detected_encoding:
            log_encoding(file.path, encoding)
    for problem in records.metadata["unmatched"]:
        log.warning("%s: %s", name, problem)
    return records


def _why_empty(path: Path, rows_read: int, dropped: dict[str, int], is_share: bool) -> str:
    if is_share:
        return f"{rows_read:,} rows are too few to hold a share out, once duplicates and groups are kept together."
    reasons = " and ".join(f"{count:,} were dropped {reason}" for reason, count in dropped.items())
    return f"{path} has no rows{f' left: {reasons}' if reasons else ''}."


def _find_source(settings: TaskSettings, split: str, progress: Progress) -> _Source:
    """Find a split's files: those of a built-in data set, or the user's tables or aligned text files."""
    dataset = DATASETS.get(settings.dataset or "")
    if dataset and dataset.convert_for_spans and settings.has_spans:
        dataset = replace(dataset, convert=dataset.convert_for_spans)
    if dataset and (dataset_split := settings.dataset_splits.get(split)):
        paths, note = find_or_download(dataset, dataset_split, progress)
        files = [TextFile(path) for path in paths]
        if not dataset_split.startswith(split):
            note = "; ".join(filter(None, [f"the data set's {dataset_split} split stands in for {split}", note]))
        seed = settings.split_seed
        return _Source(files, lambda wanted: dataset.rows(files, wanted, dataset_split, seed), dataset_split, note)

    _, named = settings.files_of(split)
    patterns = [named] if isinstance(named, str) else named
    groups = []  # the files of each pattern
    formats: dict[TextFile, TableFormat] = {}
    for pattern in patterns.values() if isinstance(patterns, dict) else patterns:
        pattern, format = split_sheet(pattern, settings.format)
        groups.append([TextFile(path, format.encoding) for path in find_files(pattern)])
        formats |= dict.fromkeys(groups[-1], format)
    files = list(formats)
    if isinstance(patterns, dict):  # Aligned files: the keys are the column names.
        counts = [str(len(group)) for group in groups]
        if len(set(counts)) > 1:
            raise InputError(f"each column needs the same number of files, but they have {', '.join(counts)}.")
        sets = [dict(zip(patterns, aligned, strict=True)) for aligned in zip(*groups, strict=True)]
        return _Source(files, lambda wanted: (row for x in sets for row in read_aligned(x, wanted)), list(patterns))
    sheets = [format.sheet for format in formats.values()]
    if dataset:
        return _Source(files, lambda wanted: dataset.rows_from_user_files(formats, wanted), sheets)
    return _Source(files, lambda wanted: (row for f in files for row in read_table(f, wanted, formats[f]).rows), sheets)
