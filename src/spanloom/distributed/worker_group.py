"""The leader's hold on all ranks. A call of a worker's method is made on each of them, so the stages know of none."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch

from spanloom.devices.group import SINGLE_PROCESS, Group, joined, spawned
from spanloom.devices.hardware import device_kind
from spanloom.devices.heartbeat import NO_MEMORY, STOP
from spanloom.devices.ranks import Ranks
from spanloom.devices.settings import HardwareSettings
from spanloom.distributed.worker import SCORED, Stored, Worker
from spanloom.errors import InputError, SettingError, SpanloomError
from spanloom.evaluation.encoder_runner import Runner, make_runner
from spanloom.models.tensor_files import open_weights
from spanloom.models.weights import meta_tensors
from spanloom.sources.initial_model import InitialModel
from spanloom.storage.manifest import MANIFEST
from spanloom.training.loop import NonFiniteError

log = logging.getLogger(__name__)
R = TypeVar("R")
_launched: list[Group] = []  # the group that torchrun or srun has started, while this process leads it


@contextmanager
def leading(ranks: Ranks, purpose: str) -> Iterator[None]:
    """For the whole of a command, so that the other ranks end with it, whatever becomes of it."""
    with joined(ranks) as group:
        if len(purposes := set(group.all_gather(purpose))) > 1:
            raise InputError(
                f"The {ranks.size} processes that were launched together make one job, but they name "
                f"{' and '.join(sorted(purposes)[:2])}. For independent runs, use a sweep."
            )
        _launched.append(group)
        try:
            yield
        finally:
            _launched.clear()


def is_leading() -> bool:
    return bool(_launched)


@contextmanager
def worker_group_for(settings: HardwareSettings) -> Iterator["WorkerGroup"]:
    with ExitStack() as stack:
        group = _launched[0] if _launched else SINGLE_PROCESS
        if _launched and settings.devices not in (1, group.size):
            log.warning("hardware.devices is %d, but %d processes were launched.", settings.devices, group.size)
        elif not _launched and settings.devices > 1:
            kind = device_kind(settings)
            if kind != "cpu" and (count := torch.accelerator.device_count()) < settings.devices:
                raise SettingError(
                    "hardware.devices",
                    f"this process sees {count} {kind.upper()} devices. For TPUs or several machines, use "
                    "`spanloom submit` or torchrun.",
                )
            group = stack.enter_context(spawned(settings.devices, "spanloom.distributed.follower"))
        yield WorkerGroup(group, settings)


class WorkerGroup:
    def __init__(self, group: Group, settings: HardwareSettings) -> None:
        self._group, self.worker = group, Worker(group, settings)
        self.hardware = hardware = self.worker.hardware
        # The others take what the leader has chosen, since machines may differ.
        chosen = {"device": hardware.device.type, "precision": hardware.precision, "compile": hardware.compile}
        with self._in_step():
            group.broadcast((Worker, (settings.model_copy(update=chosen),)))

    def call(self, method: Callable[..., R], *arguments: Any, **own: Any) -> R:
        with self._in_step():
            self._group.broadcast((method, arguments))
            return method(self.worker, *arguments, **own)

    def load_model(self, which: str, model: InitialModel, shard: bool, seed: int = 0) -> None:
        source, stored = model.source, None
        # A checkpoint that has every tensor as it is needed can be read by each rank for itself.
        if (
            shard
            and source
            and source.is_checkpoint
            and not model.before_added_tokens
            and source.config.changed(**_rates(model)) == model.config
        ):
            stored = (
                manifest_of(source.folder)
                if open_weights(source.folder).keys() == meta_tensors(model.config).keys()
                else None
            )
        self.call(Worker.load_model, which, model.config, model.tokenizer, shard, stored, values=model.tensors(seed))

    def runner(self, which: str, model: InitialModel) -> Runner:
        deal = partial(self._deal, which) if self._group.size > 1 else None
        return make_runner(self.worker.models[which], model.tokenizer, self.hardware, deal)

    def scoring(self, model: InitialModel, shard: bool, seed: int = 0) -> Runner:
        self.load_model(SCORED, model, shard, seed)
        return self.runner(SCORED, model)

    @property
    def is_asked_to_stop(self) -> bool:
        """Whether a signal has reached any other rank."""
        return self._group.heartbeat is not None and STOP in self._group.heartbeat.heard

    def _deal(self, which: str, work: Callable[[Any, Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
        remaining = iter(batches)
        while hand := list(islice(remaining, self._group.size)):
            for result in self.call(Worker.evaluate, which, work, hand):
                if isinstance(result, SpanloomError):
                    raise result
                yield result

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After a failure that not all ranks share, they no longer wait for the same thing."""
        watchman = self._group.heartbeat
        if watchman and watchman.is_out_of_step:
            raise SpanloomError("The ranks are out of step since an earlier failure. Launch the command again.")
        try:
            yield
        except NonFiniteError:
            raise
        except BaseException as error:
            if watchman is None:
                raise
            watchman.is_out_of_step = True
            if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
                raise
            time.sleep(1)  # for the watchman to learn the cause
            if NO_MEMORY in watchman.heard:
                raise torch.OutOfMemoryError("Another rank has run out of memory.") from None
            if watchman.loss or any(word in str(error).lower() for word in ("gloo", "nccl", "connection")):
                cause = watchman.loss or "the connection to a rank is lost"
                raise SpanloomError(
                    f"The job ends, since {cause}. The same command goes on from the last checkpoint."
                ) from None
            raise


def manifest_of(checkpoint: Path) -> Stored:
    return (checkpoint / MANIFEST).absolute(), (checkpoint / MANIFEST).read_bytes()


def _rates(model: InitialModel) -> dict[str, Any]:
    return {key: value for key, value in model.config.model_dump().items() if "dropout" in key}
