"""The contenders in the classification rows of `speed.py`. Each is a generator that yields its logits after every pass.

All get token ids, and the same weights with the same new classifier.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.training import pad
from benchmarks.workloads import encoder_examples
from spanloom.devices.settings import HardwareSettings
from spanloom.evaluation.encoder_runner import EncoderRunner
from spanloom.inference.precisions import find_loader
from spanloom.sources.model_source import find_model
from spanloom.tasks.encodings import EncoderInput
from spanloom.tasks.examples import CLASSIFIER, Ids

SENTENCES = 96  # from SST-2
PARAGRAPHS = 16  # from BoolQ, with their questions
SINGLE_TEXTS = 32
Feed = dict[str, Any]  # the padded inputs of one batch


@dataclass(frozen=True)
class ClassifyingWorkload:
    folder: Path  # holds the model in Hugging Face's format, and each peer's conversion of it
    inputs: list[Ids]
    arithmetic: str  # "fp32", "bf16" or "int8"
    is_bulk: bool  # or else one text at a time
    device: str = "cpu"
    precision: str = "fp32"
    steps: int = 1  # One step classifies all the inputs.

    def passes(self) -> Iterator[list[Ids]]:
        """Return the inputs of each pass, without end. The first pass is a short warm-up."""
        return chain([self.inputs[:4]], repeat(self.inputs))


def make_workload(model: str, arithmetic: str, is_bulk: bool, folder: Path) -> ClassifyingWorkload:
    folder = folder / Path(model).name
    sentences = encoder_examples("glue/sst2", model, "validation")
    inputs = [np.array(sentences.example(row, 0).input) for row in range(SENTENCES if is_bulk else SINGLE_TEXTS)]
    if is_bulk:
        paragraphs = encoder_examples("superglue/boolq", model, "validation")
        inputs += [np.array(paragraphs.example(row, 0).input) for row in range(PARAGRAPHS)]
    if not (folder / "int8.xml").exists():
        _convert(model, folder, [np.array(sentences.example(-row, 0).input) for row in range(1, 17)])
    return ClassifyingWorkload(folder, inputs, arithmetic, is_bulk)


def _convert(name: str, folder: Path, calibration_inputs: list[Ids]) -> None:
    """Prepare each peer as its documentation advises: the transformer optimizer, dynamic quantization, and NNCF."""
    import nncf
    import openvino
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    feed = {key: torch.from_numpy(value) for key, value in _feed(calibration_inputs[:2]).items()}
    axes = {key: {0: "rows", 1: "length"} for key in feed}
    traced = folder / "traced.onnx"
    options: dict[str, Any] = {"input_names": list(feed), "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(model, tuple(feed.values()), traced, dynamo=False, opset_version=17, **options)

    optimized = optimize_model(str(traced), "bert", model.config.num_attention_heads, model.config.hidden_size)
    optimized.save_model_to_file(str(folder / "fp32.onnx"))
    print(f"ONNX Runtime fused { ({key: n for key, n in optimized.get_fused_operator_statistics().items() if n}) }.")
    quantize_dynamic(folder / "fp32.onnx", folder / "int8.onnx", extra_options={"DefaultTensorType": 1})

    converted = openvino.convert_model(traced)
    openvino.save_model(converted, folder / "fp32.xml", compress_to_fp16=False)
    samples = nncf.Dataset([_feed([ids]) for ids in calibration_inputs])
    quantized = nncf.quantize(converted, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=16)
    openvino.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


def _feed(inputs: list[Ids]) -> Feed:
    ids = pad(inputs, -1).long().numpy()
    return {"input_ids": ids.clip(min=0), "attention_mask": (ids >= 0).astype(np.int64)}


def _sorted_batches(
    workload: ClassifyingWorkload, batch_tokens: int, run: Callable[[list[Feed]], list[Any]]
) -> Iterator[Any]:
    """Classify inputs of similar length together, in padded batches of up to `batch_tokens`."""
    for inputs in workload.passes():
        order = sorted(range(len(inputs)), key=lambda row: -len(inputs[row]))
        batches = []
        start = 0
        while start < len(order):
            size = max(1, batch_tokens // len(inputs[order[start]])) if workload.is_bulk else 1
            batches.append(_feed([inputs[row] for row in order[start : start + size]]))
            start += size
        yield np.concatenate(run(batches))[np.argsort(order)]


def classify_onnxruntime(workload: ClassifyingWorkload, batch_tokens: int) -> Iterator[Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # so that it is idle in the others' turns
    session = onnxruntime.InferenceSession(workload.folder / f"{workload.arithmetic}.onnx", options)
    return _sorted_batches(workload, batch_tokens, lambda batches: [session.run(None, feed)[0] for feed in batches])


def classify_openvino(workload: ClassifyingWorkload, batch_tokens: int, float_type: str = "f32") -> Iterator[Any]:
    """In bulk it runs a stream on each core. `float_type`, f32 or bf16, is the type of all that is not in int8."""
    import openvino

    streams = torch.get_num_threads() if workload.is_bulk else 1
    options = {"NUM_STREAMS": streams, "INFERENCE_PRECISION_HINT": float_type}
    graph = "int8.xml" if workload.arithmetic == "int8" else "fp32.xml"
    model = openvino.Core().compile_model(workload.folder / graph, "CPU", options)
    queue = openvino.AsyncInferQueue(model, streams)
    outputs: dict[int, Any] = {}
    queue.set_callback(lambda request, index: outputs.update({index: request.get_output_tensor().data.copy()}))

    def run_in_streams(batches: list[Feed]) -> list[Any]:
        for index, feed in enumerate(batches):
            queue.start_async(feed, index)
        queue.wait_all()
        return [outputs[index] for index in range(len(batches))]

    def run_in_turn(batches: list[Feed]) -> list[Any]:
        return [model(feed)[0] for feed in batches]

    return _sorted_batches(workload, batch_tokens, run_in_streams if workload.is_bulk else run_in_turn)


def classify_spanloom(workload: ClassifyingWorkload) -> Iterator[Any]:
    runner = find_loader(workload.arithmetic)(find_model(workload.folder), HardwareSettings(device="cpu"))
    assert isinstance(runner, EncoderRunner)
    for inputs in workload.passes():
        rows = [EncoderInput(ids=ids, second_length=0, positions=[0], length=len(ids)) for ids in inputs]
        requests = [rows] if workload.is_bulk else [[row] for row in rows]
        yield torch.cat([logits for request in requests for logits in runner.run_head(request, CLASSIFIER)]).numpy()
