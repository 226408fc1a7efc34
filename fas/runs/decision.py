"""How faces' margins become a frame's score, and frames' scores a clip's. Every command decides here.

A margin is the attack logit less the bona fide one, and a score is the probability of attack.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fas.settings.crop import DecisionSettings

MOVE_BACK = "the face fills too much of the frame. Move back"
SUSPECT_SHARE = 5  # an attack in one of this many frames rejects a clip


@dataclass(frozen=True)
class Decision:
    """A score and which of the faces or frames stands for it, or no score and the reason."""

    score: float | None
    index: int | None = None
    reason: str | None = None


def probabilities(margins: ArrayLike) -> np.ndarray:
    """In float64, where confident scores stay apart instead of all becoming 1."""
    return np.exp(-np.logaddexp(0, -np.asarray(margins, np.float64)))


def is_close_up(room: ArrayLike, rules: DecisionSettings) -> np.ndarray:
    return np.asarray(room) < rules.close_up


def face_scores(margins: ArrayLike, rooms: ArrayLike, rules: DecisionSettings) -> np.ndarray:
    """A close-up could hide the edge of a screen, so it must look more surely alive."""
    return probabilities(np.asarray(margins, np.float64) + rules.close_up_penalty * is_close_up(rooms, rules))


def decide_frame(margins: ArrayLike, rooms: Sequence[float], rules: DecisionSettings) -> Decision:
    """Of one face or more, the largest first."""
    deciding = 1 if rules.faces == "largest" else len(rooms)
    if min(rooms[:deciding]) < rules.least_room:
        return Decision(None, reason=MOVE_BACK)
    scores = face_scores(margins, rooms, rules)[:deciding]
    index = int(scores.argmax())
    return Decision(float(scores[index]), index)


def decide_clip(scores: ArrayLike, rules: DecisionSettings, damage: str = "") -> Decision:
    """Of every frame that was looked at, with NaN for those that have no score. The index is the most suspect's.

    A score needs evidence: a whole file, and a face in at least half of those frames.
    """
    values = np.asarray(scores, np.float64)
    judged = np.sort(values[~np.isnan(values)])
    if damage:
        return Decision(None, reason=damage)
    if not len(judged):
        return Decision(None, reason="no frame shows a usable face")
    if 2 * len(judged) < len(values):
        return Decision(None, reason=f"only {len(judged)} of {len(values)} frames show a usable face")
    score = judged.mean() if rules.clip == "mean" else judged[-math.ceil(len(judged) / SUSPECT_SHARE)]
    return Decision(float(score), int(np.nanargmax(values)))
