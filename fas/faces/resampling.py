"""Pillow's resizing as a graph. ONNX's own Resize does not antialias in every runtime.

Pictures are [H, W, 3] with whole values from 0 to 255.
"""

from dataclasses import dataclass

from fas.faces.graph import DOUBLE, FLOAT, INT64, UINT8, Value, double, op, vector

_ONE = float(2**22)  # Pillow's weights are multiples of its inverse


@dataclass(frozen=True)
class Taps:
    """For each output pixel along an axis, the input pixels that it mixes and their weights: both [size, taps]."""

    places: Value
    weights: Value


def bilinear_taps(length: Value, size: int) -> Taps:
    """In units of 1 / (2 * size) pixels, which are whole, so that a runtime's short floats cannot move a tap."""
    reach = op.Max(length, size) * 2
    centres = (op.Range(0, size, 1) * 2 + 1)[:, None] * length
    first = op.Max(centres - reach + size, 0) // (2 * size)
    places = first + op.Range(0, reach // size + 2, 1)
    weights = op.Max(reach - op.Abs((places * 2 + 1) * size - centres), 0)
    return _within(places, weights.to(FLOAT), length)


def box_taps(length: Value, start: Value, stop: Value, size: Value) -> Taps:
    """Each output is the mean of the pixels whose centres it covers, between the fractional `start` and `stop`."""
    half = double(0.5)
    step = (stop - start).to(DOUBLE) / size.to(DOUBLE)
    reach = op.Max(step, double(1)) * half
    centres = start.to(DOUBLE) + (op.Range(0, size, 1).to(DOUBLE)[:, None] + half) * step
    first = op.Max((centres - reach + half).to(INT64), 0)
    places = first + op.Range(0, step.to(INT64) + 2, 1)
    return _within(places, (places < (centres + reach + half).to(INT64)).to(FLOAT), length)


def _within(places: Value, weights: Value, length: Value) -> Taps:
    weights = weights * (places < length).to(FLOAT)
    shares = weights / op.Max(op.ReduceSum(weights, [1]), 1.0)
    return Taps(op.Min(places, length - 1), op.Round(shares * _ONE) / _ONE)


def resample(picture: Value, across: Taps, down: Taps) -> Value:
    """Across and then down, rounding after each. The result is float."""
    columns = op.Transpose(picture, perm=[1, 2, 0])
    narrowed = op.Reshape(op.Floor(_mix_rows(columns, across) + 0.5), [0, 3, -1])
    rows = op.Transpose(narrowed, perm=[2, 0, 1])
    return op.Reshape(op.Floor(_mix_rows(rows, down) + 0.5), [0, -1, 3])


def _down_first(picture: Value, across: Taps, down: Taps) -> Value:
    turned = resample(op.Transpose(picture, perm=[1, 0, 2]), down, across)
    return op.Transpose(turned, perm=[1, 0, 2])


def _mix_rows(rows: Value, taps: Taps) -> Value:
    return op.MatMul(taps.weights[:, None], op.Flatten(rows)[taps.places].to(FLOAT))


def resize(picture: Value, height: int, width: int, tall: bool = False) -> Value:
    """Bilinear, with antialiasing.

    The order of the two passes moves some values by one. Pillow 13 goes down first where that shrinks the picture
    more than twice as much; `tall` says that it may be such a picture, and that Pillow's very values are wanted.
    """
    rows, columns = op.Shape(picture)[0], op.Shape(picture)[1]
    across, down = bilinear_taps(columns, width), bilinear_taps(rows, height)
    resized = resample(picture, across, down)
    if tall:
        is_down_first = rows - height > op.Max((columns - width) * 2, 0)
        resized = op.Where(is_down_first, _down_first(picture, across, down), resized)
    return op.Reshape(resized, [height, width, 3])


def reduce(picture: Value, factor: Value) -> Value:
    """The mean of each square of `factor` pixels. The squares at the far edges may be cut."""
    down, across = (_runs_of(factor, op.Shape(picture)[axis]) for axis in (0, 1))
    columns = op.Transpose(op.Reshape(_mix_rows(picture, down), [0, -1, 3]), perm=[1, 2, 0])
    totals = op.Reshape(_mix_rows(columns, across), [0, 3, -1])
    counts = op.MatMul(op.ReduceSum(across.weights, [1]), op.Transpose(op.ReduceSum(down.weights, [1])))[:, None]
    # Pillow multiplies by an inverse that is rounded down, so an exact quotient comes out one lower,
    # unless the count is a power of two.
    lower = (op.Mod(2**24, counts.to(INT64)) > 0).to(FLOAT)
    means = op.Floor((totals + (op.Floor(counts / 2.0) - lower + 0.5)) / counts)
    return op.Transpose(op.Relu(means).to(UINT8), perm=[2, 0, 1])


def _runs_of(factor: Value, length: Value) -> Taps:
    places = op.Range(0, length, factor)[:, None] + op.Range(0, factor, 1)
    return Taps(op.Min(places, length - 1), (places < length).to(FLOAT))


def cut(picture: Value, box: Value) -> Value:
    """The part within a whole-numbered left, top, right and bottom."""
    return op.Slice(picture, box[:2], box[2:], vector(1, 0))
