"""The checks of a first batch, each with a planted fault: on a GPU, or else on a CPU that passes for one."""

import warnings

import numpy as np
import pytest
import torch

import fas
from fas.errors import FasError
from fas.models.base import StyleLayout
from fas.ops import backends
from fas.runs import first_batch, graphs
from fas.runs.folder import read_log
from fas.runs.inference import Inference
from fas.runs.inputs import as_floats
from fas.training.batches import BatchLayout, StoredBatch
from fas.training.parts import Parts
from fas.training.step import Step
from tests.conftest import HAS_GPU
from tests.support import TINY, awaken, needs_clip, pattern
from tests.training import stand_in

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fas is ")]
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
LAYOUT = BatchLayout(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1]), StyleLayout(2, 1))
S_CPTL = {"method": "s-cptl", "prompts": {"depth": 2}}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.setattr(backends, "_passed_over", set())
    monkeypatch.setattr(first_batch, "_without_graphs", set())
    if not HAS_GPU:
        stand_in.install(monkeypatch.setattr)


@pytest.fixture
def plant(monkeypatch):
    """Has `fault` follow each such launch of the backend that `auto` takes, once that has passed the small check."""

    def plant(launcher, fault):
        (backend,) = {backends.select("auto", DEVICE, dtype) for dtype in (torch.float32, torch.float16)}
        backends.select("auto", DEVICE, new_model().encoder.dtype)
        if backend == "reference" or not hasattr(backends.launchers(backend), launcher):
            pytest.skip(f"this card runs no {launcher} of ours")
        launch = getattr(backends.launchers(backend), launcher)
        monkeypatch.setattr(backends.launchers(backend), launcher, lambda **fields: (launch(**fields), fault(fields)))
        return backend

    return plant


def new_model(**settings):
    return fas.create_model(**TINY | settings, seed=0, device=DEVICE)


def images(count, seed=0):
    return torch.from_numpy(np.stack([pattern(2 * i >= count, [seed, i]) for i in range(count)]))


def take_steps(model, parts=None, passes=1):
    step, losses = Step(model, LAYOUT, 1e-3, parts), []
    for number in range(3):
        torch.manual_seed(number)
        step.follow_schedule(number, 3)
        batch = torch.stack([images(4, 10 * number + part) for part in range(passes)])
        losses.append(step(StoredBatch(batch, 0.9 * torch.eye(2, 3).repeat(passes, 4, 1, 1))).cpu())
    return step, torch.stack(losses)


