"""A replayed pass gives what a plain one would, bit for bit, whatever was done to the model in between."""

import copy
import functools
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fas
from fas.models.precision import has_int8
from fas.nn import SAdapter, replay
from fas.nn.context import current_pass
from fas.ops.recording import record
from tests.support import TINY, awaken

IMAGES = torch.rand(8, 2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PRECISIONS = ["fp32", "bf16", pytest.param("int8", marks=pytest.mark.skipif(not has_int8(), reason="needs AVX2"))]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def plain_passes(monkeypatch):
    """Grows by one with each pass that is not replayed."""
    passes = []
    monkeypatch.setattr("fas.nn.block.current_pass", lambda: passes.append(1) or current_pass())
    return passes


def recorded(method="s-adapter", precision="fp32", **settings):
    model = awaken(fas.create_model(method, **TINY | settings, precision=precision), 0.1).eval()
    for images in IMAGES[:2]:
        model(images)
    assert len(recordings(model)) == 1
    return model


def recordings(model):
    return replay.replays_of(model).idle


def plainly(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fas.nn.replay._may_replay", lambda *_: False)
        return function(*arguments)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("s-adapter", {}),
        ("s-adapter", {"adapter": {"kind": "none"}}),
        ("s-adapter", {"adapter": {"bins": 2}}),
        ("s-adapter", {"adapter": {"placement": "serial"}}),
        ("s-adapter", {"readout": True}),
        ("s-cptl", {"prompts": {"depth": 1}}),
        ("s-cptl", {"prompts": {"variant": "coop"}}),
    ],
)
def test_a_replay_gives_the_plain_result(method, settings, precision, plain_passes):
    model = recorded(method, precision, **settings)
    plain_passes.clear()
    found = [model(images) for images in IMAGES[2:5]]
    assert not plain_passes
    for logits, images in zip(found, IMAGES[2:5], strict=True):
        assert torch.equal(logits, plainly(model, images))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_pass_with_tensors_of_megabytes_is_replayed(precision, plain_passes):
    """They come from another allocator than the small ones of the other tests."""
    settings = {"backbone": "vit_base_patch16_224", "pretrained": False, "depth": 2, "precision": precision}
    model, images = awaken(fas.create_model(**settings), 0.1).eval(), torch.rand(3, 2, 3, 224, 224)
    for batch in images[:2]:
        model(batch)
    plain_passes.clear()
    logits = model(images[2])
    assert not plain_passes
    assert torch.equal(logits, plainly(model, images[2]))


def test_a_timm_model_is_replayed_in_and_out_of_autocast_and_inference_mode(plain_passes):
    vit = awaken(fas.add_adapters(timm.create_model("test_vit", img_size=32, depth=2))).eval()
    for autocast in (True, False):
        with torch.autocast("cpu", enabled=autocast):
            with torch.inference_mode():
                found = [vit(images) for images in IMAGES[:3]]
            plain_passes.clear()
            found.append(vit(IMAGES[3]))
            assert not plain_passes
            expected = [plainly(vit, images) for images in IMAGES[:4]]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_weight_that_autocast_has_cached_is_read_again():
    vit = awaken(fas.add_adapters(timm.create_model("test_vit", img_size=32, depth=1))).eval()
    with torch.autocast("cpu"):
        before, *_ = (vit(IMAGES[0]) for _ in range(3))
    vit.head.weight.neg_()
    with torch.autocast("cpu"):
        assert recordings(vit)
        assert torch.equal(after := vit(IMAGES[0]), plainly(vit, IMAGES[0])) and not torch.equal(after, before)


def assign_data(tensor, change):
    tensor.data = change(tensor.data)


def move_and_write(tensor):
    tensor.share_memory_().mul_(3)


def negated(method):
    return lambda *arguments: -method(*arguments)


def negate_output(module, _, output):
    return -output if isinstance(module, nn.GELU | timm.layers.GELU) else None


class Negated(nn.GELU):
    forward = negated(nn.GELU.forward)


