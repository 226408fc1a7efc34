"""Makes a kernel launcher a PyTorch operator whose arguments, saved values and gradients all go by name."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fas.ops import private

Named = dict[str, Any]

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), float, str, int, bool, torch.dtype})


def operator(
    name: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[[Named, Any], Named] | None = None,
    backward: Callable[..., Named] | None = None,
    results: int = 1,
) -> Callable[..., Any]:
    """Registers `kernel` as `torch.ops.fas.<name>`, and returns the function to call it by, with keywords.

    Compilers and tracers get the registered operator. Eager calls go straight to the kernel, since the
    dispatcher would cost as much as a small kernel does.

    Args:
        fake: allocates the outputs, from the same keywords.
        save: from the inputs and the output to what the backward pass needs.
        backward: from that and the gradient of each result, which is None if unused, to the inputs' gradients.
        results: how many outputs are differentiable. The rest serve only the backward pass.
    """
    names = list(inspect.signature(kernel).parameters)
    definition = torch.library.custom_op(f"fas::{name}", kernel, mutates_args=())
    definition.register_fake(lambda *inputs: fake(**dict(zip(names, inputs, strict=True))))
    registered = getattr(torch.ops.fas, name).default
    differentiable = registered  # which raises in the backward pass
    if save and backward:
        remember, differentiate = _autograd(names, save, backward, results)
        definition.register_autograd(differentiate, setup_context=remember)
        differentiable = _eager_function(name, kernel, remember, differentiate)

    def call(**inputs: Any) -> Any:
        if torch.compiler.is_compiling() or private.in_dispatch_mode() or torch.jit.is_tracing():
            return registered(**inputs)
        if not _PLAIN_TYPES.issuperset(map(type, inputs.values())):
            return registered(**inputs)  # a subclass of Tensor may have no memory of its own
        if torch.is_grad_enabled() and needs_gradient(*inputs.values()):
            return differentiable(*[inputs[name] for name in names])
        return kernel(**inputs)

    return call


def needs_gradient(*values: Any) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def _autograd(
    names: list[str], save: Callable[[Named, Any], Named], backward: Callable[..., Named], results: int
) -> tuple[Callable[..., None], Callable[..., Any]]:
    """The two functions that autograd calls, by position."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = save(dict(zip(names, inputs, strict=True)), output)
        tensors = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.tensor_names = list(tensors)
        ctx.others = {name: value for name, value in saved.items() if name not in tensors}
        ctx.set_materialize_grads(False)
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[results:])

    def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found: Named = {}
        if any(grad is not None for grad in grads[:results]):
            saved = ctx.others | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
            found = backward(saved, *grads[:results])
        needed = zip(names, ctx.needs_input_grad, strict=True)
        return tuple(found.get(name) if wanted else None for name, wanted in needed)

    return remember, differentiate


def _eager_function(
    name: str, kernel: Callable[..., Any], remember: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = kernel(*inputs)
        remember(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    return type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]
