import math

import pytest

from fas.runs.decision import MOVE_BACK, decide_clip, decide_frame, probabilities
from fas.runs.results import Face, Prediction
from fas.runs.watching import HOLD_STILL, Track
from fas.settings.crop import DecisionSettings

RULES = DecisionSettings(close_up=1.6, close_up_penalty=2, least_room=1.1)


def test_which_face_decides():
    assert decide_frame([-3, 1], [2, 2], RULES).index == 1
    assert decide_frame([-3, 1], [2, 2], DecisionSettings(faces="largest")).score == probabilities(-3)


def test_a_close_up_must_look_more_surely_alive():
    assert decide_frame([-1], [1.5], RULES).score == probabilities(1)
    assert decide_frame([-1], [1.7], RULES).score == probabilities(-1)
    cramped = decide_frame([-9, -9], [1.0, 2.4], RULES)
    assert (cramped.score, cramped.reason) == (None, MOVE_BACK)


@pytest.mark.parametrize("count", [1, 4, 5, 6, 10, 11, 100])
def test_an_attack_in_a_fifth_of_the_frames_rejects_a_clip(count):
    fifth = math.ceil(count / 5)
    assert decide_clip([0.9] * fifth + [0.1] * (count - fifth), RULES).score == 0.9
    assert decide_clip([0.9] * (fifth - 1) + [0.1] * (count - fifth + 1), RULES).score == 0.1


def test_a_clips_score_needs_a_whole_file_and_a_face_in_half_of_it():
    mean = DecisionSettings(clip="mean")
    assert decide_clip([0.25, math.nan, 0.75, math.nan], mean).score == 0.5
    assert decide_clip([0.1, math.nan, math.nan], mean).score is None
    assert decide_clip([0.1], mean, "it is cut short").reason == "it is cut short"


def watched(*frames):
    """Each frame is its time, its face's left edge and its score."""
    track, results = Track(5), []
    for number, (time, left, score) in enumerate(frames):
        frame = Prediction("no_face")
        if score is not None:
            box = (left, 0, left + 100, 100)
            frame = Prediction("attack" if score >= 0.5 else "bonafide", score, box, (Face(box, score),))
        results.append(track.add(number, time, frame, 0.5))
    return "".join(result.verdict[0] for result in results), results


def test_a_live_face_is_accepted_after_a_few_frames_and_an_attack_is_remembered():
    scores = [0.1, 0.1, 0.1, None, 0.1, 0.9, 0.1, 0.1, 0.1, 0.1, 0.1]
    verdicts, results = watched(*((time, time, score) for time, score in enumerate(scores)))
    assert verdicts == "nnbnbaaaaab" and (results[0].reason, results[0].score) == (HOLD_STILL, None)


@pytest.mark.parametrize("newcomer", [(3, 300, 0.1), (60, 0, 0.1)])
def test_a_face_elsewhere_or_much_later_inherits_nothing(newcomer):
    assert watched((0, 0, 0.1), (1, 0, 0.1), (2, 0, 0.1), newcomer)[0] == "nnbn"
