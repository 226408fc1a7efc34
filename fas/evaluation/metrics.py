"""The metrics of ISO/IEC 30107-3 and of the papers. A score at or above the threshold is called an attack.

Thresholds are exact: every cut between two distinct scores is tried. What is undefined is None.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fas.errors import FasError
from fas.evaluation.scores import Scores, numbered
from fas.labels import ATTACK

CONFIDENCE = 0.95
FIXED_APCERS = (0.01, 0.05, 0.1)
THRESHOLD_RATES = ("hter", "apcer", "bpcer", "acer", "apcer_pooled")


@dataclass(frozen=True)
class Metrics:
    """Rates are fractions of the samples that have a score."""

    auc: float | None
    eer: float | None
    hter: float | None  # the mean of pooled APCER and BPCER
    apcer: float | None  # of the worst attack type
    bpcer: float | None
    acer: float | None  # the mean of those two
    threshold: float | None
    apcer_pooled: float | None
    apcer_by_type: dict[str, float | None]
    bpcer_at_apcer: dict[str, float | None]  # where every attack type is at or under that APCER
    attack_tpr_at_1pct_fpr: float | None  # with attack as the positive class
    bonafide_tpr_at_1pct_fpr: float | None
    bonafide: int
    attacks: int
    bonafide_failures: int  # to acquire: no score
    attack_failures: int


class Curve:
    """Error rates at every cut. Cut i calls the distinct score `levels[i]` and all above it attacks."""

    def __init__(self, scores: Scores, species: str = "attack_type") -> None:
        if species != "attack_type" and not any(scores.column(species)):
            raise FasError(f"there is no {species} column to tell attack types apart by")
        self.scored = ~np.isnan(scores.values)
        self.attack = scores.labels[self.scored] == ATTACK
        self.levels, self.rank = np.unique(scores.values[self.scored], return_inverse=True)
        named = [name or "attack" for name in scores.column(species)]
        names, kinds = list(dict.fromkeys(named)), numbered(named)[self.scored][self.attack]
        order, rows = np.argsort(kinds, kind="stable"), np.flatnonzero(self.attack)
        groups = np.split(rows[order], np.searchsorted(kinds[order], range(1, len(names))))
        self.types = {
            name: members[np.argsort(self.rank[members])]
            for name, members in sorted(zip(names, groups, strict=False))
            if len(members)
        }  # each type's rows, from its lowest score up
        self.weigh(np.ones(len(scores.values)))

    def weigh(self, weights: np.ndarray) -> None:
        """Counts each sample so many times."""
        self.weights = weights[self.scored]

        def below(chosen: np.ndarray) -> np.ndarray:
            return np.concatenate(
                [[0], np.bincount(self.rank[chosen], self.weights[chosen], len(self.levels)).cumsum()]
            )

        missed, accepted = below(self.attack), below(~self.attack)
        self.both_classes = bool(missed[-1] and accepted[-1])
        with np.errstate(invalid="ignore"):
            self.apcer, self.bpcer = missed / missed[-1], (accepted[-1] - accepted) / accepted[-1]

    def auc(self) -> float:
        return float(np.trapezoid(1 - self.bpcer, self.apcer)) if self.both_classes else math.nan

    def equal_cut(self) -> int:
        """Where the two rates are closest; of two such cuts, the one with less error."""
        gap = np.abs(self.apcer - self.bpcer)
        return int(np.where(gap <= gap.min() + 1e-12, self.apcer + self.bpcer, np.inf).argmin())

    def eer(self) -> float:
        return float(self.apcer[cut := self.equal_cut()] + self.bpcer[cut]) / 2 if self.both_classes else math.nan

    def threshold(self, cut: int) -> float:
        """The middle of the gap below a cut: in logits, where the scores are probabilities."""
        if cut in (0, len(self.levels)):
            return float(self.levels[0] if cut == 0 else np.nextafter(self.levels[-1], np.inf))
        low, high = float(self.levels[cut - 1]), float(self.levels[cut])
        middle = low / 2 + high / 2
        if self.levels[0] >= 0 and self.levels[-1] <= 1:
            odds = math.prod(math.sqrt(p / (1 - p)) for p in (max(low, 1e-300), min(high, 1 - 2**-53)) if p < 1)
            middle = odds / (1 + odds)
        return middle if low < middle <= high else high

    def by_type(self, cut: int) -> dict[str, float]:
        totals = {name: self.weights[rows].sum() for name, rows in self.types.items()}
        return {
            name: self.weights[rows[self.rank[rows] < cut]].sum() / totals[name]
            for name, rows in self.types.items()
            if totals[name]
        }

    def cut_for(self, apcer: float) -> int:
        """The least strict cut at which no attack type is missed more often than `apcer`."""
        cut = len(self.levels)
        for rows in self.types.values():
            missed = self.weights[rows].cumsum()
            if (too_many := missed > apcer * missed[-1] + 1e-9).any():
                cut = min(cut, int(self.rank[rows[too_many.argmax()]]))
        return cut

    def rates(self, threshold: float | None) -> dict[str, float]:
        """The headline figures; NaN where undefined."""
        found = {"auc": self.auc(), "eer": self.eer()}
        if threshold is None:
            return found | dict.fromkeys(THRESHOLD_RATES, math.nan)
        cut = int(np.searchsorted(self.levels, threshold))
        worst, pooled, bpcer = (max(self.by_type(cut).values(), default=math.nan), self.apcer[cut], self.bpcer[cut])
        return found | {
            "hter": (pooled + bpcer) / 2,
            "apcer": worst,
            "bpcer": bpcer,
            "acer": (worst + bpcer) / 2,
            "apcer_pooled": pooled,
        }


def percent(value: float | None) -> str:
    return "undefined" if value is None else f"{100 * value:.2f}%"


def _defined(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def measure(scores: Scores, threshold: float | None = 0.5, species: str = "attack_type") -> Metrics:
    """`species` is the column that tells attack types apart."""
    curve = Curve(scores, species)
    both, failed = curve.both_classes, scores.labels[~curve.scored]
    by_type = (
        dict.fromkeys(curve.types, math.nan)
        if threshold is None
        else curve.by_type(int(np.searchsorted(curve.levels, threshold)))
    )
    return Metrics(
        **{name: _defined(value) for name, value in curve.rates(threshold).items()},
        threshold=threshold,
        apcer_by_type={name: _defined(value) for name, value in by_type.items()},
        bpcer_at_apcer={
            f"{rate:g}": float(curve.bpcer[curve.cut_for(rate)]) if both else None for rate in FIXED_APCERS
        },
        attack_tpr_at_1pct_fpr=float(1 - curve.apcer[curve.bpcer <= 0.01].min()) if both else None,
        bonafide_tpr_at_1pct_fpr=float(1 - curve.bpcer[curve.apcer <= 0.01].min()) if both else None,
        bonafide=int((~curve.attack).sum()),
        attacks=int(curve.attack.sum()),
        bonafide_failures=int((failed != ATTACK).sum()),
        attack_failures=int((failed == ATTACK).sum()),
    )


def eer_threshold(scores: Scores) -> float | None:
    """None without both classes, or where all scores are tied."""
    curve = Curve(replace(scores, columns={}))
    return curve.threshold(curve.equal_cut()) if curve.both_classes and len(curve.levels) > 1 else None


def intervals(
    scores: Scores, threshold: float | None = 0.5, species: str = "attack_type", resamples: int = 1000
) -> dict[str, tuple[float, float] | None]:
    """95% intervals from resampling subjects, or videos where there are none. Frames are not independent.

    Resamples in which a figure is undefined are passed over, and one subject gives no interval.
    """
    if resamples < 1:
        return dict.fromkeys(("auc", "eer", *THRESHOLD_RATES))
    curve, people, generator = Curve(scores, species), scores.people(), np.random.default_rng(0)
    count = int(people.max(initial=0)) + 1
    found: dict[str, list[float]] = {name: [] for name in curve.rates(threshold)}
    for _ in range(resamples if count > 1 else 0):
        curve.weigh(np.bincount(generator.integers(count, size=count), minlength=count)[people].astype(float))
        for name, value in curve.rates(threshold).items():
            found[name] += [] if math.isnan(value) else [value]
    tail = (1 - CONFIDENCE) / 2
    return {
        name: (float(np.quantile(values, tail)), float(np.quantile(values, 1 - tail))) if values else None
        for name, values in found.items()
    }


@dataclass(frozen=True)
class Calibration:
    threshold: float
    apcer: float  # of the worst attack type
    apcer_interval: tuple[float, float]
    bpcer: float
    bpcer_interval: tuple[float, float]


def calibrate(scores: Scores, apcer: float, species: str = "attack_type") -> Calibration:
    """The least strict threshold at which every attack type is missed at most `apcer` of the time.

    It refuses where even no miss at all would not show that rate with 95% confidence. Intervals are
    Clopper-Pearson's over recordings, since a bootstrap of no errors has no width.
    """
    from scipy.stats import beta

    if not 0 < apcer < 1:
        raise FasError(f"--apcer is a fraction between 0 and 1, such as 0.01, not {apcer}")
    curve = Curve(scores, species)
    if not curve.both_classes:
        raise FasError("calibration needs scores of both bona fide and attack samples")
    recordings, needed = (scores.recordings()[curve.scored], math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-apcer)))
    counts = {name: len(np.unique(recordings[rows])) for name, rows in curve.types.items()}
    if short := [f"{count} of {name}" for name, count in counts.items() if count < needed]:
        raise FasError(
            f"an APCER of {apcer:g} needs at least {needed} separate recordings of each attack type, and there are "
            f"{', '.join(short)}. These support {1 - (1 - CONFIDENCE) ** (1 / min(counts.values())) + 5e-4:.3f} at best"
        )

    def interval(rate: float, count: int) -> tuple[float, float]:
        errors, tail = rate * count, (1 - CONFIDENCE) / 2
        low = beta.ppf(tail, errors, count - errors + 1) if rate > 0 else 0
        return float(low), float(beta.ppf(1 - tail, errors + 1, count - errors) if rate < 1 else 1)

    cut = curve.cut_for(apcer)
    rates, bpcer = curve.by_type(cut), float(curve.bpcer[cut])
    widest = max((interval(rate, counts[name]) for name, rate in rates.items()), key=lambda bounds: bounds[1])
    live = len(np.unique(recordings[~curve.attack]))
    return Calibration(curve.threshold(cut), float(max(rates.values())), widest, bpcer, interval(bpcer, live))
