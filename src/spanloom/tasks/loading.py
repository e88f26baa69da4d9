"""Reads a task's splits from where its settings say they are, once for a given content."""

import logging
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spanloom.errors import InputError, SettingError
from spanloom.progress import SILENT, Progress
from spanloom.readers.aligned import read_aligned
from spanloom.readers.files import TextFile, find_files
from spanloom.readers.rows import Row, TableFormat, Wanted
from spanloom.readers.tables import read_table
from spanloom.readers.xlsx import WITH_SHEET
from spanloom.storage.arrays import append, mapped
from spanloom.storage.cache import cached
from spanloom.storage.manifest import combined_hash, file_hash
from spanloom.tasks.benchmarks.catalogue import DATASETS
from spanloom.tasks.benchmarks.fetching import MissingData, obtain
from spanloom.tasks.record_store import LABELLED, SCORED, TRAINED, Split, Store, write_store
from spanloom.tasks.records import RecordMaker
from spanloom.tasks.settings import SPLITS, Files, TaskSettings
from spanloom.tasks.splits import hold_out

log = logging.getLogger(__name__)
_DECIDE_NO_RECORD = {*SPLITS, "splits", "skip", "take", "metrics", "allow_unknown", "scoring", "explains"}
_DECIDE_NO_RECORD |= {"input_length", "target_length", "truncate"}


class _Origin(NamedTuple):
    files: list[TextFile]
    read: Callable[[Wanted], Iterable[Row]]
    detail: object = None  # whatever else decides the rows
    note: str = ""


def load_splits(
    name: str,
    settings: TaskSettings,
    wanted: Collection[str] = SPLITS,
    progress: Progress = SILENT,
    training: bool = True,
) -> dict[str, Split]:
    """Those of the `wanted` splits that the task has. Unless they are for `training`, any may lack its labels."""
    names, splits = [split for split in settings.available_splits if split in wanted], dict[str, Split]()
    for stored in dict.fromkeys("train" if split in settings.shares else split for split in names):
        try:
            splits |= _load(name, settings, stored, progress, training)
        except MissingData as error:
            if stored != "test" or not training:
                raise
            log.warning("%s will not be tested. %s", name, error)
        except SettingError:
            raise
        except InputError as error:
            key = "dataset" if stored in settings.dataset_splits else stored
            raise SettingError(f"tasks.{name}.{key}", str(error)) from None
    return {split: splits[split] for split in names if split in splits}


@cache
def code_fingerprint() -> str:
    """Of the code that turns files into tokens, so that no entry in the cache outlives a change to it."""
    package = Path(__file__).parent.parent
    return combined_hash(
        file_hash(path)
        for room in ("tasks", "readers", "tokenization")
        for path in sorted(package.glob(f"{room}/**/*.py"))
    )


