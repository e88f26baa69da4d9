"""Finished runs and evaluations, as a comparison reads them. Nothing that they name is loaded or run."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from spanloom.errors import InputError
from spanloom.recipe.document import read_document
from spanloom.reports.resampling import Predictions
from spanloom.runs.folder import RunFolder
from spanloom.runs.scores import ScoreFiles
from spanloom.runs.sweeps import SWEEP, Listed, SweepFolder
from spanloom.storage.copies import local_copy
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_url

log = logging.getLogger(__name__)
Line = dict[str, Any]  # of `scores` in results.json
_HEAVY = re.compile(r"(^|/)(checkpoints|model|tensorboard|trained|rewound)/|(^|/)(lease|writer)\.json$")
_OF_THE_SAME_RUN = ("seed", "hardware.", "log.", "checkpoints.", "divergence.", "skips.")


@dataclass
class Stored:
    name: str
    folder: RunFolder
    results: dict[str, Any]
    sweep: str | None = None  # the folder of the one that it is a member of
    values: dict[str, str] = field(default_factory=dict)  # of the keys that the sweep varies, but for the seed's
    seed_keys: list[str] = field(default_factory=list)  # `seed`, or the variable that it is set to
    listed: dict[str, str] = field(default_factory=dict)  # its recipe as the sweep has it, with no default
    _predictions: dict[tuple[str, str, int], Predictions] = field(default_factory=dict)

    @cached_property
    def settings(self) -> dict[str, str]:
        """Its recipe by dotted keys."""
        return dict(_flattened(read_document(self.folder.recipe).values, "")) if self.folder.recipe.is_file() else {}

    @property
    def seed(self) -> str:
        return self.settings.get("seed", "")

    def identity(self, without: Sequence[str] = ()) -> str:
        """The same for runs that differ in their seed alone, or in the keys `without`."""
        keys = self.values if self.sweep else self.settings
        free = [*(() if self.sweep else _OF_THE_SAME_RUN), *without]
        kept = {key: own for key, own in keys.items() if not any(covers(name, key) for name in free)}
        seeded = {self.unseeded(key): self.unseeded(own) for key, own in kept.items() if not key.endswith("split_seed")}
        return json.dumps([self.sweep, kept if self.sweep else seeded], sort_keys=True)

    def is_listed_like(self, other: "Stored") -> bool:
        """Members that came from different commands may differ in more than is swept. A value may follow the seed."""
        ours, theirs = (
            {run.unseeded(k): run.settings.get(k, v) for k, v in run.listed.items()} for run in (self, other)
        )
        return all(
            ours.get(key) == theirs.get(key) or self._masked(ours.get(key, "")) == other._masked(theirs.get(key, ""))
            for key in ours | theirs
            if not any(covers(name, key) for name in _OF_THE_SAME_RUN)
        )

    def _masked(self, value: str) -> str:
        return re.sub(rf"(?<![\d.]){re.escape(self.seed)}(?!\d)", "*", value)

    def unseeded(self, name: str) -> str:
        """Circa's tasks carry their seed in their names."""
        return (
            re.sub(rf"(?<=matched){re.escape(self.seed)}\b|(?<=/){re.escape(self.seed)}\b", "*", name)
            if "circa" in name
            else name
        )

    @cached_property
    def lines(self) -> dict[tuple[str, str, str], Line]:
        """By task, split and metric. Of several steps, which `eval --checkpoint all` leaves, the last."""
        ordered = sorted(self.results["scores"], key=lambda line: line["step"])
        return {(self.unseeded(line["task"]), line["split"], line["metric"]): line for line in ordered}

    def predictions(self, task: str, split: str, step: int) -> Predictions:
        if (task, split, step) not in self._predictions:
            files = ScoreFiles(self.folder.path)
            if not (score := files.read_score(task, split, step)):
                raise InputError(f"{self.folder.address} lacks its predictions for {task}, {split}, which this needs.")
            self._predictions[task, split, step] = Predictions(score, files.read_predictions(task, split, step))
        return self._predictions[task, split, step]


def covers(name: str, key: str) -> bool:
    return key == name or key.startswith(name.removesuffix(".") + ".")


def light_copy(address: str | os.PathLike[str]) -> RunFolder:
    """Of a URL, all but the weights is fetched, and apart, so that a model's copy stays whole for offline use."""
    if not is_url(address):
        return RunFolder(expand_user(address))
    return RunFolder(local_copy(str(address), lambda name: not _HEAVY.search(name), "#scores"), str(address))


def find_stored(addresses: Sequence[str | os.PathLike[str]]) -> list[Stored]:
    """A sweep stands for its members. Those that have not finished are left out, with a warning."""
    found: dict[Path, Stored] = {}
    for address in addresses:
        folder = light_copy(address)
        if len(addresses) > 1 and folder.path.is_file() and (folder.path.parent / SWEEP).is_file():
            continue  # A shell's glob over a sweep matches its own files too.
        if members := SweepFolder(folder.path).members():
            folders = [RunFolder(folder.path / own["name"]) for own in members]
        elif folder.path.is_dir() and (folder.exists or folder.read_results()):
            folders = [folder]
        else:
            raise InputError(f"{address} is not the folder of a run, an evaluation or a sweep.")
        if unfinished := [own.name for own in folders if not own.read_results()]:
            log.warning("Left out, as not finished: %s.", ", ".join(unfinished))
        found |= {own.path.resolve(): _stored(own, results) for own in folders if (results := own.read_results())}
    if not found:
        raise InputError("None of these has finished, so there is nothing to compare.")
    places = [
        PurePosixPath(own.folder.address if is_url(own.folder.address) else path).parts for path, own in found.items()
    ]
    for own, place in zip(found.values(), places, strict=True):
        depth = next((n for n in range(1, len(place)) if sum(other[-n:] == place[-n:] for other in places) == 1), 0)
        own.name = str(PurePosixPath(*place[-depth:]))
    return list(found.values())


def _stored(folder: RunFolder, results: dict[str, Any]) -> Stored:
    if len(steps := {line["step"] for line in results["scores"]}) > 1:
        log.warning("%s has the scores of %d checkpoints. The last is taken.", folder.address, len(steps))
    parent = folder.path.resolve().parent
    members = SweepFolder(parent).members()
    for member in (own for own in members if own["name"] == folder.name):
        seeds = [key for key in member["values"] if _is_seed(key, members)]
        values = {key: own for key, own in member["values"].items() if key not in seeds}
        return Stored(folder.name, folder, results, str(parent), values, seeds, dict(_flattened(member["recipe"], "")))
    return Stored(folder.name, folder, results)


def _is_seed(key: str, members: list[Listed]) -> bool:
    is_the_seed = all(own["values"].get(key) == str(own["recipe"].get("seed")) for own in members)
    return key == "seed" or (key.startswith("vars.") and is_the_seed)


def _flattened(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(own, dict) for own in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, ", ".join(map(str, value)) if isinstance(value, list) else str(value)
