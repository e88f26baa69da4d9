"""The `checkpoints`, `divergence` and `log` sections of a recipe. recipe/keys.yaml describes each key."""

from typing import Annotated, Any

from pydantic import TypeAdapter, field_validator

from spanloom.errors import InputError
from spanloom.settings import Count, Free, Key, Natural, Settings, parse_duration
from spanloom.storage.stores import reject_credentials


class KeepSettings(Settings):
    """The retention rules. A checkpoint is kept if any of them applies to it."""

    last: Free[Count] = 10
    best: Free[Count] = 1
    every: Free[Count | None] = None
    optimizer: Free[Count | None] = None  # how many of the newest keep the optimizer's state. None: all


class ArchiveSettings(Settings):
    to: Annotated[str, Key(resume="free", path="store")]  # a folder, a URL or an rclone remote
    every: Free[Count] = 1  # Checkpoints whose step is a multiple of this are archived.
    move: Free[bool] = False

    @field_validator("to")
    @classmethod
    def _reject_credentials(cls, to: str) -> str:
        try:
            return reject_credentials(to)
        except InputError as error:
            raise ValueError(str(error)) from None


class CheckpointSettings(Settings):
    every: Free[int | str | None] = None  # steps, `epoch` or a duration. None: a tenth of the run
    keep: Free[KeepSettings] = KeepSettings()
    archive: Free[ArchiveSettings | None] = None

    @field_validator("every", mode="before")
    @classmethod
    def _parse_interval(cls, every: Any) -> Any:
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
    def step_intervals(self) -> list[int]:
        """The intervals at which a checkpoint is saved, including those of the steps to keep or to archive.

        One that divides `every`, such as 1, is read as "every checkpoint", and adds none.
        """
        archive_every = self.archive.every if self.archive and self.archive.every > 1 else None
        others = [every for every in (self.keep.every, archive_every) if every]
        return [self.steps, *(every for every in others if self.steps % every)] if self.steps else others

    @property
    def seconds(self) -> float | None:
        return parse_duration(self.every) if isinstance(self.every, str) and self.every != "epoch" else None


class DivergenceSettings(Settings):
    patience: Free[Natural] = 20  # steps in a row with a loss far above its best level. 0 turns detection off.
    rewinds: Free[Natural] = 0  # how many times the run may rewind and skip batches automatically


class WandbSettings(Settings):
    project: Free[str]
    entity: Free[str | None] = None
    name: Free[str | None] = None  # None: the name of the run's folder


class LogSettings(Settings):
    every: Free[Count | None] = None  # None: 10, or 1 in a short run
    wandb: Free[WandbSettings | None] = None
