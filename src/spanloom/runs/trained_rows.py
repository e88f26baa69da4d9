"""Records every row that a run has trained on, so that none can count as held out after its data changes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from spanloom.runs.folder import RunFolder
from spanloom.storage.arrays import append_array, map_array
from spanloom.storage.files import atomic_folder
from spanloom.storage.temporary_names import discard
from spanloom.tasks.record_store import Keys, Split

_CHUNK_SIZE = 2**19


class TrainedRows:
    """The hashes ("keys") of a run's training rows, in one folder for each version of the data."""

    def __init__(self, run: Path) -> None:
        self._folder = RunFolder(run).trained_rows

    def add(self, split: Split, fingerprint: str) -> None:
        path = self._folder / fingerprint[:16]
        if not path.is_dir():
            with atomic_folder(path) as folder:
                for keys in split.keys():  # noqa: SIM118
                    append_array(folder / "keys.u8", keys)

    def lacks(self, fingerprint: str) -> bool:
        """Return whether the run is known to have trained only on other versions of the data."""
        return self._folder.is_dir() and not (self._folder / fingerprint[:16]).is_dir()

    def clear(self) -> None:
        discard(self._folder)

    def keys(self) -> Iterator[Keys]:
        for keys in map(map_array, self._folder.glob("[!.]*/keys.u8")):
            yield from (keys[start : start + _CHUNK_SIZE] for start in range(0, len(keys), _CHUNK_SIZE))


def note_overlap(split: Split, trained: Iterable[Split | TrainedRows]) -> Split:
    """Return `split`, with a warning added to its note if any of its rows are in the `trained` data."""
    count = int(split.contains_keys(keys for rows in trained for keys in rows.keys()).sum())  # noqa: SIM118
    if not count:
        return split
    note = f"the run's training data holds {count:,} of its {len(split):,} rows"
    return replace(split, note="; ".join(filter(None, [split.note, note])))
