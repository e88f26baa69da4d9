"""Training as the leader sees it, on one device or on many."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from spanloom.devices.memory import MemoryPlan
from spanloom.distributed.worker import TRAINED, TrainingJob, Worker
from spanloom.distributed.worker_group import WorkerGroup, manifest_of
from spanloom.errors import InputError, SpanloomError
from spanloom.evaluation.encoder_runner import Runner
from spanloom.metrics.custom import UndefinedScore
from spanloom.planning.plan import Plan
from spanloom.runs.checkpoints import Checkpoint, Checkpoints, State
from spanloom.runs.divergence_detector import DivergenceDetector
from spanloom.runs.position import Position
from spanloom.runs.scores import ScoreFiles
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.model_source import ModelSource
from spanloom.training.loop import NonFiniteError, StepResult

log = logging.getLogger(__name__)


class OutOfMemory(SpanloomError):
    """In a training step, where a smaller micro-batch helps."""


class Trainer:
    def __init__(self, plan: Plan, crew: WorkerGroup, resumed: Checkpoint | None, fit: MemoryPlan) -> None:
        self._plan, self.crew, self.fit = plan, crew, fit
        self.position = resumed.state.position if resumed else Position()
        self.watch = resumed.state.watch if resumed else DivergenceDetector()
        crew.load_model(TRAINED, plan.initial_model, fit.shard, plan.recipe.seed)
        shares = [plan.shares(phase) for phase in plan.recipe.train]
        fingerprints = {name: plan.tasks[name].fingerprints["train"] for name in plan.sizes}
        if faults := crew.call(
            Worker.begin, TrainingJob(plan.recipe, shares, fingerprints, self.position, fit), tasks=plan.tasks
        ):
            raise InputError(faults[0])
        name = crew.worker.optimizer.settings.name
        if resumed and resumed.state.optimizer == name:
            values = resumed.optimizer_values()  # A head that a later phase has brought has none yet.
            if values.keys() - crew.worker.optimizer.tensors().keys():
                raise SpanloomError(f"{resumed.path}: the optimizer's state does not fit the model.")
            crew.call(Worker.restore_optimizer, list(values), manifest_of(resumed.path), values=values)
        elif resumed:
            log.info("The optimizer is now %s, and starts with fresh state.", name)

    @property
    def sizes(self) -> tuple[int, int]:
        """The bytes of the weights, and of the optimizer's state, over all ranks."""
        worker = self.crew.worker
        weights, state = (
            sum(own.numel() * own.element_size() for own in tensors)
            for tensors in (worker.models[TRAINED].parameters(), worker.optimizer.tensors().values())
        )
        return weights, state

    @property
    def runner(self) -> Runner:
        return self.crew.runner(TRAINED, self._plan.initial_model)

    def stored(self, checkpoint: Checkpoint) -> InitialModel:
        """With today's config: it may lack a head that a phase added since has brought."""
        return InitialModel(
            ModelSource(checkpoint.path), self._plan.initial_model.config, self._plan.initial_model.tokenizer
        )

    def runner_of(self, checkpoint: Checkpoint) -> Runner:
        if checkpoint.step == self.position.step:
            return self.runner
        return self.crew.scoring(self.stored(checkpoint), self.fit.shard, self._plan.recipe.seed)

    def try_evaluation(self) -> None:
        """Take two rows of each split through the whole evaluation, so that it can't fail only hours from now."""
        with tempfile.TemporaryDirectory() as scratch:
            for evaluation in self._plan.all_evaluations:
                try:
                    evaluation.trial().run(self.runner, 0, "", ScoreFiles(Path(scratch)))
                except UndefinedScore:
                    continue  # On two rows a sound metric may well have no value.

    def steps(self) -> Iterator[StepResult]:
        firsts = [extent.first for extent in self._plan.phase_ranges]
        try:
            while result := self.crew.call(Worker.step):
                # Each phase has its own level of loss.
                self.watch = (DivergenceDetector() if self.position.step in firsts else self.watch).after(result.loss)
                self.position = result.position
                yield result
        except torch.OutOfMemoryError:
            raise OutOfMemory(f"Step {self.position.step + 1} ran out of memory.") from None

    def save(self, checkpoints: Checkpoints, validate: bool) -> None:
        # The loop checks the loss and the gradient. An absurd rate can still make the update itself overflow.
        if not self.crew.call(Worker.is_finite):
            raise NonFiniteError(f"Step {self.position.step} makes the weights overflow.")
        state = State(self.position, self.crew.worker.optimizer.settings.name, validate, self.watch)
        start, provenance = self._plan.initial_model, self._plan.provenance_at(self.position.step)
        checkpoints.save(state, start.config, self._write, start.tokenizer, provenance)

    def _write(self, folder: Path) -> None:
        self.crew.call(Worker.save, folder.absolute())
