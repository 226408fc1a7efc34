import numpy as np
import pytest
from scipy.stats import binom, norm

from fas import FasError
from fas.evaluation import Scores, calibrate, measure

TRIALS = 400
MOST_FAILURES = binom.ppf(0.999, TRIALS, 0.05)  # of a rule that fails exactly one time in twenty


def scores(live, attacks, **columns):
    return Scores([0] * len(live) + [1] * len(attacks), [*live, *attacks], columns)


def failures(trial):
    generator = np.random.default_rng(0)
    return sum(trial(generator) for _ in range(TRIALS))


@pytest.mark.parametrize(("count", "apcer"), [(59, 0.05), (100, 0.05), (300, 0.01), (300, 0.1)])
def test_the_asked_apcer_holds_in_95_trials_of_100(count, apcer):
    def too_lenient(generator):  # attack scores are uniform, so the true APCER is the threshold
        return calibrate(scores(generator.random(500) * 0.2, generator.random(count)), apcer).threshold > apcer

    assert 0 < failures(too_lenient) <= MOST_FAILURES


@pytest.mark.parametrize("column", ["subject", "video", "group"])
@pytest.mark.parametrize("shared", [0.7, 1])
def test_it_holds_when_a_persons_frames_are_alike(column, shared):
    names = [""] * 100 + [str(row // 5) for row in range(250)]

    def too_lenient(generator):
        attacks = shared**0.5 * generator.normal(size=50).repeat(5) + (1 - shared) ** 0.5 * generator.normal(size=250)
        found = calibrate(scores(generator.normal(-1, 0.5, 100), attacks, **{column: names}), 0.2)
        return norm.cdf(found.threshold) > 0.2

    assert failures(too_lenient) <= MOST_FAILURES


def test_it_holds_for_a_rare_hard_type_among_easy_ones():
    kinds = [""] * 200 + ["mask"] * 50 + ["print"] * 300

    def too_lenient(generator):
        attacks = np.r_[generator.random(50), generator.uniform(0.5, 1, 300)]
        return calibrate(scores(generator.random(200) * 0.3, attacks, attack_type=kinds), 0.1).threshold > 0.1

    assert failures(too_lenient) <= MOST_FAILURES


def test_the_asked_bpcer_holds_from_live_samples_alone():
    def too_strict(generator):
        return calibrate(scores(generator.random(100), []), bpcer=0.1).threshold < 0.9

    assert 0 < failures(too_strict) <= MOST_FAILURES


def test_it_is_no_stricter_than_the_promise_needs():
    data = scores(np.linspace(0, 0.6, 601), np.linspace(0.4005, 0.9905, 100))
    found = calibrate(data, 0.1)  # P(Binomial(100, 0.1) <= k) is 2.4% for 4, and 5.8% for 5
    assert found.promised and found.apcer == measure(data, found.threshold).apcer == 0.04
    assert found.bpcer_interval[0] < found.bpcer < found.bpcer_interval[1]


@pytest.mark.parametrize("asked", [{"apcer": 0.2}, {"bpcer": 0.2}, {}])
def test_separated_classes_get_the_middle_of_the_gap(asked):
    found = calibrate(scores(np.linspace(0.01, 0.2, 60), np.linspace(0.8, 0.99, 60)), **asked)
    assert (found.threshold, found.apcer, found.bpcer) == (pytest.approx(0.5), 0, 0)
    assert found.apcer_interval == found.bpcer_interval == pytest.approx((0, 1 - 0.025 ** (1 / 60)))


def test_an_apcer_that_the_data_cannot_support_is_refused():
    live, attacks = np.linspace(0, 0.5, 100), np.linspace(0.4, 0.99, 60)
    with pytest.raises(FasError, match=r"at least 299 separate recordings.* 60 of attack.*Leave out --apcer"):
        calibrate(scores(live, attacks), 0.01)
    for column in ("video", "subject", "group"):
        with pytest.raises(FasError, match="are 6 of attack"):
            calibrate(scores(live, attacks, **{column: [str(row // 10) for row in range(160)]}), 0.05)
    with pytest.raises(FasError, match="ask for a --bpcer"):
        calibrate(scores(live, []), 0.05)


def test_a_handful_gets_a_threshold_and_no_promise():
    best = calibrate(scores([0.1, 0.2, 0.6], [0.7, 0.8, 0.9, 0.95]))
    assert 0.6 < best.threshold < 0.7 and not best.promised
    assert "BPCER under 63.2%" in best.statement and "APCER under 52.8%" in best.statement
    live = calibrate(scores([0.1, 0.2, 0.6], []), bpcer=0.05)
    assert (live.bpcer, live.apcer, live.promised) == (0, None, False)
    assert "5% is not shown" in live.statement and "nothing about attacks" in live.statement
    with pytest.raises(FasError, match="better than chance"):
        calibrate(scores([0.9], [0.1]))
