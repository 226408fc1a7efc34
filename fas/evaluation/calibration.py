"""Chooses a threshold, and says what the data shows about it.

A rate is promised by a tolerance limit. Of n independent people, k may be wrong, where k is the most for which
P(Binomial(n, rate) <= k) <= 5%: a threshold whose true rate is worse would hardly ever show so few errors. A person
with several rows is wrong by the share of them that are. Several attack types need no correction, since the
threshold is the strictest of theirs, and only the hardest type's limit can break the promise.
"""

import math
from dataclasses import dataclass

import numpy as np

from fas.errors import FasError
from fas.evaluation.metrics import Curve
from fas.evaluation.scores import Scores
from fas.evaluation.uncertainty import CONFIDENCE, Interval, clopper_pearson

RISK = 1 - CONFIDENCE


@dataclass(frozen=True)
class Calibration:
    """The rates are those of the samples that chose the threshold. Without attacks there is no APCER."""

    threshold: float
    apcer: float | None  # of the worst attack type
    apcer_interval: Interval | None
    bpcer: float
    bpcer_interval: Interval
    promised: bool  # a rate was asked for, and holds with 95% confidence
    source: str  # how the threshold was chosen, in a few words
    statement: str  # what the data does and does not show


def calibrate(
    scores: Scores, apcer: float | None = None, species: str = "attack_type", *, bpcer: float | None = None
) -> Calibration:
    """The threshold for an APCER, for a BPCER, or with neither the one that errs least on these scores.

    An APCER holds for every attack type with 95% confidence, or is refused. A BPCER needs no attacks, and
    `promised` says whether there were enough people to hold it. Of thresholds that cost the same, it takes
    the middle of the gap between the classes. Each row counts as given: reduce frames to videos first.
    """
    if apcer is not None and bpcer is not None:
        raise FasError("one threshold cannot be set for both --apcer and --bpcer. Give one")
    for option, rate in (("--apcer", apcer), ("--bpcer", bpcer)):
        if rate is not None and not 0 < rate < 1:
            raise FasError(f"{option} is a fraction between 0 and 1, such as 0.01, not {rate}")
    evidence = _Evidence(scores, species)
    if not evidence.live_count:
        raise FasError("calibration needs scores of bona fide samples, and there are none")
    if bpcer is not None:
        return _for_bpcer(evidence, bpcer)
    if not evidence.attack_counts:
        raise FasError("there are no scores of attacks. With bona fide samples alone, ask for a --bpcer such as 0.05")
    return _least_error(evidence) if apcer is None else _for_apcer(evidence, apcer)


class _Evidence:
    """A curve, and how many independent people or recordings stand behind each of its rates."""

    def __init__(self, scores: Scores, species: str) -> None:
        self.curve = Curve(scores, species)
        self.people = scores.people()[self.curve.scored]
        self.unit = "people" if any(scores.column("subject")) else "recordings"
        live = np.flatnonzero(~self.curve.attack)
        self.live_rows = live[np.argsort(-self.curve.rank[live])]  # from the highest score down
        self.live_count = self._count(live)
        self.attack_counts = {name: self._count(rows) for name, rows in self.curve.types.items()}

    def _count(self, rows: np.ndarray) -> int:
        return len(np.unique(self.people[rows]))

    def first_needed(self, rows: np.ndarray, rate: float) -> int:
        """Of rows in the order in which they go wrong, the rank of the first that must be right to promise `rate`."""
        from scipy.special import bdtr

        _, person, sizes = np.unique(self.people[rows], return_inverse=True, return_counts=True)
        count = len(sizes)
        chances = bdtr(np.arange(count), count, rate)
        allowed = max(int((chances <= RISK).sum()) - 1, 0)
        wrong_people = np.cumsum(1 / sizes[person])
        affordable = int((wrong_people <= allowed + 1e-9).sum())
        affordable = min(affordable, int(rate * len(rows)))  # or one long recording could hold many errors
        return int(self.curve.rank[rows[affordable]])

    def shown(self, cut: int) -> str:
        """The most that can be said of the rates at a cut."""
        bound = _upper_bound(float(self.curve.bpcer[cut]), self.live_count)
        live = f"a BPCER under {bound} (bona fide {self.unit}: {self.live_count})"
        if not self.attack_counts:
            return f"{live}, and nothing about attacks"
        rates = self.curve.by_type(cut)
        name = max(rates, key=lambda name: clopper_pearson(rates[name], self.attack_counts[name], RISK)[1])
        count = self.attack_counts[name]
        return f"{live} and an APCER under {_upper_bound(rates[name], count)} ({name} {self.unit}: {count})"

    def result(self, cut: int, promised: bool, source: str, statement: str) -> Calibration:
        rates = self.curve.by_type(cut)
        spans = [clopper_pearson(rate, self.attack_counts[name]) for name, rate in rates.items()]
        bpcer = float(self.curve.bpcer[cut])
        return Calibration(
            threshold=self.curve.threshold(cut),
            apcer=float(max(rates.values())) if rates else None,
            apcer_interval=(max(low for low, _ in spans), max(high for _, high in spans)) if spans else None,
            bpcer=bpcer,
            bpcer_interval=clopper_pearson(bpcer, self.live_count),
            promised=promised,
            source=source,
            statement=statement,
        )


