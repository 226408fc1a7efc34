"""What a detector answers, and how scored faces and frames become that answer."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fas.faces.boxes import Box
from fas.runs.decision import MOVE_BACK, decide_clip, decide_frame, face_scores, is_close_up
from fas.runs.scorer import Seen
from fas.settings.crop import DecisionSettings

Verdict = Literal["bonafide", "attack", "no_face", "error"]


@dataclass(frozen=True)
class Face:
    box: Box  # left, top, right, bottom, in the upright frame
    score: float


@dataclass(frozen=True)
class Prediction:
    """`score` is the probability of attack. Accept only on `verdict == "bonafide"`."""

    verdict: Verdict
    score: float | None = None
    box: Box | None = None  # of the face that decided; of a clip, in its most suspect frame
    faces: tuple[Face, ...] = ()  # of a single frame, the largest first
    frames: dict[int, float | None] | None = None  # of a clip, on request: None where a frame has no score
    error: str | None = None
    reason: str | None = None  # why there is no score, or what a rejected person can do
    frames_judged: int = 0  # that have a score
    frames_seen: int = 0
    box_frame: int | None = None  # the number of the frame that `box` is in, for a clip or a camera


def failed(error: object) -> Prediction:
    return Prediction("error", error=str(error), reason=str(error))


def verdict_of(score: float, threshold: float) -> Verdict:
    return "bonafide" if score < threshold else "attack"


def judge_frame(seen: Seen, margins: Sequence[float], rules: DecisionSettings, threshold: float) -> Prediction:
    if not seen.faces:
        return Prediction("no_face", reason=seen.reason, frames_seen=1)
    rooms = [face.room for face in seen.faces]
    decision = decide_frame(margins, rooms, rules)
    if decision.score is None or decision.index is None:
        return Prediction("no_face", reason=decision.reason, frames_seen=1)
    scores = face_scores(margins, rooms, rules).tolist()
    faces = tuple(Face(face.box, score) for face, score in zip(seen.faces, scores, strict=True))
    verdict = verdict_of(decision.score, threshold)
    reason = MOVE_BACK if verdict == "attack" and is_close_up(rooms[decision.index], rules) else None
    box = faces[decision.index].box
    return Prediction(verdict, decision.score, box, faces, reason=reason, frames_judged=1, frames_seen=1)


def judge_clip(
    frames: Sequence[tuple[int, Prediction]], rules: DecisionSettings, threshold: float, damage: str = ""
) -> Prediction:
    """Of each frame's number and its own prediction. A damaged clip is an error, whatever its frames show."""
    scores = [math.nan if frame.score is None else frame.score for _, frame in frames]
    judged = sum(frame.score is not None for _, frame in frames)
    counted = Prediction("no_face", frames_judged=judged, frames_seen=len(frames))
    decision = decide_clip(scores, rules, damage)
    if damage:
        return replace(counted, verdict="error", error=damage, reason=damage)
    if decision.score is None or decision.index is None:
        commonest, _ = Counter(frame.reason for _, frame in frames if frame.score is None).most_common(1)[0]
        return replace(counted, reason=f"{decision.reason}: {commonest}" if judged else commonest)
    number, suspect = frames[decision.index]
    verdict = verdict_of(decision.score, threshold)
    reason = suspect.reason if verdict == "attack" else None
    return replace(counted, verdict=verdict, score=decision.score, box=suspect.box, box_frame=number, reason=reason)
