"""The layout of a run folder, and the record of the run that it keeps in run.json."""

import logging
import re
import shlex
import uuid
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.storage.files import read_json, write_json
from spanloom.storage.formats import FORMAT_HEADER, check_format
from spanloom.storage.lock import LOCK_FILE
from spanloom.storage.manifest import MANIFEST
from spanloom.storage.temporary_names import BACKUP_SUFFIX, PARTIAL_SUFFIX, recover_folder

log = logging.getLogger(__name__)
WORKING_COPY_MARKER = ".seat"  # A remote run's local copy that lacks this file was deleted, and is not uploaded.


@dataclass
class RunRecord:
    """The content of run.json. The field names are its keys."""

    state: str = "running"  # or stopped, failed, finished
    step: int = 0  # the step of the newest checkpoint
    best_step: int | None = None
    selected: list[int] = field(default_factory=list)  # the step selected at each finish; these are never pruned
    exported: list[str] = field(default_factory=list)  # the files in model/ that the run wrote
    wall_seconds: float = 0.0  # summed over all starts and resumes
    machine_seconds: float = 0.0  # wall_seconds times the run's share of the machine
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    micro_batch_tokens: int | None = None
    shard: bool = False
    activation_checkpointing: bool = False
    ran_out_of_memory: bool = False  # If so, the micro-batch is smaller than was planned or requested.
    fingerprints: dict[str, str] = field(default_factory=dict)  # input hashes, by the recipe key naming the files
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # see recipe/moved_inputs.py
    settings: dict[str, Any] = field(default_factory=dict)  # the recipe keys that affect the weights
    changes: list[dict[str, Any]] = field(default_factory=list)  # edits to those keys, each with its step
    skips: dict[str, int] = field(default_factory=dict)  # how many batches are skipped after a step, by step
    carries_draws: bool = False  # whether a task's order goes on across mixtures, unlike in release 0.1.0
    rewinds: list[dict[str, Any]] = field(default_factory=list)
    rewinding: int | None = None  # the target step of a rewind that has started but not finished
    checks: list[dict[str, str]] = field(default_factory=list)  # the findings of the checks before step 1
    flops_per_token: float | None = None  # in training
    training_rows: dict[str, int] = field(default_factory=dict)  # by task, except for corpora
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])  # the run's id in Weights & Biases


class RunFolder:
    def __init__(self, path: Path, url: str | None = None) -> None:
        """For a remote run, `url` is where it is stored, and `path` is its local working copy."""
        self.path = path
        self.address = url or str(path)
        self.name = self.address.rstrip("/").rpartition("/")[2] if url else path.resolve().name
        # A remote run uploads exactly the paths below. `damaged/` and `wandb/` are left out so that they stay local.
        self.recipe = path / "recipe.yaml"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self.record_file = path / "run.json"
        self.archive_index = path / "archive.json"
        self.train_log = path / "train.jsonl"
        self.tensorboard = path / "tensorboard"
        self.scores = path / "eval"
        self.trained_rows = path / "trained"
        self.rewound = path / "rewound"
        self.folds = path / "folds"

    def file_pattern(self) -> re.Pattern[str]:
        """Return a pattern that matches the relative name of any file in the layout above, unless it is hidden."""
        paths = [value for value in vars(self).values() if isinstance(value, Path) and value != self.path]
        patterns = {path: re.escape(path.name) if path.suffix else f"{path.name}/.+" for path in paths}
        patterns[self.checkpoints] = r"checkpoints/\d+/.+"
        return re.compile(rf"(?!.*/\.)({'|'.join(patterns.values())})")

    @property
    def exists(self) -> bool:
        """Whether the folder holds a run. One that has lost its run.json still has its recipe and its checkpoints."""
        return self.record_file.is_file() or (self.recipe.is_file() and any(self.checkpoints.glob(f"*/{MANIFEST}")))

    @property
    def is_evaluation(self) -> bool:
        """Whether the folder was written without training, by `eval --out` or by a recipe that only evaluates."""
        has_scores = self.results.is_file() and self.scores.is_dir()
        return not self.exists and self.recipe.is_file() and (has_scores or (self.path / LOCK_FILE).is_file())

    def recover(self) -> None:
        """Put back the export or a checkpoint if a crash interrupted its replacement. The caller must hold the lock."""
        for folder in (self.path, self.checkpoints):
            recover_folder(folder, f".*{BACKUP_SUFFIX}")

    def read_record(self) -> RunRecord:
        """Return the content of run.json. If that is damaged, return what the run's other files say."""
        try:
            document = read_json(self.record_file)
        except InputError:
            if not self.exists:
                raise
            return self._rebuild_record()
        if not document and self.recipe.is_file():
            return self._rebuild_record()
        check_format(document, self.record_file)
        return RunRecord(**{key.name: document[key.name] for key in fields(RunRecord) if key.name in document})

    def _rebuild_record(self) -> RunRecord:
        """The record has no `settings`. Resuming takes those from recipe.yaml."""
        steps = sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal())
        step = max(steps, default=0)
        # Any of the checkpoints may have been selected at an earlier finish, so none of them is ever pruned.
        record = RunRecord(state="stopped", step=step, selected=steps)
        # Only the number of rewinds matters from here on, because it names the next one's folder.
        rewinds = max((int(path.name) for path in self.rewound.glob("*") if path.name.isdecimal()), default=0)
        record.rewinds = [{"from": None, "to": step, "skipped": 0, "reason": None} for _ in range(rewinds)]
        problem = "is damaged or missing, so it is rebuilt from the run's other files."
        if results := self.read_results():
            record.state = "finished"
            record.best_step = results["best_step"]
            record.wall_seconds = results["wall_seconds"]
            record.machine_seconds = results["machine_seconds"]
        else:
            problem += " Until the run is resumed, its newest checkpoint counts as the best."
        self._warn_of_damage(self.record_file, problem)
        return record

    def read_results(self) -> dict[str, Any] | None:
        """Return the content of results.json, or None if it is missing or damaged."""
        try:
            document = read_json(self.results)
        except InputError:
            rerun = shlex.join(["spanloom", "run", self.address])
            self._warn_of_damage(self.results, f"is damaged, so its scores are left out. To write it again: {rerun}")
            return None
        return document if {"scores", "train", "best_step"} <= document.keys() else None

    def _warn_of_damage(self, path: Path, problem: str) -> None:
        if path.exists() or path == self.record_file:
            _warn_once(f"{self.address}/{path.name} {problem}", path.stat().st_mtime_ns if path.exists() else 0)

    def write_record(self, record: RunRecord) -> None:
        write_json(self.record_file, FORMAT_HEADER | asdict(record))


@cache
def _warn_once(message: str, _file_version: int) -> None:
    log.warning("%s", message)


def require_unused(path: Path) -> None:
    """Raise unless `path` can be created as a folder, or is a folder that holds none of the user's files."""
    advice = "Choose a new or empty folder for --out."
    if blocker := next(filter(Path.is_file, [path, *path.parents]), None):
        raise InputError(f"{blocker} is a file, so {path} can't be a folder. {advice}")
    bookkeeping = (LOCK_FILE, WORKING_COPY_MARKER)
    if path.is_dir() and any(
        entry.name not in bookkeeping and entry.suffix != PARTIAL_SUFFIX for entry in path.iterdir()
    ):
        raise InputError(f"{path} already holds other files. {advice}")
