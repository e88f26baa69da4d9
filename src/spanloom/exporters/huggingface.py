"""`export`: a plain Hugging Face folder that needs nothing of Spanloom."""

import logging
from pathlib import Path
from typing import Any

from spanloom.evaluation.generation import banned_ids
from spanloom.exporters.model_card import ONLY_HERE, in_transformers, model_card
from spanloom.models.bert_config import BertConfig
from spanloom.models.huggingface import save_values
from spanloom.models.t5_config import T5Config
from spanloom.models.tensor_files import SHARD_BYTES
from spanloom.runs.provenance import Provenance
from spanloom.sources.initial_model import InitialModel
from spanloom.storage.files import write_json, write_lines
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
DEFAULT_OUTPUT_TOKENS = 256  # for a model that brings no task


def write_export(
    folder: Path,
    model: InitialModel,
    provenance: Provenance,
    scores: list[dict[str, Any]],
    recipe: dict[str, Any],
    shard_bytes: int = SHARD_BYTES,
    seed: int = 0,
) -> None:
    """From its files, a shard at a time, so that it need not fit in memory."""
    config, tokenizer = model.config, model.tokenizer
    save_values(config, model.tensors(seed), folder, shard_bytes)
    tokenizer.save(folder, config.longest_input if isinstance(config, BertConfig) else None)
    if isinstance(config, T5Config):
        _write_generation_config(folder, config, tokenizer, provenance)
    if provenance.base_model and Path(provenance.base_model).is_absolute():  # An export is made to be shared.
        provenance = provenance.model_copy(update={"base_model": Path(provenance.base_model).name})
    provenance.write(folder)
    if not in_transformers(config):
        log.warning("%s", ONLY_HERE)
    mask = tokenizer.special_tokens.get("mask_token", "")
    write_lines(folder / "README.md", model_card(provenance, scores, config, mask, recipe))


def _write_generation_config(folder: Path, config: T5Config, tokenizer: Tokenizer, provenance: Provenance) -> None:
    tasks = provenance.tasks.values()
    # With these, a bare `generate()` decodes as the evaluation did, and does not stop at its default of 20 tokens.
    banned = banned_ids(tokenizer, config.vocab_size, not tasks or any(task.fills_gaps for task in tasks))
    generation = {
        "decoder_start_token_id": config.decoder_start_token_id,
        "eos_token_id": config.eos_token_id,
        "pad_token_id": config.pad_token_id,
        "max_new_tokens": max((task.prompt.target_length or 0 for task in tasks), default=DEFAULT_OUTPUT_TOKENS),
    }
    write_json(folder / "generation_config.json", generation | ({"suppress_tokens": banned} if banned else {}))
