import random
from functools import partial

import pytest
import torch

from fas.errors import FasError
from fas.ops import cdc_histogram, histogram
from tests.ops.support import DTYPES, LAYOUTS, assert_accurate, evaluate, histogram_inputs


def check(backend, inputs, theta=0.7, draws=1):
    ours = partial(cdc_histogram, theta=theta, kernels=backend.name)
    assert_accurate(ours, partial(histogram.reference, theta=theta), inputs, draws=draws)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_papers_shape(every_backend, dtype):
    check(every_backend, histogram_inputs(2, 14, 14, 8, 1, dtype, every_backend.device))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1, 1), (2, 1, 19, 3, 2), (1, 33, 1, 5, 1), (1, 17, 16, 12, 3), (1, 2, 3, 64, 16)]
)
def test_edge_shapes(every_backend, shape):
    check(every_backend, histogram_inputs(*shape, device=every_backend.device))


@pytest.mark.parametrize("shape", [(1, 150, 41, 16, 4), (2, 37, 37, 64, 16), (700, 5, 6, 8, 1), (1, 19, 3000, 4, 2)])
def test_maps_in_several_bands_and_batches_in_groups(every_backend, shape):
    if every_backend.emulated:
        pytest.skip("too large to emulate")
    check(every_backend, histogram_inputs(*shape, device=every_backend.device))


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_gpu_program_that_takes_several_tiles(name, use_backend, monkeypatch):
    backend = use_backend(name)
    if name == "triton":
        monkeypatch.setattr("fas.triton_kernels.histogram.MAX_GROUPS", 2)
    else:
        monkeypatch.setattr(histogram.native.cuda_module(), "histogram_groups", lambda *_: 2)
    check(backend, histogram_inputs(5, 7, 9, 8, 2, device=backend.device))


def test_any_shape_type_and_layout(every_backend):
    choose = random.Random(0)
    for _ in range(60 if every_backend.name == "cpp" else 6):
        shape = [choose.randint(1, most) for most in (3, 18, 18, 20, 4)]
        inputs = histogram_inputs(*shape, choose.choice(DTYPES), every_backend.device)
        strided = list(map(choose.choice(LAYOUTS), inputs))
        check(every_backend, strided, choose.choice([0, 0.7, 1.0]), draws=1 if every_backend.emulated else 4)


@pytest.mark.parametrize("shape", [(2, 4, 5, 3, 2), (1, 3, 3, 8, 1)])
def test_gradcheck_on_the_real_kernel(shape):
    inputs = [t.requires_grad_() for t in histogram_inputs(*shape, torch.float64)]
    assert torch.autograd.gradcheck(partial(cdc_histogram, kernels="cpp"), inputs)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_an_empty_input_has_zero_gradients(backend, shape):
    y, *gradients = evaluate(
        partial(cdc_histogram, kernels=backend.name), histogram_inputs(*shape, 3, 2, device=backend.device)
    )
    assert y.shape == (*shape, 6)
    assert not any(gradient.any() for gradient in gradients)


def test_huge_values_give_zero_and_nan_spreads_only_to_its_neighbours(every_backend):
    x, *rest = histogram_inputs(2, 9, 9, 8, 1, device=every_backend.device)
    x[0] *= 1e12
    x[1, 4, 8, 0] = float("nan")
    y = cdc_histogram(x, *rest, kernels=every_backend.name)
    assert not y[0].any()
    assert torch.equal(y.isnan().cpu(), histogram.reference(x.cpu(), *(t.cpu() for t in rest), 0.7).isnan())


@pytest.mark.parametrize(
    ("position", "value", "kind", "message"),
    [
        (0, torch.zeros(4, 4, 8), FasError, r"x must have shape \[B, H, W, C\]"),
        (0, torch.zeros(1, 8, 4, 4), FasError, r"read as \[B, H, W, C\]"),
        (0, torch.zeros(1, 4, 4, 8, dtype=torch.int32), TypeError, "x must be dense float32"),
        (0, torch.zeros(1, 4, 4, 8).to_sparse(), TypeError, "x must be dense"),
        (1, torch.zeros(8, 8, 5, 5), FasError, "weight must have shape"),
        (1, torch.zeros(8, 8, 3, 3, device="meta"), FasError, "weight is on meta"),
        (2, torch.zeros(8), FasError, "centers and widths"),
        (3, torch.zeros(8, 2), FasError, "centers and widths"),
        (3, [1.0], TypeError, "widths must be a tensor"),
    ],
)
def test_a_wrong_argument_is_named(position, value, kind, message):
    inputs = histogram_inputs(1, 4, 4, 8, 1)
    inputs[position] = value
    with pytest.raises(kind, match=message):
        cdc_histogram(*inputs)


@pytest.mark.parametrize(("channels", "bins"), [(65, 1), (8, 17), (8, 0)])
def test_the_limits_are_stated(channels, bins):
    with pytest.raises(FasError, match="1 to 64 channels and 1 to 16 bins"):
        cdc_histogram(*histogram_inputs(1, 2, 2, channels, bins))
