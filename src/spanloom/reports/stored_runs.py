"""Reads finished runs and evaluations for a comparison. No model, data or code that they name is loaded or run."""

import json
import logging
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from spanloom.errors import InputError
from spanloom.recipe.document import read_document
from spanloom.reports.resampling import Predictions
from spanloom.runs.folder import RunFolder
from spanloom.runs.scores import ScoreFiles
from spanloom.runs.sweeps import SWEEP_FILE, MemberEntry, SweepFolder
from spanloom.storage.copies import local_copy
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_url, join_address

log = logging.getLogger(__name__)
_UNNEEDED_FILES = re.compile(r"(^|/)(checkpoints|model|tensorboard|trained|rewound)/|(^|/)(lease|writer)\.json$")
# Runs that differ only in these recipe keys and sections are repeats of one experiment.
_INCIDENTAL_KEYS = ("seed", "hardware.", "log.", "checkpoints.", "divergence.", "skips.")


class ScoreKey(NamedTuple):
    task: str
    split: str
    metric: str


@dataclass
class StoredRun:
    name: str
    folder: RunFolder
    results: dict[str, Any]
    sweep: str | None = None  # the folder of the sweep that the run belongs to
    swept_values: dict[str, str] = field(default_factory=dict)  # by swept key, except those in `seed_keys`
    seed_keys: list[str] = field(default_factory=list)  # the swept keys that set the seed: `seed`, or a variable
    sweep_recipe: dict[str, str] = field(default_factory=dict)  # from sweep.json, which has no defaults filled in
    after: str | None = None  # the member of the sweep whose model the run started from
    _predictions: dict[tuple[str, str, int], Predictions] = field(default_factory=dict)

    @cached_property
    def recipe(self) -> dict[str, str]:
        """The resolved recipe, flattened to dotted keys."""
        values = read_document(self.folder.recipe).values if self.folder.recipe.is_file() else {}
        return dict(_flatten({name: section for name, section in values.items() if name != "derived"}))

    @property
    def seed(self) -> str:
        return self.recipe.get("seed", "")

    @cached_property
    def scores(self) -> dict[ScoreKey, dict[str, Any]]:
        """The score entries of results.json. If there are several steps (`eval --checkpoint all`), the last wins."""
        entries = sorted(self.results["scores"], key=lambda entry: entry["step"])
        return {ScoreKey(self.mask_task_seed(e["task"]), e["split"], e["metric"]): e for e in entries}

    def experiment_id(self, ignored_keys: Sequence[str] = ()) -> str:
        """Return a string that is equal for runs that differ only in their seed or in `ignored_keys`."""
        if self.sweep:
            values = {key: value for key, value in self.swept_values.items() if not is_within(key, ignored_keys)}
        else:
            values = {
                self.mask_task_seed(key): self.mask_task_seed(value)
                for key, value in self.recipe.items()
                if not is_within(key, [*_INCIDENTAL_KEYS, *ignored_keys]) and not key.endswith("split_seed")
            }
        return json.dumps([self.sweep, values], sort_keys=True)

    def has_same_sweep_recipe(self, other: "StoredRun") -> bool:
        """Compare recipes apart from the seed. Members added by different commands may differ in unswept keys."""
        a = self._sweep_settings()
        b = other._sweep_settings()
        return all(
            a.get(key) == b.get(key) or self._mask_seed(a.get(key, "")) == other._mask_seed(b.get(key, ""))
            for key in a | b
            if not is_within(key, _INCIDENTAL_KEYS)
        )

    def _sweep_settings(self) -> dict[str, str]:
        return {self.mask_task_seed(key): self.recipe.get(key, value) for key, value in self.sweep_recipe.items()}

    def _mask_seed(self, value: str) -> str:
        """Replace the seed with `*` in a value that may be derived from it, such as a file name."""
        return re.sub(rf"(?<![\d.]){re.escape(self.seed)}(?!\d)", "*", value)

    def mask_task_seed(self, text: str) -> str:
        """Replace the seed with `*` in the name of a Circa task, as in circa/unmatched/948."""
        seed = re.escape(self.seed)
        return re.sub(rf"(?<=matched){seed}\b|(?<=/){seed}\b", "*", text) if "circa" in text else text

    def predictions(self, task: str, split: str, step: int) -> Predictions:
        if (task, split, step) not in self._predictions:
            files = ScoreFiles(self.folder.path)
            score = files.read_score(task, split, step)
            if not score:
                raise InputError(f"{self.folder.address} lacks the predictions for {task}, {split}, which are needed.")
            self._predictions[task, split, step] = Predictions(score, files.read_predictions(task, split, step))
        return self._predictions[task, split, step]


