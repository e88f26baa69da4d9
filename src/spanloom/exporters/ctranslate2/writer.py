"""Writes a CTranslate2 folder: model.bin, its config and vocabulary, and the tokenizer."""

import logging
import pkgutil
from pathlib import Path

import numpy as np
import torch
from ctranslate2.specs.model_spec import LayerSpec, NumpyVariable, Variable, visit_spec

from spanloom.errors import InputError
from spanloom.exporters.ctranslate2.usage import CLASSIFIER_FILE, usage
from spanloom.exporters.formats import Export
from spanloom.exporters.huggingface import write_common_files
from spanloom.kernels.int8 import EXPORT_LEVELS, quantize_rows
from spanloom.models.architectures import ARCHITECTURES, architecture_of
from spanloom.models.builder import builder_for
from spanloom.models.padded import main_head
from spanloom.tasks.examples import CLASSIFIER, MASKED_LM

log = logging.getLogger(__name__)


def write(folder: Path, export: Export) -> None:
    config = export.model.config
    tokenizer = export.model.tokenizer
    family = architecture_of(config)
    if not (make_spec := builder_for(config).ctranslate2_spec):
        known = (other.name for other in ARCHITECTURES.values() if pkgutil.resolve_name(other.builder).ctranslate2_spec)
        names = ", ".join(dict.fromkeys(known))
        raise InputError(f"--format ctranslate2 is for {names}, and this model is {family.name}. Use --format onnx.")
    model = export.load()
    spec = pkgutil.resolve_name(make_spec)(model)

    # CTranslate2 knows tokens by their text, so each spare row of the embedding needs a name of its own.
    pieces = tokenizer.pieces + [""] * (config.vocab_size - tokenizer.size)
    vocabulary = [piece or f"<spare row {id_}>" for id_, piece in enumerate(pieces)]
    spec.config.unk_token = vocabulary[tokenizer.unknown_id]
    spec.config.eos_token = vocabulary[tokenizer.end_id]
    if family.generates:
        spec.config.decoder_start_token = spec.config.bos_token = vocabulary[dict(config)["decoder_start_token_id"]]
        spec.register_source_vocabulary(vocabulary)
        spec.register_target_vocabulary(vocabulary)
    else:
        spec.register_vocabulary(vocabulary)
    if classifier := config.heads.classifier:
        weight, bias = model.head(CLASSIFIER).output_layer()
        assert bias is not None
        np.savez(folder / CLASSIFIER_FILE, weight=weight.numpy(), bias=bias.numpy(), labels=classifier.labels)
    elif main_head(config) == MASKED_LM:
        log.warning("CTranslate2 has no masked-LM head, so this export gives hidden states. ONNX keeps the head.")

    spec.validate()
    spec.optimize()  # This replaces each repeated matrix with the name of its first use.
    if export.precision == "int8":
        visit_spec(spec, _quantize)
    spec.save(str(folder))
    write_common_files(folder, export, usage(export))


def _quantize(layer: LayerSpec, path: str, value: object) -> None:
    """Convert a matrix to int8. CTranslate2's own conversion uses all 127 levels, which overflow without VNNI."""
    if path.endswith("/weight") and hasattr(layer, "weight_scale") and isinstance(value, Variable):
        integers, scales = quantize_rows(torch.from_numpy(value.numpy()), EXPORT_LEVELS)
        layer.weight = NumpyVariable(integers.numpy())
        layer.weight_scale = NumpyVariable((1 / scales).numpy())
