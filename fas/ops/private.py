"""Every use of something private to torch. tests/ops/test_private.py says when one has changed or gone."""

import functools
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch, _pytree

_ROWS_HINT = 1024  # oneDNN picks a layout by the rows to come


def in_dispatch_mode() -> bool:
    return _python_dispatch.is_in_torch_dispatch_mode()


def in_transform() -> bool:
    """Of `torch.func`, or in forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


# Recording torch's operations.


DispatchMode = _python_dispatch.TorchDispatchMode
CAST = torch.ops.aten._to_copy.default
leaves = _pytree.tree_leaves
map_only = _pytree.tree_map_only


@contextmanager
def in_this_thread(mode: DispatchMode) -> Iterator[None]:
    """`with mode`, but unseen by `in_dispatch_mode`, which answers for the whole process."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


def written_arguments(operation: Any, arguments: Any, options: dict[str, Any]) -> list[Any]:
    declared = operation._schema.arguments
    given = dict(zip((argument.name for argument in declared), arguments, strict=False)) | options
    return [given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


@functools.cache
def with_out(operation: Any) -> Any:
    """The overload that takes the same arguments and an `out`, or None."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    packet = operation.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((each for each in overloads if signature(each) == [*signature(operation), ("out", "Tensor")]), None)


# Modules.


_GLOBAL_HOOKS = (
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
)


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling it runs a hook, or a `forward` that was set on the instance."""
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return True
    return "forward" in own or any(_GLOBAL_HOOKS)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Several times as fast as `named_children` or an attribute, which counts in a small model."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own."""
    return module._parameters


_TABLES = (
    *("_modules", "_parameters", "_buffers"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
)


def tables(module: nn.Module) -> list[dict[Any, Any]]:
    """Where it keeps its children, its tensors and the hooks of its calls."""
    return [module.__dict__[name] for name in _TABLES]


def global_hooks() -> tuple[dict[Any, Any], ...]:
    return _GLOBAL_HOOKS


# Noticing writes. Memory that is marked copy-on-write loses the mark when any tensor on it is written to.


def watch(tensor: Tensor) -> bool:
    """Marks a tensor's memory, if torch owns it. Nothing is ever copied, as the clone is dropped at once."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


is_unwritten: Callable[[Tensor], bool] = torch._C._is_cow_tensor
# Of a tensor's storage. `data_ptr` counts as a write.
memory_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


# The processor.


def _is_x86() -> bool:
    return platform.machine() == "x86_64"


def has_vnni() -> bool:
    return _is_x86() and torch.cpu._is_vnni_supported()


def has_avx512_bf16() -> bool:
    return _is_x86() and torch.cpu._is_avx512_bf16_supported()


@functools.cache
def has_amx() -> bool:
    return _is_x86() and torch.cpu._is_amx_tile_supported()


# oneDNN's products.


@functools.cache
def onednn_runs(dtype: torch.dtype) -> bool:
    if not (_is_x86() and torch.backends.mkldnn.is_available()):
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype is torch.float32


def onednn_pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _ROWS_HINT)


def onednn_linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def onednn_pack_codes(codes: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(codes, [_ROWS_HINT, codes.shape[1]])


def onednn_product_of_codes(codes: Tensor, packed: Tensor) -> Tensor:
    """Unscaled, in fp32."""
    scale = codes.new_ones(1, dtype=torch.float32)
    zero_point = codes.new_zeros(1, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise.default(
        codes, 1.0, 0, packed, scale, zero_point, None, 1.0, 0, torch.float32, "none", [], ""
    )


# GPUs.


def abandon_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """After a failed capture, stops the allocator serving it and frees its memory, unless torch has done so."""
    try:
        torch._C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError:
        return
    torch._C._cuda_releasePool(device.index, pool)


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """In place. On a GPU, in a few launches instead of one for each tensor."""
    torch._foreach_lerp_(tensors, ends, weight)


# Tracing, for bench/traffic.py.


def call_kernel(operator: Any, *arguments: Any, **options: Any) -> Any:
    """Runs the function that a custom operator was made from, past every dispatch mode."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **options)


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]
