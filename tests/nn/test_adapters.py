import copy

import pytest
import timm
import torch
import torch.nn.functional as F

import fas
from fas.nn import SAdapter
from fas.ops import cdc_histogram
from tests.support import awaken


def test_the_adapter_follows_its_equations():
    adapter, tokens = awaken(SAdapter(16, 4, 3, prefix_tokens=2), 0.3).eval(), torch.randn(2, 2 + 15, 16)

    def gelu(v):
        return v * torch.sigmoid(1.702 * v)

    h = gelu(F.linear(tokens, adapter.down.weight, adapter.down.bias))
    patches = cdc_histogram(
        h[:, 2:].view(2, 3, 5, 4), adapter.weight, adapter.centers, adapter.widths, kernels="reference"
    )
    h = torch.cat([h[:, :2, [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]], patches.view(2, 15, 12)], 1)
    torch.testing.assert_close(adapter(tokens, (3, 5)), F.linear(gelu(h), adapter.up.weight, adapter.up.bias))
    with pytest.raises(fas.FasError, match="pass `grid`"):
        adapter(tokens)


def test_start_values():
    adapter = SAdapter(768, bins=3)
    assert torch.equal(adapter.weight[:, :, 1, 1], torch.eye(8)) and adapter.weight.sum() == 8
    assert adapter.centers[5].tolist() == [-1, 0, 1] and (adapter.widths == 1).all()
    assert not SAdapter(768).centers.any()


def test_vit_base_gets_the_papers_parameter_count():
    with torch.device("meta"):
        vit = fas.add_adapters(timm.create_model("vit_base_patch16_224", num_classes=2))
    learning = {name: p.numel() for name, p in vit.named_parameters() if p.requires_grad}
    assert sum(count for name, count in learning.items() if ".adapter_" in name) == 327_744
    assert [name for name in learning if ".adapter_" not in name] == ["head.weight", "head.bias"]


@pytest.mark.parametrize("kind", ["s-adapter", "no-histogram", "convpass", "linear", "none"])
@pytest.mark.parametrize("placement", ["parallel", "serial", "concat"])
def test_adding_adapters_changes_no_weight_and_no_output(kind, placement):
    vit = timm.create_model("test_vit", img_size=(32, 48), depth=2, reg_tokens=2, init_values=0.5).eval()
    images, before = torch.rand(2, 3, 32, 48), copy.deepcopy(vit)
    assert fas.add_adapters(vit, kind=kind, placement=placement) is vit
    torch.testing.assert_close(
        {name: vit.state_dict()[name] for name in before.state_dict()}, dict(before.state_dict()), rtol=0, atol=0
    )
    torch.testing.assert_close(vit(images), before(images))
    assert not any(module.training for module in vit.modules())


def test_each_ablation_is_a_different_function():
    images, outputs = torch.rand(1, 3, 32, 32), []
    options = [{"kind": kind} for kind in ("s-adapter", "no-histogram", "convpass", "linear", "none")]
    for option in [*options, {"placement": "serial"}, {"placement": "concat"}]:
        torch.manual_seed(0)
        vit = fas.add_adapters(timm.create_model("test_vit", img_size=32, depth=2, num_classes=0), **option)
        outputs.append(awaken(vit, 0.2).eval()(images))
    assert torch.pdist(torch.cat(outputs)).min() > 1e-3


@pytest.mark.parametrize("name", ["resnet18", "swin_tiny_patch4_window7_224", "vit_base_patch16_rpn_224"])
def test_a_backbone_that_cannot_be_adapted_is_refused_by_name(name):
    with pytest.raises(fas.FasError, match=f"{name} cannot be adapted"):
        fas.create_model(backbone=name)


def test_adapters_are_added_once():
    vit = fas.add_adapters(timm.create_model("test_vit", depth=1))
    with pytest.raises(fas.FasError, match="has adapters already"):
        fas.add_adapters(vit)
