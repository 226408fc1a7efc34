import copy
import subprocess
import sys
import weakref

import pytest
import timm
import torch

import fas
from fas.models.base import StyleLayout
from fas.models.precision import compute_dtype, has_int8
from fas.ops import style_loss
from tests.methods import plain
from tests.models.support import assert_as_accurate_as_the_reference, assert_fused_agrees, distance, photographs, step
from tests.support import TINY, awaken


def tiny(**settings):
    return awaken(fas.create_model(**{"precision": "fp32"} | TINY | settings))


def test_fused_equals_reference_on_every_backend(backend):
    model = tiny(image_size=48, device=backend.device, adapter={"bins": 2})
    if backend.name == "cuda" and backend.emulated:
        pytest.importorskip("triton")  # whose junction it uses
    assert_fused_agrees(model, torch.rand(4, 3, 48, 48, device=backend.device), backend.name)


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": {"kind": "no-histogram"}},
        {"adapter": {"kind": "convpass", "dropout": 0}},
        {"adapter": {"kind": "none"}},
        {"backbone": "test_vit2"},  # no class token, mean pooling
        {"backbone": "deit_tiny_distilled_patch16_224"},
        {"depth": 1},
    ],
)
@pytest.mark.parametrize("layout", [StyleLayout(2, 1), StyleLayout(1, 2)])
def test_fused_equals_reference_in_every_form(settings, layout):
    assert_fused_agrees(tiny(**settings), torch.rand(4, 3, 32, 32), "cpp", layout)