EDITS = {
    "write": lambda block, _: block.adapter_attn.up.weight.data.mul_(3),
    "assign data": lambda block, _: assign_data(block.mlp.fc1.bias, torch.neg),
    "transpose": lambda block, _: assign_data(block.attn.proj.weight, torch.t),
    "move": lambda block, _: move_and_write(block.norm1.weight),
    "parameter": lambda block, _: setattr(block.norm1, "bias", nn.Parameter(block.norm1.bias + 1)),
    "no bias": lambda block, _: setattr(block.mlp.fc1, "bias", None),
    "number": lambda block, _: setattr(block.norm2, "eps", 1.0),
    "theta": lambda block, _: setattr(block.adapter_mlp, "theta", 0.0),
    "child": lambda block, _: setattr(block.mlp, "act", nn.ReLU()),
    "no adapter": lambda block, _: setattr(block, "adapter_mlp", None),
    "class": lambda block, _: setattr(block.mlp.act, "__class__", Negated),
    "hook": lambda block, _: block.mlp.act.register_forward_hook(negate_output),
    "pre-hook": lambda block, _: block.attn.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "global hook": lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, negate_output),
    "forward": lambda block, _: setattr(block.mlp, "forward", negated(block.mlp.forward)),
    "class's forward": lambda block, patch: patch.setattr(type(block.mlp), "forward", negated(type(block.mlp).forward)),
    "method": lambda _, patch: patch.setattr(SAdapter, "mix_patches", negated(SAdapter.mix_patches)),
    "train": lambda block, _: block.train(),
    "kernels": lambda block, _: fas.nn.set_kernels(block, "reference"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen(edit, monkeypatch):
    model = recorded()
    before = model(IMAGES[0])
    EDITS[edit](model.encoder.vit.blocks[0], monkeypatch)
    found = []
    for _ in range(4):  # through the next recording, if there may be one
        torch.manual_seed(0)
        found.append(model(IMAGES[0]))
    torch.manual_seed(0)
    expected = plainly(model, IMAGES[0])
    assert not torch.equal(expected, before)
    assert all(torch.equal(logits, expected) for logits in found)


OUTER_EDITS = {
    "order": lambda model: model.encoder.vit.blocks.append(model.encoder.vit.blocks.pop(0)),
    "more blocks": lambda model: model.encoder.vit.blocks.append(model.encoder.vit.blocks[0]),
    "type": lambda model: model.double(),
    "buffer": lambda model: setattr(model.encoder, "mean", model.encoder.mean + 1),
    "pooling": lambda model: setattr(model.encoder.vit, "global_pool", "avg"),
    "list": lambda model: model.readout.patch_blocks.__setitem__(0, 0),
    "own attribute": lambda model: setattr(model, "readout", None),
    "own method": lambda model: setattr(model, "_logits", negated(model._logits)),
}


@pytest.mark.parametrize("edit", OUTER_EDITS)
def test_an_edit_around_the_blocks_is_seen(edit):
    model = recorded(readout=True)
    before = model(IMAGES[0])
    OUTER_EDITS[edit](model)
    assert torch.equal(after := model(IMAGES[0]), plainly(model, IMAGES[0])) and not torch.equal(after, before)


@pytest.mark.parametrize("owner", ["instance", "class", "subclass"])
@pytest.mark.parametrize(
    ("path", "name"),
    [("", "compute"), ("encoder.vit", "pool"), ("encoder.vit.blocks.0.adapter_mlp", "mix_patches")],
)
def test_a_users_code_runs_at_every_call(path, name, owner, monkeypatch):
    model, calls = recorded(), []
    module = model.get_submodule(path)
    method = getattr(module if owner == "instance" else type(module), name)

    @torch.no_grad()
    @functools.wraps(method)
    def counted(*arguments, **options):
        calls.append(1)
        return method(*arguments, **options)

    if owner == "subclass":
        module.__class__ = type("Mine", (type(module),), {name: counted})
    else:
        monkeypatch.setattr(module if owner == "instance" else type(module), name, counted)
    for images in IMAGES:
        calls.clear()
        model(images)
        assert calls


def test_a_mode_sees_every_operation():
    model = recorded()

    def operations():
        with FlopCounterMode(display=False) as counter:
            model(IMAGES[0])
        return counter.get_total_flops()

    assert operations() == plainly(operations)


def test_threads_share_a_model():
    model = recorded()
    expected = [plainly(model, images) for images in IMAGES]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(model), [*IMAGES] * 12))
    assert recordings(model)
    torch.testing.assert_close(found, expected * 12, rtol=0, atol=0)


