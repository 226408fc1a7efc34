"""The peers: both methods in plain PyTorch, on timm's and open_clip's own modules.

They have our exact shortcuts. The last block computes only the tokens that are read, nothing is kept that no loss
reads, and the two sentences are packed into one sequence without padding.
"""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fas.models.base import StyleLayout
from fas.nn.adapter import SAdapter, Taps
from fas.ops import style
from fas.ops.junction import quick_gelu
from fas.settings.model import ModelSettings


class PlainAdapter(SAdapter):
    """`noisy` turns dropout off without a second compile, so that gradients can be compared."""

    def __init__(self, dim: int, **options: Any) -> None:
        super().__init__(dim, kernels="reference", **options)
        self.noisy = nn.Buffer(torch.tensor(True), persistent=False)

    def draw_mask(self, tokens: Tensor) -> Tensor | None:
        mask = super().draw_mask(tokens)
        return None if mask is None else torch.where(self.noisy, mask, 1 - self.dropout)

    def of_class_token(self, token: Tensor) -> Tensor:
        hidden = quick_gelu(self.mix_prefix(quick_gelu(self.down(token))))
        mask = self.draw_mask(token)
        return self.up(hidden if mask is None else hidden * mask / (1 - self.dropout))


def _attend_from_class_token(attn: Any, normed: Tensor) -> Tensor:
    """No key or value is computed: the query goes back through the keys' weights, and tokens are mixed first."""
    heads, size = attn.num_heads, attn.head_dim
    for_queries, for_keys, for_values = attn.qkv.weight.view(3, heads, size, -1)
    query_bias, _, value_bias = attn.qkv.bias.view(3, -1)
    query = F.linear(normed[:, 0], for_queries.flatten(0, 1), query_bias).view(-1, heads, size)
    probe = (query.transpose(0, 1) @ for_keys).transpose(0, 1)
    mixed = torch.softmax(probe @ normed.transpose(1, 2) * size**-0.5, 2) @ normed
    values = (mixed.transpose(0, 1) @ for_values.transpose(1, 2)).transpose(0, 1).flatten(1)
    return attn.proj(values + value_bias)[:, None]


class PlainVit(nn.Module):
    """S-Adapter. Its parameters are named as ours are."""

    def __init__(self, backbone: str, side: int, pretrained: bool = False, **adapter: Any) -> None:
        super().__init__()
        vit: Any = timm.create_model(backbone, pretrained, num_classes=0, img_size=side).requires_grad_(False)
        for block in vit.blocks:
            block.adapter_attn = PlainAdapter(vit.embed_dim, **adapter)
            block.adapter_mlp = PlainAdapter(vit.embed_dim, **adapter)
        self.encoder: Any = nn.ModuleDict({"vit": vit})
        self.head = nn.Linear(vit.embed_dim, 2)
        self.mean = nn.Buffer(torch.tensor(vit.pretrained_cfg["mean"]).view(3, 1, 1), persistent=False)
        self.deviation = nn.Buffer(torch.tensor(vit.pretrained_cfg["std"]).view(3, 1, 1), persistent=False)
        self.dtype = torch.float32

    def store_frozen_in(self, dtype: torch.dtype) -> None:
        """The matrices are rounded once, and not by autocast at every step. The residual stream stays fp32."""
        self.dtype = dtype
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d | nn.MultiheadAttention):
                for parameter in module.parameters(recurse=False):
                    if not parameter.requires_grad:
                        parameter.data = parameter.data.to(dtype)

    def set_noise(self, noisy: bool) -> None:
        for name, buffer in self.named_buffers():
            if name.endswith("noisy"):
                buffer.fill_(noisy)

    def forward(self, images: Tensor, layout: StyleLayout | None = None) -> Any:
        if self.dtype is torch.float32:
            return self.compute(images, layout)
        with torch.autocast(images.device.type, self.dtype):
            return self.compute(images, layout)

    def compute(self, images: Tensor, layout: StyleLayout | None) -> Any:
        x, _ = self.before_last_block(images, kept=0)
        logits = self.head(self.last_block(x)).float()
        if layout is None:
            return logits
        if not layout.domains:
            return logits, logits.new_zeros(())
        block = self.encoder.vit.blocks[-1]
        tapped = self.attention_half(block, x[: layout.domains * layout.samples])
        tokens = block.mlp(block.norm2(tapped[:, 1:]))
        return logits, ModelSettings.style_weight * style.reference(tokens.unflatten(0, tuple(layout)))

    def before_last_block(self, images: Tensor, kept: int) -> tuple[Tensor, list[Any]]:
        """Also gives the convolved patches of the first `kept` MLP adapters."""
        vit = self.encoder.vit
        patches = vit.patch_embed((images - self.mean) / self.deviation)
        x = torch.cat([vit.cls_token.expand(images.shape[0], -1, -1), patches], 1)
        x = vit.norm_pre(x + vit.pos_embed)
        taps = [Taps() for _ in range(kept)]
        for number, block in enumerate(vit.blocks[:-1]):
            x = self.attention_half(block, x)
            normed = block.norm2(x).to(self.dtype)
            x = x + block.mlp(normed) + block.adapter_mlp(normed, taps=taps[number] if number < kept else None)
        return x, [tap.mixed for tap in taps]

    def attention_half(self, block: Any, x: Tensor) -> Tensor:
        normed = block.norm1(x).to(self.dtype)
        return x + block.attn(normed) + block.adapter_attn(normed)

    def last_block(self, x: Tensor) -> Tensor:
        """The class token's features."""
        vit = self.encoder.vit
        block = vit.blocks[-1]
        normed = block.norm1(x).to(self.dtype)
        x = x[:, :1] + _attend_from_class_token(block.attn, normed) + block.adapter_attn.of_class_token(normed[:, :1])
        normed = block.norm2(x).to(self.dtype)
        x = x + block.mlp(normed) + block.adapter_mlp.of_class_token(normed)
        return vit.norm(x[:, 0])


