"""Decides on a live picture over the last few frames of one face."""

from collections import deque
from dataclasses import replace

from fas.faces.boxes import Box
from fas.runs.results import Prediction, judge_clip
from fas.settings.crop import DecisionSettings

SAME_FACE = 0.3  # of their union, that its boxes in two frames share at least
LONGEST_GAP = 5.0  # seconds without a sight of the face, after which it may be someone else
HOLD_STILL = "too few frames of this face so far. Hold still"


class Track:
    """The latest frames of the largest face. Another face in its place starts with no credit."""

    def __init__(self, length: int) -> None:
        self._frames: deque[tuple[int, Prediction]] = deque(maxlen=length)
        self._needed = length // 2 + 1
        self._box: Box | None = None
        self._last_seen = 0.0

    def add(self, number: int, time: float, frame: Prediction, threshold: float) -> Prediction:
        """The verdict now, given this frame's own."""
        if frame.faces:
            box = frame.faces[0].box
            if not self._box or _overlap(box, self._box) < SAME_FACE or time - self._last_seen > LONGEST_GAP:
                self._frames.clear()
            self._box, self._last_seen = box, time
        self._frames.append((number, frame))
        if not frame.faces:
            return frame

        scored = [(number, each) for number, each in self._frames if each.faces]
        # Not by the mean, even where the run's clips are: earlier frames must not outweigh an attack that just began.
        recent = judge_clip(scored, DecisionSettings(clip="fifth"), threshold)
        if recent.verdict == "bonafide" and frame.verdict == "attack":
            recent = replace(recent, verdict="attack", score=frame.score, reason=frame.reason)
        if recent.verdict == "bonafide" and len(scored) < self._needed:
            recent = replace(recent, verdict="no_face", score=None, reason=HOLD_STILL)
        return replace(recent, box=frame.box, box_frame=number, faces=frame.faces, frames_seen=len(self._frames))


def _overlap(first: Box, second: Box) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    shared = max(width, 0) * max(height, 0)
    areas = sum((right - left) * (bottom - top) for left, top, right, bottom in (first, second))
    return shared / (areas - shared)
