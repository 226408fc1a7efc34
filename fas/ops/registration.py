"""Makes a kernel launcher a PyTorch operator, without paying for the dispatcher in eager mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def operator(
    name: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers `kernel` as `torch.ops.fas.<name>` and returns the function to call it by.

    Compilers and tracers get the registered operator. Eager calls go straight to the kernel, since the
    dispatcher would cost as much as a small kernel does. `save(ctx, inputs, output)` and `backward`
    serve both routes.
    """
    definition = torch.library.custom_op(f"fas::{name}", kernel, mutates_args=())
    definition.register_fake(fake)
    registered = with_gradient = getattr(torch.ops.fas, name).default  # raises if differentiated

    if save and backward:
        definition.register_autograd(backward, setup_context=save)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = kernel(*inputs)
            save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        with_gradient = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch.jit.is_tracing():
            return registered(*inputs)
        needs_gradient = False
        for value in inputs:
            if type(value) in _PLAIN:
                needs_gradient |= value.requires_grad
            elif type(value) not in (float, str, int, bool) and isinstance(value, torch.Tensor):
                return registered(*inputs)  # a subclass may have no memory of its own
        return with_gradient(*inputs) if needs_gradient and torch.is_grad_enabled() else kernel(*inputs)

    return call
