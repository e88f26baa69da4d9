"""Works out what a run will do, before any of it is done."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from spanloom.batching.order import DataOrder
from spanloom.devices.memory import MemoryEstimator
from spanloom.errors import SettingError
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.evaluation.scoring import Evaluation
from spanloom.models.architectures import architecture_of
from spanloom.models.weights import meta_tensors, parameter_count
from spanloom.planning.corpus_data import CorpusData, open_corpus
from spanloom.planning.data_checks import check_overlap
from spanloom.planning.few_rows import check_few_rows, with_few_rows_defaults
from spanloom.planning.heads import add_heads
from spanloom.planning.phase_keys import renumber_phase_keys, started_phase_keys
from spanloom.planning.run_checks import check_corpus_use, check_schedule, required_disk_bytes
from spanloom.planning.split_sizes import check_split_sizes
from spanloom.planning.task_data import TaskData
from spanloom.planning.tuned_flops import training_flops_of
from spanloom.planning.tuning import with_tuning
from spanloom.progress import Progress
from spanloom.recipe.defaults import (
    is_pretraining,
    model_settings,
    training_defaults,
    with_data_defaults,
    with_family_defaults,
)
from spanloom.recipe.derived import with_derived_marks, without_derived_values
from spanloom.recipe.document import Keys
from spanloom.recipe.folds import folded_tasks
from spanloom.recipe.schema import Recipe
from spanloom.runs.checkpoints import Checkpoint
from spanloom.runs.position import Position
from spanloom.runs.provenance import Provenance
from spanloom.runs.trained_rows import TrainedRows, note_overlap
from spanloom.sources.initial_model import InitialModel, find_initial_model, recipe_config, with_added_characters
from spanloom.sources.model_source import ModelSource
from spanloom.sources.tuning_record import TuningRecord
from spanloom.storage.manifest import combined_hash
from spanloom.tasks import builtin
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.examples import Example
from spanloom.tasks.fold_settings import FOLDS
from spanloom.tasks.loading import PriorReading, load_splits
from spanloom.tasks.mixtures import task_probabilities, tasks_in
from spanloom.tasks.record_store import Split
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_names import matching_splits
from spanloom.tasks.token_cache import TokenizedSplit
from spanloom.training.phases import PhaseRange, phase_ranges
from spanloom.training.settings import TrainSettings

log = logging.getLogger(__name__)
_FLOPS_SAMPLE_SIZE = 128  # examples
_MAX_COUNTED_EXAMPLES = 10**6  # Above this, the number of steps with `batch_tokens` is estimated, not counted.


@dataclass(frozen=True)
class Plan:
    """A recipe with every default filled in, the model that training starts from, and each task's tokenized data."""

    recipe: Recipe
    initial_model: InitialModel
    tasks: dict[str, TaskData | CorpusData]
    prior_readings: dict[str, PriorReading]  # by task, from the checkpoint to resume from
    is_resumed: bool = False  # `initial_model` is one of the run's checkpoints.
    carries_draws: bool = True  # as in `RunRecord`

    @property
    def steps(self) -> int:
        return sum(phase.steps or 0 for phase in self.recipe.train)

    @property
    def first_position(self) -> Position:
        return Position(task_draws={} if self.carries_draws else None)

    @cached_property
    def phase_ranges(self) -> list[PhaseRange]:
        return phase_ranges(self.recipe.train)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of training examples of each task that has any."""
        return {name: len(task.examples) for name, task in self.tasks.items() if task.examples}

    def task_probabilities(self, phase: TrainSettings) -> dict[str, float]:
        return task_probabilities(phase.task or "", self.recipe.mixtures, self.sizes)

    def order(self, phase: TrainSettings) -> DataOrder:
        examples = {name: task.examples for name, task in self.tasks.items() if task.examples}
        return DataOrder(examples, self.task_probabilities(phase), self.recipe.seed)

    def epochs_to_steps(self, phase: TrainSettings, epochs: float) -> int:
        """Return the fewest batches that cover this many passes over the phase's single task."""
        examples = max(1, round(epochs * self.sizes[phase.task or ""]))
        if phase.batch_size:
            return math.ceil(examples / phase.batch_size)
        order = self.order(phase)
        if examples > _MAX_COUNTED_EXAMPLES:  # On average, half an example's worth of tokens goes unused in a batch.
            return math.ceil(examples / max(1, (phase.batch_tokens or 0) / order.mean_input_length() - 0.5))
        drawn = 0
        steps = 0
        while drawn < examples:
            drawn += order.count_within(drawn, phase.batch_tokens or 0)
            steps += 1
        return steps

    def batch_examples(self, phase: TrainSettings) -> float:
        """Return the number of examples in a mean batch."""
        return phase.batch_size or (phase.batch_tokens or 0) / self.order(phase).mean_input_length()

    def step_workload(self, phase: TrainSettings, sample_size: int) -> tuple[float, float]:
        """Estimate the tokens (without padding) and the FLOPs of a mean step, from the phase's first examples."""
        examples = self.order(phase).examples(0, sample_size)
        inputs = sum(len(example.input) for example in examples)
        targets = sum(len(example.target) for example in examples)
        flops = sum(map(self._training_flops, examples))
        scale = (phase.batch_size or max(1, (phase.batch_tokens or 0) * sample_size / inputs - 0.5)) / sample_size
        return scale * (inputs + targets), scale * flops

    @cached_property
    def memory_estimator(self) -> MemoryEstimator:
        longest = max((max(self.order(phase).longest) for phase in self.recipe.train), default=512)
        uses_adam = any(phase.optimizer.name != "adafactor" for phase in self.recipe.train)
        return MemoryEstimator(self.initial_model.config, longest, state_copies=2 if uses_adam else 0)

    @cached_property
    def tuning_record(self) -> TuningRecord | None:
        """What each checkpoint records of its frozen weights, or None if all weights train."""
        config = self.initial_model.config
        source = self.initial_model.source
        if not config.tuning.is_partial:
            return None
        name = model_settings(self.recipe).source
        base = source.base if source and self.is_resumed else source
        pin = base.pinned_as(name) if base and name else None
        return TuningRecord(base=pin, heads=config.heads, lora=config.tuning.lora)

    @property
    def saves_frozen_weights(self) -> bool:
        """Whether there is no base model from which they could be read again."""
        return not model_settings(self.recipe).source

    @cached_property
    def checkpoint_weight_bytes(self) -> int:
        tensors = meta_tensors(self.initial_model.config).values()
        return sum(tensor.nbytes for tensor in tensors if tensor.requires_grad or self.saves_frozen_weights)

    def disk_bytes(self, optimizer_bytes: int, saved: int, steps_left: int) -> int:
        """Return the space needed for the export and for further checkpoints, when `saved` of those exist already."""
        checkpoints = required_disk_bytes(self.recipe, self.checkpoint_weight_bytes, optimizer_bytes, saved, steps_left)
        return checkpoints + 4 * parameter_count(self.initial_model.config)

    @property
    def flops_per_token(self) -> float:
        phases = [(phase.steps or 0, *self.step_workload(phase, _FLOPS_SAMPLE_SIZE)) for phase in self.recipe.train]
        return sum(steps * flops for steps, _, flops in phases) / sum(steps * tokens for steps, tokens, _ in phases)

    def evaluations(self, split: str) -> list[Evaluation | CorpusEvaluation]:
        """Return an evaluation of each task that has the split. "test" stands for the named test sets too."""
        settings = self.recipe.evaluate
        limit = settings.limit if split == "validation" else settings.test_limit
        return [
            task.evaluation(name, limit, settings.beams, settings.generation)
            for task in self.tasks.values()
            for name in matching_splits(task.splits, [split])
        ]

    @property
    def all_evaluations(self) -> list[Evaluation | CorpusEvaluation]:
        return [*self.evaluations("validation"), *self.evaluations("test")]

    @property
    def validations(self) -> int:
        """A run validates every `evaluate.every` steps and at the end of each phase, or once if it does not train."""
        every = self.recipe.evaluate.every or 1
        return max(1, self.steps // every + sum(steps.last % every > 0 for steps in self.phase_ranges))

    @property
    def typical_input_length(self) -> int:
        lengths = [
            split.statistics.inputs.percentiles(50)[0] if isinstance(split, TokenizedSplit) else split.longest[0]
            for task in self.tasks.values()
            for split in task.splits.values()
        ]
        return max(2, round(sum(lengths) / len(lengths)))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each split, by its key in the recipe. That of folds covers all of the training files."""
        tasks = self.tasks.values()
        splits = {f"tasks.{task.name}.{split}": digest for task in tasks for split, digest in task.fingerprints.items()}
        train = self._table_train_splits
        return splits | {f"tasks.{name}.{FOLDS}": train[name].split.content for name in folded_tasks(self.recipe)}

    @property
    def training_rows(self) -> dict[str, int]:
        return {name: len(data.split) for name, data in self._table_train_splits.items()}

    @property
    def file_fingerprints(self) -> dict[str, str]:
        """The fingerprint of each task's training files, which does not depend on the task's other settings."""
        tables = {name: data.split.content for name, data in self._table_train_splits.items()}
        corpora = {corpus.name: corpus.fingerprints["train"] for corpus in self._trained_corpora}
        return {f"files of tasks.{name}": digest for name, digest in (tables | corpora).items()}

    def record_trained_rows(self, trained_rows: TrainedRows) -> None:
        for data in self._table_train_splits.values():
            trained_rows.add(data.split, data.fingerprint)

    def provenance_at(self, step: int) -> Provenance:
        """Describe the model after `step`. It lists no tasks as long as the model has trained only on corpora."""
        phases = zip(self.recipe.train, self.phase_ranges, strict=True)
        trained = {task for phase, steps in phases if steps.first < step for task in self.task_probabilities(phase)}
        tables = {} if trained.isdisjoint(self._tables) else self._tables
        tasks = {name: task.as_trained_task(self.prior_readings.get(name)) for name, task in tables.items()}
        base_model = model_settings(self.recipe).source
        return Provenance(base_model=base_model, tasks=tasks, sequences=self._corpus_order_hashes, step=step)

    def check(self) -> None:
        """Log notes and warnings about the data and the settings. Raise SettingError if training would be useless."""
        for task in self.tasks.values():
            task.check(self.initial_model.tokenizer)
        check_overlap({name: task.splits for name, task in self._tables.items()})
        for table in self._tables.values():
            check_split_sizes(table, self.recipe)
        check_few_rows(self.recipe, self.initial_model, self.tasks)
        config = self.initial_model.config
        family = architecture_of(config)._replace(defaults=training_defaults(model_settings(self.recipe), config))
        epochs_by_task: dict[str, float] = dict.fromkeys(self.sizes, 0.0)
        for phase, steps in zip(self.recipe.train, self.phase_ranges, strict=True):
            check_schedule(phase, steps, is_pretraining(phase, self.recipe), family)
            batch_size = self.batch_examples(phase)
            for name, share in self.task_probabilities(phase).items():
                epochs = batch_size * (phase.steps or 0) * share / self.sizes[name]
                epochs_by_task[name] += epochs
                if phase.task in self.recipe.mixtures:
                    log.info("%s draws %.1f%% from %s: %.3g epochs of its rows.", phase.task, 100 * share, name, epochs)
        check_corpus_use({corpus.name: corpus.settings for corpus in self._trained_corpora}, epochs_by_task)
        source = self.initial_model.source
        if source and not self.is_resumed and {*self._corpus_order_hashes} & {*source.provenance.sequences}:
            log.warning(
                "The model has trained on this corpus with this seed, and would get the same examples and noise again. "
                "Choose another `seed`, or add steps to the run that made the model."
            )

    @cached_property
    def _training_flops(self) -> Callable[[Example], float]:
        return training_flops_of(self.initial_model.config)

    @property
    def _tables(self) -> dict[str, TaskData]:
        """The tasks that read rows from tables, as opposed to a corpus."""
        return {name: task for name, task in self.tasks.items() if isinstance(task, TaskData)}

    @property
    def _table_train_splits(self) -> dict[str, TokenizedSplit]:
        return {name: task.splits["train"] for name, task in self._tables.items() if "train" in task.splits}

    @property
    def _trained_corpora(self) -> list[CorpusData]:
        return [task for task in self.tasks.values() if isinstance(task, CorpusData) and task.examples]

    @property
    def _corpus_order_hashes(self) -> list[str]:
        """For each corpus, a hash of all that decides the order of its examples and their noise."""
        keys = [f"{corpus.name} {self.recipe.seed} {corpus.fingerprints['train']}" for corpus in self._trained_corpora]
        return [combined_hash([key])[:16] for key in keys]


def make_plan(
    recipe: Recipe, resumed: ModelSource | None, recorded: dict[str, Any], seen: TrainedRows | None, progress: Progress
) -> Plan:
    """Read the recipe's data, find its model, tokenize the data, and fill in the recipe's defaults.

    For a run that has already started, `resumed` is the checkpoint to resume from, `recorded` holds the settings in
    run.json, and `seen` holds the rows that it has trained on.
    """
    step = resumed.provenance.step if resumed else 0
    recorded = renumber_phase_keys(recorded, len(recipe.train))
    given = without_derived_values(recipe, partial(_has_begun, recipe.train, recorded, step))
    config = recipe_config(model_settings(given), resumed)
    if config.shape.longest_input is not None and config.shape.longest_input < 2:
        raise SettingError("model", "its config leaves positions for fewer than two tokens.")
    recipe = with_family_defaults(given, config)
    folded_tasks(recipe)  # Refuse `folds` with nothing to divide, before any data is read.
    splits = _needed_splits(recipe)
    used_tasks = {name: recipe.tasks[name] for name in splits}
    tables = {name: task for name, task in used_tasks.items() if isinstance(task, TaskSettings)}
    corpora = {name: task for name, task in used_tasks.items() if isinstance(task, CorpusSettings)}

    # Read the data before the weights, so that a misspelled column is reported without waiting for a download.
    prior_readings = resumed.provenance.prior_readings if resumed else {}
    rows = _read_tables(tables, splits, prior_readings, seen, progress)
    opened = [open_corpus(name, task) for name, task in corpora.items()]
    model = find_initial_model(model_settings(recipe), resumed, opened[0].tokenizer if opened else None)
    if recipe.tokenizer.add and not resumed:
        in_data = [task_rows["train"].characters for task_rows in rows.values() if "train" in task_rows]
        characters = in_data if recipe.tokenizer.add == ["missing"] else recipe.tokenizer.add
        model = with_added_characters(model, "".join(characters))

    tasks: dict[str, TaskData | CorpusData]
    tasks = {name: CorpusData.open(name, task, splits[name], model.tokenizer) for name, task in corpora.items()}
    for name, task in tables.items():
        target_length = task.target_length or recorded.get(f"tasks.{name}.target_length")
        settings = task.model_copy(update={"target_length": target_length})
        tasks[name] = TaskData.encode(name, settings, rows[name], model.config, model.tokenizer, progress)
    recipe = recipe.model_copy(update={"tasks": recipe.tasks | {name: task.settings for name, task in tasks.items()}})
    if not architecture_of(model.config).generates:
        model, tasks = add_heads(model, tasks, is_resumed=bool(resumed))
        recipe, model = with_few_rows_defaults(recipe, given, model, tasks, recorded)
    model = with_tuning(model, model_settings(recipe), is_resumed=bool(resumed))

    plan = Plan(recipe, model, tasks, prior_readings, is_resumed=bool(resumed))
    _require_data(plan)
    is_of_0_1_0 = resumed is not None and Checkpoint(resumed.folder).state.position.task_draws is None
    started_keys = started_phase_keys(recorded, step)
    resolved = with_data_defaults(recipe, plan.epochs_to_steps, started_keys, recorded if is_of_0_1_0 else None)
    return replace(plan, recipe=with_derived_marks(resolved, given, recipe))


def _has_begun(phases: list[TrainSettings], recorded: dict[str, Any], step: int, keys: Keys) -> bool:
    """Return whether a derived key is of the model, the length of a phase or a schedule that the run has begun."""
    if not recorded or keys[0] != "train":
        return bool(recorded) and keys[0] == "model"
    index = int(keys[1])
    steps = phase_ranges(phases)[index]
    if keys[2:3] == ("learning_rate",):  # Another optimizer needs another rate.
        has_same_optimizer = recorded.get(f"{steps.key}.optimizer.name") == phases[index].optimizer.name
        return steps.schedule_first < step and has_same_optimizer
    return steps.first < step and keys[2:] in (("steps",), ("restart",))


def _needed_splits(recipe: Recipe) -> dict[str, list[str]]:
    """Return the splits to read for each task that the run uses, and warn of built-in tasks that it does not use."""
    splits: dict[str, list[str]] = {}
    for phase in recipe.train:  # A task with a rate of 0 is only scored, so its training files are not needed.
        sampled = task_probabilities(phase.task or "", recipe.mixtures, dict.fromkeys(recipe.tasks, 1))
        splits |= {task: ["train"] for task in sampled}
    for name in recipe.evaluate.task or ():
        for task in tasks_in(name, recipe.mixtures):
            splits.setdefault(task, []).extend(["validation", "test"])
    used = {*splits, *(task for name in recipe.mixtures for task in tasks_in(name, recipe.mixtures))}
    if unused := [name for name in recipe.tasks if name not in used and builtin.find_task(name)]:
        log.warning("This run does not use %s. Its tasks are %s.", ", ".join(unused), ", ".join(splits))
    return splits


def _read_tables(
    tables: dict[str, TaskSettings],
    splits: dict[str, list[str]],
    prior_readings: dict[str, PriorReading],
    seen: TrainedRows | None,
    progress: Progress,
) -> dict[str, dict[str, Split]]:
    """Return the rows of each task, by split."""
    rows = {
        name: load_splits(name, task, splits[name], progress, prior=prior_readings.get(name))
        for name, task in tables.items()
    }
    # Rows held out of a training file can still be trained on, by another task or before the recipe was changed.
    trained: list[Split | TrainedRows] = [seen] if seen else []
    trained += [task_rows["train"] for task_rows in rows.values() if "train" in task_rows]
    for name, task_rows in rows.items():
        for split in task_rows.keys() & {*tables[name].shares, *(["test"] if tables[name].fold else [])}:
            task_rows[split] = note_overlap(task_rows[split], trained)
    return rows


def _require_data(plan: Plan) -> None:
    """Raise SettingError if a phase has nothing to train on, or `evaluate.select` has nothing to score."""
    if not all(map(plan.task_probabilities, plan.recipe.train)):
        raise SettingError("train.task", "no task with a rate above 0 has rows to train on.")
    selected_task = plan.tasks.get((plan.recipe.evaluate.select or "").partition("/")[0])
    if isinstance(selected_task, CorpusData) and "validation" not in selected_task.splits:
        raise SettingError("evaluate.select", "that corpus has no held-out part. Select `last`.")
