"""The junction as a PyTorch operator. The names are those of Junction in csrc/common/block.h."""

from typing import Any

import torch
from torch import Tensor

from fas.ops.allocation import new_tokens
from fas.ops.backends import launchers
from fas.ops.registration import Named, operator

# total, normed, next_prefix, next_patches; and for the backward pass unit, inverse_deviation, projected
Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
# of residual, branch, prefix, patches; and of up_weight, up_bias, down_weight and down_bias, end to end
Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

_SAVED_INPUTS = (
    *("scale", "prefix", "patches", "mask", "up_weight", "norm_weight", "norm_bias", "down_weight"),
    *("prefix_tokens", "mask_scale", "backend"),
)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _up_width(up_weight: Tensor | None) -> int:
    return 0 if up_weight is None else up_weight.shape[1]


def _down_width(down_weight: Tensor | None) -> int:
    return 0 if down_weight is None else down_weight.shape[0]


def _new_outputs(
    residual: Tensor, down_weight: Tensor | None, prefix_tokens: int, dtype: torch.dtype, save: bool, **_: Any
) -> Outputs:
    batch, tokens, dim = residual.shape
    width = _down_width(down_weight)
    saved = batch if save else 0
    return (
        new_tokens(residual, (batch, tokens, dim)),
        new_tokens(residual, (batch, tokens, dim), dtype),
        residual.new_empty((batch, prefix_tokens, width)),
        residual.new_empty((batch, tokens - prefix_tokens, width)),
        new_tokens(residual, (saved, tokens, dim), dtype),
        residual.new_empty((saved, tokens)),
        residual.new_empty((saved, tokens, width)),
    )


def _run_forward(
    residual: Tensor,
    branch: Tensor | None,
    scale: Tensor | None,
    prefix: Tensor | None,
    patches: Tensor | None,
    mask: Tensor | None,
    up_weight: Tensor | None,
    up_bias: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    down_weight: Tensor | None,
    down_bias: Tensor | None,
    prefix_tokens: int,
    eps: float,
    mask_scale: float,
    dtype: torch.dtype,
    save: bool,
    backend: str,
) -> Outputs:
    outputs = _new_outputs(residual, down_weight, prefix_tokens, dtype, save)
    total, normed, next_prefix, next_patches, unit, inverse_deviation, projected = outputs
    batch, tokens, dim = residual.shape
    launchers(backend).junction_forward(
        batch=batch,
        tokens=tokens,
        prefix_tokens=prefix_tokens,
        dim=dim,
        up_width=_up_width(up_weight),
        down_width=_down_width(down_weight),
        eps=eps,
        mask_scale=mask_scale,
        dtype=dtype,
        residual=residual.contiguous(),
        branch=_dense(branch),
        scale=_dense(scale),
        prefix=_dense(prefix),
        patches=_dense(patches),
        mask=_dense(mask),
        up_weight=_dense(up_weight),
        up_bias=_dense(up_bias),
        norm_weight=norm_weight.contiguous(),
        norm_bias=norm_bias.contiguous(),
        down_weight=_dense(down_weight),
        down_bias=_dense(down_bias),
        total=total,
        normed=normed,
        next_prefix=next_prefix,
        next_patches=next_patches,
        unit=unit if save else None,
        inverse_deviation=inverse_deviation if save else None,
        projected=projected if save else None,
    )
    return outputs


def _parameter_sizes(dim: int, up_weight: Tensor | None, down_weight: Tensor | None) -> list[int]:
    up_width, down_width = _up_width(up_weight), _down_width(down_weight)
    return [dim * up_width, dim if up_width else 0, down_width * dim, down_width]


def _new_gradients(
    unit: Tensor,
    norm_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor | None,
    prefix_tokens: int,
    has_branch: bool,
    **_: Any,
) -> Gradients:
    batch, tokens, dim = unit.shape
    width = _up_width(up_weight)
    return (
        new_tokens(unit, unit.shape, norm_weight.dtype),
        new_tokens(unit, unit.shape if has_branch else (0,)),
        norm_weight.new_empty((batch, prefix_tokens, width)),
        norm_weight.new_empty((batch, tokens - prefix_tokens, width)),
        norm_weight.new_empty(sum(_parameter_sizes(dim, up_weight, down_weight))),
    )


def _run_backward(
    unit: Tensor,
    inverse_deviation: Tensor,
    projected: Tensor,
    grad_total: Tensor | None,
    grad_normed: Tensor | None,
    grad_next_prefix: Tensor | None,
    grad_next_patches: Tensor | None,
    scale: Tensor | None,
    prefix: Tensor | None,
    patches: Tensor | None,
    mask: Tensor | None,
    up_weight: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    down_weight: Tensor | None,
    prefix_tokens: int,
    mask_scale: float,
    has_branch: bool,
    backend: str,
) -> Gradients:
    gradients = _new_gradients(unit, norm_weight, up_weight, down_weight, prefix_tokens, has_branch)
    grad_residual, grad_branch, grad_prefix, grad_patches, grad_parameters = gradients
    batch, tokens, dim = unit.shape
    launchers(backend).junction_backward(
        batch=batch,
        tokens=tokens,
        prefix_tokens=prefix_tokens,
        dim=dim,
        up_width=_up_width(up_weight),
        down_width=_down_width(down_weight),
        mask_scale=mask_scale,
        dtype=unit.dtype,
        scale=_dense(scale),
        prefix=_dense(prefix),
        patches=_dense(patches),
        mask=_dense(mask),
        up_weight=_dense(up_weight),
        norm_weight=norm_weight.contiguous(),
        norm_bias=norm_bias.contiguous(),
        down_weight=_dense(down_weight),
        unit=unit,
        inverse_deviation=inverse_deviation,
        projected=projected,
        grad_total=_dense(grad_total),
        grad_normed=_dense(grad_normed),
        grad_next_prefix=_dense(grad_next_prefix),
        grad_next_patches=_dense(grad_next_patches),
        grad_residual=grad_residual,
        grad_branch=grad_branch if has_branch else None,
        grad_prefix=grad_prefix,
        grad_patches=grad_patches,
        grad_parameters=grad_parameters,
    )
    return gradients


def _save(inputs: Named, output: Outputs) -> Named:
    *_, unit, inverse_deviation, projected = output
    saved = {name: inputs[name] for name in _SAVED_INPUTS}
    saved["has_branch"] = inputs["branch"] is not None
    return saved | {"unit": unit, "inverse_deviation": inverse_deviation, "projected": projected}


def _differentiate(
    saved: Named,
    grad_total: Tensor | None,
    grad_normed: Tensor | None,
    grad_next_prefix: Tensor | None,
    grad_next_patches: Tensor | None,
) -> Named:
    residual, branch, prefix, patches, parameters = _backward(
        **saved,
        grad_total=grad_total,
        grad_normed=grad_normed,
        grad_next_prefix=grad_next_prefix,
        grad_next_patches=grad_next_patches,
    )
    dim = residual.shape[2]
    sizes = _parameter_sizes(dim, saved["up_weight"], saved["down_weight"])
    up_weight, up_bias, down_weight, down_bias = parameters.split(sizes)
    return {
        "residual": residual,
        "branch": branch,
        "prefix": prefix,
        "patches": patches,
        "up_weight": up_weight.view(dim, _up_width(saved["up_weight"])),
        "up_bias": up_bias,
        "down_weight": down_weight.view(_down_width(saved["down_weight"]), dim),
        "down_bias": down_bias,
    }


_backward = operator("junction_backward", _run_backward, _new_gradients)
forward = operator("junction", _run_forward, _new_outputs, _save, _differentiate, results=4)
