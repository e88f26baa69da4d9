"""Finds the files of a model, given a hub name, a Hugging Face folder, a run folder or a checkpoint."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import check_weights_fit
from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import Runner, make_runner
from spanloom.models.architectures import architecture_of, config_file, parse_config
from spanloom.models.config import ModelConfig
from spanloom.models.huggingface import read_config, stored_tensors
from spanloom.models.released import hub_name, reject_unsupported_formats
from spanloom.models.tensor_files import LazyTensors, open_pickles, weights_fingerprint
from spanloom.models.weights import model_from_tensors
from spanloom.runs.checkpoints import STATE_FILE, Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.runs.provenance import PROVENANCE_FILE, Provenance
from spanloom.sources.lookup import ModelName, fetch_tokenizer, hub_model, load_tokenizer, local_model
from spanloom.storage.files import read_json
from spanloom.storage.manifest import MANIFEST, find_damage
from spanloom.tokenization.tokenizer import FILES, Tokenizer


@dataclass(frozen=True)
class ModelSource:
    """A local folder with a config, weights and a tokenizer: a Hugging Face folder or a run's checkpoint."""

    folder: Path
    # Pickled weights are slow to open, so they stay open from the reading of the config to that of the tensors.
    _pickles: LazyTensors = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def config(self) -> ModelConfig:
        has_tokenizer = any((self.folder / file).is_file() for file in FILES)
        return self.config_with(self.tokenizer) if has_tokenizer else read_config(self.folder)

    def config_with(self, tokenizer: Tokenizer) -> ModelConfig:
        """Return the config for use with `tokenizer`. A model that Spanloom trained keeps the token types it had."""
        self._pickles.update(open_pickles(self.folder))
        config = read_config(self.folder)
        return config if self.provenance.step >= 0 else config.with_token_types_of(tokenizer)

    def tensors(self, config: ModelConfig, seed: int = 0) -> LazyTensors:
        """Return the weights for a model of this config. A head that the folder lacks is drawn from `seed`."""
        tensors = stored_tensors(self.folder, config, seed)
        self._pickles.clear()
        return tensors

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
        has_metadata = (self.folder / STATE_FILE).exists() or (self.folder / MANIFEST).exists()
        return has_metadata and (self.folder / "weights").is_dir()

    @property
    def run(self) -> RunFolder | None:
        """The run whose folder contains this model, if there is one."""
        folder = self.folder.absolute()
        run = RunFolder(folder.parent.parent if self.is_checkpoint else folder.parent)
        return run if run.exists else None

    def runner(self, hardware: Hardware) -> Runner:
        """Load the weights onto the device, for inference."""
        check_vocabulary(self.config, self.tokenizer, str(self.folder))
        check_weights_fit(self.config, hardware)
        model = model_from_tensors(self.config, self.tensors(self.config), hardware.device)
        return make_runner(model, self.tokenizer, hardware)


def find_model(name: ModelName, checkpoint: str | int | None = None) -> ModelSource:
    """Find a model, and download it if necessary. For a run, `checkpoint` is "best" (the default), "last" or a step."""
    if str(checkpoint) == "all":
        raise InputError("--checkpoint all is for `eval` on a run. Choose best, last or a step.")
    name = hub_name(name)
    path = _checked_local_path(name)
    if (run := RunFolder(path)).exists:
        source = ModelSource(_checkpoint_folder(run, str(checkpoint or "best")))
        local_model(name, source.folder.relative_to(path).as_posix())  # For a run at a URL, this fetches the tensors.
    elif checkpoint not in (None, "best"):
        raise InputError(f"--checkpoint chooses among a run's checkpoints, and {name} is not a run folder.")
    else:
        source = ModelSource(path if path.is_dir() else _download(name))
    _parse_config_file(source.folder, name)  # This rejects an unsupported model.
    if source.is_checkpoint and (damage := find_damage(source.folder)):
        raise InputError(f"The checkpoint {source.folder} is damaged: {damage}. Choose another with --checkpoint.")
    return source


def find_config(name: ModelName) -> ModelConfig:
    """Return what a model's config.json says, without its heads. No weights are fetched or read."""
    name = hub_name(name)
    path = _checked_local_path(name)
    if (run := RunFolder(path)).exists:
        return _parse_config_file(_checkpoint_folder(run, "best"), name)
    return _parse_config_file(path if path.is_dir() else hub_model(name).folder, name)


def check_vocabulary(config: ModelConfig, tokenizer: Tokenizer, model_name: str) -> None:
    """Raise InputError unless the model can use the tokenizer."""
    architecture_of(config).tokenizer_spec(tokenizer, model_name)
    try:
        config.check_tokenizer(tokenizer)
    except ValueError as error:
        raise InputError(f"{model_name}: {error}") from None


def _checked_local_path(name: ModelName) -> Path:
    """Return the name's local path. Raise InputError if it holds an unsupported format, or a folder with no model."""
    path = local_model(name)
    if not RunFolder(path).exists and not (path / "config.json").is_file():
        reject_unsupported_formats(path)
        if path.is_dir() and not config_file(path):
            raise InputError(f"{path} is neither a model nor a run: it has no config.json and no run.json.")
    return path


def _parse_config_file(folder: Path, name: ModelName) -> ModelConfig:
    return parse_config(read_json(config_file(folder) or folder / "config.json"), name)


def _checkpoint_folder(run: RunFolder, choice: str) -> Path:
    folders = {str(checkpoint.step): checkpoint.path for checkpoint in Checkpoints(run.checkpoints).all()}
    record = run.read_record()
    if choice == "best":
        choice = str(record.best_step or "last")
        if choice not in folders and record.state == "finished" and run.model.is_dir():
            return run.model  # The checkpoints were deleted to save space, but the export has the same weights.
    if not folders:
        raise InputError(f"{run.path} has no checkpoint.")
    if choice == "last":
        return list(folders.values())[-1]
    if choice not in folders:
        raise InputError(f"{run.path} has no checkpoint {choice!r}. Choose from: best, last, {', '.join(folders)}.")
    return folders[choice]


def _download(name: ModelName) -> Path:
    hub = hub_model(name)
    _parse_config_file(hub.folder, name)  # Reject an unsupported model before gigabytes are fetched.
    fetch_tokenizer(hub)
    hub.fetch(PROVENANCE_FILE)
    for file in ("model.safetensors", "pytorch_model.bin"):
        if hub.fetch(file):
            return hub.folder
        if index := hub.fetch(f"{file}.index.json"):
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                hub.fetch(shard)
            return hub.folder
    hub.require_reached("weights")
    return hub.folder
