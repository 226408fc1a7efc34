"""Both papers together: S-CPTL, with S-Adapters in its image tower and token style regularisation."""

import dataclasses
from typing import Any

from torch import Tensor

from fas.errors import FasError
from fas.methods.s_cptl import SCptlModel
from fas.methods.tsr import Tsr
from fas.models.base import StyleLayout
from fas.nn import add_adapters
from fas.settings.model import ModelSettings


class CombinedModel(SCptlModel):
    """The adapters start as in S-Adapter, at zero. The style condition reads their histograms."""

    foreign_settings = ()

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.tsr = Tsr(0.0 if settings.adapter.kind == "none" else settings.style_weight)

    def adapt(self, vit: Any) -> None:
        adapter, variant = self.settings.adapter, self.settings.prompts.variant
        if not self.variant.adapters:
            raise FasError(f"prompts.variant {variant} has no adapters, so it belongs to method s-cptl")
        if self.variant.style and adapter.kind in ("linear", "none"):
            raise FasError(f"prompts.variant {variant} reads a convolution, which adapter.kind {adapter.kind} lacks")
        add_adapters(vit, **dataclasses.asdict(adapter))

    def start_adapters(self) -> None:
        pass

    def compute(self, images: Tensor, layout: StyleLayout) -> tuple[Tensor, Tensor | None]:
        encoding = self.encode(images, self.tsr.images(layout))
        return self.classify(encoding), self.tsr.loss(self.encoder, encoding, layout)

    def notes(self, layout: StyleLayout) -> list[str]:
        return self.tsr.notes(layout)