@pytest.mark.parametrize(
    ("backbone", "side"),
    [
        ("vit_tiny_patch16_224", 224),
        ("vit_tiny_patch16_224", 160),
        ("vit_small_patch14_reg4_dinov2", 112),  # register tokens and layer scale
        pytest.param("vit_base_patch16_224", 224, marks=pytest.mark.long),
        pytest.param("vit_large_patch16_224", 224, marks=pytest.mark.long),
    ],
)
def test_pretrained_weights(backbone, side):
    model, images = fas.create_model(backbone=backbone, image_size=side, precision="fp32").eval(), photographs(4, side)
    vit = timm.create_model(backbone, pretrained=True, num_classes=0, img_size=side).eval()
    mean, deviation = (torch.tensor(vit.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with torch.no_grad():
        torch.testing.assert_close(
            model.encoder(images).features, vit((images - mean) / deviation), rtol=1e-3, atol=1e-3
        )
    if "large" in backbone:
        assert_as_accurate_as_the_reference(awaken(model, 0.01), images)
    else:
        assert_fused_agrees(awaken(model, 0.01), images, "cpp")


def test_bf16_is_as_accurate_fused_as_timm_under_autocast():
    images, layout = photographs(4), StyleLayout(2, 1)
    source, model = (
        awaken(fas.create_model(backbone="vit_tiny_patch16_224", precision=name, seed=0, adapter={"dropout": 0}), 0.01)
        for name in ("fp32", "bf16")
    )
    exact, fused, learning = step(source, images), step(model, images), source.trainable()
    with torch.autocast("cpu", torch.bfloat16):
        logits, auxiliary = plain.s_adapter(source.settings, dict(source.named_parameters()), images, layout)
    loss = torch.nn.functional.cross_entropy(logits.float(), torch.tensor([0, 0, 1, 1])) + auxiliary
    gradients = torch.autograd.grad(loss, list(learning.values()), materialize_grads=True)
    assert distance(fused[2], exact[2]) <= 2 * distance(dict(zip(learning, gradients, strict=True)), exact[2])
    assert (fused[0] - exact[0]).norm() <= 2 * (logits - exact[0]).norm()
    assert {p.dtype for p in model.trainable().values()} == {torch.float32}
    assert model.encoder.vit.blocks[0].mlp.fc1.weight.dtype is torch.bfloat16


def test_tsr_reads_the_last_mlps_patch_tokens_of_the_bona_fide_images():
    model, images, seen = tiny(kernels="reference", style_weight=0.5).eval(), torch.rand(8, 3, 32, 32), []
    model.encoder.vit.blocks[-1].mlp.register_forward_hook(lambda _, __, output: seen.append(output))
    _, auxiliary = model(images, StyleLayout(2, 2))
    assert auxiliary > 0
    torch.testing.assert_close(auxiliary, 0.5 * style_loss(seen[0][:4, 1:].view(2, 2, 4, 64)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("kernels", ["cpp", "reference"])
def test_the_last_taps_hold_the_attentions_input(kernels):
    model, images, seen = tiny(kernels="reference").eval(), torch.rand(3, 3, 32, 32), []
    model.encoder.vit.blocks[-1].attn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(images)
    model.encoder.set_kernels(kernels)
    first, last = model.encoder(images).taps
    assert first.normed is first.mlp is None
    torch.testing.assert_close(last.normed, seen[0])


@pytest.mark.parametrize("kernels", ["cpp", "reference"])
def test_checkpointing_changes_no_gradient(kernels):
    model, images = tiny(kernels=kernels), torch.rand(4, 3, 32, 32)
    expected = step(model, images)
    model.encoder.checkpointing = True
    torch.testing.assert_close(step(model, images), expected)


def test_checkpointing_keeps_no_earlier_blocks_taps():
    model, seen = tiny(kernels="reference"), []
    model.encoder.checkpointing = True
    model.encoder.vit.blocks[0].norm1.register_forward_hook(lambda _, __, output: seen.append(weakref.ref(output)))
    logits = model(torch.rand(2, 3, 32, 32))
    assert logits.requires_grad and seen[0]() is None


@pytest.mark.parametrize(
    "settings", [{"adapter": {"kind": "linear"}}, {"adapter": {"placement": "concat"}}, {"backbone": "test_vit3"}]
)
def test_other_blocks_train_through_their_plain_modules(settings):
    model = tiny(precision="bf16", **settings)
    logits, auxiliary, gradients = step(model, torch.rand(4, 3, 32, 32))
    assert logits.dtype is auxiliary.dtype is torch.float32
    assert gradients["encoder.vit.blocks.0.adapter_attn.down.weight"].abs().sum() > 0


@pytest.mark.parametrize(
    "adapter", [{"kind": "linear"}, {"placement": "serial"}, {"placement": "concat"}, {"width": 16, "bins": 8}]
)
def test_unfused_adapters_compute_the_same_around_the_frozen_kernels(adapter, monkeypatch):
    model, images = tiny(adapter=adapter), torch.rand(4, 3, 32, 32)
    model.encoder.checkpointing = True
    with monkeypatch.context() as patch:
        patch.setattr("fas.ops.frozen.reference", lambda *_: pytest.fail("a plain layer ran"))
        found = step(model, images)
    model.encoder.set_kernels("reference")
    torch.testing.assert_close(found, step(model, images))


@pytest.mark.parametrize(
    ("precision", "share"),
    [
        ("fp32", 1e-4),
        ("fp16", 0.005),
        ("bf16", 0.03),
        pytest.param("int8", 0.1, marks=pytest.mark.skipif(not has_int8(), reason="needs AVX2")),
    ],
)
def test_one_checkpoint_serves_every_precision_and_ignores_its_batch(precision, share):
    """The error is a small share both of what the image changes in the features, and of what the adapters do."""
    settings = {"backbone": "vit_tiny_patch16_224", "depth": 4, "image_size": 96}
    source = fas.create_model(**settings, kernels="reference", precision="fp32").eval()
    model = fas.create_model(**settings, pretrained=False, precision=precision).eval()
    images = photographs(4, 96)
    model(images)  # on the weights that are about to be replaced
    unadapted = source.encoder(images).features
    model.load_state_dict(awaken(source).state_dict())
    with torch.inference_mode():
        found, expected = model.encoder(images).features, source.encoder(images).features
        error = (found - expected).norm()
        assert error < share * (expected - expected.mean(0)).norm()
        assert error < share * (expected - unadapted).norm()
        alone = torch.cat([model(image[None]) for image in images])
        torch.testing.assert_close(alone, model(images), rtol=0, atol=1e-4)


def test_the_model_can_be_copied_cast_compiled_and_called_under_autocast():
    model, images = tiny().eval(), torch.rand(2, 3, 32, 32)
    expected = model(images)
    torch.testing.assert_close(copy.deepcopy(model).double()(images).float(), expected)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(images), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(images), expected)


def test_auto_picks_no_emulated_type(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert compute_dtype("auto", torch.device("cpu")) is torch.float32
    assert compute_dtype("auto", torch.device("cuda")) is torch.float16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "vit_tiny_patch16_244"}, "Did you mean 'vit_tiny_patch16_224'"),
        ({"backbone": "vitamin_small_224"}, "cannot be adapted"),
        ({"backbone": "vit_tiny_r_s16_p8_224", "image_size": 200}, "multiple of .* 32"),
        ({"adaptor": {}}, "Did you mean 'adapter'"),
        ({"adapter": {"width": 65}}, "width must be between 1 and 64"),
        ({"prompts": {"tokens": 2}}, "prompts does not apply to method s-adapter"),
        ({"pretrained": True, "weights": "nowhere.safetensors"}, "do not exist"),
        ({"precision": "int8", "kernels": "reference"}, "int8"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(fas.FasError, match=message):
        tiny(**settings)


def test_a_seed_gives_the_same_model_and_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    first, second, other = (fas.create_model(**TINY, seed=seed).state_dict() for seed in (7, 7, 8))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["head.weight"], other["head.weight"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"method": "combined", "prompts": {"depth": 2}}])
def test_the_hosts_default_type_changes_nothing(dtype, settings):
    images = torch.rand(4, 3, 32, 32)

    def run():
        model = fas.create_model(**TINY, seed=1, **settings)
        return model.fingerprint, step(model, images)

    fingerprint, expected = run()
    torch.set_default_dtype(dtype)
    try:
        found = run()
        assert torch.get_default_dtype() is dtype
    finally:
        torch.set_default_dtype(torch.float32)
    assert found[0] == fingerprint
    torch.testing.assert_close(found[1], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "images", [torch.zeros(1, 3, 32, 32, dtype=torch.uint8), torch.zeros(1, 32, 32, 3), torch.zeros(0, 3, 32, 32)]
)
def test_a_wrong_input_is_named(images):
    with pytest.raises(fas.FasError, match=r"float RGB in \[0, 1\] of shape \[B, 3, 32, 32\]"):
        tiny()(images)


def test_training_imports_no_media_detector_or_clip_package():
    code = "import sys, fas.training.loop, fas.methods"
    code += "; print({'av', 'facenet_pytorch', 'open_clip', 'tyro'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
