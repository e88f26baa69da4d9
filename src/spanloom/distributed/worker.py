"""One rank's model, optimizer and batches. Every rank has a Worker, and all ranks call each method together."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from spanloom.batching.order import DataOrder
from spanloom.devices import sharding
from spanloom.devices.engines import engine_for
from spanloom.devices.group import Group
from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import MemoryPlan, check_weights_fit
from spanloom.devices.settings import HardwareSettings
from spanloom.devices.sharded_evaluation import gathered_by_layer
from spanloom.errors import SpanloomError
from spanloom.evaluation.encoder_runner import Runner, make_runner
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.tensor_files import LazyTensors
from spanloom.models.weights import named_tensors, trained_tensors
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.task_data import TaskData
from spanloom.recipe.schema import Recipe
from spanloom.runs.position import Position
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.loading import PriorReading, load_splits
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.training.batches import new_phase
from spanloom.training.loop import StepResult, train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.phases import phase_ranges

log = logging.getLogger(__name__)
TRAINED = "trained"  # the slot of the model that is being trained
SCORED = "scored"  # the slot of a model that is only evaluated
ManifestFile = tuple[Path, bytes]  # the path and content of a checkpoint's manifest, as rank 0 sees it
Tasks = Mapping[str, TaskData | CorpusData]


class TrainingJob(NamedTuple):
    """Everything that a rank needs in order to train."""

    recipe: Recipe  # with every default filled in
    task_probabilities: list[dict[str, float]]  # for each phase
    fingerprints: dict[str, str]  # of each task's training data
    prior_readings: dict[str, PriorReading]  # as in the plan
    position: Position
    memory: MemoryPlan


class Worker:
    """Holds one rank's state. Keyword-only arguments are given on rank 0 alone, and are not sent to the others."""

    def __init__(self, group: Group, settings: HardwareSettings) -> None:
        self._group = group
        self.hardware = Hardware.choose(settings, group)
        self.models: dict[str, Model] = {}  # by slot
        self._runners: dict[str, Runner] = {}  # reused between batches, and dropped whenever the weights change

    def load_model(
        self,
        slot: str,
        config: ModelConfig,
        tokenizer: Tokenizer,
        shard: bool,
        manifest: ManifestFile | None,
        *,
        values: LazyTensors | None = None,
    ) -> None:
        self._runners.clear()
        self.models.pop(slot, None)  # Free the old model's memory first.
        self._tokenizer = tokenizer
        check_weights_fit(config, self.hardware, shard)
        frozen = {}  # A run's checkpoints differ only in the weights that train, so they share the others.
        if not shard and TRAINED in self.models and self.models[TRAINED].config == config:
            loaded = named_tensors(self.models[TRAINED])
            frozen = {name: tensor for name, tensor in loaded.items() if not tensor.requires_grad}
        self.models[slot] = sharding.allocate_model(config, self.hardware, shard, frozen)
        tensors = {name: tensor for name, tensor in named_tensors(self.models[slot]).items() if name not in frozen}
        self._load_tensors(tensors, manifest, "weights", values)

    def release(self) -> None:
        """Free the models and the optimizer, once nothing is left to train or to score."""
        self._runners.clear()
        self.models.clear()
        del self._steps, self.optimizer
        gc.collect()

    def evaluate(self, slot: str, function: Callable[[Runner, Any], Any], batches: Sequence[Any]) -> list[Any]:
        """Call `function` on this rank's batch, if there is one. Return the result, or the error, for every batch."""
        model = self.models[slot]
        is_sharded = sharding.is_sharded(next(model.parameters()))
        result = None
        try:
            with gathered_by_layer(model, self._group) if is_sharded else nullcontext(model) as full_model:
                if self._group.rank < len(batches):
                    runner = make_runner(full_model, self._tokenizer, self.hardware)
                    runner = runner if is_sharded else self._runners.setdefault(slot, runner)
                    result = function(runner, batches[self._group.rank])
        except SpanloomError as error:
            result = error
        return self._group.all_gather(result)[: len(batches)]

    def start_training(self, job: TrainingJob, *, tasks: Tasks | None = None) -> list[str]:
        """Load the data and create the optimizer. Return an error message for each rank that can't train."""
        problem = ""
        try:
            tasks = tasks or {name: self._load_task(name, job) for name in job.fingerprints}
            for name, fingerprint in job.fingerprints.items():
                if tasks[name].fingerprints["train"] != fingerprint:
                    problem = f"it finds different rows in the files of {name} than rank 0 does"
            self._steps = self._train_phases(job, tasks)
        except SpanloomError as error:
            problem = str(error)
        phase_index = sum(phase.last < job.position.step for phase in phase_ranges(job.recipe.train))
        settings = job.recipe.train[phase_index].optimizer
        self.optimizer = new_optimizer(trained_tensors(self.models[TRAINED]), settings, self._group)
        return [f"Rank {rank} can't train: {text}" for rank, text in enumerate(self._group.all_gather(problem)) if text]

    def restore_optimizer(self, names: list[str], manifest: ManifestFile, *, values: LazyTensors | None = None) -> None:
        state = self.optimizer.state_tensors()
        self._load_tensors({name: state[name] for name in names}, manifest, "optimizer", values)

    def step(self) -> StepResult | None:
        """Take one training step, or return None if none is left."""
        self._runners.clear()
        self.models.pop(SCORED, None)
        return next(self._steps, None)

    def is_finite(self) -> bool:
        sums = (sharding.local_shard(tensor).detach().sum() for tensor in self.optimizer.parameters.values())
        return all(self._group.all_gather(all(total.isfinite() for total in sums)))

    def save(self, folder: Path, with_frozen: bool) -> None:
        weights = named_tensors(self.models[TRAINED]) if with_frozen else self.optimizer.parameters
        sharding.save(weights, folder / "weights", self._group)
        sharding.save(self.optimizer.state_tensors(), folder / "optimizer", self._group)

    def held_bytes(self) -> list[int]:
        """Return the size of the weights and optimizer state that each rank holds."""
        tensors = [*self.models[TRAINED].parameters(), *self.optimizer.state_tensors().values()]
        return self._group.all_gather(sum(sharding.local_shard(tensor).nbytes for tensor in tensors))

    def _load_tensors(
        self, tensors: Mapping[str, Tensor], manifest: ManifestFile | None, subfolder: str, values: LazyTensors | None
    ) -> None:
        """Read shards straight from the checkpoint if all ranks can see it. Otherwise rank 0 sends its `values`."""
        is_sharded = any(map(sharding.is_sharded, tensors.values()))
        if manifest and is_sharded and sharding.all_ranks_see(*manifest, self._group):
            sharding.load_shards(tensors, manifest[0].with_name(subfolder))
        else:
            sharding.broadcast_tensors(tensors, values, self.hardware)

    def _load_task(self, name: str, job: TrainingJob) -> TaskData | CorpusData:
        settings = job.recipe.tasks[name]
        if isinstance(settings, CorpusSettings):
            return CorpusData.open(name, settings, ["train"], self._tokenizer)
        config = self.models[TRAINED].config
        splits = load_splits(name, settings, ["train"], prior=job.prior_readings.get(name))
        data = TaskData.encode(name, settings, splits, config, self._tokenizer)
        return data.for_head(config.heads.classifier.labels) if config.heads.classifier else data

    def _train_phases(self, job: TrainingJob, tasks: Tasks) -> Iterator[StepResult]:
        """Run the training loop on each phase that is not finished, and yield after every step."""
        recipe = job.recipe
        position = job.position
        model = self.models[TRAINED]
        engine = engine_for(self.hardware, job.memory.activation_checkpointing)
        examples = {name: task.examples for name, task in tasks.items() if task.examples}
        for settings, steps, mix in zip(recipe.train, phase_ranges(recipe.train), job.task_probabilities, strict=True):
            if steps.last <= position.step:
                continue
            if 0 < steps.first == position.step:
                restarts = " and ".join(f"a new {part}" for part in settings.restart or ())
                log.info("%s begins, on %s%s.", steps.key, settings.task, f", with {restarts}" if restarts else "")
                if "optimizer" in (settings.restart or ()):
                    self.optimizer.state.clear()  # Free the old state before the new one is allocated.
                    self.optimizer = new_optimizer(trained_tensors(model), settings.optimizer, self._group)
            self.optimizer.settings = settings.optimizer
            order = DataOrder(examples, mix, recipe.seed)
            phase = new_phase(settings, order, self.hardware, job.memory.micro_batch_tokens)
            phase = replace(phase, start_step=steps.first, schedule_start_step=steps.schedule_first, skips=recipe.skips)
            for result in train(model, self.optimizer, phase, engine, recipe.seed, position):
                position = result.position
                yield result
