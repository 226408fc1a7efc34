"""The two forms of GELU, each with its derivative."""

import triton
import triton.language as tl


@triton.jit
def quick_gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    gate = 1.0 / (1.0 + tl.exp(tl.minimum(-1.702 * x, 80.0)))
    return x * gate, gate + 1.702 * x * gate * (1.0 - gate)


@triton.jit
def exact_gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The fit of csrc/cpu/activation.h to the normal distribution, which shares the derivative's exponential."""
    bell = tl.exp(-0.5 * x * x)
    t = 1.0 / (1.0 + 0.3125 * tl.abs(x))
    fit = ((0.0447919481 * t - 0.25212878) * t + 0.465727329) * t - 0.230201259
    fit = ((fit * t + 0.252405971) * t + 0.0913896188) * t + 0.128015175
    tail = t * bell * fit
    cdf = tl.where(x < 0, tail, 1.0 - tail)
    return x * cdf, cdf + 0.39894228040143268 * x * bell
