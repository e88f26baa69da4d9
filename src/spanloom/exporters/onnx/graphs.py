"""Traces a model into ONNX graphs, with the names that optimum and transformers.js give inputs and outputs."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from spanloom.exporters.onnx.merged_decoder import merge_decoder
from spanloom.exporters.onnx.names import cache_names, encoder_input_names, encoder_output_names
from spanloom.models.encoder import EncoderModel
from spanloom.models.model import Model
from spanloom.models.padded import main_head, padded_outputs

OPSET = 18  # the oldest that torch.onnx writes without conversion
_ROWS = "batch_size"
_LENGTH = "sequence_length"
_ENCODER_LENGTH = "encoder_sequence_length"
_DECODER_LENGTH = "decoder_sequence_length"
_PAST_LENGTH = "past_decoder_sequence_length"
# The sizes that are traced. Tracing would take 0 and 1 for constants, and equal sizes for the same.
_EXAMPLE_SIZES = {_ROWS: 2, _LENGTH: 5, _ENCODER_LENGTH: 5, _DECODER_LENGTH: 3, _PAST_LENGTH: 7}
Axes = tuple[str | int, ...]  # a name for each size that varies


class _Input(NamedTuple):
    axes: Axes
    dtype: torch.dtype = torch.int64


def encoder_graph(model: EncoderModel, takes_types: bool) -> ir.Model:
    """Trace an encoder with its head. `takes_types` says whether the graph has the input token_type_ids."""
    head = main_head(model.config)
    names = encoder_output_names(model.config)

    def forward(ids: Tensor, mask: Tensor, types: Tensor | None = None) -> Sequence[Tensor]:
        outputs = padded_outputs(model, head, ids, mask, torch.zeros_like(ids) if types is None else types)
        return outputs.unbind(-1) if len(names) > 1 else [outputs]

    inputs = dict.fromkeys(encoder_input_names(takes_types), _Input((_ROWS, _LENGTH)))
    is_pooled = head is not None and model.head(head).pooled
    return _trace(model, forward, inputs, dict.fromkeys(names, (_ROWS,) if is_pooled else (_ROWS, _LENGTH)))


def seq2seq_encoder_graph(model: Model) -> ir.Model:
    padded = model.padded_seq2seq()
    axes = _ROWS, _ENCODER_LENGTH
    inputs = dict.fromkeys(encoder_input_names(takes_types=False), _Input(axes))
    return _trace(model, lambda ids, mask: [padded.encode(ids, mask)], inputs, {"last_hidden_state": axes})


def decoder_graph(model: Model) -> ir.Model:
    """Trace the decoder once, and make of that the graph that serves both the first step and the later ones."""
    padded = model.padded_seq2seq()
    shape = model.config.shape
    layers = shape.decoder_layers

    def forward(ids: Tensor, mask: Tensor, memory: Tensor, *caches: Tensor) -> Sequence[Tensor]:
        logits, present = padded.decode(ids, mask, list(caches[: 2 * layers]), list(caches[2 * layers :]))
        return [logits, *present, *padded.cross_cache(memory)]

    inputs = {
        "input_ids": _Input((_ROWS, _DECODER_LENGTH)),
        "encoder_attention_mask": _Input((_ROWS, _ENCODER_LENGTH)),
        "encoder_hidden_states": _Input((_ROWS, _ENCODER_LENGTH, shape.width), torch.float32),
    }
    outputs: dict[str, Axes] = {"logits": (_ROWS, _DECODER_LENGTH)}
    head_width = shape.attention_width // shape.heads
    for side, length in (("decoder", _PAST_LENGTH), ("encoder", _ENCODER_LENGTH)):
        cache = _Input((_ROWS, shape.heads, length, head_width), torch.float32)
        inputs |= dict.fromkeys(cache_names("past_key_values", layers, side), cache)
        outputs |= dict.fromkeys(cache_names("present", layers, side), (_ROWS, shape.heads, f"present_{side}_length"))
    return merge_decoder(_trace(model, forward, inputs, outputs), layers, shape.heads, head_width)


class _Traced(nn.Module):
    """A function of tensors as a module, which owns the weights that the function reads."""

    def __init__(self, model: Model, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.function(*tensors))


def _trace(
    model: Model, function: Callable[..., Sequence[Tensor]], inputs: dict[str, _Input], outputs: dict[str, Axes]
) -> ir.Model:
    """Return the graph of `function`, which takes the `inputs` in order. `outputs` has the first axes of each."""
    examples = []
    dynamic_axes = []
    for axes, dtype in inputs.values():
        sizes = [_EXAMPLE_SIZES[axis] if isinstance(axis, str) else axis for axis in axes]
        examples.append(torch.ones(sizes, dtype=dtype))
        dynamic_axes.append({i: torch.export.Dim.DYNAMIC for i, axis in enumerate(axes) if isinstance(axis, str)})
    with _quiet_exporter(), torch.no_grad():
        # Given a module, torch.onnx would try other ways of tracing after an error, and could fix a size silently.
        program = torch.export.export(_Traced(model, function).eval(), (examples,), dynamic_shapes=(dynamic_axes,))
        exported = torch.onnx.export(
            program, input_names=list(inputs), output_names=list(outputs), opset_version=OPSET, verbose=False
        )
    assert exported is not None
    graph: ir.Model = exported.model
    for node in graph.graph:  # Their shapes are in torch's symbols. A runtime infers them anew.
        for value in node.outputs:
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.shape = None
    named_axes = [*(axes for axes, _ in inputs.values()), *outputs.values()]
    for value, axes in zip([*graph.graph.inputs, *graph.graph.outputs], named_axes, strict=True):
        assert value.shape is not None
        value.shape = ir.Shape([*axes, *value.shape[len(axes) :]])
    ClearMetadataAndDocStringPass()(graph)  # They hold stack traces, with this machine's paths.
    return graph


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide what the exporter says about its own deprecations, optional packages and skipped optimizations."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield
