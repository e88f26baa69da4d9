"""The matmuls that round to bf16 as they read. Without AVX-512 BF16, the kernels emulate that one instruction."""

import itertools

import pytest
import torch

from spanloom.batching.ragged import Ragged
from spanloom.kernels import matmul
from spanloom.kernels.packed import Bf16Matrix
from spanloom.models.tuning_settings import LoraSettings, Tuning
from spanloom.models.weights import fresh_model
from tests.helpers import CPU, TINY_1_1, mixed_examples


def test_it_is_the_exact_product_of_the_rounded_matrices_in_every_shape_and_layout():
    generator = torch.Generator().manual_seed(0)
    for rows, depth, columns in itertools.product((1, 53), (1, 8, 37, 1061), (1, 50, 270)):
        a = torch.randn(rows, depth, generator=generator)
        b = torch.randn(depth, columns, generator=generator)
        expected = (a.bfloat16().double() @ b.bfloat16().double()).float()
        for left, right in itertools.product((a, a.T.contiguous().T), (b, b.T.contiguous().T)):
            torch.testing.assert_close(matmul.matmul(left, right, is_bf16=True), expected, rtol=0, atol=2e-4)


def test_so_is_that_with_packed_weights_and_no_row_depends_on_another():
    generator = torch.Generator().manual_seed(0)
    for rows, depth, columns in itertools.product((0, 1, 65), (1, 2, 37, 1571), (1, 50, 270)):
        x = torch.randn(rows, depth, generator=generator)
        weight = torch.randn(depth, columns, generator=generator).T
        bias = torch.randn(columns, generator=generator)
        matrix = Bf16Matrix(weight)
        expected = (x.bfloat16().double() @ weight.bfloat16().double().T).float()
        torch.testing.assert_close(matrix(x, bias=bias), expected + bias, rtol=0, atol=4e-4)
        torch.testing.assert_close(matrix(x, add_to=torch.ones(rows, columns)), expected + 1, rtol=0, atol=4e-4)
        assert torch.equal(matrix(x[-2:]), matrix(x)[-2:])
        assert torch.equal(matrix.unpacked(), weight.bfloat16().float())


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2)])
def test_under_autocast_a_step_runs_on_it_and_stays_close_to_fp32(lora, monkeypatch):
    model = fresh_model(TINY_1_1.changed(tuning=Tuning(lora=lora)), 0, CPU)
    batches = Ragged(300)(mixed_examples(12))
    expected_loss = sum(model(batches[0]).values())
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(expected_loss, parameters)])

    modes = []
    kernel_matmul = matmul.kernel_matmul

    def record_mode(*arguments, is_bf16, **options):
        modes.append(is_bf16)
        return kernel_matmul(*arguments, is_bf16=is_bf16, **options)

    monkeypatch.setattr(matmul, "kernel_matmul", record_mode)
    monkeypatch.setattr(matmul, "has_bf16_instructions", lambda: True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(model(batches[0]).values())
    actual = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)])
    assert modes and all(modes)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=5e-3)
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.05
