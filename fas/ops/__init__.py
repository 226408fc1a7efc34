"""Fused operations. Each module holds one: its reference, its public function and its autograd."""

from fas.ops.histogram import cdc_histogram
from fas.ops.style import style_loss

__all__ = ["cdc_histogram", "style_loss"]
