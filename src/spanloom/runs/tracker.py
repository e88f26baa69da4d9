"""Logs to Weights & Biases. Any failure there produces a warning, and never stops the run."""

import logging
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from spanloom.errors import SettingError
from spanloom.runs.settings import WandbSettings

log = logging.getLogger(__name__)
_RETRY_SECONDS = 3600  # Retries are rare because an attempt to connect can block training for a minute.
_FINISH_SECONDS = 60  # How long the end of a run waits for uploads. By default, wandb waits forever.


def require_wandb(settings: WandbSettings | None) -> None:
    if settings and not find_spec("wandb"):
        raise SettingError("log.wandb", "this needs more packages: pip install 'spanloom[wandb]'")


class WandbTracker:
    """A Weights & Biases run, which connects when the first values are logged."""

    def __init__(self, settings: WandbSettings, folder: Path, id: str, name: str, recipe: dict[str, Any]) -> None:
        self._init_options = settings.model_dump() | {"name": settings.name or name, "id": id, "dir": folder}
        self._recipe = recipe
        self._run: Any = None
        self._next_attempt_time = 0.0

    def _connect(self) -> None:
        self._next_attempt_time = time.monotonic() + _RETRY_SECONDS
        with self._warn_on_error():
            import wandb

            quiet = wandb.Settings(
                silent=True,
                console="off",
                login_timeout=10,
                init_timeout=60,
                finish_timeout=_FINISH_SECONDS,
                finish_timeout_raises=True,
            )
            self._run = wandb.init(**self._init_options, resume="allow", settings=quiet)
            self._run.config.update(self._recipe, allow_val_change=True)
            # wandb's built-in step can only increase, but the training step goes back after a crash or a rewind.
            self._run.define_metric("*", step_metric="step")

    def add(self, step: int, values: Mapping[str, float]) -> None:
        if not self._run and time.monotonic() >= self._next_attempt_time:
            self._connect()
        if self._run:
            with self._warn_on_error():
                self._run.log({"step": step, **values})

    def close(self) -> None:
        if self._run:
            folder = "DIR"
            try:
                folder = self._run.settings.sync_dir
                self._run.finish()
            except Exception as error:
                message = "Weights & Biases failed with %s, so it may lack some values. To send them: wandb sync %s"
                log.warning(message, type(error).__name__, shlex.quote(folder))

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Only its type is logged, because its message can contain the API key.
            log.warning("Weights & Biases failed with %s, and will be retried in an hour.", type(error).__name__)
            self._run = None
            self._next_attempt_time = time.monotonic() + _RETRY_SECONDS
