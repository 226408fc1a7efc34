"""Each test says when something private to torch has changed or gone. See fas/ops/private.py."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fas.ops import private

ROOT = Path(__file__).parents[2]


def test_no_other_module_of_the_models_reaches_into_torch_or_timm():
    for folder in ("ops", "nn", "backbones", "models", "methods"):
        for path in set((ROOT / "fas" / folder).glob("*.py")) - {ROOT / "fas/ops/private.py"}:
            assert not re.findall(r"\w+(?<!self)\._[a-zA-Z]\w*", path.read_text().replace("fas._c", "")), path


def test_dispatch_modes_are_seen():
    assert not private.in_dispatch_mode()
    with FlopCounterMode(display=False):
        assert private.in_dispatch_mode()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # which outlives its hook
    module = nn.Identity()
    for owner, name in ((module, f"register_{kind}_hook"), (nn.modules.module, f"register_module_{kind}_hook")):
        with getattr(owner, name)(lambda *_: None):
            assert private.is_intercepted(module)
        assert not private.is_intercepted(module)


def test_a_modules_own_parts():
    module = nn.Sequential(nn.Linear(1, 1))
    assert private.children(module) == dict(module.named_children())
    assert private.parameters(module[0]).keys() == {"weight", "bias"}


def test_moving_a_module_goes_through_apply():
    class Watching(nn.Module):
        def _apply(self, fn, recurse=True):
            self.moved = True

    module = Watching()
    nn.Sequential(module).to("meta")
    assert module.moved


def test_a_write_is_seen_and_moves_no_memory():
    weight = torch.ones(4)
    address, alias = weight.data_ptr(), weight.data
    assert private.watch(weight)
    assert weight.sum() == 4 and private.is_unwritten(weight)
    alias[3] = 0
    assert not private.is_unwritten(weight) and weight.data_ptr() == address


def test_memory_that_numpy_has_seen_is_told_apart():
    weight = torch.ones(4)
    assert weight.untyped_storage().resizable()
    weight.numpy()
    assert not weight.untyped_storage().resizable()


def test_the_processors_features_can_be_asked():
    assert {private.has_vnni(), private.has_avx512_bf16(), private.has_amx()} <= {False, True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_onednns_product(dtype):
    if not private.onednn_runs(dtype):
        pytest.skip("not on this processor")
    x, weight, bias = (torch.randint(-3, 3, shape).to(dtype) for shape in ((2, 8), (5, 8), (5,)))
    assert torch.equal(private.onednn_linear(x, private.onednn_pack(weight), bias), x @ weight.T + bias)


@pytest.mark.skipif(not private.has_vnni(), reason="needs VNNI")
def test_onednns_product_of_codes():
    x, weight = torch.randint(256, (2, 8), dtype=torch.uint8), torch.randint(-127, 128, (5, 8), dtype=torch.int8)
    found = private.onednn_product_of_codes(x, private.onednn_pack_codes(weight))
    assert torch.equal(found, x.float() @ weight.float().T)


def test_a_mode_can_be_kept_to_one_thread():
    seen = []

    class Noting(private.DispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            options = options or {}
            seen.append(len(private.written_arguments(operation, arguments, options)))
            return operation(*arguments, **options)

    x = torch.ones(1)
    with private.in_this_thread(Noting()):
        assert not private.in_dispatch_mode()
        x.neg().neg_()
    x.neg()
    assert seen == [0, 1]


def test_nested_tensors_are_found():
    nested = ([1, torch.ones(())], {"key": torch.zeros(())})
    assert private.leaves(private.map_only(torch.Tensor, int, nested)) == [1, 1, 0]


def test_a_modules_tables_hold_its_parts():
    module = nn.Sequential(nn.Identity())
    module.weight, module.count = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1))
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    assert sum(map(len, private.tables(module))) == 5


def test_asking_for_an_address_is_no_write():
    weight = torch.ones(4)
    address = weight.data_ptr()
    assert private.watch(weight)
    assert private.memory_address(weight[1:]) == address and private.is_unwritten(weight)


def test_lerping_many_tensors():
    tensors = [torch.zeros(2), torch.ones(3)]
    private.lerp_all(tensors, [torch.full((2,), 4.0), torch.full((3,), 5.0)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[1, 1], [2, 2, 2]]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA")
def test_a_graphs_pool_can_be_abandoned():
    """tests/training/test_first_batch.py calls these on a GPU."""
    assert callable(torch._C._cuda_endAllocateToPool) and callable(torch._C._cuda_releasePool)


def test_an_overload_with_out_is_found():
    aten = torch.ops.aten
    assert private.with_out(aten.sub.Tensor) is aten.sub.out
    assert private.with_out(aten.native_layer_norm.default) is None


def test_transforms_are_seen():
    assert not private.in_transform()
    torch.vmap(lambda x: x if private.in_transform() else None)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        assert private.in_transform()


def test_an_operators_kernel_and_argument_names_can_be_reached():
    @torch.library.custom_op("fas_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert private.call_kernel(torch.ops.fas_test.double.default, torch.ones(1)) == 2
    assert private.argument_names(torch.ops.aten.mul_.Tensor) == ["self", "other"]
