"""Rank 0's interface to the model that is being trained, on one device or on many."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from spanloom.devices.failures import is_out_of_memory
from spanloom.devices.memory import MemoryPlan
from spanloom.distributed.worker import TRAINED, TrainingJob, Worker
from spanloom.distributed.worker_group import WorkerGroup, read_manifest
from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.evaluation.encoder_runner import Runner
from spanloom.metrics.custom import UndefinedScore
from spanloom.planning.few_rows import fits_classifier
from spanloom.planning.plan import Plan
from spanloom.runs.checkpoints import Checkpoint, Checkpoints, CheckpointState
from spanloom.runs.divergence_detector import DivergenceDetector
from spanloom.runs.scores import ScoreFiles
from spanloom.signals import StopRequest
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.model_source import ModelSource
from spanloom.trainer.classifier_init import with_fitted_classifier
from spanloom.training.loop import NonFiniteError, StepResult

log = logging.getLogger(__name__)


class OutOfMemory(SpanloomError):
    """A training step ran out of memory, so a smaller micro-batch may help."""


class Trainer:
    """Loads the model and optimizer on every rank, and then takes steps and saves checkpoints."""

    def __init__(
        self, plan: Plan, workers: WorkerGroup, resume_from: Checkpoint | None, memory: MemoryPlan, stop: StopRequest
    ) -> None:
        self._plan = plan
        self._stop = stop
        self.workers = workers
        self.memory = memory
        self.phase_ends = [phase.last for phase in plan.phase_ranges]
        self.position = resume_from.state.position if resume_from else plan.first_position
        self.detector = resume_from.state.detector if resume_from else DivergenceDetector()

        self._tuning_record = plan.tuning_record  # The base is hashed now, since it may change while the run trains.
        model = plan.initial_model
        if not resume_from and fits_classifier(plan.recipe, model):
            model = with_fitted_classifier(plan, workers.hardware, memory.micro_batch_tokens)
        workers.load_model(TRAINED, model, memory.shard, plan.recipe.seed)
        task_probabilities = [plan.task_probabilities(phase) for phase in plan.recipe.train]
        fingerprints = {name: plan.tasks[name].fingerprints["train"] for name in plan.sizes}
        job = TrainingJob(plan.recipe, task_probabilities, fingerprints, plan.prior_readings, self.position, memory)
        if errors := workers.call(Worker.start_training, job, tasks=plan.tasks):
            raise InputError(errors[0])
        optimizer = workers.worker.optimizer
        if resume_from and resume_from.state.optimizer == optimizer.settings.name:
            values = resume_from.optimizer_tensors()  # These lack any head that a later phase has added.
            if values.keys() - optimizer.state_tensors().keys():
                raise SpanloomError(f"{resume_from.path}: the optimizer's state does not fit the model.")
            workers.call(Worker.restore_optimizer, list(values), read_manifest(resume_from.path), values=values)
        elif resume_from:
            log.info("The optimizer is now %s, and starts with fresh state.", optimizer.settings.name)

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def optimizer_bytes(self) -> int:
        """The size of the optimizer's state, over all ranks."""
        tensors = self.workers.worker.optimizer.state_tensors().values()
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    @property
    def checkpoint_bytes(self) -> int:
        return self._plan.checkpoint_weight_bytes + self.optimizer_bytes

    def should_stop(self) -> bool:
        """Return whether the time limit has passed, or any rank has received a signal."""
        return self._stop.is_set or self.workers.has_stop_signal

    def raise_if_stopped(self) -> None:
        """Call this only when the current step has been saved."""
        if self.should_stop():
            raise Stopped(f"Stopped at step {self.step}. The same command resumes from there.")

    def model_at(self, checkpoint: Checkpoint) -> InitialModel:
        """Pair a checkpoint's weights with the current config, which may have a head that was added since."""
        model = self._plan.initial_model
        return InitialModel(ModelSource(checkpoint.path), model.config, model.tokenizer, continues_adapters=True)

    def runner_for(self, checkpoint: Checkpoint) -> Runner:
        """Return a runner that evaluates the checkpoint. Its weights are loaded unless they are the current ones."""
        if checkpoint.step == self.step:
            return self.workers.runner(TRAINED, self._plan.initial_model)
        return self.workers.load_for_scoring(self.model_at(checkpoint), self.memory.shard, self._plan.recipe.seed)

    def try_evaluation(self) -> None:
        """Evaluate two rows of each split, so that a broken evaluation fails now and not hours into training."""
        with tempfile.TemporaryDirectory() as scratch:
            for evaluation in self._plan.all_evaluations:
                runner = self.workers.runner(TRAINED, self._plan.initial_model)
                with suppress(UndefinedScore):  # Even a correct metric may be undefined on two rows.
                    evaluation.trial().run(runner, 0, "", ScoreFiles(Path(scratch)))

    def steps(self) -> Iterator[StepResult]:
        """Take the remaining steps, and yield after each."""
        try:
            while result := self.workers.call(Worker.step):
                if self.step in (0, *self.phase_ends):  # The loss settles at a different level in each phase.
                    self.detector = DivergenceDetector()
                self.detector = self.detector.with_loss(result.loss)
                self.position = result.position
                yield result
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(f"Step {self.step + 1} ran out of memory.") from None

    def save(self, checkpoints: Checkpoints, needs_validation: bool) -> None:
        # The training loop checks the loss and the gradient, but a huge learning rate can overflow the update itself.
        if not self.workers.call(Worker.is_finite):
            raise NonFiniteError(f"Step {self.step} makes the weights overflow.")
        state = CheckpointState(
            self.position, self.workers.worker.optimizer.settings.name, needs_validation, self.detector
        )
        model = self._plan.initial_model
        checkpoints.save(state, model.config, self._write_tensors, model.tokenizer, self._plan.provenance_at(self.step))

    def release(self) -> None:
        """Free the model's memory. No step can be taken after this, and nothing scored."""
        self.workers.call(Worker.release)

    def _write_tensors(self, folder: Path) -> None:
        if self._tuning_record:
            self._tuning_record.write(folder)
        self.workers.call(Worker.save, folder.absolute(), self._plan.saves_frozen_weights)
