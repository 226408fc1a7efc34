"""Adapters, and their place in a timm ViT."""

from fas.nn.adapter import SAdapter
from fas.nn.injection import add_adapters, set_kernels

__all__ = ["SAdapter", "add_adapters", "set_kernels"]
