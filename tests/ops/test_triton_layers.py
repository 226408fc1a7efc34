"""The frozen layers under the `triton` backend. tests/ops/test_linear.py has the CPU's."""

from functools import partial

import pytest
import torch

from fas.errors import FasError
from fas.ops.frozen import Layer, frozen_layers
from tests.ops.cases import call_layers
from tests.ops.support import DTYPES, LAYOUTS, assert_accurate, assert_identical, evaluate

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(use_backend):
    return use_backend("triton").device


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize(("width", "hidden"), [(128, 256), (20, 67)], ids=["whole tiles", "ragged"])
def test_an_mlp(device, dtype, quick, width, hidden):
    function = partial(call_layers, hidden=hidden, quick=quick)
    x = (torch.randn(3, 47, width) / width**0.5).to(device, dtype)
    assert_accurate(partial(function, kernels="triton"), partial(function, kernels="reference"), [x])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")
@pytest.mark.parametrize("quick", [False, True])
def test_the_mlp_of_vit_b(device, quick):
    function = partial(call_layers, hidden=3072, quick=quick)
    x = (torch.randn(6, 197, 768) / 28).to(device, torch.bfloat16)
    assert_accurate(partial(function, kernels="triton"), partial(function, kernels="reference"), [x])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_and_weights_in_any_layout(device, layout):
    """Small whole numbers, whose sums are exact in any order."""
    shapes = (5, 64), (128, 64), (128,), (64, 128)
    values = [layout(torch.randint(-1, 2, shape).to(device, torch.bfloat16)) for shape in shapes]

    def results(x, first, bias, second):
        mlp = partial(frozen_layers, first=Layer(first, bias), second=Layer(second, None), kernels="triton")
        return evaluate(mlp, [x])

    torch.testing.assert_close(results(*values), results(*(value.contiguous().clone() for value in values)))


def test_only_the_derivative_is_saved_and_inference_gives_the_same(device):
    x, saved = torch.randn(5, 64, device=device).bfloat16().requires_grad_(), []
    function = partial(call_layers, x, hidden=128, quick=True, kernels="triton")
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = function()
    assert [tuple(tensor.shape) for tensor in saved if len(tensor) == len(x)] == [(5, 128)]
    with torch.no_grad():
        assert_identical([function()], [y])


def test_gelu_is_exact_in_its_tail_where_most_channels_lie(device):
    x, same = torch.linspace(-6, -2, 4000, device=device).view(-1, 1), Layer(torch.ones(1, 1, device=device), None)
    found = frozen_layers(x, same, same, kernels="triton")
    torch.testing.assert_close(found.double(), torch.nn.functional.gelu(x.double()), rtol=0, atol=5e-8)


def test_8_bits_are_refused(device):
    with pytest.raises(FasError, match="needs the cpp kernels"):
        call_layers(torch.randn(2, 8, device=device), kernels="triton", int8=True)
