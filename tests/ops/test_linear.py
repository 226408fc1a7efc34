"""The frozen layers' products on a CPU."""

import random
from functools import partial

import pytest
import torch

from fas.errors import FasError
from fas.models.precision import has_int8
from fas.ops import native
from fas.ops.frozen import Layer, frozen_layers
from tests.conftest import CPP, Backend
from tests.ops.cases import call_layers
from tests.ops.support import DTYPES, assert_accurate, assert_identical, evaluate

needs_int8 = pytest.mark.skipif(not has_int8(), reason="needs VNNI")


def check(function, backend, inputs):
    inputs = [value.to(backend.device) for value in inputs]
    assert_accurate(partial(function, kernels=backend.name), partial(function, kernels="reference"), inputs)


@pytest.mark.parametrize("name", CPP)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "quick"), [(0, False), (67, False), (132, False), (132, True)])
def test_layers(use_backend, name, dtype, hidden, quick):
    check(partial(call_layers, hidden=hidden, quick=quick), use_backend(name), [torch.randn(3, 99, 20).to(dtype) / 2])


def test_layers_of_any_shape():
    choose = random.Random(0)
    for _ in range(30):
        rows, width, hidden = choose.randint(1, 1300), 4 * choose.randint(1, 40), 4 * choose.randint(0, 40)
        check(partial(call_layers, hidden=hidden), Backend("cpp"), [torch.randn(rows, width).bfloat16() / 4])


@pytest.mark.parametrize("name", [name for name in CPP if name in ("cpp-avx2", "cpp-avx512")])
def test_fp32_layers_of_any_shape_and_on_any_number_of_threads(use_backend, monkeypatch, name):
    choose, backend = random.Random(0), use_backend(name)
    for _ in range(20):
        function = partial(call_layers, hidden=choose.randint(0, 800))
        inputs = [torch.randn(choose.randint(1, 500), choose.randint(1, 800)) / 16]
        check(function, backend, inputs)
        expected = evaluate(function := partial(function, kernels="cpp"), inputs)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", partial(int, choose.randint(1, 64)))
            assert_identical(evaluate(function, inputs), expected)


@pytest.mark.parametrize("name", CPP)
def test_gelu_is_exact_in_its_tail_where_most_channels_lie(use_backend, name):
    x, same = torch.linspace(-6, -2, 4000).view(-1, 1), Layer(torch.ones(1, 1), None)
    found = frozen_layers(x, same, same, kernels=use_backend(name).name)
    torch.testing.assert_close(found.double(), torch.nn.functional.gelu(x.double()), rtol=0, atol=3e-8)


@pytest.mark.parametrize("change", [lambda w: w.mul_(2), lambda w: w.data.mul_(2), lambda w: w[3, 0].add_(5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_changed_weight_is_seen(change, dtype):
    x, layer = torch.randn(4, 80).to(dtype), Layer(torch.randn(6, 80).to(dtype), None)
    frozen_layers(x, layer)
    change(layer.weight)
    torch.testing.assert_close(frozen_layers(x, layer), x @ layer.weight.T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_reaches_no_product_without_onednn(use_backend, monkeypatch, dtype):
    use_backend("cpp-baseline")
    monkeypatch.setattr("fas.ops.private.onednn_runs", lambda _: False)
    function, inputs = partial(call_layers, kernels="cpp"), [torch.randn(9, 16).to(dtype) / 4]
    with torch.autocast("cpu", torch.bfloat16):
        found = evaluate(function, inputs)
    assert_identical(found, evaluate(function, inputs))


def test_a_weight_that_wants_a_gradient_is_refused():
    with pytest.raises(FasError, match="gives the backbone no gradient"):
        frozen_layers(torch.randn(4, 8), Layer(torch.randn(6, 8, requires_grad=True), None))


@pytest.mark.parametrize(("change", "message"), [({"row": 1}, "unknown argument"), ({"rows": None}, "argument rows")])
def test_a_kernel_refuses_a_misnamed_argument(change, message):
    fields = {"rows": 0, "columns": 1, "dtype": torch.float32} | change
    with pytest.raises(TypeError, match=message):
        native.cpu("quantize", {name: value for name, value in fields.items() if value is not None})


@needs_int8
@pytest.mark.parametrize("name", CPP)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "hidden", "quick"), [(45, 67, False), (44, 132, False), (44, 132, True)])
def test_int8_is_close_and_keeps_rows_apart(use_backend, name, dtype, width, hidden, quick):
    function = partial(call_layers, kernels=use_backend(name).name, hidden=hidden, quick=quick)
    x = (torch.randn(30, width) * torch.logspace(-2, 0, 30)[:, None]).to(dtype)
    (y, _), (exact, _) = evaluate(partial(function, int8=True), [x]), evaluate(function, [x.double()])
    assert 1e-4 < ((y - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.03
    x[5, 7] = float("nan")
    poisoned = function(x, int8=True)
    assert poisoned[5].isnan().all()
    assert torch.equal(poisoned[6:], y[6:])
