"""Finds the files of a MODEL: a hub name, a Hugging Face folder, a run folder or a checkpoint."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from spanloom.devices.hardware import Hardware
from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import Runner, make_runner
from spanloom.models.architectures import architecture_of, config_file, parse_config
from spanloom.models.config import ModelConfig
from spanloom.models.huggingface import load_model, read_config
from spanloom.models.released import hub_name, refuse_other_formats
from spanloom.models.tensor_files import weights_fingerprint
from spanloom.runs.checkpoints import STATE_FILE, Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.runs.provenance import PROVENANCE_FILE, Provenance
from spanloom.sources.lookup import TOKENIZER_FILES, ModelName, hub_model, load_tokenizer, local_model
from spanloom.storage.files import read_json
from spanloom.storage.manifest import MANIFEST, find_damage
from spanloom.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelSource:
    """A folder with a config, weights and a tokenizer."""

    folder: Path

    @cached_property
    def config(self) -> ModelConfig:
        return read_config(self.folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.read(self.folder)

    @cached_property
    def fingerprint(self) -> str:
        return Checkpoint(self.folder).fingerprint if self.is_checkpoint else weights_fingerprint(self.folder)

    @property
    def is_checkpoint(self) -> bool:
        return (self.folder / "weights").is_dir() and any(
            (self.folder / name).exists() for name in (STATE_FILE, MANIFEST)
        )

    @property
    def run(self) -> RunFolder | None:
        """The run that it belongs to, if it lies in one."""
        folder = self.folder.absolute()
        run = RunFolder(folder.parent.parent if self.is_checkpoint else folder.parent)
        return run if run.exists else None

    def runner(self, hardware: Hardware) -> Runner:
        check_vocabulary(self.config, self.tokenizer, str(self.folder))
        return make_runner(load_model(self.folder, self.config, hardware.device), self.tokenizer, hardware)


def find_model(name: ModelName, checkpoint: str | int | None = None) -> ModelSource:
    if str(checkpoint) == "all":
        raise InputError("--checkpoint all is for `eval` on a run. Choose best, last or a step.")
    name = hub_name(name) if isinstance(name, str) else name
    path = local_model(name)
    if not RunFolder(path).exists and not (path / "config.json").is_file():
        refuse_other_formats(path)
    if RunFolder(path).exists:
        source = ModelSource(_in_run(RunFolder(path), str(checkpoint or "best")))
        local_model(name, source.folder.relative_to(path).as_posix())
    elif checkpoint not in (None, "best"):
        raise InputError(f"--checkpoint chooses among a run's checkpoints, and {name} is not a run folder.")
    elif path.is_dir():
        if not config_file(path):
            raise InputError(f"{path} is neither a model nor a run: it has no config.json and no run.json.")
        source = ModelSource(path)
    else:
        source = ModelSource(_download(name))
    _config_in(source.folder, name)
    if source.is_checkpoint and (damage := find_damage(source.folder)):
        raise InputError(f"The checkpoint {source.folder} is damaged: {damage}. Choose another with --checkpoint.")
    return source


def check_vocabulary(config: ModelConfig, tokenizer: Tokenizer, model: str) -> None:
    """Raise InputError unless the model can use the tokenizer."""
    architecture_of(config).tokenizer_spec(tokenizer, model)
    try:
        config.check_tokenizer(tokenizer)
    except ValueError as error:
        raise InputError(f"{model}: {error}") from None


def find_config(name: ModelName) -> ModelConfig:
    """Return what a model's config.json says, without its heads. No weights are fetched or read."""
    name = hub_name(name) if isinstance(name, str) else name
    path = local_model(name)
    if (run := RunFolder(path)).exists:
        return _config_in(_in_run(run, "best"), name)
    if not (path / "config.json").is_file():
        refuse_other_formats(path)
    if path.is_dir():
        return _config_in(path if config_file(path) else find_model(name).folder, name)
    return _config_in(hub_model(name).folder, name)


def _config_in(folder: Path, name: ModelName) -> ModelConfig:
    return parse_config(read_json(config_file(folder) or folder / "config.json"), name)


def _in_run(run: RunFolder, which: str) -> Path:
    checkpoints = {str(checkpoint.step): checkpoint.path for checkpoint in Checkpoints(run.checkpoints).all()}
    record = run.read_record()
    if which == "best":
        which = str(record.best_step or "last")
        if which not in checkpoints and record.state == "finished" and run.model.is_dir():
            return run.model  # The checkpoints were deleted to make room.
    if not checkpoints:
        raise InputError(f"{run.path} has no checkpoint.")
    if which == "last":
        return list(checkpoints.values())[-1]
    if which not in checkpoints:
        raise InputError(f"{run.path} has no checkpoint {which!r}. Choose from: best, last, {', '.join(checkpoints)}.")
    return checkpoints[which]


def _download(name: ModelName) -> Path:
    hub = hub_model(name)
    _config_in(hub.folder, name)  # before gigabytes are fetched
    for file in (*TOKENIZER_FILES, PROVENANCE_FILE):
        hub.fetch(file)
    for file in ("model.safetensors", "pytorch_model.bin"):
        if hub.fetch(file):
            break
        if index := hub.fetch(f"{file}.index.json"):
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                hub.fetch(shard)
            break
    else:
        if hub.was_unreachable:
            raise InputError(f"The weights of {name} are not in the cache, and the hub can't be reached.")
    return hub.folder