def test_a_copy_reads_its_own_weights():
    model = recorded()
    expected = model(IMAGES[0])
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.encoder.vit.blocks[0].mlp.fc1.weight.zero_()
    assert all(torch.equal(other(IMAGES[0]), expected) for other in copies for _ in range(3))


def test_kept_memory_is_bounded(monkeypatch):
    model = recorded()
    monkeypatch.setattr(replay, "MOST_BYTES", most := 4 * recordings(model)[0].recording.size)
    for size in (1, 3, 4, 16):
        for _ in range(2):
            model(IMAGES.flatten(0, 1)[:size])
        assert 0 < sum(kept.recording.size for kept in recordings(model)) <= most
    model.train()(IMAGES[0])
    assert not recordings(model)


def test_a_recording_keeps_no_model_alive():
    model = recorded()
    weight = weakref.ref(model.encoder.vit.blocks[0].mlp.fc1.weight.untyped_storage())
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_model_that_keeps_changing_is_seldom_recorded(monkeypatch):
    model, made = recorded(), []
    monkeypatch.setattr(replay, "record", lambda *arguments: made.append(1) or record(*arguments))
    for step in range(30):
        model.encoder.vit.blocks[0].norm1.eps = 1e-6 * (1 + step)
        model(IMAGES[0])
    assert len(made) == 4


def test_buffers_are_used_again_once_they_are_free():
    def chain(x):
        kept = x + 1
        for _ in range(20):
            x = x * 2
        return kept + x

    _, recording = record(chain, torch.zeros(100))
    assert len(recording.buffers) == 4
    torch.testing.assert_close(recording.replay(torch.ones(100)), chain(torch.ones(100)))


@pytest.mark.parametrize(
    "function", [lambda x: x + x.item(), lambda x: 2 * x[x > 0], lambda x: torch.tensor([1.0]).add_(x)]
)
def test_what_depends_on_a_value_or_changes_a_constant_is_not_recorded(function):
    result, recording = record(function, torch.ones(1))
    assert result == 2 and recording is None


@pytest.mark.parametrize(
    "change", [lambda model: model.double(), lambda model: model.load_state_dict(model.state_dict())]
)
def test_recordings_let_go_of_weights_that_are_converted_or_loaded(change):
    model = recorded()
    torch.__future__.set_swap_module_params_on_conversion(True)  # which refuses a weight that anything else holds
    try:
        change(model)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert not recordings(model)


def test_a_pass_that_is_too_large_is_recorded_once(monkeypatch):
    model, made = fas.create_model(**TINY).eval(), []
    monkeypatch.setattr(replay, "MOST_BYTES", 1)
    monkeypatch.setattr(replay, "record", lambda *arguments: made.append(1) or record(*arguments))
    for images in IMAGES:
        model(images)
    assert len(made) == 1 and not recordings(model)


def test_a_patched_function_of_torch_is_called_every_time(monkeypatch):
    model, calls, linear = recorded(), [], torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *arguments: calls.append(1) or linear(*arguments))
    for images in IMAGES:
        calls.clear()
        model(images)
        assert calls


@pytest.mark.skipif(not has_int8(), reason="needs AVX2")
def test_a_tapped_last_block_keeps_its_codes():
    """It reads one weight both as floats and as codes."""
    recorded("s-cptl", "int8", prompts={"depth": TINY["depth"]})


def test_remembered_sentences_leave_torch_func_its_prompts():
    model = awaken(
        fas.create_model("s-cptl", **TINY, kernels="reference", precision="fp32", prompts={"variant": "coop"})
    )
    prompts = torch.stack([model.tokens, 2 * model.tokens])

    def logits(tokens):
        return torch.func.functional_call(model.eval(), {"tokens": tokens}, IMAGES[0])

    torch.testing.assert_close(torch.vmap(logits)(prompts), torch.stack([logits(each) for each in prompts]))
