"""Every use of something private to torch. tests/ops/test_private.py says when one has changed or gone."""

import functools
import platform

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch

_ROWS_HINT = 1024  # oneDNN picks a layout by the rows to come


def in_dispatch_mode() -> bool:
    return _python_dispatch.is_in_torch_dispatch_mode()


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


# Noticing writes. Memory that is marked copy-on-write loses the mark when any tensor on it is written to.


def watch(tensor: Tensor) -> bool:
    """Marks a tensor's memory, if torch owns it. Nothing is ever copied, as the clone is dropped at once."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def is_unwritten(tensor: Tensor) -> bool:
    """Since `watch`."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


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
