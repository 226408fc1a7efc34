"""A linear classifier on several of the image tower's blocks, solved by ridge regression after training.

A head that gradient descent trains ranks an unseen camera's frames almost perfectly, but leaves its boundary anywhere
in the gap between the training classes, so the scores of a new camera drift across it. Least squares puts the boundary
in the middle, and the middle blocks hold texture that the last one has dropped.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fas.models.encoder import Encoder

CLASS_TOKEN_BLOCKS = 3  # the last ones, at their inputs, beside the features after them
PATCH_DEPTHS = (7 / 12, 8 / 12)  # as shares of the tower: where the mean of the patch tokens is read
RIDGE = 5e-4  # as a share of the features' total variance
LOGIT_SCALE = 8.0  # the margin at the regression's targets, -1 and 1


class Readout(nn.Module):
    """Its values are parameters only so that a run stores them. No gradient reaches them."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        depth = len(encoder.vit.blocks)
        self.class_blocks = range(max(1, depth - CLASS_TOKEN_BLOCKS), depth)
        self.patch_blocks = sorted({min(round(share * depth), depth - 1) for share in PATCH_DEPTHS})
        blocks = len(self.class_blocks) + len(self.patch_blocks)
        self.widths = [encoder.vit.embed_dim] * blocks + [encoder.width]
        self.mean = nn.Parameter(torch.zeros(sum(self.widths)))
        self.scale = nn.Parameter(torch.zeros(sum(self.widths)))
        self.weight = nn.Parameter(torch.zeros(sum(self.widths)))

    @property
    def is_fitted(self) -> bool:
        return bool(self.scale.any())

    def features(self, encoder: Encoder, images: Tensor) -> Tensor:
        """[B, F]."""
        encoding = encoder(images, kept_from=min([*self.class_blocks, *self.patch_blocks]))
        tokens = [tap.normed for tap in encoding.taps]
        prefix, dtype = encoder.vit.num_prefix_tokens, self.weight.dtype
        parts = [_present(tokens[block])[:, prefix:].mean(1, dtype=dtype) for block in self.patch_blocks]
        parts += [_present(tokens[block])[:, 0].to(dtype) for block in self.class_blocks]
        return torch.cat([*parts, encoding.features.to(dtype)], 1)

    def forward(self, features: Tensor) -> Tensor:
        """The two logits, of which only the difference means anything."""
        margin = LOGIT_SCALE * ((features - self.mean) * self.scale * self.weight).sum(1)
        return torch.stack([-margin / 2, margin / 2], 1)

    @torch.no_grad()
    def fit(self, features: Tensor, labels: Tensor) -> None:
        """One that is fitted already gets the least change that suits these samples, and so keeps what it knew."""
        features = features.to(self.weight.device, torch.float64)
        attack = labels.to(features.device).bool()
        if not self.is_fitted:
            self.mean.copy_((features[attack].mean(0) + features[~attack].mean(0)) / 2)
            self.scale.copy_(self._scales(features.split(self.widths, 1)))
        rows = (features - self.mean) * self.scale
        residuals = torch.where(attack, 1.0, -1.0) - rows @ self.weight.double()
        # There are fewer samples than features, so it is solved among the samples. Each class counts for half.
        gram = rows @ rows.T
        class_shares = torch.where(attack, attack.double().mean(), 1 - attack.double().mean())
        ridge = RIDGE * gram.trace().clamp_min(1e-12) * 2 * class_shares
        self.weight.add_(rows.T @ torch.linalg.solve(gram + ridge.diag(), residuals))

    def _scales(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts of a kind weigh alike, and so do the two kinds: patch means, and class tokens."""
        patches = len(self.patch_blocks)
        scales = []
        for number, part in enumerate(parts):
            of_its_kind = patches if number < patches else len(parts) - patches
            spread = (of_its_kind * part.var(0).sum()).sqrt().clamp_min(1e-6)
            scales.append((1 / spread).expand(part.shape[1]))
        return torch.cat(scales)


def _present(tokens: Tensor | None) -> Tensor:
    assert tokens is not None
    return tokens
