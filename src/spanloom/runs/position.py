"""How far training has progressed. Resuming needs only this, the weights and the optimizer state."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Position:
    step: int = 0
    drawn: dict[str, int] = field(default_factory=dict)  # how many examples each task or mixture has supplied
    tokens: int = 0  # input and target tokens, without padding
    seconds: float = 0.0  # time in training steps, without saving and validation
