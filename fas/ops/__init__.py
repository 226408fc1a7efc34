"""Fused operations. Each has a module with its reference, its public function and its autograd."""

from fas.ops import frozen, junction  # noqa: F401  (for their parts of the self-check)
from fas.ops.histogram import cdc_histogram
from fas.ops.style import style_loss

__all__ = ["cdc_histogram", "style_loss"]
