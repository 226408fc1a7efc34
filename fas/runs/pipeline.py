"""The graph of an exported file: from a frame, through the detector, the crops and the model, to a verdict.

Its rules for a frame are those of decision.py, decided on margins since a float32 score reaches 1.
"""

import math
from collections.abc import Callable

import onnx

from fas.faces import cascade, crops
from fas.faces.boxes import NO_FACE, TOO_SMALL
from fas.faces.detectors import DETECTORS, face_boxes
from fas.faces.graph import FLOAT, INT64, UINT8, Port, Value, any_of, build, for_each, op, placeholder, vector
from fas.faces.resampling import resize
from fas.runs.decision import MOVE_BACK
from fas.settings.crop import CropSettings, DecisionSettings, View

BONAFIDE, ATTACK, NO_VERDICT = 0, 1, -1
REASONS = ("", NO_FACE, TOO_SMALL, MOVE_BACK)  # by the number that the output `reason` gives
_SURE = 36.7  # the margin from which a float64 score is 1

Network = Callable[[Value], Value]  # one image as [1, 3, H, W] floats, to its logits [1, 2]


def whole_pipeline(
    network: Network, size: tuple[int, int], crop: CropSettings, view: View, rules: DecisionSettings, threshold: float
) -> onnx.ModelProto:
    """`size` is the height and width that the network takes."""
    image = placeholder()
    boxes = face_boxes(image, crop)  # one row of zeros if there is no face
    regions, rooms = crops.regions(image, boxes, crop, view), crops.rooms(image, boxes, crop)
    width = cascade.sides(boxes)[0, 0]
    is_usable = width >= DETECTORS[crop.detector].least_width
    count = op.Shape(boxes)[0] * is_usable.to(INT64)

    def margin(region: Value) -> Value:
        pixels = crops.crop(image, region, crop, view)
        if size != (crop.size, crop.size):
            pixels = resize(pixels, *size)
        logits = network(op.Transpose(pixels, perm=[2, 0, 1])[None] / 255.0)
        return logits[0, 1:] - logits[0, :1]

    # One for each row of `boxes`, also where the loop did not run.
    margins = vector(for_each(regions, margin, [1], count), boxes[:, 0].to(FLOAT) * 0.0)[: op.Shape(boxes)[0]]
    is_close = rooms < float(rules.close_up)
    penalised = margins + is_close.to(FLOAT) * float(rules.close_up_penalty)
    verdicts = op.Where(penalised < _least_margin(threshold), BONAFIDE, ATTACK)
    scores = op.Sigmoid(penalised)

    deciding = slice(1 if rules.faces == "largest" else None)
    chosen = op.ArgMax(penalised[deciding], keepdims=0)
    is_cramped = any_of(rooms[deciding] < float(rules.least_room))
    is_judged = is_usable & ~is_cramped
    should_move_back = op.Or(is_cramped, is_close[chosen] & (verdicts[chosen] > BONAFIDE))
    reason = op.Where(should_move_back, REASONS.index(MOVE_BACK), 0)
    reason = op.Where(is_usable, reason, op.Where(width > 0, REASONS.index(TOO_SMALL), REASONS.index(NO_FACE)))

    outputs = [
        Port("verdict", op.Where(is_judged, verdicts[chosen], NO_VERDICT), INT64, []),
        Port("score", op.Where(is_judged, scores[chosen], 1.0), FLOAT, []),  # so that no threshold accepts it
        Port("box", boxes[chosen] * is_judged.to(INT64), INT64, [4]),
        Port("reason", reason, INT64, []),
        Port("face_verdicts", op.Where(is_judged, verdicts, NO_VERDICT)[:count], INT64, ["faces"]),
        Port("face_scores", op.Where(is_judged, scores, 1.0)[:count], FLOAT, ["faces"]),
        Port("face_boxes", boxes[:count], INT64, ["faces", 4]),
        Port("face_margins", margins[:count], FLOAT, ["faces"]),
        Port("face_rooms", rooms[:count], FLOAT, ["faces"]),
        Port("face_regions", regions[:count], INT64, ["faces", 4]),
    ]
    return build([Port("image", image, UINT8, ["height", "width", 3])], outputs)


def _least_margin(threshold: float) -> float:
    """Of an attack."""
    if 0 < threshold < 1:
        return math.log(threshold) - math.log1p(-threshold)
    return _SURE if threshold else -math.inf


def crops_alone(network: Network, size: tuple[int, int], name: str) -> onnx.ModelProto:
    """From a batch of crops, in an input of that name, to their scores and logits."""
    images = placeholder()
    logits = for_each(images, lambda image: network(image[None])[0], [2])
    outputs = [
        Port("score", op.Softmax(logits, axis=1)[:, 1], FLOAT, ["batch"]),
        Port("logits", logits, FLOAT, ["batch", 2]),
    ]
    return build([Port(name, images, FLOAT, ["batch", 3, *size])], outputs)
