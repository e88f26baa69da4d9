"""Distinguishes a training loss that has diverged from one that is only noisy."""

from dataclasses import dataclass

_MEAN_WINDOW = 50  # the number of steps that the running mean of the loss covers
_WARMUP_STEPS = 20  # The mean is not trusted before this many steps.


@dataclass(frozen=True)
class DivergenceDetector:
    """Running statistics of the loss. They are saved in checkpoints, so that resuming does not change the verdict."""

    count: int = 0  # the number of steps seen
    mean: float = 0.0
    best: float | None = None  # the lowest that the mean has been
    high: int = 0  # how many of the latest steps in a row had a loss far above `best`

    def with_loss(self, loss: float) -> "DivergenceDetector":
        """Return the statistics after one more step. High losses enter the mean too, as they are normal in mixtures."""
        count = self.count + 1
        mean = self.mean + (loss - self.mean) / min(count, _MEAN_WINDOW)
        is_high = self.best is not None and loss > 1.5 * self.best + 0.5
        best = mean if self.best is None else min(mean, self.best)
        high = self.high + 1 if is_high else 0
        return DivergenceDetector(count, mean, best if count >= _WARMUP_STEPS else None, high)
