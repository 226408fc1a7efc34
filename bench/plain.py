"""The peers: both methods in plain PyTorch, on timm's and open_clip's own modules, with fp32 weights."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fas.models.base import StyleLayout
from fas.nn.adapter import SAdapter, Taps
from fas.ops import style
from fas.settings.methods import default_backbone
from fas.settings.model import ModelSettings, PromptSettings


class PlainVit(nn.Module):
    """S-Adapter as the paper has it, or with `adapters=False` the bare ViT."""

    def __init__(self, backbone: str, adapters: bool = True, classes: int = 2, **options: Any) -> None:
        super().__init__()
        vit: Any = timm.create_model(backbone, num_classes=classes).requires_grad_(False)
        vit.head.requires_grad_(True)
        self.vit = vit
        self.adapters = adapters
        for block in vit.blocks if adapters else []:
            block.adapter_attn = SAdapter(vit.embed_dim, kernels="reference", **options)
            block.adapter_mlp = SAdapter(vit.embed_dim, kernels="reference", **options)
        config: Any = self.vit.pretrained_cfg
        self.mean, self.deviation = (nn.Buffer(torch.tensor(config[key]).view(3, 1, 1)) for key in ("mean", "std"))

    def encode(self, images: Tensor) -> tuple[Tensor, list[Taps]]:
        vit = self.vit
        patches = vit.patch_embed((images - self.mean) / self.deviation)
        x = torch.cat([vit.cls_token.expand(len(images), -1, -1), patches], 1)
        x = vit.norm_pre(x + vit.pos_embed)
        taps = [Taps() for _ in vit.blocks]
        for block, tap in zip(vit.blocks, taps, strict=True):
            normed = block.norm1(x)
            x = x + block.attn(normed)
            if self.adapters:
                x = x + block.adapter_attn(normed)
            normed = block.norm2(x)
            tap.mlp = block.mlp(normed)
            x = x + tap.mlp
            if self.adapters:
                x = x + block.adapter_mlp(normed, taps=tap)
        return vit.forward_head(vit.norm(x)), taps

    def forward(self, images: Tensor, layout: StyleLayout | None = None) -> Any:
        logits, taps = self.encode(images)
        if not layout:
            return logits
        tokens = taps[-1].mlp[: layout.domains * layout.samples, 1:]  # type: ignore[index]
        return logits, ModelSettings.style_weight * style.reference(tokens.unflatten(0, tuple(layout)))

    def copy(self, ours: Any) -> None:
        self.vit.load_state_dict(
            ours.encoder.vit.state_dict() | {f"head.{k}": v for k, v in ours.head.state_dict().items()}
        )


class PlainCptl(PlainVit):
    """The text tower reads all 77 positions, for each image and class."""

    def __init__(self, backbone: str | None = None) -> None:
        from open_clip import tokenize
        from open_clip.transformer import QuickGELU, TextTransformer

        super().__init__(backbone or default_backbone("s-cptl"), classes=512, kind="convpass", convolve_prefix=True)
        self.vit.head.requires_grad_(False)
        self.options = options = PromptSettings()
        self.text: Any = TextTransformer(act_layer=QuickGELU).requires_grad_(False)
        self.words = nn.Buffer(
            tokenize([f"{'x ' * options.tokens}{text}" for text in (options.bonafide, options.attack)])
        )
        self.tokens = nn.Parameter(torch.zeros(options.depth, options.tokens, 512))
        self.style_weight = nn.Parameter(torch.zeros(options.depth, 16, 512))
        self.style_bias = nn.Parameter(torch.zeros(options.depth, 1, 512))

    def forward(self, images: Tensor, layout: StyleLayout | None = None) -> Any:
        features, taps = self.encode(images)
        text, options, batch = self.text, self.options, len(images)
        x = (text.token_embedding(self.words) + text.positional_embedding).repeat(batch, 1, 1)
        for j, block in enumerate(text.transformer.resblocks):
            if j < options.depth:
                variance, mean = torch.var_mean(taps[j].mixed.float(), 1, correction=0)  # type: ignore[union-attr]
                statistics = torch.cat([mean, (variance + 1e-6).sqrt()], 1)
                if self.training:
                    alpha = statistics.new_full((batch, 1), options.alpha)
                    share = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
                    statistics = torch.lerp(statistics[torch.randperm(batch, device=images.device)], statistics, share)
                prompts = self.tokens[j] + (statistics @ self.style_weight[j] + self.style_bias[j])[:, None]
                prompts = prompts if j else prompts + text.positional_embedding[1 : 1 + options.tokens]
                x = torch.cat([x[:, :1], prompts.repeat_interleave(2, 0), x[:, 1 + options.tokens :]], 1)
            x = block(x, attn_mask=text.attn_mask)
        ends = text.ln_final(x)[torch.arange(2 * batch, device=x.device), self.words.argmax(1).repeat(batch)]
        sentences = (ends @ text.text_projection).view(batch, 2, -1)
        logits = 100 * F.cosine_similarity(features[:, None].float(), sentences.float(), dim=2)
        return (logits, logits.new_zeros(())) if layout else logits

    def copy(self, ours: Any) -> None:
        self.vit.load_state_dict(ours.encoder.vit.state_dict())
        self.text.load_state_dict(ours.text.tower.state_dict())
        self.load_state_dict(dict(ours.named_parameters(recurse=False)), strict=False)
