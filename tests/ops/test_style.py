import random
from functools import partial

import pytest
import torch

from fas.errors import FasError
from fas.ops import style, style_loss
from tests.ops.support import DTYPES, LAYOUTS, assert_accurate, error, evaluate, expanded

CHANNEL_SPACE, TOKEN_SPACE = (3, 2, 40, 70), (3, 2, 5, 130)
BOTH_SPACES = pytest.mark.parametrize("shape", [CHANNEL_SPACE, TOKEN_SPACE])


def check(backend, tokens):
    ours = partial(style_loss, kernels=backend.name)
    # style_loss may err by 1e-4. Only cuBLAS and tensor cores, whose order of summing is their own, use that.
    assert_accurate(ours, style.reference, [tokens], allowance=0 if backend.name == "cpp" else 1e-4)
    assert ours(tokens).item() == pytest.approx(style.reference(tokens.double()).item(), rel=1e-4, abs=0)
    assert ours(tokens).dtype is torch.float32
    assert ours(tokens) == ours(tokens.detach().requires_grad_())  # with and without keeping coefficients


@BOTH_SPACES
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shared_mean", [0, 10])
def test_accuracy(every_backend, shape, dtype, shared_mean):
    check(every_backend, (torch.randn(shape) + shared_mean * torch.randn(shape[-1])).to(every_backend.device, dtype))


@pytest.mark.parametrize(
    "shape", [(3, 8, 196, 768), (5, 2, 196, 384), (2, 1, 700, 65), (2, 1, 150, 1030), (4, 300, 3, 5)]
)
@pytest.mark.parametrize("shared_mean", [0, 30])
def test_large_shapes(every_backend, shape, shared_mean):
    if every_backend.emulated:
        pytest.skip("too large to emulate")
    check(every_backend, (torch.randn(shape) + shared_mean * torch.randn(shape[-1])).to(every_backend.device))


@pytest.mark.parametrize("channels", [129, 200, 300])
def test_triton_tiles_cover_the_triangle(use_backend, channels):
    backend = use_backend("triton")
    check(backend, torch.randn(2, 1, 3, channels, device=backend.device))


def test_any_shape_type_and_layout(every_backend):
    choose = random.Random(0)
    for _ in range(60 if every_backend.name == "cpp" else 6):
        shape = [choose.randint(*limits) for limits in ((2, 5), (1, 3), (1, choose.choice([4, 40])), (1, 140))]
        layout = choose.choice([layout for layout in LAYOUTS if layout is not expanded])
        check(every_backend, layout(torch.randn(shape).to(every_backend.device, choose.choice(DTYPES))))


@pytest.mark.parametrize("shape", [(2, 3, 2, 86), (5, 3, 3, 49), (2, 3, 1, 136), (5, 1, 15, 140)])
def test_few_tokens_of_many_channels(shape):
    """The equations' own sums are short here, so the rule allows little error."""
    for _ in range(25):
        assert_accurate(partial(style_loss, kernels="cpp"), style.reference, [torch.randn(shape)])


def test_nearly_equal_domains_do_not_cancel_in_token_space():
    tokens = torch.randn(1, 2, 20, 200) + 5 + 1e-4 * torch.randn(3, 2, 20, 200)
    found = evaluate(partial(style_loss, kernels="cpp"), [tokens])
    for ours, exact in zip(found, evaluate(style.reference, [tokens.double()]), strict=True):
        assert error(ours, exact) < 1e-5 * exact.abs().max()


@BOTH_SPACES
def test_equal_domains_give_exactly_zero(every_backend, shape):
    tokens = expanded(torch.randn(shape, device=every_backend.device) + 3)
    loss, gradient = evaluate(partial(style_loss, kernels=every_backend.name), [tokens])
    assert loss == 0
    assert not gradient.any()


def test_reordered_tokens_never_give_a_negative_loss(backend):
    for _ in range(8):
        tokens = torch.randn(1, 6, 64, device=backend.device)
        assert 0 <= style_loss(torch.stack([tokens, tokens.flip(1)]), kernels=backend.name) < 1e-6


@pytest.mark.parametrize("shape", [(1, 2, 3, 4), (0, 2, 3, 4), (3, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_nothing_to_compare_gives_zero(backend, shape):
    tokens = torch.full(shape, float("inf"), dtype=torch.bfloat16, device=backend.device)
    loss, gradient = evaluate(partial(style_loss, kernels=backend.name), [tokens])
    assert (loss.item(), loss.dtype) == (0, torch.float32)
    assert not gradient.any()


@pytest.mark.parametrize("shape", [(3, 2, 5, 4), (3, 2, 2, 9)])
def test_gradcheck_on_the_real_kernel(shape):
    tokens = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(partial(style_loss, kernels="cpp"), [tokens])


def test_a_wrong_argument_is_named():
    with pytest.raises(FasError, match=r"\[D, n, N, C\], not \[2, 3, 4\]"):
        style_loss(torch.zeros(2, 3, 4))
    with pytest.raises(TypeError, match="tokens must be dense float32"):
        style_loss(torch.zeros(2, 3, 4, 5, dtype=torch.uint8))
