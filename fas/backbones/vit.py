"""timm's VisionTransformer: ViT, DeiT, CLIP, SigLIP, DINO, DINOv2 and others."""

from timm.models.vision_transformer import Block, VisionTransformer, checkpoint_filter_fn

from fas.backbones.family import Family

FAMILY = Family(
    model=VisionTransformer,
    block=Block,
    scale_names=("ls1", "ls2"),
    convert=checkpoint_filter_fn,
    unfilled={"weight_init": "skip"},
)