def assert_right(losses, **settings):
    """Against the reference, with no check and no graph."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fas.training.step.check_and_capture", lambda *_: None)
        _, expected = take_steps(new_model(**settings, kernels="reference", precision="fp32"))
    torch.testing.assert_close(losses, expected, rtol=2e-3, atol=1e-6)


def refuse(_):
    raise RuntimeError("PTX JIT compilation failed")


@pytest.mark.parametrize(
    ("settings", "parts", "passes"),
    [
        ({}, None, 1),
        ({"precision": "fp16"}, None, 2),
        ({"kernels": "reference", "precision": "fp32"}, Parts(torch.optim.RMSprop, lambda step, _: 0.1**step), 1),
        pytest.param(S_CPTL, None, 1, marks=needs_clip),
    ],
)
def test_checked_and_replayed_steps_are_the_plain_ones(settings, parts, passes, monkeypatch):
    replayed, found = take_steps(awaken(new_model(**settings)), parts, passes)
    monkeypatch.setattr("fas.training.step.check_and_capture", lambda *_: None)
    plain, expected = take_steps(awaken(new_model(**settings)), parts, passes)
    assert replayed.graphed and not plain.graphed
    exact = {"rtol": 2e-2, "atol": 1e-4} if HAS_GPU else {"rtol": 0, "atol": 0}  # a GPU's own sums vary in order
    torch.testing.assert_close(found, expected, **exact)
    if not HAS_GPU:
        torch.testing.assert_close(replayed.parameters, plain.parameters, **exact)


@pytest.mark.parametrize(
    ("launcher", "fault", "message"),
    [
        ("histogram_forward", lambda fields: fields["y"][-1].zero_(), "differs by"),
        ("histogram_backward", lambda fields: fields["grad_centers"].mul_(1.1), "centers differs by"),
        ("junction_backward", lambda fields: fields["grad_residual"][0, 0, 0].fill_(torch.nan), "differs by nan"),
        ("style_forward", lambda fields: fields["loss"].mul_(1.1), "loss term auxiliary differs"),
        ("junction_backward", refuse, "PTX JIT compilation failed"),
    ],
)
def test_training_goes_on_without_faulty_kernels(plant, launcher, fault, message):
    backend = plant(launcher, fault)
    with pytest.warns(UserWarning, match=f"passing over its {backend} kernels.*{message}") as said:
        step, losses = take_steps(new_model(precision="fp32"))
    assert len(said) == 1 and step.graphed
    assert_right(losses)


def double_in_fp16(fields):
    if fields["grad_branch"] is not None and fields["grad_branch"].dtype is torch.float16:
        fields["grad_branch"].mul_(2)


def test_a_fault_of_fp16_alone_is_found(plant):
    plant("junction_backward", double_in_fp16)
    with pytest.warns(UserWarning, match="passing over.*gradient"):
        take_steps(new_model(precision="fp16"))


def test_faulty_kernels_that_were_named_stop_the_run(plant):
    backend = plant("histogram_backward", lambda fields: fields["grad_weight"].neg_())
    with pytest.raises(FasError, match=f"the {backend} kernels fail .* gradient"):
        take_steps(new_model(kernels=backend))


def read_back(self, losses, images, terms=Step._terms):
    images.sum().item()
    return terms(self, losses, images)


def replay_on_old_inputs(self, *_):
    self.graph.replay()
    return self.outputs


@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [(Step, "_terms", read_back, "captur"), (graphs.Graph, "__call__", replay_on_old_inputs, "against an eager pass")],
)
def test_training_goes_on_without_a_faulty_graph(monkeypatch, owner, name, fault, message):
    monkeypatch.setattr(owner, name, fault)
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{message}") as said:
        step, losses = take_steps(new_model(precision="fp32"))
        Inference(step.model.eval())(images(2))
    assert len(said) == 1 and not step.graphed
    assert_right(losses)


def test_a_step_gives_up_its_graph_when_a_later_capture_fails(monkeypatch):
    step, _ = take_steps(new_model(precision="fp32"))
    earlier = Inference(new_model().eval())
    earlier(images(2))
    assert step.graphed and earlier.checked[2]
    monkeypatch.setattr(graphs.Graph, "__init__", lambda *_: refuse(None))
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        Inference(step.model.eval())(images(2))
    losses = step(StoredBatch(images(4)[None], torch.eye(2, 3).repeat(1, 4, 1, 1)))
    earlier(images(2))
    assert not step.graphed and not earlier.checked[2] and losses.isfinite().all()


@pytest.mark.parametrize("is_named", [False, True])
def test_an_illegal_access_is_reported_although_nothing_can_be_restored(plant, monkeypatch, is_named):
    def stopped(device, culprit, remedy):
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *_: refuse(None))
        raise FasError(f"Start again with {remedy}")

    backend = plant("junction_backward", refuse)
    monkeypatch.setattr(backends, "require_alive", stopped)
    monkeypatch.setattr(first_batch, "require_alive", stopped)
    with pytest.raises(FasError, match="Start again with --kernels reference"):
        take_steps(new_model(kernels=backend if is_named else "auto"))


def test_the_next_backend_is_checked_too_when_one_is_passed_over_later(plant, monkeypatch):
    backend, checks = plant("histogram_forward", lambda _: None), []
    monkeypatch.setenv("FAS_CUDA_GRAPHS", "0")
    step, _ = take_steps(new_model())
    inference = Inference(new_model().eval())
    inference(images(1))
    monkeypatch.setattr(first_batch, "_settle_kernels", lambda trial: checks.append(trial.model))
    with pytest.warns(UserWarning, match="passing over"):
        backends.pass_over(backend, DEVICE, "it failed another check")
    for _ in range(2):
        step(StoredBatch(images(4)[None], torch.eye(2, 3).repeat(1, 4, 1, 1)))
        inference(images(1))
    assert checks == [step.model, inference.model]


def test_python_that_a_replay_would_skip_keeps_a_step_eager(monkeypatch):
    hooked = new_model()
    hooked.head.register_forward_hook(lambda *_: None)
    subclassed = new_model()
    subclassed.__class__ = type("Mine", (type(subclassed),), {})
    assert not take_steps(hooked)[0].graphed and not take_steps(subclassed)[0].graphed
    assert not take_steps(new_model(), Parts(augment=lambda images: images))[0].graphed
    monkeypatch.setenv("FAS_CUDA_GRAPHS", "0")
    assert not take_steps(new_model())[0].graphed


def test_inference_checks_and_replays_each_size_and_follows_the_weights():
    model = awaken(new_model(precision="fp32")).eval()
    inference, state = Inference(model), torch.get_rng_state()
    with torch.inference_mode():
        inference(images(4))
    for seed, count in enumerate((3, 1, 4, 1)):
        batch = images(count, seed)
        found = inference(batch)
        torch.testing.assert_close(found, model(as_floats(batch.to(DEVICE))).cpu(), rtol=1e-3, atol=1e-4)
        awaken(model)
    assert list(inference.checked) == [4, 1] and all(inference.checked.values())
    assert set(inference.checked.values()) <= set(graphs._owners.values())  # each on a stream of its own
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_is_edited_is_not_replayed_as_it_was():
    model = awaken(new_model()).eval()
    inference, batch = Inference(model), images(2)
    before, graph = inference(batch), inference.checked[2]
    assert inference(batch).equal(before) and inference.checked[2] is graph
    model.head.bias = torch.nn.Parameter(model.head.bias + 1)
    torch.testing.assert_close(inference(batch), before + 1)
    model.head.register_forward_hook(lambda _, __, logits: logits + 1)
    torch.testing.assert_close(inference(batch), before + 2)


def test_predict_and_evaluate_check_their_first_batch(plant, trained, crops):
    def scores(**options):
        detector = fas.load(trained, device=str(DEVICE), precision="fp32", **options)
        return [detector.predict(pattern(attack, 0)).score for attack in (0, 1)]

    expected = scores(kernels="reference")
    backend = plant("histogram_forward", lambda fields: fields["y"].neg_())
    with pytest.raises(FasError, match="kernels fail"):
        fas.evaluate(trained, crops, kernels=backend, device=str(DEVICE))
    with pytest.warns(UserWarning, match="passing over") as said:
        assert scores() == pytest.approx(expected, abs=1e-4)
    assert len(said) == 1


def test_fitting_a_readout_checks_its_first_batch(plant, crops, tmp_path):
    plant("junction_forward", lambda fields: fields["normed"][-1].zero_())
    with pytest.warns(UserWarning, match="passing over"):
        run = fas.train(crops, tmp_path, **TINY, device=str(DEVICE), target="c")
    assert run.checkpoint.step == 0 and run.on_target().auc > 0.95


def test_a_whole_run_warns_of_nothing_and_is_the_eager_one(crops, tmp_path, monkeypatch):
    settings = TINY | {"recipe": "paper", "steps": 4, "batch_size": 12, "validate_every": 2, "precision": "fp32"}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", FutureWarning)
        fas.train(crops, tmp_path / "replayed", **settings, device=str(DEVICE))
    monkeypatch.setenv("FAS_CUDA_GRAPHS", "0")
    fas.train(crops, tmp_path / "eager", **settings, device=str(DEVICE))
    for found, expected in zip(read_log(tmp_path / "replayed"), read_log(tmp_path / "eager"), strict=True):
        assert found == pytest.approx(expected, rel=1e-3)


@needs_clip
def test_fp32_keeps_tf32_out_of_convolutions_in_both_directions():
    model, seen = new_model(**S_CPTL, precision="fp32"), set()
    before = torch.backends.cudnn.conv.fp32_precision

    def note(*_):
        seen.add(torch.backends.cudnn.conv.fp32_precision)

    model.encoder.register_forward_hook(note)
    model.encoder.vit.blocks[0].adapter_attn.weight.register_hook(note)
    take_steps(model)
    Inference(model.eval())(images(1))
    assert seen == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == before == "tf32"


def test_running_out_of_memory_names_the_remedies_and_blames_no_kernel(plant, crops, tmp_path):
    def exhaust(_):
        raise torch.OutOfMemoryError

    plant("junction_backward", exhaust)
    with pytest.raises(FasError, match=r"ran out of memory.*--checkpointing.*--accumulate"):
        fas.train(crops, tmp_path, **TINY, steps=1, device=str(DEVICE))


def test_inference_takes_smaller_batches_until_they_fit():
    model, room = awaken(new_model(precision="fp32")).eval(), 2

    def cramped(floats):
        if len(floats) > room:
            raise torch.OutOfMemoryError
        return model(floats)

    inference, batch = Inference(model, cramped), images(5)
    torch.testing.assert_close(inference(batch), model(as_floats(batch.to(DEVICE))).cpu(), rtol=1e-3, atol=1e-4)
    assert list(inference.checked) == [2, 1]
    room = 0
    with pytest.raises(FasError, match="ran out of memory"):
        Inference(model, cramped)(batch)
