"""Finds the files of a model, given a hub name, a model folder, a run folder, a checkpoint or an adapter."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import check_weights_fit
from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import Runner, make_runner
from spanloom.evaluation.model_generation import GENERATION_FILE, ModelGeneration
from spanloom.models.architectures import architecture_of, config_file, parse_config
from spanloom.models.config import ModelConfig
from spanloom.models.huggingface import read_config, stored_tensors
from spanloom.models.overlay import Overlay
from spanloom.models.released import hub_name, reject_unsupported_formats
from spanloom.models.tensor_files import LazyTensors, open_pickles, open_weights, weights_fingerprint
from spanloom.models.tuning import head_tensor_names
from spanloom.models.weights import initial_tensors, model_from_tensors
from spanloom.recipe.document import read_document
from spanloom.runs.checkpoints import STATE_FILE, Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.runs.provenance import PROVENANCE_FILE, Provenance
from spanloom.sources.lookup import ModelName, fetch_tokenizer, hub_model, load_tokenizer, local_model
from spanloom.sources.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftAdapter, is_adapter_folder
from spanloom.sources.tuning_record import TUNING_FILE, BasePin, TuningRecord
from spanloom.storage.files import expand_user, read_json
from spanloom.storage.manifest import MANIFEST, combined_hash, find_damage
from spanloom.storage.stores import is_url
from spanloom.tokenization.tokenizer import FILES, Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A local folder with a config, weights and a tokenizer: a Hugging Face folder or a run's checkpoint.

    An adapter's folder, and a checkpoint with frozen weights, hold only an `overlay` on the weights of a `base`.
    """

    folder: Path
    base_name: str | None = None  # where to look for a base that has moved; by default the run's `model.from`
    # Pickled weights are slow to open, so they stay open from the reading of the config to that of the tensors.
    _pickles: LazyTensors = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def config(self) -> ModelConfig:
        has_tokenizer = any((self.folder / file).is_file() for file in FILES)
        return self.config_with(self.tokenizer) if has_tokenizer or self.overlay else read_config(self.folder)

    def config_with(self, tokenizer: Tokenizer) -> ModelConfig:
        """Return the config for use with `tokenizer`. A model that Spanloom trained keeps the token types it had."""
        if self._adapter and self.base and self.overlay:
            return self.base.config_with(tokenizer).changed(heads=self.overlay.heads)
        if self.tuning_record:
            return _parse_config_file(self.folder, self.folder).changed(heads=self.tuning_record.heads)
        self._pickles.update(open_pickles(self.folder))
        config = read_config(self.folder)
        return config if self.provenance.step >= 0 else config.with_token_types_of(tokenizer)

    def tensors(self, config: ModelConfig, seed: int = 0, merged: bool = True) -> LazyTensors:
        """Return the weights for a model of this config. A head that the folder lacks is drawn from `seed`.

        Adapters are added to the weights if `merged`, and are returned beside them otherwise.
        """
        if overlay := self.overlay:
            below = self.base.tensors(config, seed) if self.base else initial_tensors(config, seed)
            if self._adapter and config.heads.classifier == overlay.heads.classifier:
                self._warn_of_lost_head(config, overlay, below, seed)
            return overlay.apply(below, config, merged) | ({} if merged else overlay.adapters)
        tensors = stored_tensors(self.folder, config, seed)
        self._pickles.clear()
        return tensors

    @cached_property
    def tuning_record(self) -> TuningRecord | None:
        return TuningRecord.read(self.folder) if self.is_checkpoint else None

    @cached_property
    def overlay(self) -> Overlay | None:
        if self._adapter and self.base:
            return self._adapter.overlay(self.base.config)
        if not (record := self.tuning_record):
            return None
        scale = record.lora.scale if record.lora else 0.0
        return Overlay(self.folder, open_weights(self.folder), record.heads, lambda module, rank: scale)

    @cached_property
    def base(self) -> "ModelSource | None":
        """The model that has the frozen weights. Raise InputError if it is missing, or has changed."""
        if self._adapter:
            advice = f"If it is somewhere else, set base_model_name_or_path in {self.folder / ADAPTER_CONFIG}."
            return _find_base(self.folder, [self._adapter.base], advice)
        if not (pin := self.tuning_record and self.tuning_record.base):
            return None
        name = self.base_name
        advice = "Put it back as it was."
        if (run := self.run) and run.recipe.is_file():
            model = read_document(run.recipe).values.get("model")
            name = name or (model.get("from") if isinstance(model, dict) else None)
            advice = f"Put it back as it was, or name its new place as model.from in {run.recipe}."
            if run.model.is_dir():
                advice += f" The run's export, {run.model}, needs no base."
        moved = [pin.model_copy(update={"model": name, "revision": None})] if name and name != pin.model else []
        return _find_base(self.folder, [pin, *moved], advice)

    def pinned_as(self, name: str) -> BasePin:
        """Return what finds these very weights again, given the name under which `find_model` found them."""
        name = str(hub_name(name))
        if not is_url(name) and not expand_user(name).exists():  # The hub's cache names the folder after the commit.
            return BasePin(model=name.partition("@")[0], revision=self.folder.name, sha256=self.fingerprint)
        step = self.provenance.step if self.is_checkpoint and RunFolder(local_model(name)).exists else None
        return BasePin(model=name, checkpoint=step, sha256=self.fingerprint)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not (self._adapter and self.base):
            return load_tokenizer(self.folder)
        if not any((self.folder / file).is_file() for file in FILES):
            return self.base.tokenizer
        return Tokenizer.load(self.folder, architecture_of(self.base.config).tokenizers)

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.read(self.folder)

    @cached_property
    def generation(self) -> ModelGeneration:
        """The settings in generation_config.json. An adapter without that file has those of its base."""
        if not architecture_of(self.config).generates:
            return ModelGeneration()
        if self._adapter and self.base and not (self.folder / GENERATION_FILE).is_file():
            return self.base.generation
        return ModelGeneration.read(self.folder, {*range(self.tokenizer.size)} - {*self.tokenizer.sentinel_ids})

    @cached_property
    def fingerprint(self) -> str:
        if self._adapter and self.base:
            return combined_hash([self._adapter.fingerprint, self.base.fingerprint])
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

    @cached_property
    def _adapter(self) -> PeftAdapter | None:
        return PeftAdapter(self.folder) if is_adapter_folder(self.folder) else None

    def _warn_of_lost_head(self, config: ModelConfig, overlay: Overlay, below: LazyTensors, seed: int) -> None:
        """peft saves only some modules of a head. One that the base lacks too shows by changing with the seed."""
        if self.base and (unsaved := [name for name in head_tensor_names(config) if name not in overlay.tensors]):
            redrawn = self.base.tensors(config, seed + 1)
            if lost := [name for name in unsaved if not torch.equal(below[name](), redrawn[name]())]:
                log.warning("Neither %s nor its base has %s, so that is random until trained.", self.folder, lost[0])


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
    if not is_adapter_folder(source.folder):
        _parse_config_file(source.folder, name)  # This rejects an unsupported model.
    if source.is_checkpoint and (damage := find_damage(source.folder)):
        raise InputError(f"The checkpoint {source.folder} is damaged: {damage}. Choose another with --checkpoint.")
    return source


