"""The operations of a frozen block: the junction and attention."""

import random
from functools import partial

import pytest
import torch

from fas.errors import FasError
from fas.ops.attention import attention
from tests.conftest import CPP, TRITON
from tests.ops.cases import CASES, call_junction, junction_inputs
from tests.ops.support import DTYPES, assert_accurate


def check(function, backend, inputs):
    inputs = [value.to(backend.device) for value in inputs]
    assert_accurate(partial(function, kernels=backend.name), partial(function, kernels="reference"), inputs)


@pytest.mark.parametrize("name", [*CPP, TRITON])
class TestJunction:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_vit_shape(self, use_backend, name, dtype):
        backend = use_backend(name)
        check(call_junction, backend, junction_inputs(1 if backend.emulated else 3, dtype, 50, 1, 192))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_sums_over_many_tokens(self, use_backend, name, dtype):
        check(call_junction, use_backend(name), junction_inputs(3, dtype, 45))

    @pytest.mark.parametrize(
        "without", [("scale", "mask"), ("branch", "hidden", "up", "mask"), ("down",), ("hidden", "up", "mask", "down")]
    )
    def test_absent_parts(self, use_backend, name, without):
        check(partial(call_junction, without=without), use_backend(name), junction_inputs(2, torch.float32))

    def test_any_shape(self, use_backend, name):
        backend = use_backend(name)
        choose = random.Random(0)
        for _ in range(40 if backend.name == "cpp" else 6):
            limits = (1, 4), (0, 3), (0, 30), (8, 150), (1, 64), (1, 64)
            batch, prefix, patches, *widths = (choose.randint(*each) for each in limits)
            tokens = max(1, prefix + patches)
            check(call_junction, backend, junction_inputs(batch, torch.float32, tokens, prefix, *widths))

    @pytest.mark.parametrize("used", range(4))
    def test_outputs_that_no_loss_reads(self, use_backend, name, used):
        check(
            lambda *inputs, kernels: call_junction(*inputs, kernels=kernels)[used],
            use_backend(name),
            junction_inputs(2, torch.float32),
        )


@pytest.mark.parametrize("name", CPP)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 197, 3, 64), (1, 1, 1, 1), (1, 16, 2, 80), (2, 33, 1, 7), (1, 300, 1, 32)])
def test_attention(use_backend, name, dtype, shape):
    batch, tokens, heads, size = shape
    check(attention, use_backend(name), [(2 * torch.randn(batch, tokens, 3, heads, size)).to(dtype)])


@pytest.mark.parametrize("name", ["junction", "attention", "layers"])
def test_gradcheck_on_the_real_kernel(name):
    inputs = [value.requires_grad_() for value in CASES[name].inputs(1, torch.float64)]
    assert torch.autograd.gradcheck(partial(CASES[name].function, kernels="cpp"), inputs)


def test_a_wrong_shape_is_refused():
    branch, *rest = junction_inputs(2, torch.float32)
    with pytest.raises(FasError, match=r"expected torch.float32 \[2, 7, 40\]"):
        call_junction(branch[:1], *rest, kernels="cpp")
