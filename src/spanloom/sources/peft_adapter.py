"""Reads the folder of a LoRA adapter in the format of the peft library."""

import logging
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from spanloom.errors import InputError
from spanloom.models.builder import builder_for
from spanloom.models.config import Classifier, Heads, ModelConfig
from spanloom.models.encoder_builder import EncoderBuilder
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.models.lora import LORA_A, LORA_B
from spanloom.models.overlay import MAGNITUDE, Overlay
from spanloom.models.tensor_files import LazyTensors, open_tensor_files
from spanloom.models.weights import meta_tensors
from spanloom.settings import first_validation_error
from spanloom.sources.tuning_record import BasePin, TuningRecord
from spanloom.storage.files import read_json
from spanloom.storage.manifest import combined_hash, file_hash

log = logging.getLogger(__name__)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_PREFIX = "base_model.model."
TASK_TYPES = {  # by the end of the model's class name in transformers
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
# Options that only decide which tensors the file has, and with which shapes.
_SHOWN_BY_TENSORS = {"r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_SHOWN_BY_TENSORS |= {"modules_to_save", "bias", "use_dora"}
# Options that don't change what a trained adapter on a linear layer computes.
_WITHOUT_EFFECT = {"lora_dropout", "inference_mode", "fan_in_fan_out", "eva_config", "runtime_config"}
_WITHOUT_EFFECT |= {"peft_version", "auto_mapping", "megatron_core", "qalora_group_size"}
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # Others also change the base weights.
_ADVICE = "Merge it with peft's merge_and_unload(), and save the result with save_pretrained()."


class _Options(BaseModel):
    """The options of adapter_config.json that are read, with peft's defaults."""

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    init_lora_weights: bool | str = True
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False


@dataclass(frozen=True)
class PeftAdapter:
    folder: Path

    @cached_property
    def options(self) -> _Options:
        """Raise InputError for an option that is set and not understood, since it may change the outputs."""
        path = self.folder / ADAPTER_CONFIG
        raw = read_json(path)
        try:
            options = _Options.model_validate(raw)
        except ValidationError as error:
            raise InputError(f"{path}: {first_validation_error(error)}") from None
        if options.peft_type != "LORA":
            raise InputError(f"{path}: this is a {options.peft_type} adapter, and Spanloom reads only LoRA.")
        known = _Options.model_fields.keys() | _SHOWN_BY_TENSORS | _WITHOUT_EFFECT
        if unknown := [key for key, value in raw.items() if value and key not in known]:
            raise InputError(f"{path}: Spanloom can't apply an adapter with {', '.join(unknown)}. {_ADVICE}")
        if options.init_lora_weights not in _PLAIN_INITIALIZATIONS:
            problem = f"with init_lora_weights {options.init_lora_weights!r}, it is not plain LoRA on its base model"
            raise InputError(f"{path}: {problem}. {_ADVICE}")
        return options

    @property
    def base(self) -> BasePin:
        """The base that the adapter's config names. If Spanloom exported the adapter, its hash is known too."""
        if not (name := self.options.base_model_name_or_path):
            raise InputError(f"{self.folder / ADAPTER_CONFIG} names no base model. Set its base_model_name_or_path.")
        record = TuningRecord.read(self.folder)
        pin = record.base if record and record.base else BasePin(model=name)
        return pin.model_copy(update={"model": name, "revision": self.options.revision})

    @property
    def fingerprint(self) -> str:
        return combined_hash(map(file_hash, (self.folder / ADAPTER_CONFIG, self._weights_file)))

    def overlay(self, base: ModelConfig) -> Overlay:
        """Return the tensors under the base model's names. Raise InputError if one has no place in that model."""
        stored = self._open()
        record = TuningRecord.read(self.folder)
        heads = record.heads if record else self._heads(stored, base)
        names = set(meta_tensors(base.changed(heads=heads)))
        if isinstance(builder_for(base), EncoderBuilder):  # An adapter may hold a pooler that its head does not read.
            classifier = Classifier(kind="label", labels=("",))
            names |= meta_tensors(base.changed(heads=Heads(classifier=classifier))).keys()
        # An adapter that was trained on a bare encoder lacks the first part of each name.
        full_names = {name.partition(".")[2]: name for name in sorted(names)} | {name: name for name in names}
        tensors = {}
        for name, read in stored.items():
            suffix = next((suffix for suffix in (LORA_A, LORA_B, MAGNITUDE) if name.endswith(suffix)), "")
            module = name.removesuffix(suffix)
            target = full_names.get(f"{module}.weight" if suffix else name)
            if not target:
                raise InputError(f"{self.folder}: the tensor {name} has no place in the base model. {_ADVICE}")
            if suffix and not (module + LORA_A in stored and module + LORA_B in stored):
                raise InputError(f"{self.folder}: the adapter of {module} lacks one of its two matrices.")
            tensors[target.removesuffix(".weight") + suffix if suffix else target] = read
        return Overlay(self.folder, tensors, heads, self._scale)

    @property
    def _weights_file(self) -> Path:
        for name in ADAPTER_WEIGHTS:
            if (self.folder / name).is_file():
                return self.folder / name
        raise InputError(f"{self.folder} has no weights: expected {' or '.join(ADAPTER_WEIGHTS)}.")

    def _open(self) -> LazyTensors:
        """Open the tensors, without the parts of their names that come from peft's wrappers."""
        wrappers = rf"^{re.escape(TENSOR_PREFIX)}|\.base_layer\b|\.modules_to_save(\.default)?\b"
        stored = open_tensor_files([self._weights_file])
        # A wrapper's own copy sorts after the tensor that it replaces, and so is the one that is kept.
        names = sorted((name for name in stored if ".original_module." not in name), key=len)
        return {re.sub(wrappers, "", name): stored[name] for name in names}

    def _heads(self, stored: LazyTensors, base: ModelConfig) -> Heads:
        """peft stores no label names. They come from a config.json beside the adapter, or else from the base model."""
        builder = builder_for(base)
        if not isinstance(builder, EncoderBuilder):
            return base.heads
        classes = [name for name, task in TASK_TYPES.items() if self.options.task_type in (task, None)]
        config_file = self.folder / "config.json"
        raw: dict[str, Any] = read_json(config_file) if config_file.is_file() else {}
        found = builder.stored_classifier(stored, raw | {"architectures": classes})
        if not found:
            if self.options.task_type in TASK_TYPES.values() and not base.heads.classifier:
                log.warning(
                    "%s is an adapter for %s, but neither it nor its base has the head, so it can't predict until it "
                    "is trained again. peft saves a head only if modules_to_save names it, such as ['classifier'].",
                    self.folder,
                    self.options.task_type,
                )
            return base.heads
        base_classifier = base.heads.classifier
        if base_classifier and found.is_unnamed and len(base_classifier.labels) == len(found.labels):
            found = base_classifier if CLASSIFIER_HEADS[base_classifier.kind].hf_class in classes else found
        return Heads(classifier=found)

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self.options.alpha_pattern or {}).items()
        alphas = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key.pattern})$", module))
        return next(alphas, self.options.lora_alpha) / (math.sqrt(rank) if self.options.use_rslora else rank)


def is_adapter_folder(folder: Path) -> bool:
    """Return whether the folder holds an adapter, and no whole model."""
    has_whole_model = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / ADAPTER_CONFIG).is_file() and not has_whole_model
