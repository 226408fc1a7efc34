"""What an adapted ViT does around timm's own forward pass: it tells its blocks about the call."""

import functools
from typing import Any

import timm.layers
import torch
from torch import Tensor, nn

from fas.nn.adapter import Taps
from fas.nn.block import Blocks
from fas.nn.context import ForwardPass, current_pass, within
from fas.nn.replay import Replayable, replayed
from fas.nn.stock import classes, is_stock

_BLOCKS = classes(Blocks)
_TOKENWISE_NORM = classes(nn.LayerNorm, timm.layers.LayerNorm, nn.Identity)


class AdaptedVit(Replayable):
    """Goes in front of the ViT's own class."""

    timm_class: type
    trims_last_block: bool  # whether that class is known to read only the class token under token pooling
    recomputes: bool
    patch_embed: Any

    def forward(
        self,
        x: Any,
        *arguments: Any,
        taps: list[Taps] | None = None,
        tapped: int = 0,
        kept_from: int | None = None,
        **options: Any,
    ) -> Any:
        """timm's. Given `taps`, it fills them and returns the features before the head, pooled outside autocast."""
        if taps is None and not (arguments or options):
            return replayed(self, self._as_timm, x)
        if taps is None:
            return self._as_timm(x, *arguments, **options)
        forward_pass = self._new_trimmed_pass(x)
        forward_pass.taps = taps
        forward_pass.kept_from = kept_from
        forward_pass.tapped = tapped
        tokens = within(forward_pass, self.forward_features, x, *arguments, **options)
        with torch.autocast(x.device.type, enabled=False):
            return self.forward_head(tokens.to(x.dtype), pre_logits=True)  # type: ignore[operator]

    def _as_timm(self, x: Any, *arguments: Any, **options: Any) -> Any:
        return within(self._new_trimmed_pass(x), super().forward, x, *arguments, **options)

    def forward_features(self, x: Any, *arguments: Any, **options: Any) -> Tensor:
        forward_pass = current_pass()
        if forward_pass.vit is not self:
            forward_pass = self._new_pass(x)
        return within(forward_pass, super().forward_features, x, *arguments, **options)  # type: ignore[misc]

    def forward_intermediates(self, x: Any, *arguments: Any, **options: Any) -> Any:
        return within(self._new_pass(x), super().forward_intermediates, x, *arguments, **options)  # type: ignore[misc]

    @property
    def grad_checkpointing(self) -> bool:
        """Hidden from timm during a call. Its checkpoints would run a block again outside the call, gridless."""
        return self.recomputes and current_pass().vit is not self

    @grad_checkpointing.setter
    def grad_checkpointing(self, enable: bool) -> None:
        self.recomputes = enable

    def _new_pass(self, x: Any) -> ForwardPass:
        if self.dynamic_img_size:
            grid = self.patch_embed.dynamic_feat_size(x.shape[-2:])
        else:
            grid = getattr(self.patch_embed, "grid_size", None)
        return ForwardPass(self, grid, self.recomputes)

    def _new_trimmed_pass(self, x: Any) -> ForwardPass:
        forward_pass = self._new_pass(x)
        if self._reads_class_token_only():
            forward_pass.trimmed = self.get_submodule("blocks")
        return forward_pass

    def _reads_class_token_only(self) -> bool:
        vit: Any = self
        if not self.trims_last_block or vit.global_pool != "token" or vit.attn_pool is not None:
            return False
        patched = any(name in self.__dict__ for name in ("forward_features", "forward_head", "pool"))
        return not patched and is_stock(vit.blocks, _BLOCKS) and is_stock(vit.norm, _TOKENWISE_NORM)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot find a class that was made at run time by its name."""
        return _new_instance, (self.timm_class,), self.__getstate__()


@functools.cache
def adapted_class(timm_class: type) -> type:
    return type(timm_class.__name__, (AdaptedVit, timm_class), {"timm_class": timm_class})


def _new_instance(timm_class: type) -> Any:
    return object.__new__(adapted_class(timm_class))
