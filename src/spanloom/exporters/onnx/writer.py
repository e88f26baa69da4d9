"""Writes an ONNX folder: the graphs in onnx/, under the config and the tokenizer."""

from pathlib import Path

import onnx_ir as ir

from spanloom.exporters.formats import Export
from spanloom.exporters.huggingface import write_common_files
from spanloom.exporters.onnx.graphs import decoder_graph, encoder_graph, seq2seq_encoder_graph
from spanloom.exporters.onnx.int8 import quantize
from spanloom.exporters.onnx.names import DECODER_FILE, ENCODER_FILE, MODEL_FILE
from spanloom.exporters.onnx.usage import usage
from spanloom.models.builder import builder_for
from spanloom.models.encoder import EncoderModel
from spanloom.storage.files import write_json

MAX_EMBEDDED_BYTES = 2 * 10**9  # A protobuf holds 2 GiB, so more weights go to a file beside the graph.


def write(folder: Path, export: Export) -> None:
    model = export.load()
    if export.precision == "int8":
        quantize(model)
    if isinstance(model, EncoderModel):
        graphs = {MODEL_FILE: encoder_graph(model, model.config.takes_token_types(export.model.tokenizer))}
    else:
        graphs = {ENCODER_FILE: seq2seq_encoder_graph(model), DECODER_FILE: decoder_graph(model)}
    data_files = {Path(name).name: _save(graph, folder / name) for name, graph in graphs.items()}

    config, _ = builder_for(model.config).for_export(export.model.tensors(export.seed))
    # For transformers.js a dtype only chooses the files' suffix. That of fp32 is empty, and a browser's default is not.
    js_config = {"dtype": "fp32", "use_external_data_format": data_files}
    write_json(folder / "config.json", builder_for(config).graph_config() | {"transformers.js_config": js_config})
    write_common_files(folder, export, usage(export))


def _save(graph: ir.Model, path: Path) -> int:
    """Save a graph, and return the number of separate files that hold its weights."""
    weights = [value.const_value for value in graph.graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in weights if tensor is not None) > MAX_EMBEDDED_BYTES
    path.parent.mkdir(exist_ok=True)
    ir.save(graph, path, external_data=f"{path.name}_data" if is_large else None)
    return int(is_large)
