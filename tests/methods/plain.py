"""Each method as its paper states it, on timm's and open_clip's own forward passes. Nothing here comes from fas."""

import itertools

import timm
import torch
import torch.nn.functional as F


def gelu(x):
    return x * torch.sigmoid(1.702 * x)


def neighbours(maps):
    """[B, H, W, C] -> [3, 3, B, H, W, C], with zeros outside."""
    _, height, width, _ = maps.shape
    padded = F.pad(maps, (0, 0, 1, 1, 1, 1))
    return torch.stack([torch.stack([padded[:, y : y + height, x : x + width] for x in range(3)]) for y in range(3)])


def convolve(maps, weight, theta):
    return torch.einsum("yxbhwi,oiyx->bhwo", neighbours(maps) - theta * maps, weight)


def histogram(z, centers, widths):
    bins = torch.exp(-((widths * (z[..., None] - centers)) ** 2)).flatten(3)
    return neighbours(bins).sum((0, 1)) / neighbours(torch.ones_like(bins)).sum((0, 1))


def adapter(tokens, weights, grid, theta=0.7, convolve_prefix=False):
    """Its output, and its patch tokens after the convolution and histogram."""
    h = gelu(tokens @ weights["down.weight"].T + weights["down.bias"])
    count = grid[0] * grid[1]
    prefix, patches = h[:, :-count], h[:, -count:]
    maps = convolve(patches.unflatten(1, grid), weights["weight"], theta)
    if "centers" in weights:
        maps = histogram(maps, weights["centers"], weights["widths"])
        prefix = prefix.repeat_interleave(weights["centers"].shape[1], 2)
    if convolve_prefix:
        prefix = convolve(prefix.flatten(0, 1)[:, None, None], weights["weight"], theta).view(prefix.shape)
    mixed = maps.flatten(1, 2)
    return gelu(torch.cat([prefix, mixed], 1)) @ weights["up.weight"].T + weights["up.bias"], mixed


