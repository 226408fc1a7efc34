import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import Ridge

import fas
from fas.models.readout import LOGIT_SCALE, RIDGE
from fas.runs.checkpoint import Checkpoint
from tests.support import TINY, assert_same_run, write_dataset


def tiny(**settings):
    return fas.create_model(**TINY | {"depth": 6, "precision": "fp32", "readout": True} | settings).eval()


def margins(readout, features):
    logits = readout(features)
    return (logits[:, 1] - logits[:, 0]).detach()


@pytest.mark.parametrize("kernels", ["cpp", "reference"])
def test_it_reads_patch_means_of_the_middle_blocks_and_class_tokens_of_the_last(kernels):
    model, images, normed = tiny(kernels=kernels, depth=6), torch.rand(3, 3, 32, 32), []
    vit = timm.create_model("test_vit", img_size=32, num_classes=0).eval()
    vit.load_state_dict(model.encoder.vit.state_dict(), strict=False)
    for block in vit.blocks:
        block.norm1.register_forward_hook(lambda _, __, output: normed.append(output))
    last = vit((images - model.encoder.mean) / model.encoder.deviation)
    expected = torch.cat([normed[4][:, 1:].mean(1), *(tokens[:, 0] for tokens in normed[3:]), last], 1)
    torch.testing.assert_close(model.readout.features(model.encoder, images), expected, rtol=0, atol=1e-4)


def test_its_fit_is_ridge_regression_in_which_each_class_counts_for_half():
    readout, labels = tiny().readout, torch.tensor([0] * 10 + [1] * 30)
    features = torch.randn(40, len(readout.weight)) + labels[:, None] + 5
    readout.fit(features, labels)
    rows = ((features - readout.mean) * readout.scale).detach().double().numpy()
    ridge = Ridge(RIDGE * np.square(rows).sum(), fit_intercept=False)
    ridge.fit(rows, 2 * labels.numpy() - 1, sample_weight=np.where(labels, 2 / 3, 2))
    np.testing.assert_allclose(margins(readout, features), LOGIT_SCALE * ridge.predict(rows), atol=1e-3)


def test_a_second_fit_learns_a_new_camera_and_keeps_the_first():
    readout, labels = tiny().readout, torch.tensor([0, 1] * 30)
    evidence, cast = torch.randn(2, len(readout.weight))

    def camera(shift):
        return 0.5 * torch.randn(60, len(evidence)) + (2 * labels[:, None] - 1) * evidence + shift

    def errors(shift):
        return int(((margins(readout, camera(shift)) > 0) != labels).sum())

    readout.fit(camera(0), labels)
    new = 2 * cast + 1.5 * evidence  # on which everyone looks like an attack
    assert (errors(0), errors(new)) == (0, 30)
    readout.fit(camera(new)[:10], labels[:10])
    assert (errors(0), errors(new)) == (0, 0)


def test_a_run_scores_with_it_resumes_with_it_and_adapts_it_alone(crops, tmp_path):
    small = TINY | {"precision": "fp32", "device": "cpu", "target": "c"}
    whole = fas.train(crops, tmp_path / "whole", steps=2, **small)
    for steps in (1, 2):
        fas.train(crops, tmp_path / "parts", steps=steps, **small)
    assert_same_run(whole, tmp_path / "parts")
    assert whole.on_target(resamples=0).hter == fas.evaluate(whole, crops, domain="c", precision="fp32").hter == 0

    adapted = fas.adapt(whole, write_dataset(tmp_path / "new", "z", 1), tmp_path / "adapted", cropped=True, steps=5)
    before, after = Checkpoint.read(whole).weights, Checkpoint.read(adapted).weights
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["readout.weight"]
    with pytest.raises(fas.FasError, match="not fitted"):
        fas.save_run(tiny(), crops, tmp_path / "own")