def is_within(key: str, sections: Iterable[str]) -> bool:
    """Return whether a dotted recipe key is one of `sections`, or is nested in one."""
    return any(key == section or key.startswith(section.removesuffix(".") + ".") for section in sections)


def open_without_weights(address: str | os.PathLike[str]) -> RunFolder:
    """Open a run, downloading all but its weights if it is at a URL."""
    if not is_url(address):
        return RunFolder(expand_user(address))
    # The download gets a separate cache entry, so that a cached copy of the model stays complete for offline use.
    copy = local_copy(str(address), lambda name: not _UNNEEDED_FILES.search(name), "#scores", is_input=False)
    return RunFolder(copy, str(address))


def find_runs(addresses: Sequence[str | os.PathLike[str]]) -> list[StoredRun]:
    """Read the runs at `addresses`, expanding a sweep to its members. Unfinished runs are skipped with a warning."""
    runs: dict[Path, StoredRun] = {}
    damaged: list[RunFolder] = []
    for address in addresses:
        root = open_without_weights(address)
        if len(addresses) > 1 and root.path.is_file() and (root.path.parent / SWEEP_FILE).is_file():
            continue  # A shell glob over a sweep's folder also matches files such as sweep.json.
        if members := SweepFolder(root.path).members():
            names = [member["name"] for member in members]
            folders = [
                RunFolder(root.path / name, join_address(root.address, name) if is_url(address) else None)
                for name in names
            ]
        elif root.path.is_dir() and (root.exists or root.is_evaluation or root.read_results()):
            folders = [root]
        else:
            raise InputError(f"{address} is not the folder of a run, an evaluation or a sweep.")
        if unfinished := [folder.name for folder in folders if not folder.results.is_file()]:
            log.warning("Skipped these unfinished runs: %s.", ", ".join(unfinished))
        for folder in folders:
            if results := folder.read_results():
                runs[folder.path.resolve()] = _read_run(folder, results)
            elif folder.results.is_file():
                damaged.append(folder)
    if not runs and damaged:
        rerun = shlex.join(["spanloom", "run", damaged[0].address])
        raise InputError(f"{damaged[0].address}/results.json is damaged. To write it again: {rerun}")
    if not runs:
        raise InputError("None of these runs has finished, so there is nothing to compare.")
    # Name each run by the shortest end of its path that no other run shares, or else by its whole path.
    paths = [PurePosixPath(run.folder.address if is_url(run.folder.address) else p).parts for p, run in runs.items()]
    for run, parts in zip(runs.values(), paths, strict=True):
        depth = next((n for n in range(1, len(parts)) if sum(other[-n:] == parts[-n:] for other in paths) == 1), 0)
        run.name = str(PurePosixPath(*parts[-depth:]))
    return list(runs.values())


def _read_run(folder: RunFolder, results: dict[str, Any]) -> StoredRun:
    steps = {entry["step"] for entry in results["scores"]}
    if len(steps) > 1:
        log.warning("%s has scores for %d checkpoints. The last is used.", folder.address, len(steps))
    parent = folder.path.resolve().parent
    members = SweepFolder(parent).members()
    member = next((member for member in members if member["name"] == folder.name), None)
    if member is None:
        return StoredRun(folder.name, folder, results)
    seed_keys = [key for key in member["values"] if _is_seed_key(key, members)]
    values = {key: value for key, value in member["values"].items() if key not in seed_keys}
    sweep_recipe = dict(_flatten(member["recipe"]))
    return StoredRun(folder.name, folder, results, str(parent), values, seed_keys, sweep_recipe, member["after"])


def _is_seed_key(key: str, members: list[MemberEntry]) -> bool:
    members = [member for member in members if key in member["values"]]
    always_equals_seed = all(member["values"].get(key) == str(member["recipe"].get("seed")) for member in members)
    return key == "seed" or (key.startswith("vars.") and always_equals_seed)


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each leaf of a recipe."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten(child, f"{key}.{name}" if key else str(name))
    else:
        yield key, ", ".join(map(str, value)) if isinstance(value, list) else str(value)
