"""The S-Adapter, and the simpler adapters that the paper compares it with."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fas.errors import FasError, require_choice
from fas.ops.histogram import MAX_BINS, MAX_CHANNELS, cdc_histogram, central_difference_conv
from fas.ops.junction import quick_gelu

KINDS = ("s-adapter", "no-histogram", "convpass", "linear")
Grid = tuple[int, int]


@dataclass
class Taps:
    """Values from inside a block, for the losses, conditions and reports that read them."""

    normed: Tensor | None = None  # [B, N, D]: the attention's input
    mlp: Tensor | None = None  # [B, N, D]: the frozen MLP's output
    mixed: Tensor | None = None  # [B, H * W, width]: the MLP adapter's patch tokens after its convolution


class SAdapter(nn.Module):
    """A bottleneck that takes local soft histograms of the patch tokens. It starts as zero.

    Args:
        dim: width of the tokens.
        width: of the bottleneck, C.
        bins: of each channel's histogram, K.
        theta: weight of the central difference.
        dropout: rate before the up-projection.
        prefix_tokens: class and register tokens, which come before the patches.
        kind: "s-adapter"; or an ablation: "no-histogram", "convpass" (also theta = 0), "linear" (no convolution).
        convolve_prefix: without a histogram, convolve each prefix token as a 1 x 1 map of its own.
        kernels: the backend of `cdc_histogram`.
    """

    def __init__(
        self,
        dim: int,
        width: int = 8,
        bins: int = 1,
        *,
        theta: float = 0.7,
        dropout: float = 0.1,
        prefix_tokens: int = 1,
        kind: str = "s-adapter",
        convolve_prefix: bool = False,
        kernels: str = "auto",
    ) -> None:
        super().__init__()
        require_choice("adapter", kind, KINDS)
        if not (1 <= width <= MAX_CHANNELS and 1 <= bins <= MAX_BINS and 0 <= dropout < 1):
            raise FasError(
                f"an adapter takes a width of 1 to {MAX_CHANNELS}, 1 to {MAX_BINS} bins and a dropout in [0, 1), "
                f"not {width}, {bins} and {dropout}"
            )
        self.kind = kind
        self.bins = bins if kind == "s-adapter" else 1
        self.theta = 0.0 if kind == "convpass" else theta
        self.dropout = dropout
        self.prefix_tokens = prefix_tokens
        self.convolve_prefix = convolve_prefix
        self.kernels = kernels
        self.channels = width * self.bins  # between the convolution and the up-projection
        self.down = nn.Linear(dim, width)
        self.up = nn.Linear(self.channels, dim)
        nn.init.xavier_uniform_(self.down.weight)
        for start_at_zero in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(start_at_zero)
        if kind != "linear":
            self.weight = nn.Parameter(F.pad(torch.eye(width)[:, :, None, None], (1, 1, 1, 1)))
        if kind == "s-adapter":
            spread = torch.linspace(-1, 1, bins) if bins > 1 else torch.zeros(1)
            self.centers = nn.Parameter(spread.repeat(width, 1))
            self.widths = nn.Parameter(torch.ones(width, bins))

    def forward(self, tokens: Tensor, grid: Grid | None = None, taps: Taps | None = None) -> Tensor:
        """[B, prefix_tokens + H * W, dim] to the same shape. `grid` is (H, W), and square if not given."""
        hidden = quick_gelu(self.down(tokens))
        if self.kind != "linear":
            patches = self.mix_patches(hidden[:, self.prefix_tokens :], grid)
            if taps:
                taps.mixed = patches
            hidden = quick_gelu(torch.cat([self.mix_prefix(hidden[:, : self.prefix_tokens]), patches], 1))
        mask = self.draw_mask(tokens)
        return self.up(hidden if mask is None else hidden * mask / (1 - self.dropout))

    def mix_prefix(self, prefix: Tensor) -> Tensor:
        if self.convolve_prefix:
            centre = self.weight[:, :, 1, 1]
            if self.theta:
                centre = centre - self.theta * self.weight.sum((2, 3))
            return F.linear(prefix, centre.to(prefix.dtype))
        return prefix if self.bins == 1 else prefix.repeat_interleave(self.bins, 2)

    def mix_patches(self, patches: Tensor, grid: Grid | None) -> Tensor:
        count = patches.shape[1]
        grid = grid or (math.isqrt(count), math.isqrt(count))
        if grid[0] * grid[1] != count:
            raise FasError(
                f"{count} tokens follow the {self.prefix_tokens} prefix tokens, which is not a "
                f"{grid[0]} x {grid[1]} map. Set `prefix_tokens`, or pass `grid`"
            )
        x = patches.unflatten(1, grid)
        if self.kind == "s-adapter":
            y = cdc_histogram(x, self.weight, self.centers, self.widths, theta=self.theta, kernels=self.kernels)
        else:
            y = central_difference_conv(x, self.weight.to(x.dtype), self.theta).permute(0, 2, 3, 1)
        return y.flatten(1, 2)

    def draw_mask(self, tokens: Tensor) -> Tensor | None:
        """The dropout mask for a batch of tokens. Every backend draws it here, and so gets the same one."""
        if not self.training or not self.dropout:
            return None
        shape = *tokens.shape[:2], self.channels
        return torch.empty(shape, dtype=torch.bool, device=tokens.device).bernoulli_(1 - self.dropout)

    def extra_repr(self) -> str:
        return f"kind={self.kind}, bins={self.bins}, theta={self.theta}, kernels={self.kernels}"
