"""Offsets past 2^31, and more blocks than a grid's second axis holds."""

from functools import partial

import pytest
import torch

from fas.ops import cdc_histogram, style_loss
from tests.ops.support import evaluate, histogram_inputs


@pytest.fixture(
    params=[
        pytest.param("cpp", marks=pytest.mark.long),
        *(pytest.param(n, marks=pytest.mark.gpu) for n in ("triton", "cuda")),
    ]
)
def real_backend(request, use_backend):
    if request.param != "cpp":
        if not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 38 << 30:
            pytest.skip("needs a GPU with 40 GB")
        torch.cuda.empty_cache()
    return use_backend(request.param)


def test_histogram_past_two_to_the_31(real_backend):
    function = partial(cdc_histogram, kernels=real_backend.name)
    last, *parameters = histogram_inputs(1, 14, 14, 8, 1, torch.bfloat16, real_backend.device)
    x = last.new_zeros(2**31 // last.numel() + 2, 14, 14, 8)
    x[-1] = last[0]
    y, grad_x, *gradients = evaluate(function, [x, *parameters], [x])  # only the last map has a gradient
    for found, expected in zip(
        [y[-1:], grad_x[-1:], *gradients], evaluate(function, [last, *parameters], [last]), strict=True
    ):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_style_past_two_to_the_31(real_backend):
    function = partial(style_loss, kernels=real_backend.name)
    last = torch.randn(2, 1, 512, 16, dtype=torch.bfloat16, device=real_backend.device)
    samples = 2**31 // last.numel() + 1
    tokens = last.new_zeros(2, samples, 512, 16)
    tokens[:, -1:] = last
    loss, gradient = evaluate(function, [tokens], [torch.tensor(float(samples), device=last.device)])
    expected = evaluate(function, [last], [torch.tensor(1.0, device=last.device)])
    torch.testing.assert_close(loss * samples, expected[0], rtol=1e-4, atol=0)
    torch.testing.assert_close(gradient[:, -1:], expected[1], rtol=0, atol=2**-7 * float(expected[1].abs().max()))
