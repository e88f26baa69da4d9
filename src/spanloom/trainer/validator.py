"""Scores and ranks a run's checkpoints. Scores that the run folder already holds are not computed again."""

from collections import defaultdict
from functools import partial
from statistics import fmean

from spanloom.evaluation.averages import score_entries
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.evaluation.scoring import Evaluation, log_score
from spanloom.metrics.catalogue import lower_is_better
from spanloom.planning.plan import Plan
from spanloom.progress import Bar, Progress
from spanloom.runs.checkpoints import Checkpoint
from spanloom.runs.folder import RunFolder
from spanloom.runs.scores import Score, ScoreFiles
from spanloom.trainer.plateau import warn_of_plateau
from spanloom.trainer.trainer import Trainer


class Validator:
    """Scores a run's checkpoints, and ranks them by `evaluate.select`."""

    def __init__(self, plan: Plan, folder: RunFolder, trainer: Trainer, progress: Progress) -> None:
        self._plan = plan
        self._trainer = trainer
        self._progress = progress
        self._select = plan.recipe.evaluate.select
        self._files = ScoreFiles(folder.path)
        self._evaluations = {split: plan.evaluations(split) for split in ("validation", "test")}
        # A checkpoint from before training on the validated tasks began could only win by chance, so it is not ranked.
        tasks = {item.task for item in self._evaluations["validation"] if isinstance(item, Evaluation)}
        phases = zip(plan.recipe.train, plan.phase_ranges, strict=True)
        self._ranked_after = next(
            (steps.first for phase, steps in phases if tasks & plan.task_probabilities(phase).keys()), 0
        )

    def drop_scores_after(self, step: int) -> None:
        self._files.drop_after(step)
        for evaluation in self._evaluations["validation"] + self._evaluations["test"]:
            self._files.write_summary(evaluation.task, evaluation.split, evaluation.settings)

    def is_due(self, checkpoint: Checkpoint) -> bool:
        """Return whether the checkpoint should have validation scores and lacks some."""
        if checkpoint.is_unreadable():
            return True  # The caller then verifies it, and finds the damage.
        should_have_scores = checkpoint.state.validate or checkpoint.step in self._trainer.phase_ends
        return should_have_scores and bool(self._missing(checkpoint, "validation"))

    def saved_scores(self, checkpoint: Checkpoint, split: str) -> list[Score]:
        return list(filter(None, (self._read_score(checkpoint, evaluation) for evaluation in self._evaluations[split])))

    def score(self, checkpoint: Checkpoint, split: str) -> list[Score]:
        """Compute and save the checkpoint's missing scores on `split`, and return only those."""
        if not (missing := self._missing(checkpoint, split)):
            return []
        runner = self._trainer.runner_for(checkpoint)
        scores = []
        for evaluation in missing:
            with self._progress.bar(f"{evaluation.split} {evaluation.task}", len(evaluation.rows)) as bar:
                on_progress = partial(self._advance, bar)
                scores.append(evaluation.run(runner, checkpoint.step, checkpoint.fingerprint, self._files, on_progress))
            log_score(scores[-1])
            warn_of_plateau(scores[-1], self._plan)
        return scores

    def rank(self, checkpoints: list[Checkpoint]) -> list[int]:
        """Return the steps of the validated checkpoints, best first. In a tie, the later step wins."""
        if self._select == "last":
            return [checkpoint.step for checkpoint in reversed(checkpoints)]
        candidates = [
            (self._selection_value(self.saved_scores(checkpoint, "validation")), checkpoint.step)
            for checkpoint in checkpoints
            if checkpoint.step > self._ranked_after and not self._missing(checkpoint, "validation")
        ]
        return [step for _, step in sorted(candidates, reverse=True)]

    def is_out_of_patience(self) -> bool:
        """Return whether `evaluate.patience` validations have followed the best one. Only the last phase counts."""
        if not (patience := self._plan.recipe.evaluate.patience):
            return False
        values = [value for step, value in self._history().items() if step > self._plan.phase_ranges[-1].first]
        return bool(values) and len(values) - 1 - values.index(max(values)) >= patience

    def better_step_than(self, step: int) -> int | None:
        """Return the step with the best validation score of all, if it beats `step`."""
        values = {} if self._select == "last" else self._history()
        return max(values, key=values.__getitem__) if step in values and max(values.values()) > values[step] else None

    def _advance(self, bar: Bar, rows_done: int) -> None:
        self._trainer.raise_if_stopped()
        bar(rows_done)

    def _history(self) -> dict[int, float]:
        """Return the selection value of each validated step, in order, even if its checkpoint has been deleted."""
        evaluations = self._evaluations["validation"]
        by_step: dict[int, list[Score]] = defaultdict(list)
        for evaluation in evaluations:
            for score in self._files.history(evaluation.task, evaluation.split, evaluation.settings):
                by_step[score.step].append(score)
        steps = [step for step in by_step if step > self._ranked_after and len(by_step[step]) == len(evaluations)]
        return {step: self._selection_value(by_step[step]) for step in sorted(steps)}

    def _selection_value(self, scores: list[Score]) -> float:
        """Return the value that `evaluate.select` names, with its sign chosen so that higher is better."""
        kinds = {(score.task, name): kind for score in scores for name, kind, _ in score.settings["metrics"]}

        def signed(task: str, metric: str, value: float) -> float:
            return -value if lower_is_better(kinds.get((task, metric), "")) else value

        if self._select == "mean":
            # Average the first metric of each task. Corpora, which have an objective, are left out.
            firsts = [(score, next(iter(score.metrics))) for score in scores if "objective" not in score.settings]
            return fmean(signed(score.task, metric, score.metrics[metric]["value"]) for score, metric in firsts)
        rows = score_entries(scores, self._plan.recipe.mixtures)
        row = next(row for row in rows if f"{row['task']}/{row['metric']}" == self._select)
        return signed(row["task"], row["metric"], row["value"])

    def _missing(self, checkpoint: Checkpoint, split: str) -> list[Evaluation | CorpusEvaluation]:
        return [evaluation for evaluation in self._evaluations[split] if not self._read_score(checkpoint, evaluation)]

    def _read_score(self, checkpoint: Checkpoint, evaluation: Evaluation | CorpusEvaluation) -> Score | None:
        step = checkpoint.step
        return self._files.find_score(
            evaluation.task, evaluation.split, step, checkpoint.fingerprint, evaluation.settings
        )
