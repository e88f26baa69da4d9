"""How far training has progressed. Resuming needs only this, the weights and the optimizer state."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Position:
    step: int = 0
    drawn: dict[str, int] = field(default_factory=dict)  # the position in the order of each phase's task or mixture
    tokens: int = 0  # input and target tokens, without padding
    seconds: float = 0.0  # time in training steps, without saving and validation
    # How many examples each task has supplied, alone or in any mixture. None in a run that release 0.1.0 began, where
    # a task starts again from its first example in each mixture.
    task_draws: dict[str, int] | None = field(default_factory=dict)
