"""The steps that MTCNN cascades share. Boxes are [N, 4] floats: left, top, right, bottom."""

import math

from fas.faces.graph import DOUBLE, FLOAT, INT64, Value, op, passing, vector
from fas.faces.mtcnn_networks import STRIDE, WINDOW, proposal_network

SMALLEST_FACE = 24  # pixels: what the second network sees
PYRAMID_STEP = 0.709  # halves the area
_ALL = 2**31 - 1


def logit(chance: float) -> float:
    return math.log(chance / (1 - chance))


def level_count(min_face: float) -> int:
    """How many levels it takes from the smallest face to one that fills the frame's shorter side."""
    return int(math.log(min_face) / math.log(PYRAMID_STEP)) + 1


def proposals(level: Value, extent: Value, least: float) -> Value:
    """The windows of a pyramid level whose logit reaches `least`, as rows of a box, its shifts and the logit.

    Failing any, the first window. `extent` is the width and height that the level stands for.
    """
    shifts, logits = proposal_network(level)
    columns = op.Shape(logits)[1]
    logits = op.Reshape(logits, [-1])
    kept = passing(logits >= least)
    corners = op.Concat(op.Mod(kept, columns)[:, None], (kept // columns)[:, None], axis=1) * STRIDE
    edges = op.Concat(corners, corners + WINDOW, axis=1) * op.Tile(extent.to(INT64), [2])
    boxes = _quotient(edges, op.Shape(level)[[3, 2, 3, 2]])
    return op.Concat(boxes, op.Transpose(op.Flatten(shifts)[:, kept]), logits[kept][:, None], axis=1)


def _quotient(numerator: Value, denominator: Value) -> Value:
    """Of whole numbers, to the last bit also where a runtime's division is not: that bit settles ties of overlap."""
    fraction = op.Mod(numerator, denominator).to(DOUBLE) / denominator.to(DOUBLE)
    return ((numerator // denominator).to(DOUBLE) + fraction).to(FLOAT)


def best(boxes: Value, logits: Value, overlap: float | Value, most: int = _ALL) -> Value:
    """Indices, the surest first, of the boxes that share no more than `overlap` of their union with a surer one."""
    return op.NonMaxSuppression(boxes[None], logits[None, None], [most], vector(overlap))[:, 2]


def best_proposals(rows: Value, overlap: float | Value, most: int = _ALL) -> Value:
    return rows[best(rows[:, :4], rows[:, 8], overlap, most)]


def sides(boxes: Value) -> Value:
    """[N, 2] widths and heights."""
    return boxes[:, 2:] - boxes[:, :2]


def areas(boxes: Value) -> Value:
    lengths = sides(boxes)
    return lengths[:, 0] * lengths[:, 1]


def shifted(boxes: Value, shifts: Value) -> Value:
    return boxes + shifts * op.Tile(sides(boxes), [1, 2])


def squares(boxes: Value) -> Value:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2.0
    reach = op.ReduceMax(sides(boxes), [1]) / 2.0
    return op.Concat(centres - reach, centres + reach, axis=1)


def shared_areas(first: Value, second: Value) -> Value:
    """[N, M], for each pair."""
    starts = op.Max(first[:, None, :2], second[None, :, :2])
    lengths = op.Relu(op.Min(first[:, None, 2:], second[None, :, 2:]) - starts)
    return lengths[:, :, 0] * lengths[:, :, 1]


def distinct(boxes: Value, overlap: float) -> Value:
    """Of boxes with the surest first, those that are no earlier face again.

    Overlap is a share of the smaller box, so that a box inside another counts as the same face.
    """
    area = areas(boxes)
    smaller = op.Max(op.Min(area[:, None], area[None]), 1.0)
    order = op.Range(0, op.Shape(boxes)[0], 1)
    repeats = (shared_areas(boxes, boxes) / smaller > overlap) & (order[:, None] > order[None])  # [later, earlier]
    # A box that is dropped must not drop another, so a second round counts only what the first one kept.
    kept = count(repeats) < 0.5
    kept = count(repeats & kept[None]) < 0.5
    return boxes[passing(kept)]


def count(pairs: Value) -> Value:
    """How many are true in each row."""
    return op.ReduceSum(pairs.to(FLOAT), [1], keepdims=0)
