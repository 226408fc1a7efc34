"""The shortcut gives the first token of whole attention."""

import pytest
import torch
import torch.nn.functional as F

from fas.errors import FasError
from fas.ops import attention, native
from fas.ops.class_attention import class_attention
from fas.ops.frozen import Layer


def whole(x, weight, bias, heads):
    return attention.reference(F.linear(x, weight, bias).unflatten(2, (3, heads, -1)))[:, 0].flatten(1)


@pytest.mark.parametrize("instruction_set", native.cpu_extension().instruction_sets)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "dim", "heads", "size", "has_bias"),
    [(197, 192, 3, 64, True), (1, 7, 1, 5, True), (19, 50, 2, 23, False)],
)
def test_it_is_as_accurate_as_torch(tokens, dim, heads, size, has_bias, dtype, instruction_set, use_backend):
    use_backend(f"cpp-{instruction_set}")
    torch.manual_seed(0)
    x = torch.randn(tokens, 3, dim).transpose(0, 1).to(dtype)
    weight = (2 * torch.randn(3 * heads * size, dim) / dim**0.5).to(dtype)
    bias = torch.randn(len(weight)).to(dtype) if has_bias else None
    exact = whole(x.double(), weight.double(), bias.double() if has_bias else None, heads)
    found = class_attention(x, Layer(weight, bias), heads, kernels="cpp")
    rounding = (32 if dtype is torch.float64 else 4) * torch.finfo(dtype).eps * exact.abs().max()
    assert found.dtype is dtype
    assert (found - exact).abs().max() <= 2 * (whole(x, weight, bias, heads) - exact).abs().max() + rounding


@pytest.mark.parametrize(("weight", "bias", "heads"), [((12, 5), 12, 2), ((12, 4), 11, 2), ((12, 4), 12, 3)])
def test_shapes_that_do_not_fit_are_refused(weight, bias, heads):
    with pytest.raises(FasError, match="class_attention"):
        class_attention(torch.ones(1, 2, 4), Layer(torch.ones(weight), torch.ones(bias)), heads)
