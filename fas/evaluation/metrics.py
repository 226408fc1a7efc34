"""The metrics of ISO/IEC 30107-3 and of the papers. A score at or above the threshold is called an attack.

Thresholds are exact: every cut between two distinct scores is tried. What is undefined is None.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fas.errors import FasError
from fas.evaluation.scores import Scores, numbered
from fas.labels import ATTACK, one_spelling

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
        self.types = self._rows_by_type(scores.column(species))
        self.weigh(np.ones(len(scores.values)))

    def _rows_by_type(self, column: Sequence[str]) -> dict[str, np.ndarray]:
        """Each attack type's rows, from its lowest score up."""
        named = one_spelling([name or "attack" for name in column])
        names = list(dict.fromkeys(named))
        kinds = numbered(named)[self.scored]
        rows = np.flatnonzero(self.attack)
        rows = rows[np.lexsort((self.rank[rows], kinds[rows]))]
        groups = np.split(rows, np.searchsorted(kinds[rows], range(1, len(names))))
        found = {name: group for name, group in zip(names, groups, strict=False) if len(group)}
        return dict(sorted(found.items()))

    def weigh(self, weights: np.ndarray) -> None:
        """Counts each sample so many times."""
        self.weights = weights[self.scored]

        def below(chosen: np.ndarray) -> np.ndarray:
            at_level = np.bincount(self.rank[chosen], self.weights[chosen], len(self.levels))
            return np.concatenate([[0], at_level.cumsum()])

        missed = below(self.attack)
        accepted = below(~self.attack)
        self.both_classes = bool(missed[-1] and accepted[-1])
        with np.errstate(invalid="ignore"):
            self.apcer = missed / missed[-1]
            self.bpcer = (accepted[-1] - accepted) / accepted[-1]

    def auc(self) -> float:
        return float(np.trapezoid(1 - self.bpcer, self.apcer)) if self.both_classes else math.nan

    def equal_cut(self) -> int:
        """Where the two rates are closest; of two such cuts, the one with less error."""
        gap = np.abs(self.apcer - self.bpcer)
        return int(np.where(gap <= gap.min() + 1e-12, self.apcer + self.bpcer, np.inf).argmin())

    def eer(self) -> float:
        if not self.both_classes:
            return math.nan
        cut = self.equal_cut()
        return float(self.apcer[cut] + self.bpcer[cut]) / 2

    def cut_at(self, threshold: float) -> int:
        return int(np.searchsorted(self.levels, threshold))

    def threshold(self, cut: int) -> float:
        """The middle of the gap below a cut: in logits, where the scores are probabilities."""
        if cut == 0:
            return float(self.levels[0])
        low = float(self.levels[cut - 1])
        if cut == len(self.levels):
            return math.nextafter(low, math.inf)
        high = float(self.levels[cut])
        probabilities = self.levels[0] >= 0 and self.levels[-1] <= 1
        if probabilities and low > 0 and high < 1:
            odds = math.sqrt(low / (1 - low)) * math.sqrt(high / (1 - high))
            middle = odds / (1 + odds)
        else:
            middle = low / 2 + high / 2
        return middle if low < middle <= high else high

    def by_type(self, cut: int) -> dict[str, float]:
        """Each attack type's APCER."""
        rates = {}
        for name, rows in self.types.items():
            weights = self.weights[rows]
            if total := weights.sum():
                rates[name] = weights[self.rank[rows] < cut].sum() / total
        return rates

    def cut_for(self, apcer: float) -> int:
        """The least strict cut at which no attack type is missed more often than `apcer`."""
        cut = len(self.levels)
        for rows in self.types.values():
            missed = self.weights[rows].cumsum()
            too_many = missed > apcer * missed[-1] + 1e-9
            if too_many.any():
                cut = min(cut, int(self.rank[rows[too_many.argmax()]]))
        return cut

    def rates(self, threshold: float | None) -> dict[str, float]:
        """The headline figures; NaN where undefined."""
        found = {"auc": self.auc(), "eer": self.eer()}
        if threshold is None:
            return found | dict.fromkeys(THRESHOLD_RATES, math.nan)
        cut = self.cut_at(threshold)
        worst = max(self.by_type(cut).values(), default=math.nan)
        pooled = self.apcer[cut]
        bpcer = self.bpcer[cut]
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
    both = curve.both_classes
    failed = scores.labels[~curve.scored]
    by_type = dict.fromkeys(curve.types, math.nan) if threshold is None else curve.by_type(curve.cut_at(threshold))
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
