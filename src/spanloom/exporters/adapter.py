"""Writes a LoRA checkpoint as an adapter that the peft library loads onto the base model."""

import json
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from spanloom.errors import InputError
from spanloom.exporters.addresses import hub_id, public_model_name
from spanloom.exporters.formats import Export
from spanloom.models.architectures import architecture_of
from spanloom.models.builder import builder_for
from spanloom.models.config import Heads, ModelConfig
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.models.lora import LORA_A
from spanloom.models.tensor_files import save_tensors
from spanloom.models.tuning import head_tensor_names
from spanloom.models.weights import meta_tensors
from spanloom.runs.thresholds import with_thresholds
from spanloom.sources.model_source import ModelSource
from spanloom.sources.peft_adapter import ADAPTER_CONFIG, TASK_TYPES, TENSOR_PREFIX
from spanloom.sources.tuning_record import BasePin
from spanloom.storage.files import write_json, write_lines

log = logging.getLogger(__name__)
_ADVICE = "Leave out --format to export the whole model."


def write(folder: Path, export: Export) -> None:
    """There is no config.json, since transformers would take a folder that has one for a whole model."""
    source = export.model.source
    record = source.tuning_record if source else None
    if not (source and source.overlay and record and record.lora and record.base):
        raise InputError(f"An adapter is made from a checkpoint of a run with model.from and model.lora. {_ADVICE}")
    _check_base(source, record.base)
    config = export.model.config
    heads = {}
    if not architecture_of(config).generates:
        if not config.heads.classifier:
            raise InputError(f"peft has no task type for an encoder without a classifier. {_ADVICE}")
        config = config.changed(heads=Heads(classifier=config.heads.classifier))
        config, merged = builder_for(config).for_export(source.tensors(config))
        heads = {name: merged[name] for name in head_tensor_names(config)}
    body = meta_tensors(config).keys() - heads.keys()
    if whole := source.overlay.tensors.keys() & body:
        raise InputError(f"This run trained {min(whole)} in full, which an adapter does not hold. {_ADVICE}")

    adapters = source.overlay.adapters
    tensors = {TENSOR_PREFIX + name: read() for name, read in (adapters | heads).items()}
    save_tensors(tensors, folder, "adapter_model", sum(tensor.nbytes for tensor in tensors.values()))
    classifier = config.heads.classifier
    hf_class = CLASSIFIER_HEADS[classifier.kind].hf_class if classifier else "ForSeq2SeqLM"
    options = {
        "peft_type": "LORA",
        "task_type": TASK_TYPES[hf_class] if classifier else "SEQ_2_SEQ_LM",
        "base_model_name_or_path": record.base.model,
        "revision": record.base.revision,
        "r": record.lora.rank,
        "lora_alpha": record.lora.alpha,
        "lora_dropout": record.lora.dropout,
        "target_modules": sorted(name.removesuffix(LORA_A) for name in adapters if name.endswith(LORA_A)),
        "modules_to_save": _outermost_modules(heads, body) or None,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, options)
    record.model_copy(update={"heads": config.heads}).write(folder)
    tokenizer = export.model.tokenizer
    tokenizer.save(folder, config.shape.longest_input, config.takes_token_types(tokenizer))
    provenance = with_thresholds(export.provenance, export.scores)
    provenance.model_copy(update={"base_model": public_model_name(record.base.model)}).write(folder)
    write_lines(folder / "README.md", _card(record.base, config, hf_class))


def _check_base(source: ModelSource, pin: BasePin) -> None:
    """peft builds the model from the base's own config and weights."""
    base = source.base
    assert base is not None
    base_keys = base.config_with(source.tokenizer).model_dump()
    changed = [key for key, value in source.config.model_dump().items() if value != base_keys[key]]
    if changed := [key for key in changed if "dropout" not in key]:
        raise InputError(f"This run changed the base model's {', '.join(changed)}, which an adapter can't. {_ADVICE}")
    if base.is_checkpoint or base.overlay:
        log.warning(
            "transformers can't load the base, %s, as it is. For peft, load the adapter onto the result of: "
            "spanloom export %s --out DIR",
            pin.name,
            base.folder,
        )


def _outermost_modules(names: Collection[str], other_names: Collection[str]) -> list[str]:
    """Return the largest modules that hold `names` and none of `other_names`. peft can't save one within another."""
    modules = set()
    for name in names:
        parts = name.split(".")
        prefixes = (".".join(parts[:length]) + "." for length in range(1, len(parts)))
        modules.add(next(prefix for prefix in prefixes if not any(other.startswith(prefix) for other in other_names)))
    return sorted(module.removesuffix(".") for module in modules)


def _card(base: BasePin, config: ModelConfig, hf_class: str) -> Iterator[str]:
    yield from ["---", "library_name: peft", f"tags: [{config.model_type}, lora, spanloom]"]
    if name := hub_id(base.model):
        yield f"base_model: {json.dumps(name)}"
    keys = builder_for(config).hf_config()
    arguments = ""
    if classifier := config.heads.classifier:
        labels = dict(enumerate(classifier.labels))
        arguments = f", id2label={labels!a}, problem_type={keys.get('problem_type')!r}, ignore_mismatched_sizes=True"
    yield from ["---", "", f"# A LoRA adapter for {architecture_of(config).name}", ""]
    yield from ["Trained with Spanloom. `spanloom predict FOLDER FILE` loads it, and so does this:", ""]
    # Unlike a fenced code block, an indented one can't be ended by a label's text.
    yield f"    from peft import AutoPeftModel{hf_class}"
    yield "    from transformers import AutoTokenizer"
    yield ""
    yield '    folder = "."  # the folder of this file'
    yield "    tokenizer = AutoTokenizer.from_pretrained(folder)"
    yield f"    model = AutoPeftModel{hf_class}.from_pretrained(folder{arguments})"
    if TASK_TYPES.get(hf_class) == "QUESTION_ANS":
        yield "    model = model.merge_and_unload()  # peft's wrapper for this task ignores token_type_ids."
