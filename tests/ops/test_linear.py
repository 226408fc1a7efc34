"""The frozen layers' products on a CPU."""

import importlib
import random
from functools import partial

import pytest
import torch

from fas.errors import FasError
from fas.ops import native
from fas.ops.frozen import Layer, frozen_layers
from tests.conftest import CPP, Backend
from tests.ops.cases import call_layers
from tests.ops.support import DTYPES, assert_accurate, assert_identical, evaluate

WITH_INT8 = [f"cpp-{name}" for name in importlib.import_module("fas._cpu").instruction_sets if name != "baseline"]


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


def row_errors(found, exact):
    return (found - exact).norm(dim=1) / exact.norm(dim=1)


def int8_errors(x, first, second=None, quick=False):
    """The worst relative error of a row, in the output and in the gradient."""
    function = partial(frozen_layers, first=first, second=second, quick=quick, kernels="cpp")
    found, exact = evaluate(partial(function, int8=True), [x]), evaluate(function, [x.double()])
    return [row_errors(*pair).max() for pair in zip(found, exact, strict=True)]


def random_layer(outputs, inputs, dtype=torch.float32):
    return Layer((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), None)


@pytest.mark.parametrize("name", WITH_INT8)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "hidden", "quick"), [(45, 67, False), (192, 512, False), (250, 384, True)])
def test_int8_is_close_in_both_passes(use_backend, name, dtype, width, hidden, quick):
    use_backend(name)
    x = (torch.randn(31, width) * torch.logspace(-2, 0, 31)[:, None]).to(dtype)
    for error in int8_errors(x, random_layer(hidden, width, dtype), random_layer(width, hidden, dtype), quick):
        assert 4e-3 < error < 0.03


@pytest.mark.parametrize("name", WITH_INT8)
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_int8_keeps_rows_apart(use_backend, name, poison):
    function = partial(call_layers, kernels=use_backend(name).name, hidden=132, int8=True)
    x = torch.randn(30, 300)
    y = function(x)
    x[5, 7] = poison
    poisoned = function(x)
    assert poisoned[5].isnan().all()
    assert torch.equal(poisoned[6:], y[6:])


@pytest.mark.parametrize("name", WITH_INT8)
def test_int8_bears_an_outlying_channel_and_a_shared_mean(use_backend, name):
    use_backend(name)
    x, layer = torch.randn(20, 256), random_layer(256, 256)
    assert int8_errors(x + 3, layer)[0] < 0.02
    x[:, 9], layer.weight[:, 9] = 60, 0  # unrotated, the other channels would err by 7%
    assert int8_errors(x, layer)[0] < 0.05


@pytest.mark.parametrize("name", WITH_INT8)
def test_int8_never_saturates(use_backend, name):
    """A token that equals an output's weights has its largest codes just where they have theirs."""
    use_backend(name)
    impulses = torch.eye(256)  # each rotates into values of one size
    found = frozen_layers(impulses, Layer(impulses.clone(), None), int8=True)
    torch.testing.assert_close(found, impulses, rtol=0, atol=0.01)


@pytest.mark.parametrize("name", WITH_INT8)
def test_int8_of_any_shape_and_on_any_number_of_threads(use_backend, monkeypatch, name):
    choose = random.Random(0)
    use_backend(name)
    for _ in range(10):
        x = torch.randn(choose.randint(1, 600), choose.randint(40, 600))
        weight = random_layer(choose.randint(40, 300), x.shape[1]).weight
        assert max(int8_errors(x, Layer(weight, None))) < 0.03
        expected = evaluate(partial(frozen_layers, first=Layer(weight, None), int8=True), [x])
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", partial(int, choose.randint(1, 64)))
            found = evaluate(partial(frozen_layers, first=Layer(weight.clone(), None), int8=True), [x])
        assert_identical(found, expected)


@pytest.mark.skipif("cpp-avx512_bf16" not in CPP, reason="as every processor with AMX has")
def test_int8_is_the_same_through_onednn(use_backend, monkeypatch):
    use_backend("cpp-avx512_bf16")
    function, inputs = partial(call_layers, kernels="cpp", hidden=132, int8=True), [torch.randn(30, 45).bfloat16()]
    monkeypatch.setattr("fas.ops.private.has_amx", lambda: False)
    expected = evaluate(function, inputs)
    monkeypatch.setattr("fas.ops.private.has_amx", lambda: True)
    assert_identical(evaluate(function, inputs), expected)


@pytest.mark.parametrize("name", WITH_INT8[:1])
def test_int8_sees_a_changed_weight_in_both_passes(use_backend, name):
    use_backend(name)
    x, layer = torch.randn(4, 80), random_layer(70, 80)
    function = partial(frozen_layers, first=layer, int8=True)
    before = evaluate(function, [x])
    layer.weight.data.mul_(2)
    assert_identical(evaluate(function, [x]), [2 * each for each in before])


def test_int8_is_refused_without_its_instructions(use_backend, monkeypatch):
    monkeypatch.setattr("fas.ops.private.has_vnni", lambda: False)
    with pytest.raises(FasError, match="AVX2"):
        call_layers(torch.randn(4, 8), kernels=use_backend("cpp-baseline").name, int8=True)


@pytest.mark.parametrize("name", CPP)
@pytest.mark.parametrize("quick", [False, True])
def test_gelu_in_bf16_is_within_its_rounding_everywhere(use_backend, name, quick):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, 1e-20])]).bfloat16()[:, None].repeat(1, 4)
    same = Layer(torch.eye(4).bfloat16(), None)
    function = partial(frozen_layers, first=same, second=same, quick=quick, kernels=use_backend(name).name)
    x.requires_grad_()
    found, exact = function(x), function(x.double(), kernels="reference")
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=3e-5)
    (slopes,), (exact_slopes,) = (torch.autograd.grad(y.sum(), x) for y in (found, exact))
    torch.testing.assert_close(slopes, exact_slopes, rtol=2**-7, atol=1e-4)
    assert function(torch.full_like(x[:1], float("nan"))).isnan().all()
