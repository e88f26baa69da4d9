"""Tells a loss that has diverged from one that is merely noisy."""

from dataclasses import dataclass, replace

_MEMORY = 50  # steps of the running mean
_SETTLING = 20  # steps before that mean says anything
_FACTOR, _MARGIN = 1.5, 0.5


@dataclass(frozen=True)
class DivergenceDetector:
    """It is saved with each checkpoint, so a resumed run judges as the unbroken one would."""

    count: int = 0
    mean: float = 0.0
    best: float | None = None  # the lowest that the mean has been
    high: int = 0  # the last steps in a row whose loss was far above that

    def after(self, loss: float) -> "DivergenceDetector":
        # High steps count towards the mean too. In a mixture they are half of the truth.
        count = self.count + 1
        mean = self.mean + (loss - self.mean) / min(count, _MEMORY)
        is_high = self.best is not None and loss > _FACTOR * self.best + _MARGIN
        best = None if count < _SETTLING else min(mean, mean if self.best is None else self.best)
        return replace(self, count=count, mean=mean, best=best, high=self.high + 1 if is_high else 0)
