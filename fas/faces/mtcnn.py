"""The MTCNN cascade as published (Zhang et al., 2016), for the runs that were trained on its boxes."""

from collections.abc import Callable

from fas.faces import cascade
from fas.faces.graph import DOUBLE, FLOAT, INT64, Value, any_of, descending, double, for_each, op, passing
from fas.faces.mtcnn_networks import WINDOW, output_network, refining_network
from fas.faces.resampling import box_taps, cut, reduce, resample

THRESHOLDS = (0.6, 0.7, 0.7)  # the chance of a face that each network must give
OVERLAP = 0.7


def detect(picture: Value, min_face: float) -> Value:
    shorter = op.ReduceMin(op.Shape(picture)[:2], keepdims=0)
    smallest = op.Max(shorter.to(DOUBLE) * double(min_face), double(cascade.SMALLEST_FACE))
    shrink = op.Floor(smallest / double(cascade.SMALLEST_FACE))
    picture = reduce(picture, shrink.to(INT64))

    boxes, proposed = _propose(picture, smallest / shrink, cascade.level_count(min_face))
    squares, shifts, chances, refined = _refine(picture, boxes, refining_network, 24, THRESHOLDS[1])
    boxes = cascade.shifted(squares, shifts)[cascade.best(squares, chances, OVERLAP)]
    squares, shifts, chances, confirmed = _refine(picture, boxes, output_network, 48, THRESHOLDS[2])
    boxes = cascade.shifted(squares, shifts)[descending(chances)]
    return cascade.distinct(boxes, OVERLAP) * shrink.to(FLOAT) * (proposed & refined & confirmed).to(FLOAT)


def _scaled(pixels: Value) -> Value:
    return (op.Transpose(pixels, perm=[0, 3, 1, 2]) - 127.5) / 128.0


def _propose(picture: Value, smallest: Value, levels: int) -> tuple[Value, Value]:
    """Slides the first network over a pyramid of the picture. Returns boxes, and whether any passed."""
    extent = op.Shape(picture)[[1, 0]]
    scale = double(WINDOW) / smallest
    half = _more_than_half(picture)
    least = cascade.logit(THRESHOLDS[0])
    found, passed = [], []
    for _ in range(levels):
        exact = extent.to(DOUBLE) * scale
        size = op.Max(op.Round(exact).to(INT64), WINDOW)
        across, down = (box_taps(extent[axis], extent[axis] * 0, extent[axis], size[axis]) for axis in (0, 1))
        level = _scaled(resample(picture, across, down)[None])
        rows = cascade.best_proposals(cascade.proposals(level, extent.to(FLOAT), least), half)
        holds_a_window = op.ReduceMin(exact, keepdims=0) >= double(WINDOW)
        found.append(rows)
        passed.append((rows[:, 8] >= least) & holds_a_window)
        scale = scale * double(cascade.PYRAMID_STEP)
    mask = op.Concat(*passed, axis=0)
    rows = cascade.best_proposals(op.Concat(*found, axis=0)[passing(mask)], OVERLAP)
    return cascade.shifted(rows[:, :4], rows[:, 4:8]), any_of(mask)


def _more_than_half(picture: Value) -> Value:
    """The threshold of overlap under which two windows that share exactly half both stay, as neighbours often do.

    onnxruntime keeps such a pair and OpenVINO does not, so the graph tries one.
    """
    logits = picture[0, 0, :2].to(FLOAT)[None, None]  # any will do, but OpenVINO fails on constants here
    kept = op.NonMaxSuppression([[[0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 1.0, 2.0]]], logits + 1.0, [2], [0.5])
    return op.Where(op.Shape(kept)[0] > 1, 0.5, 0.5 + 2**-24)


def _refine(
    picture: Value, boxes: Value, network: Callable[[Value], tuple[Value, Value]], side: int, threshold: float
) -> tuple[Value, Value, Value, Value]:
    """Shows the square around each box to a network. Returns the squares that pass, their shifts and chances,
    and whether any did.
    """
    extent = op.Shape(picture)[[1, 0]]
    squares = cascade.squares(boxes)
    inside = op.Min(op.Relu(squares), op.Tile(extent, [2]).to(FLOAT))
    lengths = cascade.sides(inside)
    usable = op.Min(lengths[:, 0], lengths[:, 1]) >= 1.0
    inside = op.Where(usable[:, None], inside, [0.0, 0.0, 1.0, 1.0])

    def patch(box: Value) -> Value:
        start = op.Floor(box[:2])
        part = cut(picture, op.Concat(start, op.Floor(box[2:]) + 2.0, axis=0).to(INT64))
        size, within = op.Shape(part)[[1, 0]], box - op.Tile(start, [2])
        across, down = (box_taps(size[axis], within[axis], within[axis + 2], op.Identity(side)) for axis in (0, 1))
        return op.Reshape(resample(part, across, down), [side, side, 3])

    shifts, logits = network(_scaled(for_each(inside, patch, [side, side, 3])))
    passed = usable & (logits > cascade.logit(threshold))
    kept = passing(passed)
    chances = op.Reciprocal(op.Exp(op.Neg(logits)) + 1.0)  # in float32, where the surest boxes tie
    return squares[kept], shifts[kept], chances[kept], any_of(passed)
