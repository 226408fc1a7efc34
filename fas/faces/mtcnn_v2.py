"""MTCNN's networks in a cascade that misses fewer faces, invents fewer, and takes less time.

The networks learned from well-lit photographs, and fail on backlit faces and on screens that are too bright.
So they are shown pixels whose exposure is evened out, which also makes more of other things look like faces.
No one network is therefore believed: a box stands on the mean of five logits, from different networks and views.
"""

import math

from fas.faces import cascade
from fas.faces.graph import FLOAT, INT64, Value, any_of, descending, op, passing, vector
from fas.faces.mtcnn_networks import WINDOW, output_network, refining_network

SMALLEST_IN_WORK = 16  # pixels that the smallest face has in the picture which patches are cut from
SMALLEST_IN_PYRAMID = 9  # and in the first level. A window also finds faces somewhat smaller than itself
PROPOSED, REFINED, CONFIRMED = 0.2, -1.2, -1.0  # the logit that a box needs to go on from each network
SUREST, FURTHER = 1.7, 2.8  # the mean logit that makes a face. Most frames have one, so a second needs more
MOST_PROPOSED, MOST_REFINED = 96, 16
SPREAD = 0.3  # the mean deviation of a well-lit face's pixels, on the scale from -1 to 1


def detect(picture: Value, min_face: float) -> Value:
    size = op.Shape(picture)[:2].to(FLOAT)
    smallest = op.Max(op.ReduceMin(size) * min_face, float(cascade.SMALLEST_FACE))
    work = _shrunk(picture, smallest / float(SMALLEST_IN_WORK))
    extent = op.Shape(work)[[3, 2]].to(FLOAT)

    squares = cascade.squares(_propose(work, extent, cascade.level_count(min_face)))
    shifts, logits = refining_network(_evened(_patches(work, squares, 24), 24))
    passed = passing(logits > REFINED)
    refined, logits = cascade.shifted(squares, shifts)[passed], logits[passed]
    kept = cascade.best(refined, logits, 0.5, MOST_REFINED)
    squares, evidence = cascade.squares(refined[kept]), logits[kept]

    shifts, logits = output_network(_evened(_patches(work, squares, 48), 48))
    passed = passing(logits > CONFIRMED)
    boxes, evidence, logits = cascade.shifted(squares, shifts)[passed], (evidence + logits)[passed], logits[passed]
    kept = cascade.best(boxes, logits, 0.4)
    boxes, evidence = boxes[kept], evidence[kept]

    patches = _patches(work, cascade.squares(boxes), 48)
    _, as_filmed = output_network(patches)
    _, mirrored = output_network(_evened(patches, 48)[:, :, :, list(reversed(range(48)))])
    mean = (evidence + as_filmed + mirrored + _support(boxes, refined)) / 5.0
    order = descending(mean)
    needed = op.Where(op.Range(0, op.Shape(order)[0], 1) > 0, FURTHER, SUREST)
    accepted = mean[order] > needed
    boxes = boxes[order][passing(accepted)] * any_of(accepted).to(FLOAT)
    return cascade.distinct(boxes, 0.6) * op.Tile(size[[1, 0]] / extent, [2])


def _shrunk(picture: Value, factor: Value) -> Value:
    """[1, 3, H, W] from -1 to 1. Of a large frame only some rows and columns are read."""
    size = op.Shape(picture)[:2].to(FLOAT) / factor
    step = op.Max((factor / 2.0).to(INT64), 1)
    pixels = op.Transpose(picture[::step, ::step], perm=[2, 0, 1])[None].to(FLOAT)
    return (_resized(pixels, size) - 127.5) / 128.0


def _resized(pixels: Value, size: Value) -> Value:
    return op.Resize(pixels, None, None, vector(1, 3, op.Max(op.Round(size).to(INT64), WINDOW)), mode="linear")


def _propose(work: Value, extent: Value, count: int) -> Value:
    size = extent[[1, 0]] * (SMALLEST_IN_PYRAMID / SMALLEST_IN_WORK)
    levels = [_with_local_contrast(_resized(work, size))]
    for index in range(1, count):  # from the level of twice the size, so that every pixel counts
        levels.append(_resized(levels[max(index - 2, 0)], size * cascade.PYRAMID_STEP**index))
    # Neighbouring windows overlap by exactly a half, which runtimes would round differently.
    found = [cascade.best_proposals(cascade.proposals(level, extent, PROPOSED), 0.48) for level in levels]
    rows = op.Concat(*found, axis=0)
    rows = cascade.best_proposals(rows[passing(rows[:, 8] >= PROPOSED)], 0.7, MOST_PROPOSED)
    return cascade.shifted(rows[:, :4], rows[:, 4:8])


def _with_local_contrast(pixels: Value) -> Value:
    """Raises the contrast, up to threefold, wherever a window's is low."""
    grey = op.ReduceMean(pixels, [1])

    def blurred(values: Value) -> Value:
        coarse = op.AveragePool(values, kernel_shape=[4, 4], strides=[4, 4])
        coarse = op.AveragePool(coarse, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        return op.Resize(coarse, None, None, op.Shape(grey), mode="linear")

    mean = blurred(grey)
    gain = op.Clip(op.Div(SPREAD / 2, blurred(op.Abs(grey - mean)) + 1e-3), 1.0, 3.0)
    return (pixels - mean) * gain + mean


def _patches(work: Value, squares: Value, side: int) -> Value:
    pictures = op.Expand(0, op.Shape(squares)[:1])
    return op.RoiAlign(work, squares, pictures, output_height=side, output_width=side, sampling_ratio=1)


def _evened(patches: Value, side: int) -> Value:
    """Gives the middle of each patch the brightness of a well-lit face, by a gamma curve, and then its contrast."""
    border = side // 8

    def middle(values: Value) -> Value:
        return op.ReduceMean(values[:, :, border:-border, border:-border], [1, 2, 3])

    light = op.Max(patches * 0.5 + 0.5, 0.004)
    gamma = op.Clip(op.Div(math.log(0.45), op.Log(op.Clip(middle(light), 0.02, 0.98))), 0.3, 3.0)
    bent = op.Exp(op.Log(light) * gamma) * 2.0
    centred = bent - middle(bent)
    gain = op.Min(op.Div(SPREAD, middle(op.Abs(centred)) + 1e-3), 6.0)
    return op.Tanh(centred * gain)


def _support(boxes: Value, refined: Value) -> Value:
    """Many windows lead to a real face, and few to a chance likeness. Their number, on the scale of a logit."""
    shared = cascade.shared_areas(boxes, refined)
    union = cascade.areas(boxes)[:, None] + cascade.areas(refined)[None] - shared
    return op.Log(cascade.count(shared / union > 0.45) + 0.5) * 2.0
