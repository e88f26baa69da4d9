"""Reads and writes the Hugging Face files of any encoder-only family, from a table of its module names."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spanloom.errors import InputError
from spanloom.models.builder import ConfigT, ModelBuilder, builder_for
from spanloom.models.config import EXTRA_KEYS, Classifier, Heads, TargetScale
from spanloom.models.heads.number import fold_scale, unfold_scale
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.models.huggingface import read_config
from spanloom.models.tensor_files import LazyTensors, matching_tensors, open_weights
from spanloom.tasks.outputs.table import OUTPUT_TYPES

POOLED_OUTPUT = "pooled_output"  # a key of `module_names`
_BUFFER = re.compile(r".*embeddings\.(position|token_type)_ids")  # saved by old versions of transformers
_SCALE_KEYS = {"target_scale", "is_scale_folded"}


class EncoderBuilder(ModelBuilder[ConfigT]):
    @property
    @abstractmethod
    def hf_class(self) -> str:
        """The beginning of the family's class names in transformers."""

    @property
    @abstractmethod
    def module_names(self) -> dict[str, str]:
        """The Hugging Face name of each module, with {} for a layer's index.

        `heads.masked_lm.output` is the name under which files may repeat the tied word embeddings.
        `POOLED_OUTPUT` names the output layer of a classifier of whole texts, if the family has its own name for it.
        """

    def tensor_name(self, name: str) -> str:
        module, _, role = name.rpartition(".")
        names = self.module_names
        if classifier := self.config.heads.classifier:
            head = CLASSIFIER_HEADS[classifier.kind]
            output = names.get(POOLED_OUTPUT, head.hf_module) if head.pooled else head.hf_module
            names = {"heads.classifier.output": output} | names
        template = names[re.sub(r"\d+", "{}", module)]
        return template.format(*re.findall(r"\d+", module)) + f".{role}"

    def initialize(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """As in Google's BERT, matrices are normal, truncated at two standard deviations."""
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")))
        deviation: float = dict(self.config)["initializer_range"]
        return nn.init.trunc_normal_(torch.empty(shape), generator=generator).mul_(deviation)

    def stored_config(self, folder: Path, raw: Mapping[str, Any]) -> ConfigT:
        stored = self.open_tensors(folder)
        heads = Heads(
            masked_lm=self._has_module(stored, "heads.masked_lm.dense"),
            next_sentence=self._has_module(stored, "heads.next_sentence.output"),
            classifier=self.stored_classifier(stored, raw),
        )
        return self.config.changed(heads=heads)

    def stored_tensors(self, folder: Path, seed: int) -> LazyTensors:
        model = self.build()
        expected = self.named_tensors(model)
        tensors = self.open_tensors(folder)
        for role, original in (("weight", "encoder.words.weight"), ("bias", "heads.masked_lm.bias")):
            alias = self.tensor_name(f"heads.masked_lm.output.{role}")
            name = self.tensor_name(original)
            if alias in tensors and name in expected:
                read = tensors.setdefault(name, tensors[alias])
                if self.config.heads.masked_lm and not torch.equal(tensors[alias](), read()):
                    raise InputError(f"{folder}: {alias} differs from {name}, so the two can't be one tensor.")

        # Heads that are not wanted are dropped. A spare tensor of the encoder itself is an error.
        encoder = self._prefixes("encoder.")
        tensors = {name: read for name, read in tensors.items() if name in expected or name.startswith(encoder)}
        stored_heads = read_config(folder).heads
        stored = stored_heads.classifier
        if stored and stored.is_scale_folded and stored.unfolded() == self.config.heads.classifier:
            stored_heads = stored_heads.model_copy(update={"classifier": stored.unfolded()})
            tensors = self._rescaled(tensors, unfold_scale, stored.target_scale or TargetScale())
        new_modules = [f"heads.{head}." for head, wanted in self.config.heads if wanted != getattr(stored_heads, head)]
        if not self._has_module(tensors, "pooler.dense"):
            new_modules.append("pooler.")
        for (path, tensor), name in zip(model.named_parameters(), expected, strict=True):
            if path.startswith(tuple(new_modules)):
                tensors[name] = partial(self.initial_weights, name, tensor.shape, seed)
        return matching_tensors(expected, tensors, folder)

    def hf_config(self) -> dict[str, Any]:
        keys = self.config.model_dump()
        heads = self.config.heads
        if heads.classifier:
            head = CLASSIFIER_HEADS[heads.classifier.kind]
            suffix = head.hf_class
            keys["id2label"] = {str(index): label for index, label in enumerate(heads.classifier.labels)}
            keys["label2id"] = {label: index for index, label in enumerate(heads.classifier.labels)}
            keys["problem_type"] = head.problem_type
        elif heads.next_sentence:
            suffix = "ForPreTraining"
        else:
            suffix = "ForMaskedLM" if heads.masked_lm else "Model"
        if extra_keys := self.extra_keys():
            keys[EXTRA_KEYS] = extra_keys
        return {"architectures": [self.hf_class + suffix], "dtype": "float32"} | keys

    def extra_keys(self) -> dict[str, Any]:
        """Return what config.json must record although transformers has no key for it."""
        classifier = self.config.heads.classifier
        return classifier.model_dump(include=_SCALE_KEYS) if classifier and classifier.target_scale else {}

    def for_export(self, tensors: LazyTensors) -> tuple[ConfigT, LazyTensors]:
        """transformers knows no scale of targets, so the output layer absorbs it."""
        classifier = self.config.heads.classifier
        if not classifier or not classifier.unfolded_scale:
            return self.config, tensors
        folded = classifier.model_copy(update={"is_scale_folded": True})
        heads = self.config.heads.model_copy(update={"classifier": folded})
        return self.config.changed(heads=heads), self._rescaled(tensors, fold_scale, classifier.unfolded_scale)

    def open_tensors(self, folder: Path) -> LazyTensors:
        """Open the weights under their current names. Old files say gamma and beta; a bare encoder has no prefix."""
        prefix = self.module_names["encoder.words"].partition(".")[0]
        known = self._prefixes()
        tensors = {}
        for name, read in open_weights(folder).items():
            name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
            if not _BUFFER.fullmatch(name):
                tensors[f"{prefix}.{name}" if f"{prefix}.{name}".startswith(known) else name] = read
        return tensors

    def _rescaled(
        self, tensors: LazyTensors, convert: Callable[[Tensor, TargetScale], Tensor], scale: TargetScale
    ) -> LazyTensors:
        """Return the tensors with the classifier's output layer converted."""

        def read(name: str) -> Tensor:
            return convert(tensors[name]().float(), scale)

        names = [self.tensor_name(f"heads.classifier.output.{role}") for role in ("weight", "bias")]
        return tensors | {name: partial(read, name) for name in names}

    def stored_classifier(self, stored: LazyTensors, raw: Mapping[str, Any]) -> Classifier | None:
        """Return the classifier that the class name, the problem type and the tensors in a folder describe."""
        for kind, head in CLASSIFIER_HEADS.items():
            config = self.config.changed(heads=Heads(classifier=Classifier(kind=kind, labels=())))
            bias = stored.get(builder_for(config).tensor_name("heads.classifier.output.bias"))
            if bias is None or head.hf_class not in " ".join(raw.get("architectures") or ()):
                continue
            outputs = len(bias())
            problem_type = raw.get("problem_type") or ("single_label_classification" if outputs > 1 else "regression")
            fixed_outputs = OUTPUT_TYPES[kind].fixed_outputs
            if head.problem_type in (None, problem_type) and (not fixed_outputs or len(fixed_outputs) == outputs):
                names = raw.get("id2label") or {}
                labels = tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(outputs))
                # transformers copies unknown keys to a model with another head, for which they mean nothing.
                extra_keys = raw.get(EXTRA_KEYS, {}) if head.standardizes_targets else {}
                scale_keys = {key: value for key, value in extra_keys.items() if key in _SCALE_KEYS}
                return Classifier(kind=kind, labels=labels, **scale_keys)
        return None

    def _has_module(self, tensors: LazyTensors, module: str) -> bool:
        return f"{self.module_names.get(module)}.weight" in tensors

    def _prefixes(self, path: str = "") -> tuple[str, ...]:
        """Return the first two parts of the Hugging Face names of the modules under `path`, as in `bert.encoder.`."""
        names = (name for module, name in self.module_names.items() if module.startswith(path))
        return tuple({".".join(name.split(".")[:2]) + "." for name in names})
