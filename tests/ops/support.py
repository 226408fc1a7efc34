"""Inputs for the operations, and the accuracy rule that every kernel is held to."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROUNDING_UNITS = 4


def histogram_inputs(batch, height, width, channels, bins, dtype=torch.float32, device="cpu"):
    parameters = torch.float64 if dtype is torch.float64 else torch.float32
    weight = torch.randn(channels, channels, 3, 3) / (3 * channels**0.5)
    others = weight, torch.randn(channels, bins) / 2, torch.randn(channels, bins) / 2 + 1
    x = torch.randn(batch, height, width, channels)
    return [x.to(device, dtype), *(value.to(device, parameters) for value in others)]


def as_tuple(outputs):
    return tuple(o for o in outputs if o is not None) if isinstance(outputs, tuple) else (outputs,)


def evaluate(function, inputs, upstream=None, seed=1):
    """The outputs, then the gradient of each input. `upstream` defaults to fixed noise, exact in every type."""
    inputs = [value.detach().requires_grad_() for value in inputs]
    outputs = as_tuple(function(*inputs))
    if upstream is None:
        generator = torch.Generator().manual_seed(seed)
        noise = [torch.randint(-63, 64, output.shape, generator=generator) * 2 + 1 for output in outputs]
        upstream = [(value / 64).to(output) for value, output in zip(noise, outputs, strict=True)]
    return [
        *(output.detach() for output in outputs),
        *torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True),
    ]


def error(found, exact):
    return float((found.cpu().double() - exact).abs().max()) if exact.numel() else 0.0


def assert_accurate(function, reference, inputs, allowance=0, draws=1):
    """At most twice the error of PyTorch's own operations in the same type, plus a few units of rounding.

    `allowance` is a relative error that passes in any case. Errors are the worst over `draws` upstream gradients:
    a few numbers that are each a long sum say too little about PyTorch's own error.
    """

    def results(of, values):
        return [
            torch.stack(each) for each in zip(*(evaluate(of, values, seed=1 + n) for n in range(draws)), strict=True)
        ]

    ours = results(function, inputs)
    exact = results(reference, [value.cpu().double() for value in inputs])
    plain = results(reference, [value.to(inputs[0].dtype) for value in inputs])
    for i, (found, expected, theirs) in enumerate(zip(ours, exact, plain, strict=True)):
        assert found.shape == expected.shape
        size, limits = error(torch.zeros(()), expected), torch.finfo(found.dtype)
        allowed = 2 * error(theirs, expected) + ROUNDING_UNITS * limits.eps * max(size, limits.tiny)
        assert error(found, expected) <= max(allowed, allowance * size), f"result {i}, of size {size:.2g}"


def assert_identical(found, expected):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)


def sliced(tensor):
    return torch.stack([tensor, tensor + 1], -1)[..., 0]


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def expanded(tensor):
    return tensor[:1].expand_as(tensor) if tensor.dim() else tensor


LAYOUTS = [sliced, transposed, misaligned, expanded]