def find_config(name: ModelName) -> ModelConfig:
    """Return what a model's config.json says, without its heads. No weights are fetched but an adapter's base's."""
    name = hub_name(name)
    path = _checked_local_path(name)
    if (run := RunFolder(path)).exists:
        return _parse_config_file(_checkpoint_folder(run, "best"), name)
    folder = path if path.is_dir() else hub_model(name).folder
    if is_adapter_folder(folder) and (base := ModelSource(folder).base):
        return find_config(base.folder)
    return _parse_config_file(folder, name)


def check_vocabulary(config: ModelConfig, tokenizer: Tokenizer, model_name: str) -> None:
    """Raise InputError unless the model can use the tokenizer."""
    architecture_of(config).tokenizer_spec(tokenizer, model_name)
    try:
        config.check_tokenizer(tokenizer)
    except ValueError as error:
        raise InputError(f"{model_name}: {error}") from None


def _find_base(folder: Path, pins: list[BasePin], advice: str) -> ModelSource:
    """Return the model of the first pin that still holds. The folder has the weights that were trained on top of it."""
    problems = []
    for pin in pins:
        try:
            is_local = is_url(pin.model) or expand_user(pin.model).exists()
            base = find_model(pin.model if is_local else pin.name, pin.checkpoint)
        except InputError as error:
            problems.append(f"can't be loaded. {error}")
            continue
        if pin.sha256 is None and is_adapter_folder(base.folder):
            problems.append("is itself an adapter.")
        elif pin.sha256 is not None and pin.sha256 != base.fingerprint:
            problems.append("has other weights than it had in training.")
        else:
            return base
    raise InputError(f"{folder} holds only what was trained, and its base, {pins[-1].name}, {problems[-1]} {advice}")


def _checked_local_path(name: ModelName) -> Path:
    """Return the name's local path. Raise InputError if it holds an unsupported format, or a folder with no model."""
    path = local_model(name)
    if not RunFolder(path).exists and not (path / "config.json").is_file() and not is_adapter_folder(path):
        reject_unsupported_formats(path)
        if path.is_dir() and not config_file(path):
            raise InputError(f"{path} is neither a model nor a run: it has no config.json and no run.json.")
    return path


def _parse_config_file(folder: Path, name: ModelName) -> ModelConfig:
    if (folder / "model.bin").is_file() and not any(folder.glob("*.safetensors")):
        raise InputError(f"{name} is for CTranslate2, and only that runs it. Name its run, or a Hugging Face export.")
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
    # This rejects an unsupported model before gigabytes are fetched.
    if is_adapter_folder(hub.folder) or architecture_of(_parse_config_file(hub.folder, name)).generates:
        hub.fetch(GENERATION_FILE)
    fetch_tokenizer(hub)
    hub.fetch(PROVENANCE_FILE)
    for file in ("model.safetensors", "pytorch_model.bin"):
        if hub.fetch(file):
            return hub.folder
        if index := hub.fetch(f"{file}.index.json"):
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                hub.fetch(shard)
            return hub.folder
    if hub.fetch(ADAPTER_CONFIG) and any(map(hub.fetch, ADAPTER_WEIGHTS)):
        for file in (TUNING_FILE, "config.json"):  # Either may name the labels.
            hub.fetch(file)
        return hub.folder
    hub.require_reached("weights")
    return hub.folder