def _load(name: str, settings: TaskSettings, stored: str, progress: Progress, training: bool) -> dict[str, Split]:
    """The split `stored`, and the shares that are held out of it."""
    origin, maker = _origin(settings, stored, progress), RecordMaker(settings)
    shares, paths = settings.shares if stored == "train" else {}, [file.path for file in origin.files]
    may_be_unlabelled = stored == "test" or not (training or shares)

    def read(folder: Path) -> dict[str, Any]:
        with progress.bar(f"read {name}, {stored}", 0) as bar:
            facts = write_store(folder, origin.read(maker.wanted(may_be_unlabelled)), maker, paths, bar)
        guessed = [number for number, file in enumerate(origin.files) if file.was_guessed]
        return facts | {"guessed": guessed, "unmatched": maker.unmatched()}

    decisive = settings.model_dump(exclude=_DECIDE_NO_RECORD), settings.label_names, may_be_unlabelled, origin.detail
    records = cached("splits", [code_fingerprint(), [file.fingerprint for file in origin.files], decisive], read)
    store, facts = Store(records.folder, paths), records.facts
    for file in (origin.files[number] for number in facts["guessed"] if not origin.files[number].was_guessed):
        log.warning("%s is not UTF-8, and is read as Windows-1252.", file.path)  # as when it was first read
    for problem in facts["unmatched"]:
        log.warning("%s, %s: %s", name, stored, problem)

    def select(folder: Path) -> dict[str, Any]:
        flags, dropped = store.columns.flags, {"by `where`": facts["filtered"]}
        rows = np.flatnonzero(flags & LABELLED)
        if (
            settings.predicts == "labels" and not facts["has_labels"]
        ):  # A row may have none; a whole file is unlabelled.
            rows = rows[:0]
        labelled = len(rows) > 0 or not may_be_unlabelled
        if not labelled:
            rows = np.arange(len(flags))
        elif (lacking := len(flags) - len(rows)) and not settings.labels:
            raise InputError(
                f"{store[int((flags & LABELLED).argmin())].place}: the target's column {facts['lacking']!r} is empty"
                f"{f' ({lacking:,} rows in all)' if lacking > 1 else ''}. Fill it in or remove the row; or list the "
                "task's `labels`, and rows without one are left out. If a row may have any number, "
                "set `predicts: labels`."
            )
        dropped["without a label"] = len(flags) - len(rows)
        parts = {stored: rows}
        if shares and len(rows):
            inputs, _, groups, labels, _ = store.columns
            held = hold_out(inputs[rows], groups[rows], labels[rows], shares, settings.split_seed)
            parts = {split: rows[own] for split, own in held.items()}
        for split, own in parts.items():
            is_trained = training and split == "train"
            used = own[flags[own] & (TRAINED if is_trained else SCORED) > 0]
            if is_trained:
                dropped["as their candidate is wrong"] = len(own) - len(used)
            if split == "train":
                kept = used[settings.skip or 0 :][: settings.take]
                dropped["by `skip` or `take`"], used = len(used) - len(kept), kept
            append(folder / f"{split}.i8", used)
        return {"labelled": labelled, "dropped": {reason: count for reason, count in dropped.items() if count}}

    choice = records.folder.name, stored, list(shares.items()), settings.skip, settings.take, training
    chosen, splits = cached("splits", choice, select), {}
    for split in (stored, *shares):
        rows, key = mapped(chosen.folder / f"{split}.i8"), f"{chosen.folder.name}/{split}"
        total, dropped = (facts["read"], chosen.facts["dropped"]) if split == stored else (None, {})
        if not len(rows):
            raise SettingError(f"tasks.{name}.{split}", _why_empty(paths[0], facts["read"], dropped, split in shares))
        labelled = chosen.facts["labelled"]
        splits[split] = Split(
            store, rows, key, labelled, total, dropped, facts["characters"], facts["content"], origin.note
        )
    return splits


def _why_empty(path: Path, read: int, dropped: dict[str, int], is_share: bool) -> str:
    if is_share:
        return f"{read:,} rows are too few to hold a share out, once duplicates and groups are kept together."
    reasons = " and ".join(f"{count:,} were dropped {reason}" for reason, count in dropped.items())
    return f"{path} has no rows{f' left: {reasons}' if reasons else ''}."


def _origin(settings: TaskSettings, split: str, progress: Progress) -> _Origin:
    dataset, seed = DATASETS.get(settings.dataset or ""), settings.split_seed
    if dataset and (theirs := settings.dataset_splits.get(split)):
        paths, note = obtain(dataset, theirs, progress)
        files = [TextFile(path) for path in paths]
        if not theirs.startswith(split):
            note = "; ".join(filter(None, [f"the data set's {theirs} split stands in for {split}", note]))
        return _Origin(files, lambda wanted: dataset.rows(files, wanted, theirs, seed), theirs, note)

    given: Files = getattr(settings, split)
    patterns = [given] if isinstance(given, str) else list(given.values() if isinstance(given, dict) else given)
    formats, groups = dict[TextFile, TableFormat](), []
    for pattern in patterns:
        sheet = WITH_SHEET.fullmatch(pattern)
        groups.append([TextFile(path, settings.format.encoding) for path in find_files(sheet[1] if sheet else pattern)])
        formats |= dict.fromkeys(groups[-1], settings.format.model_copy(update={"sheet": sheet[2]} if sheet else {}))
    files, sheets = list(formats), [format.sheet for format in formats.values()]
    if isinstance(given, dict):
        if len(set(map(len, groups))) > 1:
            raise InputError(
                f"each column needs as many files, and they have {', '.join(str(len(g)) for g in groups)}."
            )
        sets = [dict(zip(given, aligned, strict=True)) for aligned in zip(*groups, strict=True)]
        return _Origin(files, lambda wanted: (row for own in sets for row in read_aligned(own, wanted)), list(given))
    if dataset:
        return _Origin(files, lambda wanted: dataset.own_rows(formats, wanted), sheets)
    return _Origin(files, lambda wanted: (row for f in files for row in read_table(f, wanted, formats[f]).rows), sheets)
