"""Saves, finds and prunes checkpoints. Each is written atomically, and trusted only if it matches its manifest."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

from spanloom.errors import InputError
from spanloom.models.config import ModelConfig
from spanloom.models.huggingface import save_config
from spanloom.models.tensor_files import LazyTensors, open_tensor_files
from spanloom.runs.divergence_detector import DivergenceDetector
from spanloom.runs.position import Position
from spanloom.runs.provenance import Provenance
from spanloom.runs.settings import KeepSettings
from spanloom.storage.files import atomic_folder, read_json, write_json
from spanloom.storage.formats import FORMAT_HEADER, read_versioned
from spanloom.storage.manifest import MANIFEST, combined_hash, drop_from_manifest, find_damage, write_manifest
from spanloom.storage.temporary_names import discard
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
STATE_FILE = "state.json"


@dataclass(frozen=True)
class CheckpointState:
    """The training state besides tensors, as stored in a checkpoint's state.json."""

    position: Position
    optimizer: str  # the optimizer's name
    validate: bool  # whether a validation was due at this step
    detector: DivergenceDetector = field(default_factory=DivergenceDetector)


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name)

    @property
    def state(self) -> CheckpointState:
        document = read_versioned(self.path / STATE_FILE)
        document.setdefault("task_draws", None)  # Release 0.1.0 did not count them.
        position = Position(**{key: document[key] for key in asdict(Position())})
        detector = DivergenceDetector(**document.get("watch", {}))
        return CheckpointState(position, document["optimizer"], document["validate"], detector)

    @property
    def fingerprint(self) -> str:
        """The hash of the checkpoint's weights."""
        files = read_json(self.path / MANIFEST)["files"]
        return combined_hash(files[name]["sha256"] for name in sorted(files) if name.startswith("weights/"))

    @property
    def has_optimizer(self) -> bool:
        """Whether the checkpoint still has its optimizer state, without which training can't resume from it."""
        return any(name.startswith("optimizer/") for name in read_json(self.path / MANIFEST)["files"])

    def drop_optimizer(self) -> None:
        if self.has_optimizer:
            drop_from_manifest(self.path, "optimizer/")
        discard(self.path / "optimizer")

    def find_damage(self) -> str | None:
        """Hash every file, and describe the first that does not match the manifest. Return None if all match."""
        return find_damage(self.path)

    def is_unreadable(self) -> bool:
        """Return whether the state or the manifest can't be read. This is a quick check that hashes no files."""
        try:
            return not (self.state and self.fingerprint)
        except (InputError, LookupError, TypeError):
            return True

    def optimizer_tensors(self) -> LazyTensors:
        return open_tensor_files(sorted((self.path / "optimizer").glob("*.safetensors")))


@dataclass
class Checkpoints:
    folder: Path  # holds one folder for each checkpoint, named by its step

    def all(self) -> list[Checkpoint]:
        """List the checkpoints, oldest first."""
        found = [Checkpoint(path) for path in self.folder.glob("*") if path.name.isdecimal() and path.is_dir()]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def newest_resumable(self, before: float = math.inf) -> Checkpoint | None:
        """Return the newest checkpoint before step `before` that training can resume from."""
        for checkpoint in reversed(self.all()):
            if checkpoint.step < before:
                damage = checkpoint.find_damage()
                if not damage and checkpoint.has_optimizer:
                    return checkpoint
                log.warning("Skipping checkpoint %d: %s.", checkpoint.step, damage or "it has only its weights")
        return None

    def save(
        self,
        state: CheckpointState,
        config: ModelConfig,
        write: Callable[[Path], None],
        tokenizer: Tokenizer,
        provenance: Provenance,
    ) -> None:
        """Save a checkpoint. `write` must put `weights/` and `optimizer/` into the folder that it is passed."""
        with atomic_folder(self.folder / str(state.position.step)) as folder:
            save_config(config, folder)
            tokenizer.save(folder)
            provenance.write(folder)
            write(folder)
            details = {"optimizer": state.optimizer, "validate": state.validate, "watch": asdict(state.detector)}
            write_json(folder / STATE_FILE, FORMAT_HEADER | asdict(state.position) | details)
            write_manifest(folder)

    def quarantine(self, checkpoint: Checkpoint) -> None:
        """Move a damaged checkpoint to the run's `damaged/` folder, since parts of it may still be useful."""
        damaged = self.folder.with_name("damaged")
        damaged.mkdir(exist_ok=True)
        names = (f"{checkpoint.step}-{number}" if number > 1 else str(checkpoint.step) for number in count(1))
        checkpoint.path.rename(next(damaged / name for name in names if not (damaged / name).exists()))

    def prune(
        self, keep: KeepSettings, ranking: list[int], pinned: Collection[int], resumable: Collection[int]
    ) -> None:
        """Delete all but the newest and the best checkpoints. `ranking` lists the steps that have a score, best first.

        The steps in `pinned` are kept too, and those in `resumable` are kept with their optimizer state.
        """
        checkpoints = self.all()
        newest_steps = [checkpoint.step for checkpoint in checkpoints[-keep.last :]]
        kept_steps = {*newest_steps, *ranking[: keep.best], *pinned, *resumable}
        older = checkpoints[: -keep.optimizer] if keep.optimizer else []
        for checkpoint in checkpoints:
            if checkpoint.step not in kept_steps:
                discard(checkpoint.path)
            elif checkpoint in older and checkpoint.step not in resumable and not checkpoint.is_unreadable():
                checkpoint.drop_optimizer()
