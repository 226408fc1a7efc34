"""No edit of a weight goes unseen, and the weights are held once."""

import copy

import pytest
import torch
from torch import nn

import fas
from fas.models.precision import has_int8
from fas.ops import native, private
from fas.ops.derived import derived
from tests.support import TINY, awaken

needs_int8 = pytest.mark.skipif(not has_int8(), reason="needs AVX2")
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def through_data(layer):
    return lambda: layer.weight.data[40:].mul_(-9)


def through_an_earlier_alias(layer):
    alias = layer.weight.data[40:]
    return lambda: alias.mul_(-9)


def through_an_earlier_array(layer):
    array = layer.weight.data.view(torch.uint8).numpy()
    return lambda: array[40:].fill(0)


def in_shared_memory(layer):
    layer.share_memory()
    return through_data(layer)


def by_loading_in_inference_mode(layer):
    return torch.inference_mode()(lambda: layer.load_state_dict({"weight": -9 * layer.weight}, strict=False))


def by_replacing(layer):
    return lambda: setattr(layer, "weight", nn.Parameter(-9 * layer.weight, requires_grad=False))


EDITS = [
    through_data,
    through_an_earlier_alias,
    through_an_earlier_array,
    in_shared_memory,
    by_loading_in_inference_mode,
    by_replacing,
]


@torch.no_grad()
def assert_seen(model, edit):
    before, *_ = (model(IMAGES) for _ in range(3))  # by the third call, the pass is replayed
    edit()
    after = model(IMAGES)
    assert not torch.equal(after, before)
    assert torch.equal(after, copy.deepcopy(model)(IMAGES))  # a copy has nothing kept


@pytest.mark.parametrize("prepare", EDITS)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("backend", ["cpp", "cpp-baseline"])
def test_an_edit_of_the_image_tower_is_seen(prepare, precision, backend, use_backend):
    use_backend(backend)
    if precision == "int8" and not has_int8():
        pytest.skip("needs AVX2, and VNNI for oneDNN to serve the baseline")
    model = awaken(fas.create_model(**TINY, precision=precision)).eval()
    assert_seen(model, prepare(model.encoder.vit.blocks[0].mlp.fc1))


@pytest.fixture(scope="module")
def pristine_coop():
    return awaken(fas.create_model("s-cptl", **TINY, precision="bf16", prompts={"variant": "coop"})).eval()


@pytest.fixture
def coop(pristine_coop):
    return copy.deepcopy(pristine_coop)


@pytest.mark.parametrize("prepare", EDITS)
def test_an_edit_of_the_text_tower_is_seen(coop, prepare):
    assert_seen(coop, prepare(coop.text.tower.transformer.resblocks[0].mlp.c_fc))


def test_an_edit_of_the_prompt_tokens_is_seen(coop):
    assert_seen(coop, lambda: coop.tokens.data.add_(torch.randn_like(coop.tokens)))


@pytest.mark.parametrize("name", ["ln_final", "transformer.resblocks.1", "transformer.resblocks.0.mlp.c_proj"])
def test_a_hook_in_the_text_tower_is_called(coop, name):
    module = coop.text.tower.get_submodule(name)
    assert_seen(coop, lambda: module.register_forward_hook(lambda _, __, y: y.flip(-1)))


def test_a_called_text_block_computes_the_same():
    model = awaken(fas.create_model("s-cptl", **TINY, precision="fp32", prompts={"depth": 2})).eval()
    expected = model(IMAGES)
    for block in model.text.tower.transformer.resblocks:
        block.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(model(IMAGES), expected, rtol=0, atol=1e-4)


@torch.no_grad()
def test_shared_text_features_are_computed_once(coop, monkeypatch):
    first = coop(IMAGES)
    monkeypatch.setattr(coop.text, "_encode", lambda *_: pytest.fail("computed again"))
    assert torch.equal(coop(IMAGES), first)


@needs_int8
@torch.no_grad()
def test_codes_are_computed_once(monkeypatch):
    model = fas.create_model(**TINY, precision="int8").eval()
    model(IMAGES)
    monkeypatch.setattr("fas.ops.linear.Codes", lambda *_, **__: pytest.fail("computed again"))
    model(IMAGES)


def test_two_weights_in_one_buffer_are_both_made_again():
    first, second = torch.ones(2, 3)
    for expected in (3, 6):
        assert derived(first, torch.sum) == derived(second, torch.sum) == expected
        first.mul_(2)
        second.mul_(2)


def test_a_training_step_keeps_no_copy_of_a_weight():
    if private.has_amx() or not hasattr(native.cpu_module(), "linear"):
        pytest.skip("oneDNN takes the products here")
    model = fas.create_model(**TINY)
    model(IMAGES).sum().backward()
    assert not any(hasattr(weight.untyped_storage(), "fas_kept") for weight in model.parameters())
