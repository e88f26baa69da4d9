"""Checkpoints: each is committed by one rename, and is trusted only if it matches its manifest."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

from spanloom.errors import InputError
from spanloom.models.configs import Config
from spanloom.models.huggingface import save_config
from spanloom.models.tensor_files import LazyTensors, open_tensor_files
from spanloom.runs.divergence_detector import DivergenceDetector
from spanloom.runs.position import Position
from spanloom.runs.provenance import Provenance
from spanloom.runs.settings import KeepSettings
from spanloom.storage.files import new_folder, read_json, remove_folder, write_json
from spanloom.storage.formats import STAMP, read_versioned
from spanloom.storage.manifest import MANIFEST, combined_hash, drop_from_manifest, find_damage, write_manifest
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
STATE = "state.json"


@dataclass(frozen=True)
class State:
    position: Position
    optimizer: str  # its name
    validate: bool  # whether a validation was due at this step
    watch: DivergenceDetector = field(default_factory=DivergenceDetector)


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name)

    @property
    def state(self) -> State:
        document = read_versioned(self.path / STATE)
        position = Position(**{key: document[key] for key in asdict(Position())})
        return State(
            position, document["optimizer"], document["validate"], DivergenceDetector(**document.get("watch", {}))
        )

    @property
    def fingerprint(self) -> str:
        """The hash of its weights."""
        files = read_json(self.path / MANIFEST)["files"]
        return combined_hash(files[name]["sha256"] for name in sorted(files) if name.startswith("weights/"))

    @property
    def has_optimizer(self) -> bool:
        """Training can go on from no other."""
        return any(name.startswith("optimizer/") for name in read_json(self.path / MANIFEST)["files"])

    def drop_optimizer(self) -> None:
        if self.has_optimizer:
            drop_from_manifest(self.path, "optimizer/")
        remove_folder(self.path / "optimizer")

    def damage(self) -> str | None:
        return find_damage(self.path)

    def is_unreadable(self) -> bool:
        """Damage that shows without hashing the weights."""
        try:
            return not (self.state and self.fingerprint)
        except (InputError, LookupError, TypeError):
            return True

    def optimizer_values(self) -> LazyTensors:
        return open_tensor_files(sorted((self.path / "optimizer").glob("*.safetensors")))


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        found = [Checkpoint(path) for path in self.folder.glob("*") if path.name.isdecimal() and path.is_dir()]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def newest_whole(self, before: float = math.inf) -> Checkpoint | None:
        """That training can go on from."""
        for checkpoint in (own for own in reversed(self.all()) if own.step < before):
            if not (damage := checkpoint.damage()) and checkpoint.has_optimizer:
                return checkpoint
            damage = damage or "it has only its weights"
            log.warning("Passing over checkpoint %d: %s.", checkpoint.step, damage)
        return None

    def save(
        self, state: State, config: Config, write: Callable[[Path], None], tokenizer: Tokenizer, provenance: Provenance
    ) -> None:
        """`write` puts `weights/` and `optimizer/` into the folder that it is given."""
        with new_folder(self.folder / str(state.position.step)) as folder:
            save_config(config, folder)
            tokenizer.save(folder)
            provenance.write(folder)
            write(folder)
            details = {"optimizer": state.optimizer, "validate": state.validate, "watch": asdict(state.watch)}
            write_json(folder / STATE, STAMP | asdict(state.position) | details)
            write_manifest(folder)

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Move a damaged checkpoint out of the way. Part of it may still be of use to someone."""
        shelf = self.folder.with_name("damaged")
        shelf.mkdir(exist_ok=True)
        places = (shelf / f"{checkpoint.step}{f'-{number}' if number > 1 else ''}" for number in count(1))
        checkpoint.path.rename(next(place for place in places if not place.exists()))

    def prune(self, keep: KeepSettings, ranking: list[int], pinned: Collection[int], whole: Collection[int]) -> None:
        """Delete all but the last and the best. `ranking` holds the steps that have a score, best first.

        Those that are `pinned` stay, and those in `whole` stay with their optimizer's state.
        """
        checkpoints = self.all()
        wanted = {checkpoint.step for checkpoint in checkpoints[-keep.last :]} | {
            *ranking[: keep.best],
            *pinned,
            *whole,
        }
        older = checkpoints[: -keep.optimizer] if keep.optimizer else []
        for checkpoint in checkpoints:
            if checkpoint.step not in wanted:
                remove_folder(checkpoint.path)
            elif checkpoint in older and checkpoint.step not in whole and not checkpoint.is_unreadable():
                checkpoint.drop_optimizer()
