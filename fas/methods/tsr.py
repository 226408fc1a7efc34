"""Token style regularisation, for the methods that train with it."""

from dataclasses import dataclass

from torch import Tensor

from fas.errors import FasError
from fas.models.base import StyleLayout
from fas.models.encoder import Encoder, Encoding
from fas.ops import style_loss


@dataclass(frozen=True)
class Tsr:
    weight: float  # lambda

    def images(self, layout: StyleLayout) -> int:
        """How many of a batch's first images it reads."""
        if not self.weight or layout.domains < 2:
            return 0
        return layout.domains * layout.samples

    def loss(self, encoder: Encoder, encoding: Encoding, layout: StyleLayout) -> Tensor | None:
        """Over the patch tokens of the last MLP's output."""
        count = self.images(layout)
        if not count:
            return None
        last_mlp = encoding.taps[-1].mlp if encoding.taps else None
        if last_mlp is None:
            raise FasError("TSR reads the last adapted block's MLP, and this ViT ran none")
        patches = last_mlp[:count, encoder.vit.num_prefix_tokens :]
        by_domain = patches.unflatten(0, (layout.domains, layout.samples))
        return self.weight * style_loss(by_domain, kernels=encoder.kernels)

    def notes(self, layout: StyleLayout) -> list[str]:
        if self.weight and layout.domains < 2:
            return ["Training without TSR: it needs bona fide samples from two source domains or more."]
        return []