def under(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


class Adapted:
    """Adds adapters to an untouched timm model by hooks: each reads a norm's output and joins its branch."""

    def __init__(self, vit, weights, grid, **options):
        self.vit, self.mixed, self.mlps = vit, {}, {}
        for i, block in enumerate(vit.blocks):
            block.mlp.register_forward_hook(lambda _, __, output, i=i: self.mlps.update({i: output}))
            for name, norm, end in (("attn", block.norm1, block.drop_path1), ("mlp", block.norm2, block.drop_path2)):
                if own := under(f"blocks.{i}.adapter_{name}.", weights):
                    self._attach((i, name), norm, end, own, grid, options)

    def _attach(self, key, norm, end, weights, grid, options):
        outputs = []

        def read(_, __, normed):
            output, self.mixed[key] = adapter(normed, weights, grid, **options)
            outputs.append(output)

        norm.register_forward_hook(read)
        end.register_forward_hook(lambda _, __, branch: branch + outputs.pop())


def image_tower(settings, weights, images, classes, **options):
    """The ViT's output, and the hooks' record."""
    shape = {"depth": settings.depth} if settings.depth else {}
    vit = timm.create_model(settings.backbone, num_classes=classes, img_size=images.shape[-1], **shape)
    vit = vit.to(images.dtype)
    own = under("encoder.vit.", weights)
    vit.requires_grad_(False).eval().load_state_dict({name: own[name] for name in vit.state_dict()})
    adapted = Adapted(vit, own, vit.patch_embed.grid_size, **options)
    mean, deviation = (torch.tensor(vit.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return vit((images - mean) / deviation), adapted


def tsr(adapted, domains, samples):
    height, width = adapted.vit.patch_embed.grid_size
    tokens = adapted.mlps[len(adapted.vit.blocks) - 1][:, -height * width :]
    grams = [z.T @ z / z.numel() for z in tokens.to(torch.promote_types(tokens.dtype, torch.float32))]
    pairs = itertools.product(itertools.combinations(range(domains), 2), range(samples))
    return torch.stack([((grams[a * samples + i] - grams[b * samples + i]) ** 2).sum() for (a, b), i in pairs]).mean()


def s_adapter(settings, weights, images, layout):
    theta = 0 if settings.adapter.kind == "convpass" else settings.adapter.theta
    features, adapted = image_tower(settings, weights, images, 0, theta=theta)
    logits = features @ weights["head.weight"].T + weights["head.bias"]
    return logits, settings.style_weight * tsr(adapted, *layout)


def style_statistics(adapted, depth, alpha):
    """[J, B, 2 C]. With alpha, it draws a share and then a partner for each layer and image."""
    maps = torch.stack([adapted.mixed[j, "mlp"] for j in range(depth)])
    own = torch.cat([maps.mean(2), (maps.var(2, correction=0) + 1e-6).sqrt()], 2)
    if not alpha:
        return own
    alphas = torch.full((*own.shape[:2], 1), alpha, dtype=own.dtype)
    share = torch.distributions.Beta(alphas, alphas).sample()
    partners = torch.rand_like(alphas)[..., 0].argsort(1)
    return share * own + (1 - share) * torch.stack([own[j, partners[j]] for j in range(depth)])


def sentence_feature(tower, sentence, prompts):
    """One sentence at all 77 positions, behind prompts [J, M, width]."""
    import open_clip

    count = prompts.shape[1]
    words = open_clip.tokenize(["x " * count + sentence])[0]
    x = tower.token_embedding(words)
    x = torch.cat([x[:1], prompts[0], x[1 + count :]]) + tower.positional_embedding
    for j, block in enumerate(tower.transformer.resblocks):
        if 0 < j < len(prompts):
            x = torch.cat([x[:1], prompts[j], x[1 + count :]])
        x = block(x[None], attn_mask=tower.attn_mask)[0]
    return tower.ln_final(x)[words.argmax()] @ tower.text_projection


def s_cptl(settings, weights, images, layout):
    """Also the combined method. Which parts there are shows in the weights."""
    from open_clip.transformer import QuickGELU, TextTransformer

    options, combined = settings.prompts, settings.method == "combined"
    theta = settings.adapter.theta if combined and settings.adapter.kind != "convpass" else 0
    with torch.random.fork_rng([]):
        features, adapted = image_tower(settings, weights, images, 512, theta=theta, convolve_prefix=not combined)
        auxiliary = settings.style_weight * tsr(adapted, *layout) if combined else features.new_zeros(())
        if options.variant == "head":
            return features @ weights["head.weight"].T + weights["head.bias"], auxiliary
        width = weights["text.tower.ln_final.weight"].shape[0]
        tower = TextTransformer(width=width, layers=settings.depth, act_layer=QuickGELU).to(images.dtype)
    tower.requires_grad_(False).load_state_dict(under("text.tower.", weights))
    features = features / features.norm(dim=1, keepdim=True)

    depth = 1 if options.variant in ("coop", "cocoop") else options.depth
    count = 0 if options.variant in ("ad", "zero-shot") else options.tokens
    prompts = features.new_zeros(len(images), depth, count, width)
    if "tokens" in weights:
        prompts = prompts + weights["tokens"]
    if "style_weight" in weights:
        projected = style_statistics(adapted, depth, options.alpha) @ weights["style_weight"] + weights["style_bias"]
        prompts = prompts + projected.transpose(0, 1)[:, :, None]
    if options.variant == "cocoop":
        hidden = (features @ weights["meta.0.weight"].T + weights["meta.0.bias"]).relu()
        prompts = prompts + (hidden @ weights["meta.2.weight"].T + weights["meta.2.bias"])[:, None, None]
    sentences = torch.stack(
        [
            torch.stack([sentence_feature(tower, sentence, own) for sentence in (options.bonafide, options.attack)])
            for own in prompts
        ]
    )
    return 100 * F.cosine_similarity(features[:, None], sentences, dim=2), auxiliary
