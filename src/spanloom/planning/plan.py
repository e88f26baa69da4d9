"""Everything that a run is to do, worked out and checked before any of it is done."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from spanloom.batching.order import DataOrder
from spanloom.devices.memory import MemoryEstimator
from spanloom.errors import SettingError
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.evaluation.scoring import Evaluation
from spanloom.models.architectures import architecture_of
from spanloom.planning.corpus_data import CorpusData, open_corpus
from spanloom.planning.data_checks import Tokenized, check_overlap
from spanloom.planning.flops import training_flops
from spanloom.planning.heads import heads_for
from spanloom.planning.phase_keys import renumber_phase_keys, started_phase_keys
from spanloom.planning.run_checks import check_fractions, check_passes, check_schedule, report_mixture
from spanloom.planning.task_data import TaskData
from spanloom.progress import Progress
from spanloom.recipe.defaults import is_pretraining, model_settings, with_data_defaults, with_family_defaults
from spanloom.recipe.schema import Recipe
from spanloom.runs.provenance import Provenance
from spanloom.runs.trained import TrainedRows, note_overlap
from spanloom.sources.initial_model import InitialModel, find_initial_model, recipe_config, with_added_characters
from spanloom.sources.model_source import ModelSource
from spanloom.storage.manifest import combined_hash
from spanloom.tasks import builtin
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.loading import load_splits
from spanloom.tasks.mixtures import task_probabilities, tasks_in
from spanloom.tasks.record_store import Split
from spanloom.tasks.settings import TaskSettings
from spanloom.training.phases import PhaseRange, phase_ranges
from spanloom.training.settings import TrainSettings

log = logging.getLogger(__name__)
_ENOUGH_FOR_A_RATIO = 128  # examples
_COUNTED_EXAMPLES = 10**6  # For more, the steps of an epoch of `batch_tokens` are estimated.


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # with every default filled in
    initial_model: InitialModel
    tasks: dict[str, TaskData | CorpusData]
    is_new: bool = True  # or else `start` is its own checkpoint

    @property
    def steps(self) -> int:
        return sum(phase.steps or 0 for phase in self.recipe.train)

    @cached_property
    def phase_ranges(self) -> list[PhaseRange]:
        return phase_ranges(self.recipe.train)

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: len(task.examples) for name, task in self.tasks.items() if task.examples}

    def task_probabilities(self, phase: TrainSettings) -> dict[str, float]:
        return task_probabilities(phase.task or "", self.recipe.mixtures, self.sizes)

    def order(self, phase: TrainSettings) -> DataOrder:
        examples = {name: task.examples for name, task in self.tasks.items() if task.examples}
        return DataOrder(examples, self.task_probabilities(phase), self.recipe.seed)

    def steps_for(self, phase: TrainSettings, epochs: float) -> int:
        """The fewest batches that hold so many passes over the phase's one task."""
        examples = max(1, round(epochs * self.sizes[phase.task or ""]))
        if phase.batch_size:
            return math.ceil(examples / phase.batch_size)
        order, drawn, steps = self.order(phase), 0, 0
        if examples > _COUNTED_EXAMPLES:
            length = order.mean_input_length()
            return math.ceil(examples / max(1, (phase.batch_tokens or 0) / length - 0.5))
        while drawn < examples:
            drawn, steps = drawn + order.count_within(drawn, phase.batch_tokens or 0), steps + 1
        return steps

    def step_workload(self, phase: TrainSettings, sample: int) -> tuple[float, float]:
        """The real tokens and the FLOPs of its mean step, judged by its first `sample` examples."""
        examples = self.order(phase).examples(0, sample)
        inputs = sum(len(own.input) for own in examples)
        share = (phase.batch_size or max(1, (phase.batch_tokens or 0) * sample / inputs - 0.5)) / sample
        flops = sum(training_flops(self.initial_model.config.shape, own) for own in examples)
        return share * (inputs + sum(len(own.target) for own in examples)), share * flops

    @cached_property
    def memory_estimator(self) -> MemoryEstimator:
        longest = max((max(self.order(phase).longest) for phase in self.recipe.train), default=512)
        return MemoryEstimator(
            self.initial_model.config, longest, 2 * any(own.optimizer.name != "adafactor" for own in self.recipe.train)
        )

    @property
    def flops_per_token(self) -> float:
        phases = [(phase.steps or 0, *self.step_workload(phase, _ENOUGH_FOR_A_RATIO)) for phase in self.recipe.train]
        return sum(steps * flops for steps, _, flops in phases) / sum(steps * tokens for steps, tokens, _ in phases)

    def evaluations(self, split: str) -> list[Evaluation | CorpusEvaluation]:
        settings = self.recipe.evaluate
        limit = settings.limit if split == "validation" else settings.test_limit
        tasks = [task for task in self.tasks.values() if split in task.splits]
        return [task.evaluation(split, limit, settings.beams) for task in tasks]

    @property
    def all_evaluations(self) -> list[Evaluation | CorpusEvaluation]:
        return [*self.evaluations("validation"), *self.evaluations("test")]

    @property
    def validations(self) -> int:
        """How often it validates: at every so many steps, and at the end of each phase. Once, if it trains nothing."""
        every = self.recipe.evaluate.every or 1
        return max(1, self.steps // every + sum(extent.last % every > 0 for extent in self.phase_ranges))

    @property
    def typical_input_length(self) -> int:
        """The tokens of a typical input."""
        splits = [own for task in self.tasks.values() for own in task.splits.values()]
        lengths = [
            own.statistics.inputs.percentiles(50)[0] if isinstance(own, Tokenized) else own.longest[0] for own in splits
        ]
        return max(2, round(sum(lengths) / len(lengths)))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of each split, by its key in the recipe."""
        return {
            f"tasks.{name}.{split}": own
            for name, task in self.tasks.items()
            for split, own in task.fingerprints.items()
        }

    @property
    def _tables(self) -> dict[str, TaskData]:
        return {name: task for name, task in self.tasks.items() if isinstance(task, TaskData)}

    @property
    def _trained(self) -> dict[str, Tokenized]:
        return {name: task.splits["train"] for name, task in self._tables.items() if "train" in task.splits}

    @property
    def file_fingerprints(self) -> dict[str, str]:
        """Of each task's training files, before any of its keys are applied."""
        files = {name: data.split.content for name, data in self._trained.items()}
        corpora = {name: self.tasks[name].fingerprints["train"] for name in self.sizes if name not in files}
        return {f"files of tasks.{name}": content for name, content in (files | corpora).items()}

    def record_trained_rows(self, trained: TrainedRows) -> None:
        for data in self._trained.values():
            trained.add(data.split, data.fingerprint)

    @cached_property
    def provenance(self) -> Provenance:
        assert self.recipe.model is not None
        tasks = {name: task.as_trained() for name, task in self._tables.items()}
        return Provenance(base_model=self.recipe.model.source, tasks=tasks, sequences=self._sequences)

    def provenance_at(self, step: int) -> Provenance:
        """While it has trained on corpora alone, a model knows no template."""
        begun = (
            phase for phase, extent in zip(self.recipe.train, self.phase_ranges, strict=True) if extent.first < step
        )
        has_tasks = any(self.task_probabilities(phase).keys() & self._tables.keys() for phase in begun)
        return self.provenance.model_copy(update={"step": step} | ({} if has_tasks else {"tasks": {}}))

    @property
    def _sequences(self) -> list[str]:
        corpora = (task for task in self.tasks.values() if isinstance(task, CorpusData) and task.examples)
        return [combined_hash([f"{own.name} {self.recipe.seed} {own.fingerprints['train']}"])[:16] for own in corpora]

    def check(self) -> None:
        for task in self.tasks.values():
            task.check(self.initial_model.tokenizer)
        splits = {
            (name, split): data.split for name, task in self._tables.items() for split, data in task.splits.items()
        }
        check_overlap(
            {name: own for (name, split), own in splits.items() if split == "train"},
            {key: own for key, own in splits.items() if key[1] != "train"},
        )
        of_corpora = dict.fromkeys((task for task in self.sizes if task not in self._tables), 0.0)
        for phase, extent in zip(self.recipe.train, self.phase_ranges, strict=True):
            mix = self.task_probabilities(phase)
            check_schedule(
                phase, extent, is_pretraining(phase, self.recipe), architecture_of(self.initial_model.config)
            )
            batch = phase.batch_size or (phase.batch_tokens or 0) / self.order(phase).mean_input_length()
            passes = {task: batch * (phase.steps or 0) * share / self.sizes[task] for task, share in mix.items()}
            if phase.task in self.recipe.mixtures:
                report_mixture(phase.task, mix, passes)
            of_corpora = {task: count + passes.get(task, 0) for task, count in of_corpora.items()}
        check_passes(of_corpora)
        check_fractions(
            {name: own for name in of_corpora if isinstance(own := self.recipe.tasks[name], CorpusSettings)}
        )
        if (
            (source := self.initial_model.source)
            and self.is_new
            and {*self._sequences} & {*source.provenance.sequences}
        ):
            log.warning(
                "The model has trained on this corpus with this seed, and would get the same examples and noise again. "
                "Choose another `seed`, or raise the steps of its own run."
            )


def make_plan(
    recipe: Recipe,
    resumed: ModelSource | None,
    earlier: dict[str, Any],
    trained: TrainedRows | None,
    progress: Progress,
) -> Plan:
    """`resumed` is the checkpoint to go on from, and `earlier` the settings with which the run began."""
    recipe = with_family_defaults(recipe, recipe_config(model_settings(recipe), resumed))
    assert recipe.model is not None
    wanted: dict[str, list[str]] = {}
    for phase in recipe.train:  # A task with a rate of 0 is there to be scored, and its training files are not needed.
        wanted |= {
            task: ["train"]
            for task in task_probabilities(phase.task or "", recipe.mixtures, dict.fromkeys(recipe.tasks, 1))
        }
    for task in (task for name in recipe.evaluate.task or () for task in tasks_in(name, recipe.mixtures)):
        wanted.setdefault(task, []).extend(["validation", "test"])
    # The files are read before the weights: a misspelt column should not have to wait for a download.
    tables = {name: own for name in wanted if isinstance(own := recipe.tasks[name], TaskSettings)}
    corpora = {name: own for name in wanted if isinstance(own := recipe.tasks[name], CorpusSettings)}
    records = {name: load_splits(name, own, wanted[name], progress) for name, own in tables.items()}
    opened = [open_corpus(name, own) for name, own in corpora.items()]

    # By its making, a share has no trained row, unless another task has it or the run was changed.
    seen: list[Split | TrainedRows] = [
        *(read["train"] for read in records.values() if "train" in read),
        *([trained] if trained else []),
    ]
    for name, read in records.items():
        read |= {split: note_overlap(read[split], seen) for split in read if split in tables[name].shares}
    named = {*wanted, *(task for name in recipe.mixtures for task in tasks_in(name, recipe.mixtures))}
    if unused := [name for name in recipe.tasks if name not in named and builtin.find_task(name)]:
        log.warning("This run does not use %s. Its tasks are %s.", ", ".join(unused), ", ".join(wanted))

    start = find_initial_model(recipe.model, resumed, opened[0].tokenizer if opened else None)
    if recipe.tokenizer.add and not resumed:
        needed = [own["train"].characters for own in records.values() if "train" in own]
        start = with_added_characters(
            start, "".join(needed if recipe.tokenizer.add == ["missing"] else recipe.tokenizer.add)
        )
    tasks: dict[str, TaskData | CorpusData] = {}
    for name, own in corpora.items():
        tasks[name] = CorpusData.open(name, own, wanted[name], start.tokenizer)
    for name, splits_read in records.items():
        settings = tables[name]
        length = settings.target_length or earlier.get(f"tasks.{name}.target_length")
        tasks[name] = TaskData.encode(
            name,
            settings.model_copy(update={"target_length": length}),
            splits_read,
            start.config,
            start.tokenizer,
            progress,
        )
    recipe = recipe.model_copy(update={"tasks": recipe.tasks | {name: task.settings for name, task in tasks.items()}})
    if not architecture_of(start.config).generates:
        heads = heads_for(tasks, start.config.heads, resumed is not None)
        start = replace(start, config=start.config.changed(heads=heads))
        labels = heads.classifier.labels if heads.classifier else ()
        tasks = {name: task.for_head(labels) if isinstance(task, TaskData) else task for name, task in tasks.items()}

    draft = Plan(recipe, start, tasks)
    if not all(map(draft.task_probabilities, recipe.train)):
        raise SettingError("train.task", "no task with a rate above 0 has rows to train on.")
    if (select := recipe.evaluate.select or "").partition("/")[0] in corpora and "validation" not in tasks[
        select.partition("/")[0]
    ].splits:
        raise SettingError("evaluate.select", "that corpus has no held-out part. Select `last`.")
    begun = started_phase_keys(
        renumber_phase_keys(earlier, len(recipe.train)), resumed.provenance.step if resumed else 0
    )
    return Plan(with_data_defaults(recipe, draft.steps_for, begun), start, tasks, resumed is None)
