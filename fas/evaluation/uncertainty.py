"""How far a figure may be from the truth. The evidence is counted in people or recordings, never in frames."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fas.evaluation.metrics import THRESHOLD_RATES, Curve, percent
from fas.evaluation.scores import Scores

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2

Interval = tuple[float, float]


def span(bounds: Interval) -> str:
    """Rounded outwards, so that a narrow interval never reads as none."""
    low = math.floor(round(bounds[0] * 1e4, 6)) / 1e4
    high = math.ceil(round(bounds[1] * 1e4, 6)) / 1e4
    return f"{percent(low)} to {percent(high)}"


def clopper_pearson(rate: float, count: int, tail: float = TAIL) -> Interval:
    from scipy.special import betaincinv

    errors = rate * count
    low = betaincinv(errors, count - errors + 1, tail) if rate > 0 else 0
    high = betaincinv(errors + 1, count - errors, 1 - tail) if rate < 1 else 1
    return float(low), float(high)


def resampled(people: np.ndarray, resamples: int) -> Iterator[np.ndarray]:
    """How often each row is drawn, in each bootstrap resample of whole people."""
    generator = np.random.default_rng(0)
    count = int(people.max()) + 1
    for _ in range(resamples):
        drawn = np.bincount(generator.integers(count, size=count), minlength=count)
        yield drawn[people].astype(float)


def percentiles(values: Sequence[float]) -> Interval | None:
    """The bootstrap interval, from the resamples in which the figure is defined."""
    defined = [value for value in values if not math.isnan(value)]
    if not defined:
        return None
    low, high = np.quantile(defined, [TAIL, 1 - TAIL])
    return float(low), float(high)


def unseen_shares(curve: Curve, people: np.ndarray) -> dict[str, float]:
    """For each figure, how common a kind of person can be and still be absent from a sample of this size."""
    scored = people[curve.scored]

    def share(rows: np.ndarray) -> float:
        count = len(np.unique(scored[rows]))
        return 1 - TAIL ** (1 / count) if count else 1

    live = share(~curve.attack)
    attacks = share(curve.attack)
    rarest = max(map(share, curve.types.values()), default=1)
    return {
        "auc": max(live, attacks),
        "eer": (live + attacks) / 2,
        "hter": (live + attacks) / 2,
        "apcer": rarest,
        "bpcer": live,
        "acer": (live + rarest) / 2,
        "apcer_pooled": attacks,
    }


def intervals(
    scores: Scores, threshold: float | None = 0.5, species: str = "attack_type", resamples: int = 1000
) -> dict[str, Interval | None]:
    """95% intervals from resampling people, or recordings where none are named. One person gives no interval.

    A bootstrap knows only the people that it has, and with no errors has no width. So each interval also
    reaches as far as the figure would move if the people that the sample may have missed were all wrong, or all right.
    """
    found: dict[str, Interval | None] = dict.fromkeys(("auc", "eer", *THRESHOLD_RATES))
    if resamples < 1:
        return found
    people = scores.people()
    if people.max(initial=0) == 0:
        return found
    curve = Curve(scores, species)
    observed = curve.rates(threshold)
    unseen = unseen_shares(curve, people)
    draws = []
    for weights in resampled(people, resamples):
        curve.weigh(weights)
        draws.append(curve.rates(threshold))
    for name, value in observed.items():
        if bounds := percentiles([draw[name] for draw in draws]):
            known = float(value) * (1 - unseen[name])
            found[name] = min(bounds[0], known), max(bounds[1], known + unseen[name])
    return found
