"""What every operation promises on every backend, whatever it computes."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import fas.ops
from tests.ops.cases import CASES, PAIRS
from tests.ops.support import LAYOUTS, as_tuple, assert_identical, evaluate

GOLDEN = json.loads((Path(__file__).parents[1] / "fixtures/golden-ops.json").read_text())


@pytest.fixture(params=PAIRS, ids="-".join)
def pair(request):
    return request.param


@pytest.fixture
def backend(pair, use_backend):
    return use_backend(pair[1])


@pytest.fixture
def call(pair, backend):
    """The operation on this backend, and a maker of its inputs."""
    case = CASES[pair[0]]

    def inputs(batch=2, dtype=torch.float32):
        return [value.to(backend.device) for value in case.inputs(batch, dtype)]

    return partial(case.function, kernels=backend.name), inputs


def check_golden(name, kernels, device, dtype, tolerance):
    golden, tensor = GOLDEN[name], partial(torch.tensor, dtype=dtype, device=device)
    function = partial(getattr(fas.ops, name), kernels=kernels)
    found = evaluate(function, map(tensor, golden["inputs"].values()), [tensor(golden["output_gradient"])])
    for ours, expected in zip(found, map(tensor, [golden["output"], *golden["gradients"].values()]), strict=True):
        torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_numbers(every_backend, name):
    check_golden(name, every_backend.name, every_backend.device, torch.float32, 2e-6)
    if every_backend.name == "cpp":
        check_golden(name, "cpp", "cpu", torch.float64, 1e-13)


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_numbers_of_the_reference(name):
    check_golden(name, "reference", "cpu", torch.float64, 1e-13)


def test_opcheck(call):
    function, inputs = call
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fas":
                seen.append((op, args))
            return op(*args, **(kwargs or {}))

    with Record():
        evaluate(function, inputs())
    (forward, arguments), (backward, gradients) = seen
    torch.library.opcheck(forward, arguments)
    torch.library.opcheck(backward, tuple(a.detach() if torch.is_tensor(a) else a for a in gradients))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_of_inputs_and_gradients_do_not_matter(call, layout):
    function, inputs = call
    strided = [layout(value) for value in inputs()]
    upstream = [layout(torch.randn_like(output)) for output in as_tuple(function(*strided))]
    dense = [[value.clone(memory_format=torch.contiguous_format) for value in values] for values in (strided, upstream)]
    for found, expected in zip(evaluate(function, strided, upstream), evaluate(function, *dense), strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)  # BLAS may sum by alignment


def test_backward_twice_gives_the_same_bits_and_changes_no_input(call):
    function, inputs = call
    values = [value.requires_grad_() for value in inputs()]
    before = [value.detach().clone() for value in values]
    outputs = as_tuple(function(*values))
    upstream = [torch.randn_like(output) for output in outputs]
    first, second = (torch.autograd.grad(outputs, values, upstream, retain_graph=True) for _ in range(2))
    assert_identical(first, second)
    assert_identical(values, before)


@pytest.mark.parametrize("name", CASES)
def test_the_thread_count_changes_no_bit(name):
    function, inputs = partial(CASES[name].function, kernels="cpp"), CASES[name].inputs(300, torch.float32)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(evaluate(function, inputs))
    finally:
        torch.set_num_threads(threads)
    assert_identical(results[0], results[1])
    assert_identical(results[0], results[2])


def test_autocast_changes_nothing(call, backend):
    function, inputs = call
    values = inputs(dtype=torch.bfloat16)
    with torch.autocast(backend.device, torch.bfloat16):
        found = evaluate(function, values)
    assert_identical(found, evaluate(function, values))
    assert [gradient.dtype for gradient in found[-len(values) :]] == [value.dtype for value in values]


def test_compiles_as_one_graph_for_all_batch_sizes(call):
    function, inputs = call
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *values: function(*values), fullgraph=True, backend=counter)
    for batch in (3, 4, 7, 10):
        values = inputs(batch)
        assert_identical(evaluate(compiled, values), evaluate(function, values))
    assert counter.frame_count == 2  # the first size, and then any size


def test_compiles_with_inductor():
    def function(x, weight, centers, widths):
        y = fas.ops.cdc_histogram(x.sin(), weight, centers, widths)
        return fas.ops.style_loss(y.view(2, 1, 30, 8).cos())

    inputs = CASES["histogram"].inputs(2, torch.float32)
    torch.testing.assert_close(evaluate(torch.compile(function, fullgraph=True), inputs), evaluate(function, inputs))


def test_a_second_derivative_raises_instead_of_being_zero(call):
    function, inputs = call
    values = [value.requires_grad_() for value in inputs()]
    total = sum(output.square().sum() for output in as_tuple(function(*values)))
    (gradient,) = torch.autograd.grad(total, values[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()
