"""An adapted ViT computes what timm's own forward pass does, whatever is done to it."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fas
from fas.nn import SAdapter
from fas.nn.block import is_fused
from fas.nn.context import Types
from fas.report import probes
from tests.methods.plain import Adapted
from tests.support import TINY, awaken

FAMILIES = {"vit": ("test_vit", {"init_values": 0.7}), "eva": ("vit_small_patch16_dinov3", {"embed_dim": 48})}


def pair(family="vit", grid=(2, 3), **options):
    """Ours, and the untouched timm model with the same adapters hooked on."""
    name, own = FAMILIES[family]
    theirs = timm.create_model(name, img_size=(32, 48), depth=2, num_classes=2, **own | options)
    theirs = awaken(theirs, 0.1).double().eval()
    ours = awaken(fas.add_adapters(copy.deepcopy(theirs), dropout=0), 0.1)
    theirs.head.load_state_dict(ours.head.state_dict())
    Adapted(theirs, dict(ours.named_parameters()), grid)
    return ours, theirs


def images(height=32, width=48):
    return torch.rand(2, 3, height, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def assert_same_gradients(ours, found, expected):
    adapters = [parameter for name, parameter in ours.named_parameters() if ".adapter_" in name]
    gradients = [torch.autograd.grad(y.square().sum(), adapters, materialize_grads=True) for y in (found, expected)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.low_rank = nn.Parameter(torch.linspace(-1, 1, base.weight.numel()).view_as(base.weight).double() / 9)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + x @ self.low_rank.T


class Doubled(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or nn.Identity()

    def forward(self, x):
        return 2 * self.inner(x)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hook_on_any_module_of_the_backbone_acts_as_in_timm(family):
    ours, theirs = pair(family)
    for name, module in theirs.named_modules():
        with (
            module.register_forward_hook(lambda _, __, y: y.flip(1) * 1.5, prepend=True),
            ours.get_submodule(name).register_forward_hook(lambda _, __, y: y.flip(1) * 1.5),
        ):
            torch.testing.assert_close(ours(images()), theirs(images()), msg=name)


def subclass(module):
    module.__class__ = type("Mine", (type(module),), {"forward": lambda self, x: 2 * nn.Linear.forward(self, x)})


class Squashing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            return func(args[0], args[1].as_subclass(torch.Tensor).tanh(), *args[2:])
        return super().__torch_function__(func, types, args, kwargs)


def squash(layer):
    layer.weight = nn.Parameter(layer.weight.as_subclass(Squashing), requires_grad=False)


EDITS = {
    "a weight of another class": lambda block: squash(block.mlp.fc1),
    "LoRA on qkv": lambda block: setattr(block.attn, "qkv", LoRA(block.attn.qkv)),
    "LoRA in the MLP": lambda block: setattr(block.mlp, "fc2", LoRA(block.mlp.fc2)),
    "another activation": lambda block: setattr(block.mlp, "act", nn.GELU("tanh")),
    "a subclass": lambda block: subclass(block.attn.proj),
    "a patched forward": lambda block: setattr(block.mlp.fc1, "forward", lambda x: x.repeat(1, 1, 3)),
    "a parametrisation": lambda block: parametrize.register_parametrization(block.mlp.fc1, "weight", Doubled()),
    "pruning": lambda block: prune.l1_unstructured(block.attn.qkv, "weight", 0.5),
    "a new parameter": lambda block: setattr(
        block.attn.proj, "weight", nn.Parameter(block.attn.qkv.weight[:64], False)
    ),
    "a norm for the keys": lambda block: setattr(block.attn, "k_norm", Doubled()),
    "another scale": lambda block: vars(block.attn).update(scale=1.0, fused_attn=False),
    "a backward hook": lambda block: block.mlp.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_the_first_call_acts_as_in_timm(edit):
    ours, theirs = pair()
    ours(images())
    for block in (*ours.blocks, *theirs.blocks):
        EDITS[edit](block)
    assert_same_gradients(ours, ours(images()), theirs(images()))


def test_a_patch_of_timms_class_is_called(monkeypatch):
    ours, theirs = pair()
    monkeypatch.setattr(timm.layers.Mlp, "forward", lambda self, x: x.sin())
    torch.testing.assert_close(ours(images()), theirs(images()))


def test_a_global_hook_sees_every_layer():
    ours, _ = pair()
    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        ours(images())
    assert {module for module in ours.modules() if isinstance(module, nn.Linear | nn.LayerNorm)} <= seen


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_wrapped_block_keeps_its_grid(checkpointing):
    ours, theirs = pair(grid=(3, 2), dynamic_img_size=True)
    ours.set_grad_checkpointing(checkpointing)
    for vit in (ours, theirs):
        vit.blocks[1] = Doubled(vit.blocks[1])
    assert_same_gradients(ours, ours(images(48, 32)), theirs(images(48, 32)))


@pytest.mark.parametrize("name", ["norm1.weight", "ls2.gamma", "attn.qkv.weight", "mlp.fc2.bias"])
def test_an_unfrozen_weight_learns_and_costs_only_its_block(name):
    ours, theirs = pair()
    gradients = []
    for vit in (ours, theirs):
        weight = vit.blocks[1].get_parameter(name).requires_grad_()
        gradients.append(torch.autograd.grad(vit(images()).square().sum(), weight))
    torch.testing.assert_close(*gradients)
    assert [is_fused(block, Types.of(images())) for block in ours.blocks] == [True, False]


class Halved(SAdapter):
    def forward(self, tokens, grid=None):
        return super().forward(tokens, grid) / 2


class Anything(SAdapter):
    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options) / 2


@pytest.mark.parametrize("change", [Halved, Anything, "hook"])
def test_a_changed_adapter_is_called(change):
    changed, _ = pair()
    expected = copy.deepcopy(changed)
    for ours, stock in zip(changed.modules(), expected.modules(), strict=True):
        if isinstance(ours, SAdapter):
            for parameter in stock.up.parameters():
                parameter.data /= 2
            if change == "hook":
                ours.up.register_forward_hook(lambda _, __, y: y / 2)
            else:
                ours.__class__ = change
    torch.testing.assert_close(changed(images()), expected(images()))


def test_any_module_can_be_an_adapter():
    ours, _ = pair()
    ours.blocks[1].adapter_mlp = None
    before = ours.blocks[1](tokens := torch.randn(2, 7, 64, dtype=torch.float64))
    ours.blocks[1].adapter_mlp = nn.Threshold(1e9, 3.0)
    torch.testing.assert_close(ours.blocks[1](tokens), before + 3)


def test_a_called_part_draws_the_same_dropout_masks():
    vit = awaken(fas.add_adapters(timm.create_model("test_vit", img_size=(32, 48), depth=2), dropout=0.5)).double()
    torch.manual_seed(1)
    expected = vit(images())
    vit.blocks[0].adapter_attn.register_forward_hook(lambda *_: None)
    torch.manual_seed(1)
    torch.testing.assert_close(vit(images()), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_timms_other_ways_to_call_it_at_another_shape(family, checkpointing):
    ours, theirs = pair(family, grid=(3, 2), dynamic_img_size=True)
    ours.set_grad_checkpointing(checkpointing)
    assert ours.grad_checkpointing is checkpointing
    tokens = 6 + ours.num_prefix_tokens
    for call in (
        lambda vit: vit(images(48, 32)),
        lambda vit: vit.forward_features(images(48, 32)),
        lambda vit: vit(images(48, 32), attn_mask=torch.ones(tokens, tokens, dtype=torch.bool).triu()),
        lambda vit: torch.cat(vit.forward_intermediates(images(48, 32), intermediates_only=True)),
    ):
        found = call(ours)
        ours(images(16, 96))  # between a forward and its backward pass
        assert_same_gradients(ours, found, call(theirs))


def test_threads_share_no_shape():
    ours, _ = pair(dynamic_img_size=True)
    inputs = [images(32, 48), images(48, 32)] * 10
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(ours, inputs)), list(map(ours, inputs)))


def test_set_input_size():
    ours, theirs = pair(grid=(3, 2))
    for vit in (ours, theirs):
        vit.set_input_size((48, 32))
    torch.testing.assert_close(ours(images(48, 32)), theirs(images(48, 32)))


@pytest.mark.parametrize("fused_attn", [True, False])
def test_the_report_reads_the_last_blocks_attention(fused_attn):
    model, seen = awaken(fas.create_model(**TINY, precision="fp32")).eval(), []
    attn = model.encoder.vit.blocks[-1].attn
    attn.qkv.weight.data *= 20
    attn.fused_attn = fused_attn
    _, found = probes._encode(model.encoder, x := torch.rand(2, 3, 32, 32))
    attn.fused_attn = False
    attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights))
    model(x)
    torch.testing.assert_close(found.flatten(2), seen[0].mean(1)[:, [0, 4], 1:])


def test_drop_path_acts_in_training():
    ours, theirs = pair(drop_path_rate=0.5)
    outputs = []
    for vit in (ours, theirs):
        torch.manual_seed(0)
        outputs.append(vit.train()(images().repeat(4, 1, 1, 1)))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_can_be_pickled_cast_compiled_and_exported(family):
    ours, theirs = pair(family)
    x, expected = images().float(), theirs(images()).float()
    torch.save(ours.float(), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert isinstance(loaded, type(theirs))
    torch.testing.assert_close(loaded(x), expected)
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), expected)
    exported = torch.export.export(ours, (x,))
    assert "fas" not in {getattr(node.target, "namespace", "") for node in exported.graph.nodes}
    torch.testing.assert_close(exported.module()(x), expected)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype):
            outputs = [ours(x)]
        outputs.append(copy.deepcopy(ours).to(dtype)(x.to(dtype)))
        for found in outputs:
            found.sum().backward()
            assert found.dtype is dtype
            assert (found - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
