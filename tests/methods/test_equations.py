"""Each method against an independent statement of it, in float64: logits, losses and every gradient."""

import pytest
import torch
import torch.nn.functional as F

import fas
from fas.methods import Batch, SCptlModel
from fas.methods.s_cptl import VARIANTS
from fas.methods.tsr import Tsr
from fas.models.base import StyleLayout
from fas.ops import style_loss
from tests.methods import plain
from tests.support import TINY, awaken

LAYOUT = StyleLayout(2, 2)
LABELS = torch.tensor([0, 0, 0, 0, 1])
TWO_PREFIX_TOKENS = {"backbone": "deit_tiny_distilled_patch16_224", "depth": 1}


def assert_follows_its_equations(method, kernels="cpp", adapter=None, **settings):
    if method != "s-cptl":
        settings["style_weight"] = 1e4  # a random backbone's styles hardly differ
    if method != "s-adapter":
        settings["prompts"] = {"depth": 2, "alpha": 1.0} | settings.get("prompts", {})
    adapter = {"dropout": 0} | (adapter or {})
    model = fas.create_model(method, **TINY | settings, adapter=adapter, kernels=kernels, precision="fp32")
    model = awaken(model, 0.2).double()
    side = model.encoder.image_size[0]
    images = torch.rand(5, 3, side, side, dtype=torch.float64)

    torch.manual_seed(1)
    found = model.losses(Batch(images, LABELS, torch.tensor([0, 0, 1, 1, 0]), LAYOUT))
    torch.manual_seed(1)
    found_logits = model(images)
    torch.manual_seed(1)
    statement = plain.s_adapter if method == "s-adapter" else plain.s_cptl
    logits, auxiliary = statement(model.settings, dict(model.named_parameters()), images, LAYOUT)
    expected = {"cross_entropy": F.cross_entropy(logits, LABELS), "auxiliary": auxiliary}

    torch.testing.assert_close(found_logits, logits, rtol=1e-7, atol=1e-9)
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=0)
    if learning := model.trainable():
        gradients = [
            torch.autograd.grad(sum(losses.values()), list(learning.values()), materialize_grads=True)
            for losses in (found, expected)
        ]
        for name, ours, exact in zip(learning, *gradients, strict=True):
            assert (ours - exact).norm() <= 1e-6 * exact.norm() + 1e-13, name


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernels": "reference"},
        {"adapter": {"bins": 3, "theta": 0.4}, "image_size": 48},
        {"adapter": {"kind": "no-histogram"}},
        {"adapter": {"kind": "convpass"}},
        {"backbone": "test_vit2"},  # a register token instead of a class token, layer scale, mean pooling
        {"backbone": "test_vit3"},  # no prefix token, attention pooling
        TWO_PREFIX_TOKENS,
        {"backbone": "eva02_tiny_patch14_224", "image_size": 42},  # rotary positions, a gated MLP
        {"backbone": "vit_small_patch16_dinov3_qkvb"},  # five prefix tokens, layer scale as a parameter
    ],
    ids=str,
)
def test_s_adapter(settings):
    assert_follows_its_equations("s-adapter", **settings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_s_cptl(variant):
    assert_follows_its_equations("s-cptl", prompts={"variant": variant})


@pytest.mark.parametrize(
    "settings", [{"adapter": {"bins": 2}}, {"adapter": {"kind": "convpass"}, "prompts": {"depth": 1}}], ids=str
)
def test_combined(settings):
    assert_follows_its_equations("combined", **settings)


def test_detached_statistics_are_found(monkeypatch):
    statistics = SCptlModel.statistics
    monkeypatch.setattr(SCptlModel, "statistics", lambda self, taps: statistics(self, taps).detach())
    with pytest.raises(AssertionError, match="adapter_attn"):
        assert_follows_its_equations("s-cptl")


def test_a_cocoop_that_ignores_the_image_is_found(monkeypatch):
    sentences = SCptlModel._sentences
    monkeypatch.setattr(SCptlModel, "_sentences", lambda self, features, taps: sentences(self, 0 * features, taps))
    with pytest.raises(AssertionError, match="not close"):
        assert_follows_its_equations("s-cptl", prompts={"variant": "cocoop"})


def test_a_tsr_that_assumes_one_prefix_token_is_found(monkeypatch):
    def loss(self, encoder, encoding, layout):
        count = self.images(layout)
        return self.weight * style_loss(encoding.taps[-1].mlp[:count, 1:].unflatten(0, layout)) if count else None

    monkeypatch.setattr(Tsr, "loss", loss)
    assert_follows_its_equations("s-adapter")
    with pytest.raises(AssertionError, match="auxiliary"):
        assert_follows_its_equations("s-adapter", **TWO_PREFIX_TOKENS)
