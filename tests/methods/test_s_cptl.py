import pytest
import torch
import torch.nn.functional as F

import fas
from fas.methods.s_cptl import VARIANTS
from fas.models.base import StyleLayout
from fas.training.batches import BatchLayout, StoredBatch
from fas.training.step import Step
from tests.models.support import assert_fused_agrees, photographs, step
from tests.support import TINY, awaken

open_clip = pytest.importorskip("open_clip")  # `make gpu-check` takes the Python that is there
LEARNING = [name for name in VARIANTS if name != "zero-shot"]


def tiny(precision="fp32", device="cpu", **prompts):
    return awaken(
        fas.create_model("s-cptl", **TINY, precision=precision, device=device, prompts={"depth": 2} | prompts)
    )


def test_without_the_additions_it_is_open_clip():
    model, images = (
        fas.create_model("s-cptl", precision="fp32", prompts={"variant": "zero-shot"}).eval(),
        photographs(2),
    )
    clip = open_clip.create_model("hf-hub:timm/vit_base_patch16_clip_224.openai").eval()
    pixels = (images - torch.tensor(open_clip.OPENAI_DATASET_MEAN).view(3, 1, 1)) / torch.tensor(
        open_clip.OPENAI_DATASET_STD
    ).view(3, 1, 1)
    words = open_clip.tokenize(["a photo of a real face", "a photo of a spoof face"])
    with torch.no_grad():
        features, sentences = clip.encode_image(pixels), clip.encode_text(words)
        logits = clip.logit_scale.exp() * F.normalize(features) @ F.normalize(sentences).T
        for kernels in ("cpp", "reference"):
            model.encoder.set_kernels(kernels)
            torch.testing.assert_close(
                model.encoder.vit.head(model.encoder(images).features), features, rtol=0, atol=1e-4
            )
            torch.testing.assert_close(model.text(None, kernels)[0], sentences, rtol=0, atol=1e-4)
            torch.testing.assert_close(model(images), logits, rtol=0, atol=1e-3)
    assert not model.trainable()


@pytest.mark.long
def test_fused_equals_reference_on_the_real_weights():
    assert_fused_agrees(awaken(fas.create_model("s-cptl", precision="fp32"), 0.005), photographs(4), "cpp")


@pytest.mark.parametrize(
    "sentences", [("a photo of a real face", "a photo of a spoof face"), ("live", "an image of a paper mask")]
)
@pytest.mark.parametrize("depth", [1, 2])
def test_the_packed_sequence_equals_each_sentence_at_77_positions(sentences, depth):
    text = tiny(bonafide=sentences[0], attack=sentences[1]).text
    tower, prompts = text.tower, torch.randn(depth, 3, 4, 40)
    found = text(prompts, "cpp")
    for column, words in enumerate(open_clip.tokenize([f"x x x x {sentence}" for sentence in sentences])):
        x = tower.token_embedding(words).repeat(3, 1, 1)
        x[:, 1:5] = prompts[0]
        x = x + tower.positional_embedding
        for j, block in enumerate(tower.transformer.resblocks):
            if 0 < j < depth:
                x[:, 1:5] = prompts[j]
            x = block(x, attn_mask=tower.attn_mask)
        torch.testing.assert_close(found[:, column], tower.ln_final(x)[:, words.argmax()] @ tower.text_projection)


@pytest.mark.parametrize("variant", LEARNING)
def test_every_trainable_part_learns_and_nothing_frozen_changes(variant):
    model = tiny(variant=variant)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    batch = StoredBatch(torch.randint(256, (1, 4, 32, 32, 3), dtype=torch.uint8), torch.eye(2, 3).repeat(1, 4, 1, 1))
    Step(model, BatchLayout(torch.tensor([0, 0, 1, 1]), torch.zeros(4), StyleLayout()), lr=1e-3)(batch)
    changed = {name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])}
    assert changed == set(model.trainable())
    parts = {part for part in ("tokens", "adapter", "style", "meta", "head") if any(part in name for name in changed)}
    assert (
        parts
        == {
            "full": {"tokens", "adapter", "style"},
            "ptl": {"tokens"},
            "ptl-ad": {"tokens", "adapter"},
            "ad": {"adapter"},
            "ad-hsam": {"adapter", "style"},
            "head": {"head"},
            "coop": {"tokens"},
            "cocoop": {"tokens", "meta"},
        }[variant]
    )


@pytest.mark.parametrize("variant", LEARNING)
@pytest.mark.parametrize("depth", [1, 2])
def test_fused_equals_reference(variant, depth):
    assert_fused_agrees(tiny(variant=variant, depth=depth), torch.rand(4, 3, 32, 32), "cpp")


@pytest.mark.gpu
def test_fused_equals_reference_in_triton(use_backend):
    device = use_backend("triton").device
    assert_fused_agrees(tiny(device=device), torch.rand(4, 3, 32, 32, device=device), "triton")


def test_styles_mix_in_training_only():
    model, images = tiny(alpha=1.0), torch.rand(6, 3, 32, 32)
    taps = model.eval().encoder(images, 6).taps
    own, mixed = model.statistics(taps), model.train().statistics(taps)
    variance, mean = torch.var_mean(taps[1].mixed, 1, correction=0)
    torch.testing.assert_close(own[1], torch.cat([mean, (variance + 1e-6).sqrt()], 1))
    assert not torch.allclose(mixed, own)
    assert (mixed >= own.amin(1, True) - 1e-6).all() and (mixed <= own.amax(1, True) + 1e-6).all()
    torch.testing.assert_close(
        torch.cat([model.eval()(image[None]) for image in images]), model(images), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_constant_image_gives_no_nan(precision):
    logits, _, gradients = step(tiny(precision), torch.full((1, 3, 32, 32), 0.5))
    assert all(value.isfinite().all() for value in (logits, *gradients.values()))


def test_another_backbone_than_clips_is_refused():
    with pytest.raises(fas.FasError, match="needs CLIP's own image tower"):
        fas.create_model("s-cptl", backbone="vit_base_patch16_clip_224.openai")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"prompts": {"variant": "ptl"}}, "has no adapters"), ({"adapter": {"kind": "linear"}}, "reads a convolution")],
)
def test_the_combined_method_refuses_parts_that_do_not_go_together(settings, message):
    with pytest.raises(fas.FasError, match=message):
        fas.create_model("combined", **TINY, **settings)
