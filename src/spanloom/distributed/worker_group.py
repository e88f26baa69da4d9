"""Calls a Worker method on every rank, so that callers need no distributed code. Only rank 0 uses this module."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch

from spanloom.devices.failures import error_text, is_out_of_memory
from spanloom.devices.group import SINGLE_PROCESS, Group, join_group, spawn_group
from spanloom.devices.hardware import device_kind
from spanloom.devices.heartbeat import OUT_OF_MEMORY, STOP
from spanloom.devices.memory import check_process_count
from spanloom.devices.ranks import Ranks
from spanloom.devices.settings import HardwareSettings
from spanloom.distributed.worker import SCORED, ManifestFile, Worker
from spanloom.errors import InputError, SettingError, SpanloomError
from spanloom.evaluation.encoder_runner import Runner, make_runner
from spanloom.models.tensor_files import open_weights
from spanloom.models.weights import meta_tensors
from spanloom.sources.initial_model import InitialModel
from spanloom.storage.manifest import MANIFEST
from spanloom.training.loop import NonFiniteError

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_launched_group: Group | None = None  # the group that torchrun or srun started, while this process leads it


@contextmanager
def lead(ranks: Ranks, job_name: str) -> Iterator[None]:
    """Join the launcher's process group as rank 0. The other ranks exit when the block ends, however it ends."""
    global _launched_group
    with join_group(ranks) as group:
        names = sorted(set(group.all_gather(job_name)))
        if len(names) > 1:
            raise InputError(
                f"The {ranks.size} processes that were launched together make one job, but they name "
                f"{names[0]} and {names[1]}. For independent runs, use a sweep."
            )
        _launched_group = group
        try:
            yield
        finally:
            _launched_group = None


def is_externally_launched() -> bool:
    """Return whether this process leads ranks that torchrun or srun started."""
    return _launched_group is not None


@contextmanager
def open_worker_group(settings: HardwareSettings) -> Iterator["WorkerGroup"]:
    """Use the launcher's processes if there are any. Otherwise start one for each device after the first."""
    if _launched_group is not None:
        if settings.devices not in (1, _launched_group.size):
            log.warning("hardware.devices is %d, but %d ranks were launched.", settings.devices, _launched_group.size)
        yield WorkerGroup(_launched_group, settings)
    elif settings.devices == 1:
        yield WorkerGroup(SINGLE_PROCESS, settings)
    else:
        kind = device_kind(settings)
        if kind != "cpu" and torch.accelerator.device_count() < settings.devices:
            problem = f"this process sees {torch.accelerator.device_count()} {kind.upper()} devices."
            advice = "For TPUs or several machines, use `spanloom submit` or torchrun."
            raise SettingError("hardware.devices", f"{problem} {advice}")
        check_process_count(settings)
        with spawn_group(settings.devices, "spanloom.distributed.follower") as group:
            yield WorkerGroup(group, settings)


class WorkerGroup:
    """One `Worker` on each rank. The attribute `worker` is the one in this process."""

    def __init__(self, group: Group, settings: HardwareSettings) -> None:
        self._group = group
        self.worker = Worker(group, settings)
        self.hardware = hardware = self.worker.hardware
        # Machines may differ, so the other ranks take the choices that rank 0 made.
        choices = {"device": hardware.device.type, "precision": hardware.precision, "compile": hardware.compile}
        with self._collective():
            group.broadcast((Worker, (settings.model_copy(update=choices),)))

    def call(self, method: Callable[..., Result], *args: Any, **rank_0_kwargs: Any) -> Result:
        """Call a `Worker` method on every rank, and return rank 0's result. Keyword arguments are not sent."""
        with self._collective():
            self._group.broadcast((method, args))
            return method(self.worker, *args, **rank_0_kwargs)

    def load_model(self, slot: str, model: InitialModel, shard: bool, seed: int = 0) -> None:
        """Load `model` into each worker's `slot`, which is TRAINED or SCORED."""
        manifest = _manifest_if_directly_loadable(model) if shard else None
        self.call(Worker.load_model, slot, model.config, model.tokenizer, shard, manifest, values=model.tensors(seed))

    def runner(self, slot: str, model: InitialModel) -> Runner:
        """Return a runner that evaluates the model in `slot`, with its batches spread over the ranks."""
        distribute = partial(self._distribute, slot) if self._group.size > 1 else None
        return make_runner(self.worker.models[slot], model.tokenizer, self.hardware, distribute)

    def load_for_scoring(self, model: InitialModel, shard: bool, seed: int = 0) -> Runner:
        """Load a model for evaluation, beside any that is being trained, and return its runner."""
        self.load_model(SCORED, model, shard, seed)
        return self.runner(SCORED, model)

    @property
    def has_stop_signal(self) -> bool:
        """Whether one of the other ranks has received a signal to stop."""
        return self._group.heartbeat is not None and STOP in self._group.heartbeat.events

    def _distribute(self, slot: str, function: Callable[[Any, Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
        """Yield `function(runner, batch)` for each batch in order, with one batch on each rank at a time."""
        remaining = iter(batches)
        while one_per_rank := list(islice(remaining, self._group.size)):
            for result in self.call(Worker.evaluate, slot, function, one_per_rank):
                if isinstance(result, SpanloomError):
                    raise result
                yield result

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """Guard a call that all ranks make. If it fails on only some, they are out of sync and no more may follow."""
        heartbeat = self._group.heartbeat
        if heartbeat and heartbeat.is_out_of_step:
            raise SpanloomError("The ranks are out of sync after an earlier failure. Launch the command again.")
        try:
            yield
        except BaseException as error:
            if heartbeat is None or isinstance(error, NonFiniteError):  # All ranks raise NonFiniteError together.
                raise
            heartbeat.is_out_of_step = True
            if not isinstance(error, RuntimeError) or is_out_of_memory(error):
                raise
            time.sleep(1)  # Give the heartbeat thread time to learn the cause.
            if OUT_OF_MEMORY in heartbeat.events:
                raise torch.OutOfMemoryError("Another rank has run out of memory.") from None
            if heartbeat.failure or any(word in str(error).lower() for word in ("gloo", "nccl", "connection")):
                cause = heartbeat.failure or "the ranks can't communicate"
                raise SpanloomError(
                    f"The job failed: {cause}. torch says: {error_text(error)}. "
                    "Run it again to resume from its checkpoint."
                ) from None
            raise


def read_manifest(checkpoint: Path) -> ManifestFile:
    """Return the path and content of a checkpoint's manifest."""
    return (checkpoint / MANIFEST).absolute(), (checkpoint / MANIFEST).read_bytes()


def _manifest_if_directly_loadable(model: InitialModel) -> ManifestFile | None:
    """Each rank can read its own shards, provided that the source is a checkpoint with exactly the model's tensors."""
    source = model.source
    if not source or not source.is_checkpoint or model.before_added_tokens or model.fitted:
        return None
    dropout_rates = {key: value for key, value in model.config.model_dump().items() if "dropout" in key}
    if source.config.changed(**dropout_rates) != model.config:
        return None
    has_same_tensors = open_weights(source.folder).keys() == meta_tensors(model.config).keys()
    return read_manifest(source.folder) if has_same_tensors else None
