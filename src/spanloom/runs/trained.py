"""Hashes of all the rows that a run has trained on, so that none can pass for held out after a change."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from spanloom.storage.arrays import append, mapped
from spanloom.storage.files import new_folder, remove_folder
from spanloom.tasks.record_store import Keys, Split

_KEYS = "keys.u8"
_KEYS_AT_ONCE = 2**19


class TrainedRows:
    def __init__(self, run: Path) -> None:
        self._folder = run / "trained"

    def add(self, split: Split, fingerprint: str) -> None:
        if not (place := self._folder / fingerprint[:16]).is_dir():
            with new_folder(place) as folder:
                for keys in split.keys():  # noqa: SIM118
                    append(folder / _KEYS, keys)

    def forget(self) -> None:
        remove_folder(self._folder)

    def keys(self) -> Iterator[Keys]:
        for keys in map(mapped, self._folder.glob(f"[!.]*/{_KEYS}")):
            yield from (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))


def noted(split: Split, trained: Iterable[Split | TrainedRows]) -> Split:
    """With a note, if any of its rows are among those `trained` on."""
    if not (count := int(split.among(keys for rows in trained for keys in rows.keys()).sum())):  # noqa: SIM118
        return split
    note = f"the run's training data holds {count:,} of its {len(split):,} rows"
    return replace(split, note="; ".join(filter(None, [split.note, note])))
