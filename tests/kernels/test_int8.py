"""The int8 matmul against a plain one on the rounded weights."""

import pytest
import torch

from spanloom.kernels.int8 import Int8Matrix, quantize_rows


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def rounded_in_groups(x):
    """Each 128 activations of a row are rounded to 126 steps over their range, which includes zero."""
    groups = []
    for group in x.split(128, 1):
        extent = group.amax(1, keepdim=True).clamp(min=0) - group.amin(1, keepdim=True).clamp(max=0)
        groups.append((group * (torch.tensor(126.0) / extent)).round() * (extent / 126))
    return torch.cat(groups, 1)


@pytest.fixture(params=[1, 3])
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(0, 3, 3), (1, 1, 1), (5, 17, 33), (7, 64, 32), (50, 200, 131), (601, 70, 19), (257, 33, 577)],
)
def test_it_equals_the_product_of_the_rounded_numbers_and_no_row_depends_on_another(rows, outputs, inputs):
    weight = random(outputs, inputs)
    bias = random(outputs, seed=1)
    x = random(rows, inputs, seed=2) * random(rows, 1, seed=3).mul(3).exp()
    matrix = Int8Matrix(weight)
    rounded, scales = quantize_rows(weight)
    assert torch.equal(matrix.unpacked(), rounded * scales[:, None])
    assert torch.equal(quantize_rows(matrix.unpacked())[0], rounded)

    actual = matrix(x, bias=bias)
    expected = rounded_in_groups(x).double() @ matrix.unpacked().double().T + bias
    assert ((actual - expected).abs() <= 1e-5 * x.norm(dim=1, keepdim=True) + 1e-6).all()
    for row in range(0, rows, 4):
        assert torch.equal(matrix(x[row : row + 1], bias=bias)[0], actual[row])
    torch.testing.assert_close(matrix(x, add_to=bias.repeat(rows, 1)), actual)


@pytest.mark.parametrize("inputs", [512, 517, 3072, 65536])
def test_the_largest_sums_neither_saturate_nor_overflow(inputs):
    signs = torch.tensor([[1.0], [-1.0]])
    actual = Int8Matrix(signs.expand(2, inputs))(signs.expand(2, inputs))
    torch.testing.assert_close(actual, inputs * signs @ signs.T, rtol=1e-5, atol=0)


def test_an_outlier_leaves_the_other_groups_readable():
    x = random(4, 768)
    x[:, 0] = 500
    weight = random(64, 768, seed=1)
    weight[:, :128] = 0
    matrix = Int8Matrix(weight)
    expected = x @ matrix.unpacked().T
    assert (matrix(x) - expected).norm() < 0.02 * expected.norm()


def test_zeros_stay_zeros_and_what_is_not_finite_shows_in_its_row_alone():
    x = torch.ones(4, 21)
    x[0] = 0
    x[1, 20] = torch.nan
    x[2, 3] = torch.inf
    weight = torch.ones(3, 21)
    weight[0] = 0
    actual = Int8Matrix(weight)(x)
    assert not actual[0].any() and actual[1:3].isnan().all()
    torch.testing.assert_close(actual[3], torch.tensor([0.0, 21, 21]))