def _upper_bound(rate: float, count: int) -> str:
    return f"{math.ceil(1000 * clopper_pearson(rate, count, RISK)[1]) / 10:g}%"


def _needed(rate: float) -> int:
    """How many people must all be right to promise `rate`."""
    return math.ceil(math.log(RISK) / math.log1p(-rate))


def _for_apcer(evidence: _Evidence, apcer: float) -> Calibration:
    curve = evidence.curve
    needed = _needed(apcer)
    if short := [f"{count} of {name}" for name, count in evidence.attack_counts.items() if count < needed]:
        supported = math.ceil(1000 * (1 - RISK ** (1 / min(evidence.attack_counts.values())))) / 1000
        raise FasError(
            f"an APCER of {apcer:g} needs at least {needed} separate {evidence.unit} of each attack type, and there "
            f"are {', '.join(short)}. These support {supported:g} at best. Leave out --apcer to get the best "
            "threshold for these samples, with a statement of what they show, or ask for a --bpcer"
        )
    limit = min(evidence.first_needed(rows, apcer) for rows in curve.types.values())
    cut = int(np.flatnonzero(curve.bpcer == curve.bpcer[limit])[0])  # the strictest that rejects no more live samples
    statement = (
        f"With 95% confidence, at most {100 * apcer:g}% of attacks like these pass, for each of their types. "
        "That says nothing of other attacks or cameras."
    )
    return evidence.result(cut, True, f"calibrated for an APCER of {apcer:g}", statement)


def _for_bpcer(evidence: _Evidence, bpcer: float) -> Calibration:
    curve = evidence.curve
    cut = evidence.first_needed(evidence.live_rows, bpcer) + 1
    attacks_above = curve.rank[curve.attack & (curve.rank >= cut)]
    if len(attacks_above):  # the most lenient that passes no more attacks
        cut = int(attacks_above.min())
    needed = _needed(bpcer)
    if evidence.live_count < needed:
        statement = (
            f"This threshold passes every bona fide sample here, but a BPCER of {100 * bpcer:g}% is not shown: that "
            f"takes {needed} separate {evidence.unit}. With 95% confidence these show at best {evidence.shown(cut)}."
        )
        return evidence.result(
            cut, False, f"set to pass the bona fide samples of {evidence.live_count} {evidence.unit}", statement
        )
    statement = (
        f"With 95% confidence, at most {100 * bpcer:g}% of bona fide samples like these are rejected. "
        "Nothing is promised about attacks."
    )
    return evidence.result(cut, True, f"calibrated for a BPCER of {bpcer:g}", statement)


def _least_error(evidence: _Evidence) -> Calibration:
    errors = evidence.curve.apcer + evidence.curve.bpcer
    cut = int(np.flatnonzero(errors <= errors.min() + 1e-12)[0])  # of equals, the one that passes the fewest attacks
    if cut == 0:
        raise FasError("no threshold does better than chance on these scores. Check the labels, or adapt the model")
    statement = (
        "This threshold errs least on these samples, so expect more errors on new ones. No rate is promised: "
        f"with 95% confidence they show at best {evidence.shown(cut)}."
    )
    count = len(np.unique(evidence.people))
    return evidence.result(cut, False, f"fitted for the least HTER on {count} {evidence.unit}", statement)
