"""A kernel refuses arguments with which it would compute nonsense or touch memory outside its tensors."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.ragged import Ragged
from spanloom.evaluation.search import greedy
from spanloom.kernels import library, pointwise
from spanloom.kernels.attention import SequenceOffsets, attention
from spanloom.kernels.int8 import Int8Matrix
from spanloom.kernels.matmul import matmul
from spanloom.kernels.packed import Bf16Matrix, Fp32Matrix, PackedMatrices
from spanloom.kernels.signatures import SIGNATURES
from spanloom.models.t5.native_decoder import NativeDecoder
from spanloom.models.weights import fresh_model
from tests.helpers import CPU, TINY_1_1, TINY_ENCODERS, loss_and_gradients, mixed_examples

SPOILERS = {
    "another type": lambda x: x.to(torch.int16),
    "another device": lambda x: x.to("meta"),
    "too short": lambda x: x[:-1],
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.fixture
def calls(monkeypatch):
    """The arguments by name of a real call to each kernel: the one with the most tensors."""
    recorded = []
    kernels = library._load_kernels(library.TARGET)
    with monkeypatch.context() as patch:
        for name, kernel in kernels.items():
            patch.setitem(kernels, name, kernel._replace(check=lambda *args, name=name: recorded.append((name, args))))
        model = fresh_model(TINY_1_1.changed(d_kv=16, d_model=32, num_layers=1), 0, CPU)
        examples = mixed_examples(3)
        loss_and_gradients(model, Ragged(300)(examples))
        with torch.no_grad():
            greedy(NativeDecoder(model), [example.input for example in examples], 2, torch.tensor([1]))
        for pack in (Int8Matrix, Fp32Matrix, Bf16Matrix):
            pack(torch.ones(5, 3))(torch.ones(2, 3), bias=torch.ones(5))
        config = TINY_ENCODERS["modernbert"]
        layer = fresh_model(config, 0, CPU).encoder.layers[1].packed(Fp32Matrix)
        starts = torch.tensor([0, 3])
        angles = torch.ones(3, 1, config.hidden_size // config.num_attention_heads)
        offsets = SequenceOffsets(starts, starts, 3, causal=False)
        layer(torch.ones(3, config.hidden_size), offsets, torch.tensor([0, 2]), torch.ones(1, 5), (angles, angles))
        squares = pointwise.GradientSquares(torch.ones(70, 5))
        squares.sums()
        squares.apply_update(torch.ones(70, 5), torch.ones(70), torch.ones(5))
    recorded.sort(key=lambda call: sum(isinstance(value, Tensor) for value in call[1]))
    yield {name: inspect.signature(SIGNATURES[name]).bind(*args).arguments for name, args in recorded}


def test_the_declarations_match_the_c_source():
    source = "".join(path.read_text() for path in library._SOURCE_FOLDER.glob("*.c")).replace("\\\n", "")
    source = source.replace("(ATTENTION_ARGUMENTS", "(" + re.search("#define ATTENTION_ARGUMENTS(.*)", source)[1])
    in_c = {
        name: [("*" if "*" in text else text.split()[0], re.findall(r"\w+", text)[-1]) for text in texts.split(",")]
        for name, texts in re.findall(r"^\w+ (\w+)\((.*?)\)", source, re.MULTILINE | re.DOTALL)
    }
    c_types = {int: "i64", float: "double"}
    for name, function in SIGNATURES.items():
        declared = inspect.signature(function).parameters.values()
        assert in_c.pop(name) == [("i64", "threads"), *((c_types.get(p.annotation, "*"), p.name) for p in declared)]
    assert not in_c


def test_every_tensor_of_every_kernel_is_checked(calls):
    assert calls.keys() == SIGNATURES.keys()
    for name, arguments in calls.items():
        library.call_kernel(name, *arguments.values())
        for parameter, tensor in arguments.items():
            for spoil in SPOILERS.values() if isinstance(tensor, Tensor) else ():
                with pytest.raises(ValueError, match=f"{name}: `{parameter}` must"):
                    library.call_kernel(name, *(arguments | {parameter: spoil(tensor.detach())}).values())
    with pytest.raises(ValueError, match="must be a tensor"):
        library.call_kernel("rms_norm_forward", *(calls["rms_norm_forward"] | {"weight": None}).values())


def test_indices_outside_their_tensors_are_refused(calls):
    indices = [(f"attention_{side}", f"{x}_starts") for side in ("forward", "backward") for x in "qk"]
    decoding = [("decode_cross_attention", "spans"), ("decode_self_attention", "cache_slots")]
    for name, parameter in [*indices, ("encoder_layer", "starts"), *decoding]:
        for shift in (-1, 1) if parameter != "cache_slots" else (-1, calls[name]["slots"]):
            arguments = calls[name] | {parameter: calls[name][parameter] + shift}
            with pytest.raises(ValueError, match="points outside"):
                library.call_kernel(name, *arguments.values())
    x = torch.ones(5, 1, 4)
    starts = torch.tensor([0, 5])
    with pytest.raises(ValueError, match="points outside"):
        attention(x, x, x, None, SequenceOffsets(starts, starts, max_keys=4, causal=False), 0, 0)


def test_strided_inputs_give_the_right_numbers():
    x = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))[::2, ::2]
    torch.testing.assert_close(pointwise.rms_norm(x, x[0], 1e-6), F.rms_norm(x, [20], x[0], 1e-6))
    torch.testing.assert_close(matmul(x, x.T), x @ x.T)
    torch.testing.assert_close(PackedMatrices(x.T[None])(x.contiguous()), x @ x.T)


def test_a_failed_allocation_raises_and_the_next_call_works():
    x = torch.ones(5, 1, 4)
    starts = torch.tensor([0, 5])
    with pytest.raises(torch.OutOfMemoryError, match="attention_forward"):
        attention(x, x, x, None, SequenceOffsets(starts, starts, max_keys=2**44, causal=False), 0, 0)
    torch.testing.assert_close(attention(x, x, x, None, SequenceOffsets(starts, starts, 5, False), 0, 0), x)