class PlainCptl(PlainVit):
    """S-CPTL, with the settings and the packed sentences of our model."""

    def __init__(self, ours: Any) -> None:
        from open_clip.transformer import QuickGELU, TextTransformer

        side = ours.encoder.image_size[0]
        super().__init__(ours.settings.backbone_name, side, kind="convpass", convolve_prefix=True)
        del self.head
        self.encoder.vit.head = nn.Linear(self.encoder.vit.embed_dim, 512).requires_grad_(False)
        self.options = ours.settings.prompts
        self.text: Any = nn.ModuleDict({"tower": TextTransformer(act_layer=QuickGELU).requires_grad_(False)})
        self.words = nn.Buffer(ours.text.words.cpu(), persistent=False)
        self.positions = nn.Buffer(ours.text.positions.cpu(), persistent=False)
        self.ends = nn.Buffer(ours.text.ends.cpu(), persistent=False)
        self.mask = nn.Buffer(torch.where(ours.text.visible.cpu(), 0, -torch.inf), persistent=False)
        self.noisy = nn.Buffer(torch.tensor(True), persistent=False)
        self.tokens = nn.Parameter(torch.zeros(ours.tokens.shape))
        self.style_weight = nn.Parameter(torch.zeros(ours.style_weight.shape))
        self.style_bias = nn.Parameter(torch.zeros(ours.style_bias.shape))

    def compute(self, images: Tensor, layout: StyleLayout | None) -> Any:
        x, maps = self.before_last_block(images, kept=self.options.depth)
        features = F.normalize(self.encoder.vit.head(self.last_block(x)).float(), dim=1)
        conditions = torch.baddbmm(self.style_bias, self.statistics(torch.stack(maps).float()), self.style_weight)
        sentences = F.normalize(self.sentences(self.tokens[:, None] + conditions[:, :, None]).float(), dim=2)
        logits = 100 * (sentences * features[:, None]).sum(2)
        return logits if layout is None else (logits, logits.new_zeros(()))

    def statistics(self, maps: Tensor) -> Tensor:
        mean = maps.mean(2)
        own = torch.cat([mean, ((maps - mean[:, :, None]).square().mean(2) + 1e-6).sqrt()], 2)
        if not self.training:
            return own
        alpha = own.new_full((*own.shape[:2], 1), self.options.alpha)
        share = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
        others = own.take_along_dim(torch.rand_like(alpha).argsort(1), 1)
        return torch.lerp(others, own, torch.where(self.noisy, share, 1))

    def sentences(self, prompts: Tensor) -> Tensor:
        tower, after_prompts = self.text.tower, 1 + self.options.tokens
        places = tower.positional_embedding[self.positions]
        x = (tower.token_embedding(self.words) + places).expand(prompts.shape[1], -1, -1)
        blocks = tower.transformer.resblocks
        for layer, block in enumerate(blocks):
            if layer < self.options.depth:
                fresh = prompts[layer] if layer else prompts[0] + places[1:after_prompts]
                x = torch.cat([x[:, :1], fresh, x[:, after_prompts:]], 1)
            qkv = F.linear(block.ln_1(x), block.attn.in_proj_weight, block.attn.in_proj_bias)
            queries, keys, values = qkv.unflatten(2, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
            attended = F.scaled_dot_product_attention(queries, keys, values, self.mask).transpose(1, 2).flatten(2)
            if layer == len(blocks) - 1:
                x, attended = x[:, self.ends], attended[:, self.ends]
            x = x + block.attn.out_proj(attended)
            x = x + block.mlp(block.ln_2(x))
        return tower.ln_final(x) @ tower.text_projection
