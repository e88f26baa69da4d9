"""A BERT or a RoBERTa as a Hugging Face folder."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from spanloom.errors import InputError
from spanloom.models.bert_config import BertConfig, Classifier, Heads
from spanloom.models.bert_weights import body, module_names
from spanloom.models.tensor_files import LazyTensors, matching_tensors, open_weights
from spanloom.models.weights import build_on_meta, initial_weights, named_tensors
from spanloom.tasks.settings import Kind

_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_PROBLEMS: dict[Kind, str] = {
    "label": "single_label_classification",
    "labels": "multi_label_classification",
    "number": "regression",
}
_BUFFER = re.compile(r".*embeddings\.(position|token_type)_ids")


def with_stored_heads(config: BertConfig, raw: Mapping[str, Any], folder: Path) -> BertConfig:
    readers, names = _readers(folder, config), module_names(config)
    classifier, architecture = None, " ".join(raw.get("architectures") or ())
    bias = readers.get("classifier.out_proj.bias") or readers.get("classifier.bias")
    if bias and re.search("(Sequence|Token)Classification", architecture):
        count, known = len(bias()), raw.get("id2label") or {}
        labels = tuple(str(known.get(str(number), f"LABEL_{number}")) for number in range(count))
        kinds = (kind for kind, problem in _PROBLEMS.items() if problem == raw.get("problem_type"))
        kind = "tags" if "Token" in architecture else next(kinds, "label" if count > 1 else "number")
        classifier = Classifier(kind=kind, labels=labels) if kind != "number" or count == 1 else None
    masked_lm, next_sentence = (f"{names.get(part)}.weight" in readers for part in ("masked_lm.dense", "next_sentence"))
    return config.changed(heads=Heads(masked_lm=masked_lm, next_sentence=next_sentence, classifier=classifier))


def stored_tensors(folder: Path, stored: BertConfig, config: BertConfig, seed: int) -> LazyTensors:
    """Of the `stored` heads, those that `config` has too are kept."""
    model, readers, names = build_on_meta(config), _readers(folder, config), module_names(config)
    tensors, words = named_tensors(model), f"{body(config)}.embeddings.word_embeddings.weight"
    tied = {
        f"{names['masked_lm']}.decoder.weight": words,
        f"{names['masked_lm']}.decoder.bias": f"{names['masked_lm']}.bias",
    }
    for alias, name in ((alias, name) for alias, name in tied.items() if alias in readers and name in tensors):
        own = readers.setdefault(name, readers[alias])
        if config.heads.masked_lm and not torch.equal(readers[alias](), own()):
            raise InputError(f"{folder}: {alias} differs from {name}, so the two can't be one tensor.")

    def is_head(name: str) -> bool:
        return not name.startswith((f"{body(config)}.embeddings.", f"{body(config)}.encoder."))

    is_new = {
        "masked_lm": not stored.heads.masked_lm,
        "next_sentence": not stored.heads.next_sentence,
        "pooler": f"{names['pooler']}.weight" not in readers,
        "classifier": stored.heads.classifier != config.heads.classifier,
    }
    readers = {name: read for name, read in readers.items() if name in tensors or not is_head(name)}
    for (own_name, tensor), name in zip(model.named_parameters(), tensors, strict=True):
        if is_new.get(own_name.partition(".")[0]):
            readers[name] = partial(initial_weights, name, tensor.shape, config, seed)
    return matching_tensors(tensors, readers, folder)


def written_config(config: BertConfig) -> dict[str, Any]:
    """transformers has a class for each head, and that of the classifier is named if there is one."""
    keys, classifier = config.model_dump(exclude={"heads"}), config.heads.classifier
    head = "ForPreTraining" if config.heads.next_sentence else "ForMaskedLM" if config.heads.masked_lm else "Model"
    if classifier:
        head = "ForTokenClassification" if classifier.kind == "tags" else "ForSequenceClassification"
        keys["id2label"] = {str(number): label for number, label in enumerate(classifier.labels)}
        keys["label2id"] = {label: number for number, label in enumerate(classifier.labels)}
        keys["problem_type"] = _PROBLEMS.get(classifier.kind)
    return {"architectures": [_CLASSES[config.model_type] + head], "dtype": "float32"} | keys


def _readers(folder: Path, config: BertConfig) -> LazyTensors:
    """Under today's names. Old files say gamma and beta, and a model with no head has no prefix."""

    def renamed(name: str) -> str:
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
        return f"{body(config)}.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name

    return {renamed(name): read for name, read in open_weights(folder).items() if not _BUFFER.fullmatch(name)}
