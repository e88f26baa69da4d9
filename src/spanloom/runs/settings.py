"""The `checkpoints`, `divergence` and `log` sections of a recipe."""

from typing import Any

from pydantic import TypeAdapter, field_validator

from spanloom.errors import InputError
from spanloom.settings import Count, Natural, Settings, parse_duration
from spanloom.storage.stores import reject_credentials


class KeepSettings(Settings):
    """A checkpoint stays if any of these wants it."""

    last: Count = 10
    best: Count = 1
    every: Count | None = None
    optimizer: Count | None = None  # the newest that keep the optimizer's state; None: all


class ArchiveSettings(Settings):
    to: str  # a folder, a URL or an rclone remote
    every: Count = 1  # checkpoints whose step is a multiple of this
    move: bool = False

    @field_validator("to")
    @classmethod
    def _holds_no_secret(cls, to: str) -> str:
        try:
            return reject_credentials(to)
        except InputError as error:
            raise ValueError(str(error)) from None


class CheckpointSettings(Settings):
    every: int | str | None = None  # steps, `epoch` or a time. None: a tenth of the run
    keep: KeepSettings = KeepSettings()
    archive: ArchiveSettings | None = None

    @field_validator("every", mode="before")
    @classmethod
    def _steps_epoch_or_time(cls, every: Any) -> Any:
        if every in (None, "epoch"):
            return every
        try:
            if not isinstance(every, str) or every[-1:].isdigit():
                return TypeAdapter(Count).validate_python(every)
            parse_duration(every)
        except ValueError:
            raise ValueError(f"write a number of steps, `epoch`, or a time such as 30m; this is {every!r}.") from None
        return every

    @property
    def steps(self) -> int | None:
        return self.every if isinstance(self.every, int) else None

    @property
    def seconds(self) -> float | None:
        return parse_duration(self.every) if isinstance(self.every, str) and self.every != "epoch" else None


class DivergenceSettings(Settings):
    patience: Natural = 20  # steps in a row with a loss far above its best level; 0 watches for none
    rewinds: Natural = 0  # how often the run may rewind and skip by itself


class WandbSettings(Settings):
    project: str
    entity: str | None = None
    name: str | None = None  # None: that of the run's folder


class LogSettings(Settings):
    every: Count | None = None  # None: 10, or each step of a short run
    wandb: WandbSettings | None = None
