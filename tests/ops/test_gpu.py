"""What only a real GPU can show."""

from functools import partial

import pytest
import torch

from tests.ops.cases import CASES, PAIRS
from tests.ops.support import assert_identical, evaluate

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=[pair for pair in PAIRS if pair.marks], ids="-".join)
def call(request):
    """Runs the operation forward and backward, with no copy from the host. Returns that and its inputs."""
    case, kernels = CASES[request.param[0]], request.param[1]

    def make(device="cuda"):
        function = partial(case.function, kernels=kernels)
        inputs = [value.to(device) for value in case.inputs(64, torch.float32)]
        upstream = evaluate(function, inputs)[: -len(inputs)]
        return partial(evaluate, function, inputs, upstream), inputs

    return make


@pytest.mark.parametrize("name", ["histogram", "style-channels", "junction"])
def test_the_reference_itself_is_right_on_a_gpu(name):
    """The accuracy rule would pass anything if PyTorch's own error there were large."""
    function, inputs = partial(CASES[name].function, kernels="reference"), CASES[name].inputs(4, torch.float64)
    found = evaluate(function, [value.cuda() for value in inputs])
    torch.testing.assert_close(found, evaluate(function, inputs), check_device=False)


def test_runs_on_the_callers_stream(call):
    run, inputs = call()
    expected, values = run(), inputs[0].clone()
    inputs[0].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would read the zeros meanwhile
        inputs[0].copy_(values)
        found = run()
    torch.cuda.synchronize()
    assert_identical(found, expected)


def test_replays_in_a_cuda_graph(call):
    """A capture also fails on any wait for the host."""
    run, inputs = call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    inputs[0].mul_(0.5)
    graph.replay()
    assert_identical(found, run())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(call):
    run, inputs = call("cuda:1")
    found = run()
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(inputs[0].device):
        assert_identical(found, run())
