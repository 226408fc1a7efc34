"""timm's Eva: EVA, EVA-02, DINOv3 and others with rotary positions."""

from timm.models.eva import Eva, EvaBlock, checkpoint_filter_fn

from fas.backbones.family import Family

FAMILY = Family(model=Eva, block=EvaBlock, scale_names=("gamma_1", "gamma_2"), convert=checkpoint_filter_fn)
