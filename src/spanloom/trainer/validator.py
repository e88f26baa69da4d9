"""Scores a run's checkpoints, and ranks them. It does only what the run folder shows to be missing."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from spanloom.evaluation.averages import entries
from spanloom.evaluation.encoder_runner import Runner
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.evaluation.scoring import Evaluation, report
from spanloom.metrics.catalogue import is_better_low
from spanloom.planning.plan import Plan
from spanloom.progress import Progress
from spanloom.runs.checkpoints import Checkpoint
from spanloom.runs.folder import RunFolder
from spanloom.runs.scores import Score, ScoreFiles


class Validator:
    def __init__(self, plan: Plan, folder: RunFolder, progress: Progress, check_stop: Callable[[], None]) -> None:
        self._evaluations = {split: plan.evaluations(split) for split in ("validation", "test")}
        self._select, self._files = plan.recipe.evaluate.select or "", ScoreFiles(folder.path)
        self._mixtures, self._patience = plan.recipe.mixtures, plan.recipe.evaluate.patience
        self._last_phase = plan.phase_ranges[-1].first  # Patience must not end a run before that has begun.
        # A checkpoint from before the validated tasks were first trained on could win only by chance.
        scored = {own.task for own in self._evaluations["validation"] if isinstance(own, Evaluation)}
        phases = zip(plan.recipe.train, plan.phase_ranges, strict=True)
        self._untrained = next((extent.first for phase, extent in phases if scored & plan.shares(phase).keys()), 0)
        self._progress, self._check_stop = progress, check_stop

    def cut_back(self, step: int) -> None:
        """Forget the scores of steps after `step`, which are to be taken again."""
        self._files.drop_after(step)
        for evaluation in (*self._evaluations["validation"], *self._evaluations["test"]):
            self._files.write_summary(evaluation.task, evaluation.split, evaluation.settings)

    def is_scored(self, checkpoint: Checkpoint, split: str) -> bool:
        return all(self._saved(checkpoint, evaluation) for evaluation in self._evaluations[split])

    def saved_scores(self, checkpoint: Checkpoint, split: str) -> list[Score]:
        return [score for evaluation in self._evaluations[split] if (score := self._saved(checkpoint, evaluation))]

    def score(self, checkpoint: Checkpoint, split: str, generator: Runner) -> list[Score]:
        """Make the scores that are missing, and return those. `generator` holds the checkpoint's weights."""
        scores = []
        for evaluation in self._evaluations[split]:
            if not self._saved(checkpoint, evaluation):
                with self._progress.bar(f"{split} {evaluation.task}", len(evaluation.rows)) as bar:

                    def on_progress(done: int, bar: Callable[[int], None] = bar) -> None:
                        self._check_stop()
                        bar(done)

                    scores.append(
                        evaluation.run(generator, checkpoint.step, checkpoint.fingerprint, self._files, on_progress)
                    )
                report(scores[-1])
        return scores

    def ranking(self, checkpoints: list[Checkpoint]) -> list[int]:
        """The steps, best first. Of equals, the later comes first."""
        if self._select == "last":
            return [checkpoint.step for checkpoint in reversed(checkpoints)]
        scored = [own for own in checkpoints if own.step > self._untrained and self.is_scored(own, "validation")]
        merits = [(self._merit(self.saved_scores(checkpoint, "validation")), checkpoint.step) for checkpoint in scored]
        return [step for _, step in sorted(merits, reverse=True)]

    def is_out_of_patience(self) -> bool:
        """Whether so many validations have followed the first with the best score. It rests on the files alone."""
        merits = [own for step, own in self._merits().items() if step > self._last_phase] if self._patience else []
        return bool(merits) and len(merits) - 1 - merits.index(max(merits)) >= (self._patience or 0)

    def better_than(self, step: int) -> int | None:
        """The step with the best score of all, if it beats this one's."""
        merits = {} if self._select == "last" else self._merits()
        return max(merits, key=merits.__getitem__) if step in merits and max(merits.values()) > merits[step] else None

    def _merits(self) -> dict[int, float]:
        """Of each step that has been validated, in order, whether its checkpoint is still there or not."""
        by_step: dict[int, list[Score]] = defaultdict(list)
        for evaluation in (evaluations := self._evaluations["validation"]):
            for score in self._files.history(evaluation.task, evaluation.split, evaluation.settings):
                by_step[score.step] += [score] * (score.step > self._untrained)
        return {
            step: self._merit(scores) for step, scores in sorted(by_step.items()) if len(scores) == len(evaluations)
        }

    def _merit(self, scores: list[Score]) -> float:
        kinds = {(own.task, name): kind for own in scores for name, kind, _ in own.settings["metrics"]}

        def signed(task: str, metric: str, value: float) -> float:
            return -value if is_better_low(kinds.get((task, metric), "")) else value

        if self._select == "mean":
            firsts = [(own, next(iter(own.metrics))) for own in scores if "objective" not in own.settings]
            return fmean(signed(own.task, metric, own.metrics[metric]["value"]) for own, metric in firsts)
        line = next(
            line for line in entries(scores, self._mixtures) if f"{line['task']}/{line['metric']}" == self._select
        )
        return signed(line["task"], line["metric"], line["value"])

    def _saved(self, checkpoint: Checkpoint, evaluation: Evaluation | CorpusEvaluation) -> Score | None:
        return self._files.saved(
            evaluation.task, evaluation.split, checkpoint.step, checkpoint.fingerprint, evaluation.settings
        )
