"""One rank's model, optimizer and batches. Every rank has one, and all of them call each method together."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spanloom.batching.order import DataOrder
from spanloom.devices import sharding
from spanloom.devices.engines import engine_for
from spanloom.devices.group import Group
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import MemoryPlan
from spanloom.devices.settings import HardwareSettings
from spanloom.devices.sharded_evaluation import gathered_by_block
from spanloom.errors import SpanloomError
from spanloom.evaluation.encoder_runner import Runner, make_runner
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.tensor_files import LazyTensors
from spanloom.models.weights import named_tensors
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.task_data import TaskData
from spanloom.recipe.schema import Recipe
from spanloom.runs.position import Position
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.loading import load_splits
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.training.batches import new_phase
from spanloom.training.loop import StepResult, train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.phases import phase_ranges

log = logging.getLogger(__name__)
TRAINED, SCORED = "trained", "scored"  # the models that a worker may hold
ManifestFile = tuple[Path, bytes]  # a checkpoint's manifest, and its content


@dataclass(frozen=True)
class TrainingJob:
    """All that a rank needs in order to train."""

    recipe: Recipe  # with every default filled in
    shares: list[dict[str, float]]  # of each phase's tasks
    fingerprints: dict[str, str]  # of each task's training data
    position: Position
    fit: MemoryPlan


class Worker:
    """Arguments after the `*` are the leader's alone, and are not sent."""

    def __init__(self, group: Group, settings: HardwareSettings) -> None:
        self.hardware = Hardware.choose(settings, group)
        self.models: dict[str, Model] = {}
        self._runners: dict[str, Runner] = {}  # kept between batches, and dropped whenever weights change

    def load_model(
        self,
        which: str,
        config: ModelConfig,
        tokenizer: Tokenizer,
        shard: bool,
        stored: ManifestFile | None,
        *,
        values: LazyTensors | None = None,
    ) -> None:
        self._runners.clear()
        self.models.pop(which, None)
        self._tokenizer, self.models[which] = tokenizer, sharding.allocate_model(config, self.hardware, shard)
        self._fill(named_tensors(self.models[which]), stored, "weights", values)

    def evaluate(self, which: str, work: Callable[[Any, Any], Any], batches: Sequence[Any]) -> list[Any]:
        """A batch for each rank, or fewer. Returns the result or the error of each."""
        model, group, result = self.models[which], self.hardware.group, None
        is_sharded = sharding.is_sharded(next(model.parameters()))
        try:
            with gathered_by_block(model, group) if is_sharded else nullcontext(model) as plain:
                if group.rank < len(batches):
                    runner = make_runner(plain, self._tokenizer, self.hardware)
                    result = work(
                        runner if is_sharded else self._runners.setdefault(which, runner), batches[group.rank]
                    )
        except SpanloomError as error:
            result = error
        return group.all_gather(result)[: len(batches)]

    def start_training(
        self, orders: TrainingJob, *, tasks: Mapping[str, TaskData | CorpusData] | None = None
    ) -> list[str]:
        """Returns what keeps any rank from training."""
        self._orders, group, fault = orders, self.hardware.group, ""
        try:
            self._tasks = tasks or {name: self._task(name) for name in orders.fingerprints}
            for name in (
                name for name, own in orders.fingerprints.items() if self._tasks[name].fingerprints["train"] != own
            ):
                fault = f"it finds other rows in the files of {name} than the leader does"
        except SpanloomError as error:
            fault = str(error)
        current = sum(extent.last < orders.position.step for extent in phase_ranges(orders.recipe.train))
        self.optimizer = new_optimizer(
            named_tensors(self.models[TRAINED]), orders.recipe.train[current].optimizer, group
        )
        self._steps = self._all_steps()
        return [f"Rank {rank} can't train: {own}" for rank, own in enumerate(group.all_gather(fault)) if own]

    def restore_optimizer(self, names: list[str], stored: ManifestFile, *, values: LazyTensors | None = None) -> None:
        state = self.optimizer.state_tensors()
        self._fill({name: state[name] for name in names}, stored, "optimizer", values)

    def step(self) -> StepResult | None:
        self._runners.clear()
        self.models.pop(SCORED, None)
        return next(self._steps, None)

    def is_finite(self) -> bool:
        own = all(
            sharding.local_shard(tensor).detach().sum().isfinite() for tensor in self.models[TRAINED].parameters()
        )
        return all(self.hardware.group.all_gather(own))

    def save(self, folder: Path) -> None:
        sharding.save(named_tensors(self.models[TRAINED]), folder / "weights", self.hardware)
        sharding.save(self.optimizer.state_tensors(), folder / "optimizer", self.hardware)

    def held_bytes(self) -> list[int]:
        """Of weights and optimizer state, on each rank."""
        tensors = *self.models[TRAINED].parameters(), *self.optimizer.state_tensors().values()
        return self.hardware.group.all_gather(sum(sharding.local_shard(tensor).nbytes for tensor in tensors))

    def _fill(
        self, tensors: Mapping[str, Any], stored: ManifestFile | None, part: str, values: LazyTensors | None
    ) -> None:
        if stored:
            sharding.load(tensors, stored[0].with_name(part), stored, values, self.hardware)
        else:
            sharding.broadcast_weights(tensors, values, self.hardware)

    def _task(self, name: str) -> TaskData | CorpusData:
        settings, config = self._orders.recipe.tasks[name], self.models[TRAINED].config
        if isinstance(settings, CorpusSettings):
            return CorpusData.open(name, settings, ["train"], self._tokenizer)
        data = TaskData.encode(name, settings, load_splits(name, settings, ["train"]), config, self._tokenizer)
        classifier = config.heads.classifier
        return data.for_head(classifier.labels) if classifier else data

    def _all_steps(self) -> Iterator[StepResult]:
        orders, model = self._orders, self.models[TRAINED]
        recipe, position, engine = (
            orders.recipe,
            orders.position,
            engine_for(self.hardware, orders.fit.activation_checkpointing),
        )
        examples = {name: task.examples for name, task in self._tasks.items() if task.examples}
        for settings, extent, shares in zip(recipe.train, phase_ranges(recipe.train), orders.shares, strict=True):
            if extent.last <= position.step:
                continue
            if 0 < extent.first == position.step:
                restarted = " and ".join(f"a new {what}" for what in settings.restart or ())
                log.info("%s begins, on %s%s.", extent.key, settings.task, restarted and f", with {restarted}")
                if "optimizer" in (settings.restart or ()):
                    self.optimizer.state.clear()  # before the new one takes as much again
                    self.optimizer = new_optimizer(named_tensors(model), settings.optimizer, self.hardware.group)
            self.optimizer.settings = settings.optimizer
            phase = new_phase(
                settings, DataOrder(examples, shares, recipe.seed), self.hardware, orders.fit.micro_batch_tokens
            )
            phase = replace(phase, first=extent.first, schedule_first=extent.schedule_first, skips=recipe.skips)
            for result in train(model, self.optimizer, phase, engine, recipe.seed, position):
                position = result.position
                yield result
