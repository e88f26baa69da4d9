"""Builds optimum's merged decoder: one graph, whose input `use_cache_branch` chooses between two branches.

The first step ignores the cache that it is given, and computes the keys and values of cross-attention. A later step
reads those from the cache, and returns empty tensors in their place. Both branches share the weights.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from spanloom.exporters.onnx.names import USE_CACHE, cache_names

_SIDES = "decoder", "encoder"


def merge_decoder(model: ir.Model, layers: int, heads: int, head_width: int) -> ir.Model:
    """Rewrite a decoder that always reads the cache, and that also returns cross-attention's keys and values."""
    graph = model.graph
    inputs = {str(value.name): value for value in graph.inputs}
    outputs = {str(value.name): value for value in graph.outputs}
    self_past, cross_past = ([inputs[n] for n in cache_names("past_key_values", layers, side)] for side in _SIDES)
    cross_present = [outputs[name] for name in cache_names("present", layers, "encoder")]
    results = [outputs[name] for name in ["logits", *cache_names("present", layers, *_SIDES)]]

    first = _Branch(graph, "first_step")
    cross = first.copy(cross_present)
    first.replacements |= zip(cross_past, cross, strict=True)
    zero, length_axis = (first.add("Constant", value_ints=[number]) for number in (0, 2))
    first.replacements |= dict.fromkeys(self_past, first.add("Slice", cross[0], zero, zero, length_axis))

    later = _Branch(graph, "later_step")
    empty = ir.tensor(np.zeros((0, heads, 1, head_width), np.float32))  # the shape that optimum allocates
    later.replacements |= {value: later.add("Constant", value=empty) for value in cross_present}

    use_cache = ir.Value(name=USE_CACHE, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([1]))
    branches = {"then_branch": later.as_graph(results), "else_branch": first.as_graph(results)}
    choice = ir.node("If", [use_cache], branches, num_outputs=len(results), name="choose_step")
    for value, result in zip(choice.outputs, results, strict=True):
        value.name = result.name
        value.type = result.type
        value.shape = result.shape
    for value in cross_past:  # In the first step their length is not that of the input.
        value.shape = ir.Shape(["batch_size", heads, "past_encoder_sequence_length", head_width])
    for value in choice.outputs:
        if ".encoder." in str(value.name):
            value.shape = ir.Shape(["present_encoder_rows", heads, "present_encoder_length", head_width])

    # optimum matches the inputs and outputs of the cache by their order.
    past = [inputs.pop(name) for name in cache_names("past_key_values", layers, *_SIDES)]
    graph.inputs.clear()
    graph.inputs.extend([*inputs.values(), *past, use_cache])
    graph.outputs.clear()
    graph.remove(list(graph))
    graph.append(choice)
    graph.outputs.extend(choice.outputs)
    return model


class _Branch:
    """A subgraph that is built from copies of a graph's nodes. It reads that graph's inputs and weights."""

    def __init__(self, source: ir.Graph, name: str) -> None:
        self.replacements: dict[ir.Value, ir.Value] = {}  # what stands for a value of the source
        self._source = source
        self._name = name
        self._nodes: list[ir.Node] = []

    def add(self, op_type: str, *inputs: ir.Value, **attributes: ir.TensorProtocol | list[int]) -> ir.Value:
        return self._append(ir.node(op_type, inputs, attributes))[0]

    def copy(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """Copy the nodes that `values` depend on, as far back as a replacement, and return the new values."""
        needed = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is not None and node not in needed and value not in self.replacements:
                needed.add(node)
                pending += [input_ for input_ in node.inputs if input_ is not None]
        for node in self._source:
            if node in needed:
                inputs = [None if value is None else self.replacements.get(value, value) for value in node.inputs]
                attributes = list(node.attributes.values())
                copy = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs))
                self.replacements |= zip(node.outputs, self._append(copy), strict=True)
        return [self.replacements[value] for value in values]

    def as_graph(self, results: Sequence[ir.Value]) -> ir.Graph:
        outputs = self.copy(results)
        for output, result in zip(outputs, results, strict=True):
            output.type = result.type
        return ir.Graph([], outputs, nodes=self._nodes, name=self._name)

    def _append(self, node: ir.Node) -> Sequence[ir.Value]:
        node.name = f"{self._name}/{len(self._nodes)}_{node.op_type}"
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}:{index}"
        self._nodes.append(node)
        return node.outputs
