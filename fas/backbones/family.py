"""What this package must know of a family of timm models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """Its models have `patch_embed`, `blocks` and `num_prefix_tokens`. Their blocks are pre-norm, with the layers
    norm1, attn, drop_path1, norm2, mlp and drop_path2, and hand any further argument to the attention."""

    model: type
    block: type
    scale_names: tuple[str, str]  # of a block's two layer scales, which are modules or parameters
    convert: Callable[[dict[str, Any], Any], dict[str, Any]]  # a file's weights to the names and sizes of a model
    unfilled: dict[str, Any] = field(default_factory=dict)  # arguments with which timm draws no start values
