"""Writes a plain Hugging Face folder, which needs nothing of Spanloom."""

import logging
from pathlib import Path

from spanloom.evaluation.generation import banned_ids
from spanloom.evaluation.model_generation import GENERATION_FILE
from spanloom.exporters.addresses import public_model_name
from spanloom.exporters.formats import Export
from spanloom.exporters.model_card import Usage, model_card
from spanloom.models.architectures import architecture_of
from spanloom.models.huggingface import save_pretrained
from spanloom.runs.thresholds import with_thresholds
from spanloom.storage.files import read_json, write_json, write_lines

log = logging.getLogger(__name__)
DEFAULT_OUTPUT_TOKENS = 256  # for a model that was trained on no task
_NOT_COPIED = ("_from_model_config", "transformers_version", "max_length")  # of a model's own generation_config.json


def write(folder: Path, export: Export) -> None:
    """The weights are copied a shard at a time, so the model need not fit in memory."""
    config = export.model.config
    save_pretrained(config, export.model.tensors(export.seed), folder, export.shard_bytes)
    if config.export_warning:
        log.warning("%s", config.export_warning)
    write_common_files(folder, export)


def write_common_files(folder: Path, export: Export, usage: Usage | None = None) -> None:
    """Write the tokenizer, the settings for prompting and generating, and the card, which shows `usage` if given."""
    config = export.model.config
    tokenizer = export.model.tokenizer
    family = architecture_of(config)
    tokenizer.save(folder, config.shape.longest_input, config.takes_token_types(tokenizer))
    if family.generates:
        _write_generation_config(folder, export)
    provenance = with_thresholds(export.provenance, export.scores)
    if provenance.base_model:
        provenance = provenance.model_copy(update={"base_model": public_model_name(provenance.base_model)})
    provenance.write(folder)
    mask = tokenizer.gap_token if family.generates else tokenizer.special_tokens.get("mask_token", "")
    write_lines(folder / "README.md", model_card(provenance, export.scores, config, mask, export.recipe, usage))


def _write_generation_config(folder: Path, export: Export) -> None:
    """With this file, a bare `generate()` decodes as the evaluation did, and does not stop after 20 tokens."""
    config = export.model.config
    tasks = export.provenance.tasks.values()
    source = export.model.source
    own_file = source.folder / GENERATION_FILE if source else None
    own_keys = read_json(own_file) if own_file and own_file.is_file() else {}
    keys = {key: value for key, value in own_keys.items() if key not in _NOT_COPIED}
    keys |= {key: getattr(config, key) for key in ("decoder_start_token_id", "eos_token_id", "pad_token_id")}
    own_limit = (source and source.generation.max_tokens) or DEFAULT_OUTPUT_TOKENS
    keys["max_new_tokens"] = max((task.prompt.target_length or 0 for task in tasks), default=own_limit)
    allow_sentinels = not tasks or any(task.fills_gaps for task in tasks)
    if banned := banned_ids(export.model.tokenizer, config.vocab_size, allow_sentinels):
        keys["suppress_tokens"] = sorted({*banned, *(keys.get("suppress_tokens") or ())})
    write_json(folder / "generation_config.json", keys)
