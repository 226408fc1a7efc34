"""Cuts faces out of a picture, as graphs. Boxes and regions are whole numbers: left, top, right, bottom."""

from fas.faces import cascade
from fas.faces.detectors import clamped
from fas.faces.graph import FLOAT, Value, op
from fas.faces.resampling import cut, resize
from fas.settings.crop import CropSettings, View

_STEPS = 1000  # margins count in thousandths, so that no runtime's short floats can move an edge


def regions(picture: Value, boxes: Value, settings: CropSettings, view: View) -> Value:
    """[N, 4]: the part of the picture that each face's crop shows."""
    starts, ends, sides = boxes[:, :2], boxes[:, 2:], cascade.sides(boxes)
    if view == "context" and settings.has_context:
        reach = op.ReduceMax(sides, [1]) * round(settings.context * _STEPS)
        centres = (starts + ends) * _STEPS
        # A square that is smaller than the box still shows all of it.
        starts = op.Min(_rounded(centres - reach, 2 * _STEPS), starts)
        ends = op.Max(_rounded(centres + reach, 2 * _STEPS), ends)
    else:
        margins = sides * round(settings.margin * _STEPS)
        starts, ends = _rounded(starts * _STEPS - margins, _STEPS), _rounded(ends * _STEPS + margins, _STEPS)
    return clamped(op.Concat(starts, ends, axis=1), picture)


def _rounded(numerator: Value, denominator: int) -> Value:
    """The nearest whole number from 0 up. As in Python, a half goes to the even one."""
    numerator = op.Max(numerator, 0)
    odd = op.Mod(numerator // denominator, 2)
    return (numerator + odd + (denominator // 2 - 1)) // denominator


def rooms(picture: Value, boxes: Value, settings: CropSettings) -> Value:
    """[N]: the side of a square as large as what is in view of each face's surroundings, in face boxes."""
    longer = op.ReduceMax(cascade.sides(boxes), [1], keepdims=0).to(FLOAT)
    if not settings.has_context:
        return longer + float("inf")
    return op.Sqrt(cascade.areas(regions(picture, boxes, settings, "context")).to(FLOAT)) / longer


def crop(picture: Value, region: Value, settings: CropSettings, view: View) -> Value:
    """[size, size, 3] floats with whole values."""
    is_tight = view == "face" or not settings.has_context
    return resize(cut(picture, region), settings.size, settings.size, tall=is_tight)
