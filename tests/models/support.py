import torch
import torch.nn.functional as F

from fas.models.base import StyleLayout


def photographs(count, side=224):
    from skimage import data

    pictures = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()][:count]
    floats = [torch.from_numpy(picture).permute(2, 0, 1)[None] / 255 for picture in pictures]
    return torch.cat([torch.nn.functional.interpolate(picture, side, mode="area") for picture in floats])


def step(model, images, layout=StyleLayout(2, 1)):  # noqa: B008
    """The logits, the auxiliary loss, and the gradients of one training pass, with fixed dropout masks."""
    torch.manual_seed(1)
    logits, auxiliary = model.train()(images, layout)
    loss = F.cross_entropy(logits, torch.arange(len(images), device=images.device) * 2 // len(images)) + auxiliary
    named = model.trainable()
    gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
    return logits.detach(), auxiliary.detach(), dict(zip(named, gradients, strict=True))


def distance(found, expected):
    """Relative, over all of a step's gradients at once."""
    found, expected = (torch.cat([g.flatten().cpu() for g in gradients.values()]) for gradients in (found, expected))
    return float((found - expected).norm() / expected.norm())


def assert_outputs_agree(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found[1], expected[1], rtol=1e-4, atol=0)


def assert_fused_agrees(model, images, kernels, layout=StyleLayout(2, 1)):  # noqa: B008
    model.encoder.set_kernels(kernels)
    assert model.encoder.is_fused()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = step(model, images, layout)
        model.encoder.set_kernels("reference")
        expected = step(model, images, layout)
    assert_outputs_agree(found, expected)
    for name, gradient in expected[2].items():
        assert (found[2][name] - gradient).norm() <= 1e-3 * gradient.norm(), name


def assert_as_accurate_as_the_reference(model, images):
    """Against float64, for a model so deep that the fp32 reference's own gradients err by more than 1e-3."""
    model.encoder.checkpointing = True
    fused = step(model, images)
    model.encoder.set_kernels("reference")
    plain, exact = step(model, images), step(model.double(), images.double())[2]

    def worst(gradients):
        return max(float((gradients[name] - g).norm() / g.norm()) for name, g in exact.items() if g.any())

    assert_outputs_agree(fused, plain)
    assert worst(fused[2]) <= 2 * worst(plain[2])
    assert distance(fused[2], exact) <= 2 * distance(plain[2], exact)
